"""Homography estimation for one pair of images, by hypothesis and verification. Call `register`.

The descriptors tolerate only moderate rotations and zooms, so larger ones are searched by view
simulation, as in ASIFT (Morel and Yu, 2009). Each hypothesis is scored by the inliers of a robust
homography fit, which is cheap. The best few are verified by guided matching and Lucas–Kanade
refinement, which is not.

This is written in TensorFlow ops, apart from the NumPy code in `registration`, because it must live
in the SavedModel for TF Serving to give the same matrix.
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
from tf_equivariant.recipes.aligner import ROTATION_STEP, ZOOM_STEP, AlignerSettings
from tf_equivariant.recipes.matching import Matcher

# Maps grey images [N, H, W, 1] to their descriptors.
Describe = Callable[[tf.Tensor], tf.Tensor]

MATCHER = Matcher(spacing=2, temperature=0.05)
DESCRIPTOR_SIZE = 48  # dimensions; trades distinctiveness against the time of matching
_STRIDE = 4  # pixels between descriptors

_TILTS = (2.0, 0.5)  # aspect ratios that simulate an oblique view of an unrotated image
_MAX_ZOOM_STEPS = 3  # each way; this bounds the time that a pair which does not match can take
_MAX_VIEW = 1.5  # patch sides; a larger image is shrunk to this for matching
_FIT_UNIT = 96  # pixels of a view; this scales the points to the ±1 that the robust fit expects
_INLIER_TOLERANCE = 2.0  # pixels of a view; the usual error of a correct match

_GUIDED_RADIUS = 24.0  # pixels of a view; the deviation of guided matching's prior on displacement
_MIN_GROWTH = 1.15  # guided matching is repeated only while the score grows by this factor
_ENOUGH_INLIERS = 0.35  # a fraction of the queries, at which guided matching stops
_MAX_GUIDED_ROUNDS = 4  # each costs a pass of the network over both images

# A score is the total weight of a hypothesis's inliers. One that reaches this is verified at once.
_PROMISING_SCORE = 24.0
# One that reaches only this is verified if it is among the best, once all have been scored.
_MIN_SCORE = 1.5
_UNAMBIGUOUS_SCORE = 60.0  # a pattern that merely repeats cannot score this much
_MAX_EARLY_TRIALS = 3  # verifications before all hypotheses are scored; the rest go to the best
_MAX_TRIALS = 5  # verifications in all; this bounds the time
_SURE_CONFIDENCE = 0.8  # the search stops at this confidence, given `_ENOUGH_COVERAGE`
_ENOUGH_COVERAGE = 0.55  # a fraction of the overlap; over a half, no other plane can be larger
_MIN_MERIT = 0.015  # below this nothing has matched, and the answer is the matrix of a resize


class Scores(NamedTuple):
    """The loop state while K hypotheses are scored."""

    count: tf.Tensor  # of the hypotheses that have been scored or skipped
    scores: tf.Tensor  # [K]
    matrices: tf.Tensor  # [K, 3, 3]
    fixed_maps: tf.Tensor  # the latest descriptors of the image that is not rotated


class Candidate(NamedTuple):
    """A verified hypothesis."""

    matrix: tf.Tensor
    confidence: tf.Tensor
    coverage: tf.Tensor  # the fraction of the overlap's texture that agrees with the matrix
    inlier_ratio: tf.Tensor  # the fraction of its descriptors that do

    @property
    def merit(self) -> tf.Tensor:
        """The rank: confidence and coverage lead, and the inlier ratio breaks near ties."""
        return self.confidence * (1 + self.coverage) + 0.05 * self.inlier_ratio


def register(
    describe: Describe, settings: AlignerSettings, source: tf.Tensor, target: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the pixel matrix [3, 3] between two uint8 images [H, W, C], and its confidence."""
    (first, from_source), (second, from_target) = working_copy(source), working_copy(target)
    sides = [mean_side(size_of(image)) for image in (source, target)]
    smaller = tf.minimum(*sides)
    side = tf.clip_by_value(smaller, settings.patch_size, _MAX_VIEW * settings.patch_size)
    hypotheses = list_hypotheses(settings, sides[0] / sides[1], smaller / side)
    blank = tf.reduce_any([tf.reduce_max(x) - tf.reduce_min(x) < 0.5 for x in (first, second)])
    trials = tf.where(blank, 0, _MAX_TRIALS)
    best = _search(describe, Pyramids([first, second]), side, hypotheses, trials)
    matrix = unit_corner(adjugate(from_target) @ best.matrix @ from_source)
    return tf.cast(matrix, tf.float32), tf.cast(best.confidence, tf.float32)


