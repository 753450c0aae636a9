"""The settings and presets of auto-encoding transformations (AET).

AETv1 (Zhang et al., 2019) regresses the homography between two views with a squared error, and
AETv2 (Lin et al., 2021) with a geodesic loss. `paper` and `imagenet` are the published recipes.
AETv2's stall as published, so they have four hypotheses and a higher learning rate, and the presets
that end in `-literal` do not. `paper-small` is the papers' task at a size for a CPU. `fast` adds a
multi-crop contrastive loss; for AETv2 it decodes by dense matching, and widens for a long budget.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal

from pydantic import PositiveInt

from tf_equivariant.core.settings import Config, option, setting_group
from tf_equivariant.recipes.encoder import (
    ALEXNET,
    NIN,
    EncoderSettings,
    cifar_preset,
    fast_preset,
    imagenet_preset,
)
from tf_equivariant.recipes.recipe import Preset, Recipe

_MODEL = "tf_equivariant.recipes.aet.model:AET"
# `wide` is ahead of `quick` after some 600 steps, for which two slow cores need about this long.
_WIDE_MINUTES = 15
# That holds up to this area, in pixels, which is the largest that is chosen by default.
_WIDE_PIXELS = 64 * 64


@setting_group
class AETSettings(EncoderSettings):
    """The model that decodes homographies. The defaults are AETv2's `fast` preset."""

    feature_layers: tuple[str, ...] = ("block2", "block3", "last")
    mirror_features: bool = True
    whiten_features: bool = True
    # Several small crops teach more than two large ones of the same cost. At 32 px, where views
    # cannot shrink and crops grow instead, these give the same crops as `_POOLED`.
    view_scale: float = 0.375
    crop_area: float = 0.085
    largest_crop: float = 0.4
    decoder: Literal["correlation", "turns", "corners", "matrix"] = option(
        "correlation",
        "correlation: dense matches between two feature maps; turns: four hypotheses, one near "
        "each multiple of 90°; corners: four free points; matrix: eight free entries",
    )
    decoder_grid: PositiveInt = option(2, "the other decoders pool the last layer to this grid")
    loss: Literal["geodesic", "corners", "matrix"] = option(
        "geodesic", "the geodesic loss, or the squared error of the corners or the matrix"
    )
    scale_range: float = option(0.2, "homographies scale by 1 ± this", ge=0, le=0.2)
    corner_shift: float = option(0.125, "corners move by this share of a side", ge=0, le=0.125)
    geodesic_weight: float = option(1.0, "weight of the --loss", ge=0)
    residual_weight: float = option(1.0, "weight, in the geodesic loss, of shear and tilt", ge=0)
    turn_weight: float = option(1.0, "weight of the rotation-prediction loss", ge=0)
    matching_weight: float = option(2.5, "weight of the dense matching loss between crops", ge=0)
    contrastive_weight: float = option(1.0, "weight of the contrastive loss between crops", ge=0)
    crops: int = option(3, "crops of each image for the contrastive loss", ge=2, le=32)
    temperature: float = option(0.15, "temperature of the contrastive loss", gt=0)

    def __post_init__(self) -> None:
        weights = (
            self.geodesic_weight,
            self.matching_weight,
            self.turn_weight,
            self.contrastive_weight,
        )
        if self.decoder == "correlation" and not any(weights):
            raise ValueError("with every weight at 0 there is nothing to learn; raise one")

    def search_space(self) -> dict[str, str]:
        contrastive = {"temperature": "0.05:0.5"} if self.contrastive_weight else {}
        crops = {"crop_area": "0.04:0.35"} if self.largest_crop < 0.5 else {}
        return contrastive | super().search_space() | crops


# The features and crops that go with a decoder of pooled features.
_POOLED: dict[str, Any] = {
    "feature_layers": ("block2", "block3"),
    "view_scale": 0.5,
    "crop_area": 0.15,
    "largest_crop": 0.7,
}
# The papers train on the transformation alone. The last two entries act only if a user gives a
# --contrastive-weight.
_PUBLISHED: dict[str, Any] = {
    "mirror_features": False,
    "whiten_features": False,
    "decoder_grid": 1,
    "contrastive_weight": 0.0,
    "crops": 2,
    "temperature": 0.1,
}
_SMALL_NETWORK: dict[str, Any] = NIN | {
    "backbone": "small",
    "feature_layers": ("block2", "block3"),
    "feature_grid": 2,
}
_MATRIX: dict[str, Any] = {"decoder": "matrix", "loss": "matrix"}
_PUBLISHED_RATE: dict[str, Any] = {"learning_rate": 1e-5, "schedule": "constant"}


def _wider_if_long(config: Config, given: Collection[str]) -> dict[str, Any]:
    """Gives a long run a wider backbone, since `quick` gains little after its first minutes."""
    training, (height, width) = config.training, config.data.image_size or (0, 0)
    is_long = (training.minutes or 0) >= _WIDE_MINUTES * max(height * width / _WIDE_PIXELS, 1)
    wants_another = "backbone" in given and config.flat()["backbone"] != "wide"
    if not is_long or wants_another or training.init_from:
        return {}
    # Muon's cost for each step grows with the width, and a larger batch shares it out.
    return {"backbone": "wide", "batch_size": 256}


def _cifar(model: dict[str, Any], **training: Any) -> Preset:
    """The AETv2 paper gives no length or batch size for CIFAR-10, so both use AETv1's."""
    return cifar_preset(
        AETSettings(**NIN, **_PUBLISHED, **model), 1_500, batch_size=512, **training
    )


def _small(model: dict[str, Any]) -> Preset:
    """The papers' task and augmentation, with a network and an optimiser that suit a CPU."""
    return fast_preset(AETSettings(**_SMALL_NETWORK, **_PUBLISHED, **model))


def _imagenet(model: dict[str, Any], **training: Any) -> Preset:
    """The AETv2 paper gives no length for ImageNet, so both use AETv1's."""
    settings = AETSettings(**ALEXNET, **_PUBLISHED, **model)
    return imagenet_preset(settings, 200, batch_size=768, **training)


AETV2 = Recipe(
    "aetv2",
    _MODEL,
    {
        "fast": dataclasses.replace(fast_preset(AETSettings()), for_budget=_wider_if_long),
        "paper-small": _small({"decoder": "turns"}),
        "paper": _cifar({"decoder": "turns"}, learning_rate=1e-3),
        "paper-literal": _cifar({"decoder": "corners"}, **_PUBLISHED_RATE),
        # Adam moves a linear layer's outputs in proportion to its inputs, which here are 8,192.
        "imagenet": _imagenet({"decoder": "turns"}, learning_rate=1e-4),
        "imagenet-literal": _imagenet({"decoder": "corners"}, **_PUBLISHED_RATE),
    },
)
AETV1 = Recipe(
    "aetv1",
    _MODEL,
    {
        "fast": fast_preset(AETSettings(**_POOLED, **_MATRIX)),
        "paper-small": _small(_MATRIX),
        "paper": _cifar(_MATRIX, optimizer="nesterov", learning_rate=0.1, schedule="aetv1-cifar"),
        "imagenet": _imagenet(
            _MATRIX,
            optimizer="nesterov",
            learning_rate=0.01,
            schedule="aetv1-imagenet",
            # At this rate, a linear layer on 8,192 positive features diverges at any batch size.
            clip_norm=1.0,
        ),
    },
)
