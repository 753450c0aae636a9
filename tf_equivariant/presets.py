"""The named recipes of each method."""

import dataclasses
from collections.abc import Callable

from tf_equivariant.errors import choose
from tf_equivariant.settings import (
    AEAESettings,
    AESettings,
    AETSettings,
    Config,
    DAESettings,
    ModelSettings,
    TrainingSettings,
)


@dataclasses.dataclass(frozen=True)
class Preset:
    """A recipe. With no budget given, it runs `default_steps(images, steps in an epoch)`."""

    model: ModelSettings
    training: TrainingSettings
    default_steps: Callable[[int, int], int]


def _autoencoder(model: AESettings) -> dict[str, Preset]:
    return {
        "fast": Preset(
            model,
            TrainingSettings(batch_size=256),
            lambda images, epoch: min(max(25 * epoch, 3_000), 50_000),
        ),
        "paper": Preset(
            model,
            TrainingSettings(batch_size=256, holdout=0),
            lambda images, epoch: (100 if images > 10_000 else 500) * epoch,
        ),
    }


PRESETS: dict[str, dict[str, Preset]] = {
    "aetv2": {
        "fast": Preset(
            AETSettings(),
            TrainingSettings(learning_rate=1.5e-3, weight_decay=0.05, clip_norm=5.0),
            lambda images, epoch: min(max(20 * epoch, 1_000), 50_000),
        ),
        "paper": Preset(
            AETSettings(
                backbone="nin",
                feature_layers=("block2",),
                feature_grid=1,
                decoder="corners",
                decoder_grid=1,
                fill="grey",
                view_scale=1.0,
                crop_area=1.0,
                crop_shift=0.125,
                colour_jitter=0.0,
                contrastive_weight=0.0,
            ),
            TrainingSettings(
                batch_size=512, learning_rate=1e-5, schedule="constant", warmup=0.0, l2=5e-4
            ),
            # The paper gives no batch size or length for CIFAR-10; these are AETv1's.
            lambda images, epoch: 1_500 * epoch,
        ),
    },
    "aeae": _autoencoder(AEAESettings()),
    "ae": _autoencoder(AESettings()),
    "dae": _autoencoder(DAESettings()),
}


def find_preset(method: str, name: str) -> Preset:
    return choose(choose(PRESETS, method, "method"), name, "preset")


def preset_config(method: str, name: str = "fast") -> Config:
    preset = find_preset(method, name)
    return Config(method, name, preset.model, preset.training)
