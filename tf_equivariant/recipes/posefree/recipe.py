"""The pose-free method's settings and preset."""

import dataclasses

from tf_equivariant.core.settings import DataSettings, ModelSettings, option, setting_group
from tf_equivariant.recipes.recipe import QUICK_TRAINING, Preset, Recipe


@setting_group
class PoseFreeSettings(ModelSettings):
    """What a thing is, apart from which way it lies."""

    flip: bool = option(True, "a mirror image shows the same thing")
    find_centre: bool = option(True, "look for one thing in each image; turn it off for tiles")
    network_width: int = option(32, "channels of the first block; each next has twice", ge=4)
    content_size: int = option(32, "values in the content", ge=2)
    temperature: float = option(0.4, "of the contrastive term; lower gives more clusters", gt=0)
    neighbours: int = option(10, "one of this many like images counts as a view", ge=0, le=1_000)
    distortion: float = option(1.0, "strength of the changes to a view's shape", ge=0, le=2)
    shading: float = option(1.0, "strength of the changes to its levels", ge=0, le=2)
    pose_weight: float = option(0.3, "weight of the pose term; at 0 no pose is learned", ge=0)
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")

    def search_space(self) -> dict[str, str]:
        return {"temperature": "0.1:0.5", "distortion": "0.3:1.5", "shading": "0.0:1.5"}


_FAST = Preset(
    PoseFreeSettings(),
    # The images given are the ones to be grouped, so none are held out.
    dataclasses.replace(QUICK_TRAINING, holdout=0, batch_size=64),
    lambda images, epoch: min(max(20 * epoch, 3_000), 50_000),
    # A stretch would not commute with a turn. A thing often fills only a third of its image.
    DataSettings(image_size=(96, 96), fit="pad"),
)
POSEFREE = Recipe("posefree", "tf_equivariant.recipes.posefree.model:PoseFree", {"fast": _FAST})
