"""The settings and presets of the method for objects with no preferred orientation."""

import dataclasses
from collections.abc import Collection
from typing import Any

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config, DataSettings, ModelSettings, option, setting_group
from tf_equivariant.recipes.recipe import QUICK_TRAINING, Preset, Recipe, quick_budget

# From this budget on, finer views are worth their slower steps.
_FINE_MINUTES = 10
# Targets are relative to the mean of those images, so very few say nothing.
_FEWEST_TAUGHT = 10


@setting_group
class PoseFreeSettings(ModelSettings):
    """The model that separates an object's content from its position, rotation and reflection."""

    flip: bool = option(True, "a mirror image shows the same object")
    find_centre: bool = option(True, "localise one object in each image; turn it off for tiles")
    own_background: bool = option(
        False, "subtract each image's own background, for sets whose tint varies"
    )
    network_width: int = option(
        32, "channels of the first block; each later one doubles them", ge=4
    )
    detail: int = option(1, "a view has 16 times this many samples along a radius", ge=1, le=4)
    content_size: int = option(32, "values in the content code", ge=2)
    temperature: float = option(0.4, "contrastive temperature; lower gives more clusters", gt=0)
    neighbours: int = option(
        10, "a positive is one of this many nearest neighbours", ge=0, le=1_000
    )
    distortion: float = option(1.0, "strength of the geometric augmentation", ge=0, le=2)
    shading: float = option(1.0, "strength of the intensity augmentation", ge=0, le=2)
    pose_weight: float = option(0.3, "weight of the pose loss; at 0 no pose is learned", ge=0)
    distil: int = option(
        0,
        "learn to predict the --pretrained encoder's features of this many images, and export "
        "without that encoder",
        ge=0,
    )
    distil_weight: float = option(16.0, "weight of the distillation loss", gt=0)
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")

    def search_space(self) -> dict[str, str]:
        return {"temperature": "0.1:0.5", "distortion": "0.3:1.5", "shading": "0.0:1.5"}


def taught_images(config: Config) -> int:
    """Returns the most images that a run's teacher sees, which is 0 if it does not distil."""
    return config.model.distil if isinstance(config.model, PoseFreeSettings) else 0


def check_distillation(config: Config) -> None:
    if not (count := taught_images(config)):
        return
    if not config.training.pretrained:
        raise UserError("--distil needs a teacher, such as --pretrained facebook/dinov2-small")
    if config.training.trains_nothing:
        raise UserError("--distil needs a budget above 0; leave it out to export the teacher alone")
    if count < _FEWEST_TAUGHT:
        raise UserError(f"--distil takes {_FEWEST_TAUGHT} images or more, and thousands work best")


def _finer_if_it_pays(config: Config, given: Collection[str]) -> dict[str, Any]:
    """Gives more detail to a run that has the time, or a teacher, to make use of it."""
    distils = taught_images(config)
    if not distils and (config.training.minutes or 0) < _FINE_MINUTES:
        return {}
    network = {} if config.training.init_from else {"detail": 2}
    # The teacher tells objects apart by the very size and contrast that augmentation changes.
    return network | ({"distortion": 0.4, "shading": 0.4} if distils else {})


_FAST = Preset(
    PoseFreeSettings(),
    # The images given are the ones to be clustered, so none are held out.
    dataclasses.replace(QUICK_TRAINING, holdout=0, batch_size=64),
    quick_budget(epochs=20, min_steps=3_000),
    # Stretching does not commute with rotation. An object often fills only a third of its image.
    DataSettings(image_size=(96, 96), fit="pad"),
    for_budget=_finer_if_it_pays,
)
# Tens of thousands of images hold many more kinds than `fast` keeps apart. A sharper contrast finds
# them, and needs stronger shading, or it would tell the images apart by their exposure alone.
LARGE: dict[str, Any] = {"detail": 2, "temperature": 0.12, "content_size": 128, "shading": 1.8}
POSEFREE = Recipe(
    "posefree",
    "tf_equivariant.recipes.posefree.model:PoseFree",
    {"fast": _FAST, "large": dataclasses.replace(_FAST, model=PoseFreeSettings(**LARGE))},
)
