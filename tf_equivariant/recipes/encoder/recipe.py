"""The settings of a backbone and its crops, and the parts that their presets are made of."""

import dataclasses
from typing import Any, Literal

from pydantic import PositiveInt

from tf_equivariant.core.settings import (
    DataSettings,
    ModelSettings,
    RunSettings,
    TrainingSettings,
    option,
    setting_group,
)
from tf_equivariant.recipes.recipe import QUICK_TRAINING, Preset


@setting_group
class EncoderSettings(ModelSettings):
    """A backbone, its features, and the crops that it trains on."""

    backbone: str = option(
        "small", "quick, small, slim, tiny, nin, alexnet or a name in keras.applications"
    )
    last_block: str | None = option(None, "the backbone ends with this block")
    feature_layers: tuple[str, ...] = option(
        ("block2", "block3"),
        "the layers that make up the features; last is the backbone's last",
        min_length=1,
    )
    feature_grid: PositiveInt = option(2, "each is averaged over a grid of this side")
    mirror_features: bool = option(False, "with --flip, average them over the mirror image too")
    whiten_features: bool = option(False, "after training, damp their strongest directions")
    margin: int = option(0, "pixels on each side that only a shifted crop sees", ge=0)
    fill: Literal["reflect", "grey"] = option(
        "reflect", "what a warp shows beyond the image; with --fit pad, the background"
    )
    view_scale: float = option(0.75, "a training view's side over the image's", ge=0.25, le=1)
    crop_area: float = option(0.3, "the least share of the image in a crop", gt=0, le=1)
    largest_crop: float = option(1.0, "and the largest share", gt=0, le=1)
    crop_shift: float = option(0.0, "crops move by this share of a side", ge=0, le=0.5)
    flip: bool = option(True, "mirror half of the crops")
    colour_jitter: float = option(0.4, "strength of colour changes", ge=0, lt=1)
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")

    def search_space(self) -> dict[str, str]:
        return {"crop_area": "0.1:0.7", "colour_jitter": "0.0:0.8"}


# Each pairs a backbone with its data's crops.
NIN: dict[str, Any] = {
    "backbone": "nin",
    "feature_layers": ("block2",),
    "feature_grid": 1,
    "fill": "grey",
    "view_scale": 1.0,
    "crop_area": 1.0,
    "crop_shift": 0.125,
    "colour_jitter": 0.0,
}
ALEXNET: dict[str, Any] = NIN | {
    "backbone": "alexnet",
    "feature_layers": ("conv4",),
    "feature_grid": 3,
    "margin": 16,
    "crop_shift": 16 / 224,
}


def fast_preset(model: EncoderSettings) -> Preset:
    return Preset(model, QUICK_TRAINING, lambda images, epoch: min(max(20 * epoch, 1_000), 50_000))


def cifar_preset(model: EncoderSettings, epochs: int, **training: Any) -> Preset:
    settings = TrainingSettings(**{"warmup": 0.0, "l2": 5e-4, **training})
    return Preset(model, settings, lambda images, epoch: epochs * epoch)


def imagenet_preset(model: EncoderSettings, epochs: int, **training: Any) -> Preset:
    return dataclasses.replace(
        cifar_preset(model, epochs, **training),
        data=DataSettings(image_size=(256, 256), centre_crop=True, channels=3),
        # AlexNet's checkpoints take up to 700 MB each.
        run=RunSettings(checkpoint_seconds=600),
    )
