"""What AET and the supervised baseline share: a backbone's settings, and parts of presets."""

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
from tf_equivariant.recipes.recipe import QUICK_TRAINING, Preset, quick_budget


@setting_group
class EncoderSettings(ModelSettings):
    """A backbone, its features, and the crops that it trains on."""

    backbone: str = option(
        "quick", "quick, wide, small, slim, tiny, nin, alexnet or a name in keras.applications"
    )
    last_block: str | None = option(None, "the backbone ends with this block")
    feature_layers: tuple[str, ...] = option(
        ("block2", "block3"),
        "the layers that make up the features; last is the backbone's last",
        min_length=1,
    )
    feature_grid: PositiveInt = option(2, "each layer is average-pooled to a grid of this side")
    mirror_features: bool = option(
        False, "with --flip, average the features with the mirror image's"
    )
    whiten_features: bool = option(False, "after training, partly whiten the features")
    margin: int = option(0, "pixels on each side that only a shifted crop sees", ge=0)
    fill: Literal["reflect", "grey"] = option(
        "reflect", "what a warp shows beyond the image; with --fit pad, the background"
    )
    view_scale: float = option(0.75, "a training view's side over the image's", ge=0.25, le=1)
    crop_area: float = option(0.3, "the smallest share of the image in a crop", gt=0, le=1)
    largest_crop: float = option(1.0, "the largest share of the image in a crop", gt=0, le=1)
    crop_shift: float = option(0.0, "crops move by this share of a side", ge=0, le=0.5)
    flip: bool = option(True, "mirror half of the crops")
    colour_jitter: float = option(0.4, "strength of the colour augmentation", ge=0, lt=1)
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")

    def search_space(self) -> dict[str, str]:
        return {"crop_area": "0.1:0.7", "colour_jitter": "0.0:0.8"}


# The papers' backbones, with their data's augmentation: Network in Network on CIFAR-10, where crops
# shift by up to 4 of 32 pixels; and AlexNet on ImageNet, with crops of 224 pixels from 256.
NIN: dict[str, Any] = {
    "backbone": "nin",
    "feature_layers": ("block2",),
    "feature_grid": 1,
    "fill": "grey",
    "view_scale": 1.0,
    "crop_area": 1.0,
    "largest_crop": 1.0,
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
    return Preset(model, QUICK_TRAINING, quick_budget(epochs=20, min_steps=1_000))


def cifar_preset(model: EncoderSettings, epochs: int, **training: Any) -> Preset:
    settings = TrainingSettings(**{"warmup": 0.0, "l2": 5e-4, **training})
    return Preset(model, settings, lambda images, epoch: epochs * epoch)


def imagenet_preset(model: EncoderSettings, epochs: int, **training: Any) -> Preset:
    return dataclasses.replace(
        cifar_preset(model, epochs, **training),
        data=DataSettings(image_size=(256, 256), fit="crop", channels=3),
        # AlexNet's checkpoints take up to 700 MB each.
        run=RunSettings(checkpoint_seconds=600),
    )