def list_hypotheses(
    settings: AlignerSettings, size_ratio: tf.Tensor, full_resolution: tf.Tensor
) -> tf.Tensor:
    """Returns rows of zoom, resolution, degrees and aspect ratio [K, 4], the most probable first.

    At a zoom of 1 the two views have equal areas. A resolution of 2 makes both twice as wide.
    `size_ratio` is the source's mean side over the target's. At `full_resolution`, the view of the
    smaller image has all of its pixels.
    """
    steps = math.ceil(settings.rotation_range / ROTATION_STEP - 0.5)
    angles = {ROTATION_STEP * k % 360 for k in range(-steps, steps + 1)}
    poses = [(angle, 1.0) for angle in sorted(angles, key=lambda angle: min(angle, 360 - angle))]
    poses[1:1] = [(0.0, aspect) for aspect in _TILTS]
    # Any search of zooms goes a step beyond its range, once nothing within that fits.
    steps = math.ceil(math.log(settings.zoom_range, ZOOM_STEP) - 0.5)
    steps = min(steps + (steps > 0), _MAX_ZOOM_STEPS)
    zooms = ZOOM_STEP ** np.array(sorted(range(-steps, steps + 1), key=abs))
    # One image may be a crop of the other, with pixels of the same size.
    crop = tf.clip_by_value(size_ratio, 1 / 8, 8)[None]
    crop = tf.boolean_mask(crop, tf.reduce_min(tf.abs(tf.math.log(crop / zooms)))[None] > 0.2)
    zooms = tf.concat([zooms[:1], crop, zooms[1:]], 0)
    rest = tf.tile(np.array([(1.0, *pose) for pose in poses]), [tf.size(zooms), 1])
    hypotheses = tf.concat([tf.repeat(zooms, len(poses))[:, None], rest], 1)
    # The last has a higher resolution, for a small overlap or a fine texture.
    finer = tf.stack([np.float64(1), tf.minimum(full_resolution, 2), np.float64(0), np.float64(1)])
    return tf.concat([hypotheses, tf.boolean_mask(finer[None], full_resolution[None] > 1.3)], 0)


def initial_scores(hypotheses: tf.Tensor) -> Scores:
    count, maps = tf.shape(hypotheses)[0], tf.zeros([1, 0, 0, DESCRIPTOR_SIZE])
    return Scores(tf.constant(0), tf.zeros([count]), tf.zeros([count, 3, 3], tf.float64), maps)


def score_next(
    describe: Describe, images: Pyramids, side: tf.Tensor, hypotheses: tf.Tensor, state: Scores
) -> Scores:
    """Scores one more hypothesis. At a zoom and a resolution of 1, the views have a mean `side`."""
    index = state.count
    zoom, resolution, degrees, aspect = tf.unstack(hypotheses[index], 4)
    # The image that shows less has the smaller view, so it is the cheaper one to rotate.
    moving, scale = tf.cast(zoom > 1, tf.int32), tf.sqrt(tf.maximum(zoom, 1 / zoom))
    fixed_view = whole_view(images.sizes[1 - moving], side * resolution * scale)
    fixed_maps = tf.cond(
        (index > 0) & tf.reduce_all(hypotheses[index - 1, :2] == hypotheses[index, :2]),
        lambda: state.fixed_maps,
        lambda: describe(images.sample(1 - moving, fixed_view, "reflect")),
    )
    view = whole_view(images.sizes[moving], side * resolution / scale, degrees, aspect)
    maps = describe(images.sample(moving, view, "reflect"))
    matrix, score = _match_views(maps, fixed_maps, view, fixed_view, images.sizes[moving])
    matrix = tf.where(zoom > 1, unit_corner(adjugate(matrix)), matrix)
    scores = tf.tensor_scatter_nd_update(state.scores, [[index]], [score])
    matrices = tf.tensor_scatter_nd_update(state.matrices, [[index]], [matrix])
    return Scores(index + 1, scores, matrices, fixed_maps)


