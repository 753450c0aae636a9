"""AEAE's settings and presets."""

import dataclasses

from tf_equivariant.core.settings import option, setting_group
from tf_equivariant.recipes.autoencoder.recipe import AESettings, paper_preset
from tf_equivariant.recipes.recipe import QUICK_TRAINING, Preset, Recipe


@setting_group
class PaperSettings(AESettings):
    """The affine equivariant autoencoder, with the paper's values."""

    code_size: int = option(15, "values in the code; the last five are the pose", ge=6)
    rotation_range: float = option(20.0, "± degrees", ge=0, le=180)
    translation_range: float = option(3.0, "± pixels", ge=0)
    scale_range: float = option(0.1, "1 ± this", ge=0, lt=1)
    shear_range: float = option(20.0, "± degrees", ge=0, le=60)
    equivariance_weight: float = option(
        0.0, "weight of the equivariance loss: the code must move as the image does", ge=0
    )
    reconstruction_weight: float = option(1.0, "weight of each reconstruction loss", ge=0)

    @property
    def ranges(self) -> tuple[float, ...]:
        """How far each of the five parameters strays from the identity's."""
        shift = self.translation_range
        return self.rotation_range, shift, shift, self.scale_range, self.shear_range

    def search_space(self) -> dict[str, str]:
        return super().search_space() | {"equivariance_weight": "0.0:10"}


@setting_group
class AEAESettings(PaperSettings):
    """What clustering adds to the paper. By default, all of it is off."""

    slope_weight: float = option(0.0, "weight against a pose that moves too little", ge=0)
    contrastive_weight: float = option(
        0.0, "weight of agreement between views' contents, which then have unit length", ge=0
    )
    temperature: float = option(0.5, "of the contrastive term; lower gives more clusters", gt=0)
    neighbours: int = option(10, "one of this many like images counts as a view", ge=0, le=1_000)
    elastic: float = option(0.1, "a distorted view bends by this share of a side", ge=0, le=0.5)
    brightness_range: float = option(0.5, "a distorted view's gain is 1 ± this", ge=0, lt=1)
    stroke_chance: float = option(0.0, "share of distorted views with a stray stroke", ge=0, le=1)
    backbone: str | None = option(None, "convolutions before the dense layers, such as tiny")
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")

    def search_space(self) -> dict[str, str]:
        contrastive = {"temperature": "0.05:0.5"} if self.contrastive_weight else {}
        return contrastive | super().search_space()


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
    dataclasses.replace(QUICK_TRAINING, holdout=0),
    lambda images, epoch: min(max(20 * epoch, 2_000), 50_000),
)
AEAE = Recipe(
    "aeae",
    "tf_equivariant.recipes.aeae.model:AEAE",
    {"fast": _CLUSTERING, "paper": paper_preset(AEAESettings())},
)
