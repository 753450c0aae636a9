"""The aligner's whole search for one pair, as a graph that the export holds.

Scoring a guess is cheap, and trying one on the pixels is not. Both are bounded in number.

The turns, zooms and slants at which a pair is compared, and how well each one matches.

Making the most of one rough matrix, and judging the result.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.lucas_kanade import polish, working_copy
from tf_equivariant.geometry.matrices import adjugate, unit_corner
from tf_equivariant.geometry.pyramids import (
    Pyramids,
    View,
    centring,
    landing,
    mean_side,
    overlap,
    size_of,
    stretch,
    whole_view,
)
from tf_equivariant.geometry.robust_fitting import fit_homographies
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


# How far from its place a match is sought, in pixels of the view.
_REACH = 24.0
# Matching is repeated while its score grows by this factor, until this share of queries agree.
_GROWING, _WELL_MATCHED, _MOST_MATCHINGS = 1.15, 0.35, 4


class Found(NamedTuple):
    matrix: tf.Tensor
    confidence: tf.Tensor
    share: tf.Tensor  # of the overlap's detail that agrees
    matched: tf.Tensor  # the share of its descriptors that do

    @property
    def merit(self) -> tf.Tensor:
        """Prefers the larger of two planes; and where the pixels say little, more matches."""
        return self.confidence * (1 + self.share) + 0.05 * self.matched


def try_matrix(describe: Describe, images: Pyramids, matrix: tf.Tensor, side: tf.Tensor) -> Found:
    """Matches again on the warped source, at a mean `side`, and refines from there to finer."""
    matrix, matched = _rematched(describe, images, matrix, side)
    return Found(*polish(images, matrix, side), matched)


def _rematched(
    describe: Describe, images: Pyramids, matrix: tf.Tensor, side: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a better matrix, and the share of the overlap's queries that agree with it."""

    def again(matrix: tf.Tensor, latest: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shared = overlap(matrix, images.sizes)
        # Few shapes, since each new one costs the convolutions more than running them does.
        view = shared.view(tf.clip_by_value(shared.finest, side / 2, side), 32)
        moved = View(view.matrix @ matrix, view.size)
        both = tf.concat([images.look(0, moved, "reflect"), images.look(1, view, "reflect")], 0)
        first, second = tf.split(describe(both), 2)
        matrix, score = match_views(first, second, moved, view, images.sizes[0], _REACH)
        share = score / tf.cast(tf.shape(MATCHER.places(first))[0], tf.float32)
        return matrix, score, share, (score > _GROWING * latest) & (share < _WELL_MATCHED)

    matrix, _, share, _ = tf.while_loop(
        lambda *state: state[-1],
        again,
        (matrix, 0.0, 0.0, True),
        maximum_iterations=_MOST_MATCHINGS,
    )
    return matrix, tf.cast(share, tf.float64)


# Matching sees a large image at this many patch sides.
_LARGEST_VIEW = 1.5
# With the first score, a guess is tried at once; with the second, if it is among the best when all
# are scored. The third is too high for a pattern that merely repeats.
_PROMISING, _POSSIBLE, _PLAIN = 24.0, 1.5, 60.0
# The most guesses that are tried at once, and in all.
_EARLY_TRIALS, _TRIALS = 3, 5
# The search stops at this confidence, if this share of the overlap agrees.
_SURE, _MOST = 0.8, 0.55
# Below this merit, the answer is a plain resize.
_LEAST_MERIT = 0.015


def register(
    describe: Describe, settings: AlignerSettings, source: tf.Tensor, target: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the pixel matrix [3, 3] between two uint8 images [H, W, C], and its confidence."""
    (first, from_source), (second, from_target) = working_copy(source), working_copy(target)
    sides = [mean_side(size_of(image)) for image in (source, target)]
    least = tf.minimum(*sides)
    side = tf.clip_by_value(least, settings.patch_size, _LARGEST_VIEW * settings.patch_size)
    guesses = list_guesses(settings, sides[0] / sides[1], least / side)
    blank = tf.reduce_any([tf.reduce_max(x) - tf.reduce_min(x) < 0.5 for x in (first, second)])
    found = _search(describe, Pyramids([first, second]), side, guesses, tf.where(blank, 0, _TRIALS))
    matrix = unit_corner(adjugate(from_target) @ found.matrix @ from_source)
    return tf.cast(matrix, tf.float32), tf.cast(found.confidence, tf.float32)


def _search(
    describe: Describe, images: Pyramids, side: tf.Tensor, guesses: tf.Tensor, trials: tf.Tensor
) -> Found:
    start, shapes = unscored(guesses)
    closer = tf.math.count_nonzero(guesses[:, 1] == 1, dtype=tf.int32)

    def attempt(trial: tf.Tensor, best: Found, scored: Scored) -> tuple[Any, ...]:
        enough = tf.where(trial < _EARLY_TRIALS, _PROMISING, np.inf)
        (scored,) = tf.while_loop(
            lambda x: (x.count < tf.shape(guesses)[0]) & (tf.reduce_max(x.scores) < enough),
            lambda x: (score_next(describe, images, side, guesses, x),),
            (scored,),
            shape_invariants=(shapes,),
            parallel_iterations=1,
        )
        pick = tf.argmax(scored.scores)
        score, matrix = scored.scores[pick], scored.matrices[pick]
        # With an answer in hand, only a promising guess could better it.
        worthy = score >= tf.where(best.confidence < _SURE, _POSSIBLE, _PROMISING)
        found = tf.cond(worthy, lambda: try_matrix(describe, images, matrix, side), lambda: best)
        better = found.merit > tf.maximum(best.merit, _LEAST_MERIT)
        best = Found(*(tf.where(better, *pair) for pair in zip(found, best, strict=True)))
        # This is one plane of a deep scene, and only the closer look can still find a larger.
        deep = (found.confidence >= _SURE) & (score >= _PLAIN)
        scored = scored._replace(
            count=tf.where(deep, tf.maximum(scored.count, closer), scored.count),
            scores=tf.tensor_scatter_nd_update(scored.scores, [[pick]], [0.0]),
        )
        return tf.where(worthy, trial + 1, trials), best, scored

    zero = tf.constant(0, tf.float64)
    resized = Found(stretch(*tf.unstack(images.sizes, 2)), zero, zero, zero)
    return tf.while_loop(
        lambda trial, best, _: (
            (trial < trials) & ((best.confidence < _SURE) | (best.share < _MOST))
        ),
        attempt,
        (0, resized, start),
        shape_invariants=(zero.shape, Found(*(x.shape for x in resized)), shapes),
    )[1]
