"""The settings and presets of AEAE, the affine equivariant autoencoder (Guo et al., 2019).

`paper` is the published model. `fast` adds a convolutional backbone and a contrastive loss, so that
the content part of the code clusters well.
"""

import dataclasses

from pydantic import PositiveInt

from tf_equivariant.core.settings import option, setting_group
from tf_equivariant.recipes.autoencoder import AESettings, paper_preset
from tf_equivariant.recipes.recipe import QUICK_TRAINING, Preset, Recipe, quick_budget


@setting_group
class PaperSettings(AESettings):
    """The published model's settings, with the paper's values."""

    code_size: int = option(15, "values in the code; the last five are the pose", ge=6)
    rotation_range: float = option(20.0, "the largest rotation, in degrees", ge=0, le=180)
    translation_range: float = option(3.0, "the largest translation, in pixels", ge=0)
    scale_range: float = option(0.1, "images are scaled by 1 ± this", ge=0, lt=1)
    shear_range: float = option(20.0, "the largest shear, in degrees", ge=0, le=60)
    equivariance_weight: float = option(
        0.0, "weight of the equivariance loss: the code must move as the image does", ge=0
    )
    reconstruction_weight: float = option(1.0, "weight of each reconstruction loss", ge=0)

    @property
    def ranges(self) -> tuple[float, ...]:
        """The largest rotation, translation in x and in y, change of scale, and shear."""
        shift = self.translation_range
        return self.rotation_range, shift, shift, self.scale_range, self.shear_range

    def search_space(self) -> dict[str, str]:
        return super().search_space() | {"equivariance_weight": "0.0:10"}


@setting_group
class AEAESettings(PaperSettings):
    """The paper's settings and those added for clustering. The defaults are the `fast` preset."""

    hidden_sizes: tuple[PositiveInt, ...] = (128, 128)
    equivariance_weight: float = 1.3
    reconstruction_weight: float = 5e-4
    slope_weight: float = option(4.0, "weight of the penalty on a pose that moves too little", ge=0)
    contrastive_weight: float = option(
        1.0, "weight of the contrastive loss on the content, which then has unit length", ge=0
    )
    temperature: float = option(0.5, "contrastive temperature; lower gives more clusters", gt=0)
    neighbours: int = option(
        10, "a positive is one of this many nearest neighbours", ge=0, le=1_000
    )
    elastic: float = option(0.1, "elastic augmentation, as a share of a side", ge=0, le=0.5)
    brightness_range: float = option(0.5, "an augmented view's gain is 1 ± this", ge=0, lt=1)
    stroke_chance: float = option(0.9, "probability of a stray stroke on such a view", ge=0, le=1)
    backbone: str | None = option("tiny", "the convolutions before the dense layers, or none")
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")

    def search_space(self) -> dict[str, str]:
        contrastive = {"temperature": "0.05:0.5"} if self.contrastive_weight else {}
        return contrastive | super().search_space()


_FAST = Preset(
    AEAESettings(),
    # The images given are the ones to be clustered, so none are held out.
    dataclasses.replace(QUICK_TRAINING, holdout=0),
    quick_budget(epochs=20, min_steps=2_000),
)
_PAPER = AEAESettings(
    **dataclasses.asdict(PaperSettings()),
    slope_weight=0.0,
    contrastive_weight=0.0,
    stroke_chance=0.0,
    backbone=None,
)
AEAE = Recipe(
    "aeae", "tf_equivariant.recipes.aeae.model:AEAE", {"fast": _FAST, "paper": paper_preset(_PAPER)}
)
