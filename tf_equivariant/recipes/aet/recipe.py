"""AET's settings, and the presets of AETv2 and AETv1."""

import dataclasses
from typing import Any, Literal

from pydantic import PositiveInt

from tf_equivariant.core.settings import option, setting_group
from tf_equivariant.recipes.encoder.recipe import (
    ALEXNET,
    NIN,
    EncoderSettings,
    cifar_preset,
    fast_preset,
    imagenet_preset,
)
from tf_equivariant.recipes.recipe import Preset, Recipe


@setting_group
class AETSettings(EncoderSettings):
    """The model that decodes homographies. The defaults are a plain AETv2 for small budgets."""

    decoder: Literal["correlation", "turns", "corners", "matrix"] = option(
        "turns",
        "correlation: matches between two maps; turns: a quarter turn and bounded offsets; "
        "corners: four free points; matrix: eight free entries",
    )
    decoder_grid: PositiveInt = option(2, "the other decoders see the last layer on such a grid")
    loss: Literal["geodesic", "corners", "matrix"] = option(
        "geodesic", "the geodesic loss, or the squared error of the corners or the matrix"
    )
    scale_range: float = option(0.2, "homographies scale by 1 ± this", ge=0, le=0.2)
    corner_shift: float = option(0.125, "and shift corners by this share of a side", ge=0, le=0.125)
    geodesic_weight: float = option(1.0, "weight of the --loss", ge=0)
    residual_weight: float = option(1.0, "weight, in the geodesic loss, of shear and tilt", ge=0)
    turn_weight: float = option(1.0, "weight of the choice of quarter turn", ge=0)
    matching_weight: float = option(2.5, "weight of finding each cell in another crop", ge=0)
    contrastive_weight: float = option(1.0, "weight of agreement between crops", ge=0)
    crops: int = option(2, "of each image, for the contrastive term", ge=2, le=32)
    temperature: float = option(0.1, "of the contrastive term", gt=0)

    def __post_init__(self) -> None:
        weights = (
            self.geodesic_weight,
            self.matching_weight,
            self.turn_weight,
            self.contrastive_weight,
        )
        if self.decoder == "correlation" and not any(weights):
            raise ValueError("with every weight at 0 there is nothing to learn")

    def search_space(self) -> dict[str, str]:
        contrastive = {"temperature": "0.05:0.5"} if self.contrastive_weight else {}
        crops = {"crop_area": "0.04:0.35"} if self.largest_crop < 0.5 else {}
        return contrastive | super().search_space() | crops


def _presets(
    fast: Preset, published: dict[str, Any], cifar: dict[str, Any], imagenet: dict[str, Any]
) -> dict[str, Preset]:
    """The AETv2 paper gives no lengths, and no batch size for CIFAR-10; these are AETv1's."""
    published = {"decoder_grid": 1, "contrastive_weight": 0.0, **published}
    return {
        "fast": fast,
        "paper": cifar_preset(AETSettings(**NIN, **published), 1_500, batch_size=512, **cifar),
        "imagenet": imagenet_preset(
            AETSettings(**ALEXNET, **published), 200, batch_size=768, **imagenet
        ),
    }


# Several small crops teach more than two large ones of the same cost.
_SMALL_CROPS: dict[str, Any] = {
    "backbone": "quick",
    "view_scale": 0.5,
    "crop_area": 0.15,
    "largest_crop": 0.7,
    "crops": 3,
    "temperature": 0.15,
    "mirror_features": True,
    "whiten_features": True,
}
_ADAM: dict[str, Any] = {"learning_rate": 1e-5, "schedule": "constant"}
_MATRIX: dict[str, Any] = {"decoder": "matrix", "loss": "matrix"}
_MODEL = "tf_equivariant.recipes.aet.model:AET"

# At 32 px, where views cannot shrink and crops grow, these are the crops above. Larger images get
# smaller ones, which teach more and cost half.
_MATCHED: dict[str, Any] = {
    "decoder": "correlation",
    "feature_layers": ("block2", "block3", "last"),
    "view_scale": 0.375,
    "crop_area": 0.085,
    "largest_crop": 0.4,
}
_FAST = dataclasses.replace(
    fast_preset(AETSettings(**_SMALL_CROPS | _MATCHED)),
    former={name: getattr(AETSettings(**_SMALL_CROPS), name) for name in _MATCHED},
)

AETV2 = Recipe("aetv2", _MODEL, _presets(_FAST, {"decoder": "corners"}, _ADAM, _ADAM))
AETV1 = Recipe(
    "aetv1",
    _MODEL,
    _presets(
        fast_preset(AETSettings(**_SMALL_CROPS, **_MATRIX)),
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
)