def _search(
    describe: Describe, images: Pyramids, side: tf.Tensor, hypotheses: tf.Tensor, trials: tf.Tensor
) -> Candidate:
    """Alternates scoring and verifying until one answer is sure, or the `trials` are spent."""
    dimensions = (), (None,), (None, 3, 3), (1, None, None, DESCRIPTOR_SIZE)
    shapes = Scores(*map(tf.TensorShape, dimensions))
    finer_index = tf.math.count_nonzero(hypotheses[:, 1] == 1, dtype=tf.int32)

    def attempt(trial: tf.Tensor, best: Candidate, state: Scores) -> tuple[Any, ...]:
        enough = tf.where(trial < _MAX_EARLY_TRIALS, _PROMISING_SCORE, np.inf)
        (state,) = tf.while_loop(
            lambda x: (x.count < tf.shape(hypotheses)[0]) & (tf.reduce_max(x.scores) < enough),
            lambda x: (score_next(describe, images, side, hypotheses, x),),
            (state,),
            shape_invariants=(shapes,),
            parallel_iterations=1,
        )
        pick = tf.argmax(state.scores)
        score, matrix = state.scores[pick], state.matrices[pick]
        # With a sure answer in hand, only a promising hypothesis could improve on it.
        worthy = score >= tf.where(best.confidence < _SURE_CONFIDENCE, _MIN_SCORE, _PROMISING_SCORE)
        tried = tf.cond(worthy, lambda: _verify(describe, images, matrix, side), lambda: best)
        better = tried.merit > tf.maximum(best.merit, _MIN_MERIT)
        best = Candidate(*(tf.where(better, *pair) for pair in zip(tried, best, strict=True)))
        # If this is one plane of a 3D scene, only the higher resolution can find a larger one.
        skip = (tried.confidence >= _SURE_CONFIDENCE) & (score >= _UNAMBIGUOUS_SCORE)
        state = state._replace(
            count=tf.where(skip, tf.maximum(state.count, finer_index), state.count),
            scores=tf.tensor_scatter_nd_update(state.scores, [[pick]], [0.0]),
        )
        return tf.where(worthy, trial + 1, trials), best, state

    def unfinished(trial: tf.Tensor, best: Candidate, _: Scores) -> tf.Tensor:
        unsure = (best.confidence < _SURE_CONFIDENCE) | (best.coverage < _ENOUGH_COVERAGE)
        return (trial < trials) & unsure

    zero = tf.constant(0, tf.float64)
    fallback = Candidate(stretch(*tf.unstack(images.sizes, 2)), zero, zero, zero)
    start = 0, fallback, initial_scores(hypotheses)
    invariants = zero.shape, Candidate(*(x.shape for x in fallback)), shapes
    return tf.while_loop(unfinished, attempt, start, invariants)[1]


def _verify(describe: Describe, images: Pyramids, matrix: tf.Tensor, side: tf.Tensor) -> Candidate:
    """Improves a rough matrix by guided matching at a mean `side`, and then on the pixels."""

    def rematch(matrix: tf.Tensor, previous: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shared = overlap(matrix, images.sizes)
        # Sides are multiples of 32, since a new shape costs more than running the convolutions.
        view = shared.view(tf.clip_by_value(shared.finest, side / 2, side), 32)
        warped = View(view.matrix @ matrix, view.size)
        both = tf.concat(
            [images.sample(0, warped, "reflect"), images.sample(1, view, "reflect")], 0
        )
        first, second = tf.split(describe(both), 2)
        matrix, score = _match_views(first, second, warped, view, images.sizes[0], _GUIDED_RADIUS)
        ratio = score / tf.cast(tf.shape(MATCHER.queries(first))[0], tf.float32)
        return matrix, score, ratio, (score > _MIN_GROWTH * previous) & (ratio < _ENOUGH_INLIERS)

    start = matrix, 0.0, 0.0, True
    matrix, _, inlier_ratio, _ = tf.while_loop(
        lambda *state: state[-1], rematch, start, maximum_iterations=_MAX_GUIDED_ROUNDS
    )
    return Candidate(*polish(images, matrix, side), tf.cast(inlier_ratio, tf.float64))


def _match_views(
    first: tf.Tensor, second: tf.Tensor, view: View, other: View, size: tf.Tensor, radius: float = 0
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the matrix between two images, from descriptors of a view of each, and its score.

    `size` is the first image's. A `radius`, in pixels, says that the views are nearly aligned.
    """
    matches, probabilities = MATCHER.match(first, second, radius / _STRIDE)
    starts, ends = (_STRIDE * (x + 0.5) - 0.5 for x in (MATCHER.queries(first), matches[0]))
    _, inside = landing(adjugate(view.matrix), tf.cast(starts, tf.float64), size)
    weights = tf.where(inside, tf.sqrt(probabilities[0]), 0.0)
    frames = centring(view.size, _FIT_UNIT), centring(other.size, _FIT_UNIT)
    starts, ends = (
        (points + tf.cast(frame[:2, 2], tf.float32)) / _FIT_UNIT
        for points, frame in zip((starts, ends), frames, strict=True)
    )
    tolerance = _INLIER_TOLERANCE / _FIT_UNIT
    fit, inliers = fit_homographies(starts, ends[None], weights[None], tolerance)
    matrix = adjugate(frames[1] @ other.matrix) @ fit[0] @ frames[0] @ view.matrix
    return unit_corner(matrix), tf.reduce_sum(inliers * weights)
