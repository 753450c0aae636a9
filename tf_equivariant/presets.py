"""The named recipes of each method."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tf_equivariant.errors import choose
from tf_equivariant.settings import (
    AEAESettings,
    AESettings,
    AETSettings,
    AlignerSettings,
    Config,
    DAESettings,
    DataSettings,
    EncoderSettings,
    ModelSettings,
    RunSettings,
    SupervisedSettings,
    TrainingSettings,
)


@dataclasses.dataclass(frozen=True)
class Preset:
    """A recipe. With no budget given, it runs `default_steps(images, steps in an epoch)`."""

    model: ModelSettings
    training: TrainingSettings
    default_steps: Callable[[int, int], int]
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    run: RunSettings = dataclasses.field(default_factory=RunSettings)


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


# Each pairs a backbone with its data's crops.
_NIN: dict[str, Any] = {
    "backbone": "nin",
    "feature_layers": ("block2",),
    "feature_grid": 1,
    "fill": "grey",
    "view_scale": 1.0,
    "crop_area": 1.0,
    "crop_shift": 0.125,
    "colour_jitter": 0.0,
}
_ALEXNET: dict[str, Any] = _NIN | {
    "backbone": "alexnet",
    "feature_layers": ("conv4",),
    "feature_grid": 3,
    "margin": 16,
    "crop_shift": 16 / 224,
}
_QUICK: dict[str, Any] = {"backbone": "quick"}
# Several small crops teach more than two large ones of the same cost.
_SMALL_CROPS: dict[str, Any] = _QUICK | {
    "view_scale": 0.5,
    "crop_area": 0.15,
    "largest_crop": 0.7,
    "crops": 3,
    "temperature": 0.15,
    "mirror_features": True,
    "whiten_features": True,
}
_FAST = TrainingSettings(
    optimizer="muon",
    learning_rate=8e-3,
    schedule="trapezoid",
    warmup=0.04,
    weight_decay=0.05,
    clip_norm=5.0,
)
_CLUSTERING = Preset(
    AEAESettings(
        backbone="tiny",
        hidden_sizes=(128, 128),
        contrastive_weight=1.0,
        stroke_chance=0.9,
        equivariance_weight=1.3,
        slope_weight=4.0,
        reconstruction_weight=5e-4,
    ),
    # Clustering is of the images given, so none are held out.
    dataclasses.replace(_FAST, holdout=0),
    lambda images, epoch: min(max(20 * epoch, 2_000), 50_000),
)


def _fast(model: EncoderSettings) -> Preset:
    return Preset(model, _FAST, lambda images, epoch: min(max(20 * epoch, 1_000), 50_000))


def _cifar(model: EncoderSettings, epochs: int, **training: Any) -> Preset:
    settings = TrainingSettings(**{"warmup": 0.0, "l2": 5e-4, **training})
    return Preset(model, settings, lambda images, epoch: epochs * epoch)


def _imagenet(model: EncoderSettings, epochs: int, **training: Any) -> Preset:
    return dataclasses.replace(
        _cifar(model, epochs, **training),
        data=DataSettings(image_size=(256, 256), centre_crop=True, channels=3),
        # AlexNet's checkpoints take up to 700 MB each.
        run=RunSettings(checkpoint_seconds=600),
    )


def _aet(
    fast: AETSettings, published: dict[str, Any], cifar: dict[str, Any], imagenet: dict[str, Any]
) -> dict[str, Preset]:
    """The AETv2 paper gives no lengths, and no batch size for CIFAR-10; these are AETv1's."""
    published = {"decoder_grid": 1, "contrastive_weight": 0.0, **published}
    return {
        "fast": _fast(fast),
        "paper": _cifar(AETSettings(**_NIN, **published), 1_500, batch_size=512, **cifar),
        "imagenet": _imagenet(
            AETSettings(**_ALEXNET, **published), 200, batch_size=768, **imagenet
        ),
    }


_ADAM: dict[str, Any] = {"learning_rate": 1e-5, "schedule": "constant"}
_MATRIX: dict[str, Any] = {"decoder": "matrix", "loss": "matrix"}
_ALIGN = Preset(
    AlignerSettings(),
    # Nothing is held out, since a handful of photographs is usual.
    TrainingSettings(batch_size=8, learning_rate=4e-3, weight_decay=0.05, clip_norm=5.0, holdout=0),
    lambda images, epoch: 5_000,
    DataSettings(image_size=(384, 384), centre_crop=True, channels=3),
)

PRESETS: dict[str, dict[str, Preset]] = {
    "aetv2": _aet(AETSettings(**_SMALL_CROPS), {"decoder": "corners"}, _ADAM, _ADAM)
    | {"align": _ALIGN},
    "aetv1": _aet(
        AETSettings(**_SMALL_CROPS, **_MATRIX),
        _MATRIX,
        {"optimizer": "nesterov", "learning_rate": 0.1, "schedule": "aetv1-cifar"},
        {
            "optimizer": "nesterov",
            "learning_rate": 0.01,
            "schedule": "aetv1-imagenet",
            # At this rate, a linear layer on 8,192 positive features diverges at any batch size.
            "clip_norm": 1.0,
        },
    ),
    # The papers quote this bound from others, with no recipe; these are usual ones.
    "supervised": {
        "fast": _fast(SupervisedSettings(**_QUICK)),
        "paper": _cifar(
            SupervisedSettings(**_NIN, last_block="block3"),
            200,
            optimizer="nesterov",
            learning_rate=0.1,
        ),
        "imagenet": _imagenet(
            SupervisedSettings(**_ALEXNET),
            90,
            batch_size=256,
            optimizer="nesterov",
            learning_rate=0.05,
        ),
    },
    "aeae": _autoencoder(AEAESettings()) | {"fast": _CLUSTERING},
    "ae": _autoencoder(AESettings()),
    "dae": _autoencoder(DAESettings()),
}


def find_preset(method: str, name: str) -> Preset:
    return choose(choose(PRESETS, method, "method"), name, "preset")


def preset_config(method: str, name: str = "fast") -> Config:
    preset = find_preset(method, name)
    return Config(method, name, preset.model, preset.training, preset.data, preset.run)


def default_config(method: str, name: str) -> Config:
    """Returns what a stored run's settings are laid over: a preset may change, but not these."""
    return Config(method, name, type(find_preset(method, name).model)(), TrainingSettings())
