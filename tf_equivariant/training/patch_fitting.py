"""Fits the novelty of patches to a run's frames, for the export of a model of tiles."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.pretrained.dinov2 import DINOv2
from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.loading import select
from tf_equivariant.data.regions.source import RegionFolder
from tf_equivariant.data.regions.windows import Window, windows_of
from tf_equivariant.features.novelty import outlier_threshold
from tf_equivariant.recipes.joined import Frozen
from tf_equivariant.recipes.patch_novelty import PatchNovelty

logger = logging.getLogger(__name__)

# Windows are drawn until they have this many patches, to be fitted, and to set the threshold.
_FITTED_PATCHES = 200_000
_CALIBRATING_PATCHES = 60_000
# With fewer windows, a patch has too few neighbours in the others.
_FEWEST_WINDOWS = 8


def fit_patch_novelty(model: Frozen, data: DataSettings) -> PatchNovelty | None:
    """Returns None unless the model is DINOv2's, of tiles, and there are enough of those."""
    image = model.image
    if not (image.tiles and isinstance(model.encoder, DINOv2)):
        return None
    if not Path(data.data).exists():
        raise UserError(
            f"an export for tiles holds patches of its frames, and {data.data} is gone; put it back"
        )
    selection, layer = select(data, image), PatchNovelty(model.encoder, image.tiles)
    assert isinstance(selection.source, RegionFolder)
    windows = windows_of(selection.source, selection.rows, layer.across)
    if len(windows) < _FEWEST_WINDOWS:
        logger.info("There is too little to compare patches with, so novelty is of whole tiles.")
        return None
    order = np.random.default_rng(0).permutation(len(windows))
    counts = np.cumsum([(windows[at].box[2:] / layer.patch_side).clip(1).prod() for at in order])

    def sample(activity: str, patches: int) -> Iterator[tuple[Window, np.ndarray]]:
        # They are read in order, so that a frame is decoded once.
        for at in progress.bar(activity, np.sort(order[: np.searchsorted(counts, patches) + 1])):
            with suppress(UserError):  # Loading the tiles has named any frame that is unreadable.
                yield windows[at], windows[at].read(image)

    layer.sampled = bool(counts[-1] > _FITTED_PATCHES)
    layer.adapt((x for _, x in sample("fitting patches", _FITTED_PATCHES)), image.channels)
    spec = tf.TensorSpec([None, None, None, image.channels])
    score = tf.function(layer.call, input_signature=[spec], autograph=False)
    maxima = [
        window.tile_maxima(score(pixels[None]).numpy()[0])
        for window, pixels in sample("calibrating", _CALIBRATING_PATCHES)
    ]
    layer.threshold.assign(outlier_threshold(np.concatenate(maxima)))
    return layer
