"""The turns, zooms and slants at which a pair is compared, and how well each one matches."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.fitting import fit_homographies
from tf_equivariant.geometry.matrices import adjugate, unit_corner
from tf_equivariant.geometry.views import Pyramids, View, centring, landing, whole_view
from tf_equivariant.recipes.aligner.patch_pairs import TURN_STEP, ZOOM_STEP
from tf_equivariant.recipes.aligner.recipe import AlignerSettings
from tf_equivariant.recipes.matching import Matcher

# From grey images [N, H, W, 1] to their descriptors.
Describe = Callable[[tf.Tensor], tf.Tensor]

MATCHER, WIDTH = Matcher(spacing=2, temperature=0.05), 48
# The aspects by which an unturned image is widened, as if it had been seen from the side.
_SLANTS = (2.0, 0.5)
_MOST_ZOOM_STEPS = 3
_STRIDE = 4  # pixels in a descriptor's side
# In pixels of a view: the unit of the points that are fitted, and a match's usual error.
_UNIT, _TOLERANCE = 96, 2.0


class Scored(NamedTuple):
    """How far the scoring of K guesses has come."""

    count: tf.Tensor  # of the guesses that are done with
    scores: tf.Tensor  # [K]: the weight of the matches that agree with each one's matrix
    matrices: tf.Tensor  # [K, 3, 3]
    maps: tf.Tensor  # the latest descriptors of the image that was not turned


def list_guesses(settings: AlignerSettings, size_ratio: tf.Tensor, detail: tf.Tensor) -> tf.Tensor:
    """Returns zooms, details, turns and aspects [K, 4], the likeliest first.

    At a zoom of 1 the two views have equal areas. A detail of 2 makes both twice as wide.

    Args:
        settings: The ranges.
        size_ratio: The source's mean side, over the target's.
        detail: That at which the smaller image's view would have all of its pixels.
    """
    steps = math.ceil(settings.rotation_range / TURN_STEP - 0.5)
    turns = {TURN_STEP * k % 360 for k in range(-steps, steps + 1)}
    poses = [(turn, 1.0) for turn in sorted(turns, key=lambda turn: min(turn, 360 - turn))]
    poses[1:1] = [(0.0, aspect) for aspect in _SLANTS]
    # Any search of zooms goes a step beyond its range, once nothing within that fits.
    steps = math.ceil(math.log(settings.zoom_range, ZOOM_STEP) - 0.5)
    steps = min(steps + (steps > 0), _MOST_ZOOM_STEPS)
    zooms = ZOOM_STEP ** np.array(sorted(range(-steps, steps + 1), key=abs))
    # One image may be a cut from the other, with pixels of the same size.
    cut = tf.clip_by_value(size_ratio, 1 / 8, 8)[None]
    cut = tf.boolean_mask(cut, tf.reduce_min(tf.abs(tf.math.log(cut / zooms)))[None] > 0.2)
    zooms = tf.concat([zooms[:1], cut, zooms[1:]], 0)
    rest = tf.tile(np.array([(1.0, *pose) for pose in poses]), [tf.size(zooms), 1])
    guesses = tf.concat([tf.repeat(zooms, len(poses))[:, None], rest], 1)
    # Last, a closer look, for a small overlap or a fine texture.
    closer = tf.stack([np.float64(1), tf.minimum(detail, 2), np.float64(0), np.float64(1)])[None]
    return tf.concat([guesses, tf.boolean_mask(closer, detail[None] > 1.3)], 0)


def unscored(guesses: tf.Tensor) -> tuple[Scored, Scored]:
    """Returns the state before the first guess, and its shapes throughout a loop."""
    count, maps = tf.shape(guesses)[0], tf.zeros([1, 0, 0, WIDTH])
    state = Scored(tf.constant(0), tf.zeros([count]), tf.zeros([count, 3, 3], tf.float64), maps)
    shapes = (), (None,), (None, 3, 3), (1, None, None, WIDTH)
    return state, Scored(*map(tf.TensorShape, shapes))


def score_next(
    describe: Describe, images: Pyramids, side: tf.Tensor, guesses: tf.Tensor, state: Scored
) -> Scored:
    """Scores one more guess. At a zoom and a detail of 1, the views have a mean `side`."""
    index = state.count
    zoom, detail, degrees, aspect = tf.unstack(guesses[index], 4)
    # The image that shows less has the smaller view, so it is the cheaper one to turn.
    turned, spread = tf.cast(zoom > 1, tf.int32), tf.sqrt(tf.maximum(zoom, 1 / zoom))
    still = whole_view(images.sizes[1 - turned], side * detail * spread)
    maps = tf.cond(
        (index > 0) & tf.reduce_all(guesses[index - 1, :2] == guesses[index, :2]),
        lambda: state.maps,
        lambda: describe(images.look(1 - turned, still, "reflect")),
    )
    view = whole_view(images.sizes[turned], side * detail / spread, degrees, aspect)
    seen = describe(images.look(turned, view, "reflect"))
    matrix, score = match_views(seen, maps, view, still, images.sizes[turned])
    matrix = tf.where(zoom > 1, unit_corner(adjugate(matrix)), matrix)
    scores = tf.tensor_scatter_nd_update(state.scores, [[index]], [score])
    matrices = tf.tensor_scatter_nd_update(state.matrices, [[index]], [matrix])
    return Scored(index + 1, scores, matrices, maps)


def match_views(
    first: tf.Tensor, second: tf.Tensor, view: View, other: View, size: tf.Tensor, reach: float = 0
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the matrix between two images, from descriptors of a view of each, and its score.

    `size` is the first image's. With a `reach` in pixels, the views are taken to be near alike.
    """
    ends, chances = MATCHER.best(first, second, reach / _STRIDE)
    cells = MATCHER.places(first), ends[0]
    starts, ends = (_STRIDE * (each + 0.5) - 0.5 for each in cells)
    _, inside = landing(adjugate(view.matrix), tf.cast(starts, tf.float64), size)
    weights = tf.where(inside, tf.sqrt(chances[0]), 0.0)
    frames = centring(view.size, _UNIT), centring(other.size, _UNIT)
    starts, ends = (
        (places + tf.cast(frame[:2, 2], tf.float32)) / _UNIT
        for places, frame in zip((starts, ends), frames, strict=True)
    )
    fit, agreed = fit_homographies(starts, ends[None], weights[None], _TOLERANCE / _UNIT)
    matrix = adjugate(frames[1] @ other.matrix) @ fit[0] @ frames[0] @ view.matrix
    return unit_corner(matrix), tf.reduce_sum(agreed * weights)
