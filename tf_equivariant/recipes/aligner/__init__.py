"""The settings and preset of the aligner, which learns to estimate homographies between images."""

from pydantic import PositiveInt

from tf_equivariant.core.settings import (
    DataSettings,
    ModelSettings,
    TrainingSettings,
    option,
    setting_group,
)
from tf_equivariant.recipes.recipe import Preset, Recipe

# The descriptors learn to tolerate half of each step, and the search covers wider ranges in steps.
ROTATION_STEP = 45.0  # degrees
ZOOM_STEP = 2.0  # a factor


@setting_group
class AlignerSettings(ModelSettings):
    """The model that registers two images, and the pairs that it trains on."""

    patch_size: int = option(
        128, "a training patch's side, in pixels", ge=32, le=512, multiple_of=8
    )
    pairs_per_image: PositiveInt = option(2, "pairs of patches cut from each image of a batch")
    rotation_range: float = option(180.0, "the largest rotation, in degrees", ge=0, le=180)
    zoom_range: float = option(
        2.0,
        "the largest zoom searched first; if it is over 1.4, twice this is searched next",
        ge=1,
        le=8,
    )
    shift_range: float = option(0.2, "patches move by this share of a side", ge=0, le=0.5)
    perspective_range: float = option(
        0.22, "each corner moves by this share of a side", ge=0, lt=0.25
    )
    brightness_range: float = option(0.3, "gain and gamma are 1 ± this", ge=0, lt=1)
    noise: float = option(6.0, "the largest standard deviation of added noise, out of 255", ge=0)
    blur: float = option(1.2, "the largest Gaussian blur, as σ in pixels", ge=0, le=8)
    geodesic_weight: float = option(10.0, "weight of the geodesic loss", ge=0)
    residual_weight: float = option(1.0, "weight, in the geodesic loss, of shear and tilt", ge=0)
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")


_FAST = Preset(
    AlignerSettings(),
    # Nothing is held out, since a handful of photographs is usual.
    TrainingSettings(batch_size=8, learning_rate=4e-3, weight_decay=0.05, clip_norm=5.0, holdout=0),
    lambda images, epoch: 5_000,
    DataSettings(image_size=(384, 384), fit="crop", channels=3),
)
ALIGNER = Recipe("aligner", "tf_equivariant.recipes.aligner.model:Aligner", {"fast": _FAST})
