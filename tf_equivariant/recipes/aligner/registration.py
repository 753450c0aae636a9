"""The aligner's whole search for one pair, as a graph that the export holds."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import warp
from tf_equivariant.geometry.fitting import fit_homography
from tf_equivariant.geometry.matrices import adjugate, unit_corner
from tf_equivariant.geometry.refinement import Evidence, refine
from tf_equivariant.geometry.views import (
    View,
    centring,
    mean_side,
    shrink_for,
    size_of,
    stretch,
    whole_view,
)
from tf_equivariant.geometry.warping import grey, resize
from tf_equivariant.recipes.aligner import matching
from tf_equivariant.recipes.aligner.patch_pairs import TURN_STEP, ZOOM_STEP
from tf_equivariant.recipes.aligner.recipe import AlignerSettings

Describe = Callable[[tf.Tensor], tf.Tensor]

# Larger images are shrunk to this mean side, which bounds the time and the memory.
_FINEST_SIDE = 1_024
# Matching sees a large image at this many patch sides.
_LARGEST_VIEW = 1.5
_TOLERANCE = 2.0  # of a match, in pixels of a view
_LEAST_MATCHES = 8.0
# The search stops at the first confidence. Below the second, the answer is a plain resize.
_SURE, _HOPELESS = 0.8, 0.01


def register(
    describe: Describe, settings: AlignerSettings, source: tf.Tensor, target: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the pixel matrix [3, 3] between two uint8 images [H, W, C], and its confidence."""
    (first, from_source), (second, from_target) = _working_copy(source), _working_copy(target)
    sides = [mean_side(size_of(image)) for image in (source, target)]
    side = tf.minimum(*sides)
    side = tf.clip_by_value(side, settings.patch_size, _LARGEST_VIEW * settings.patch_size)
    guesses = _guesses(settings, sides[0] / sides[1])

    def attempt(index: tf.Tensor, best: tf.Tensor, highest: tf.Tensor) -> tuple[tf.Tensor, ...]:
        degrees, zoom = tf.unstack(guesses[index], 2)
        matrix, confidence = _from_guess(describe, first, second, side, degrees, zoom)
        return (
            index + 1,
            tf.where(confidence > tf.maximum(highest, _HOPELESS), matrix, best),
            tf.maximum(confidence, highest),
        )

    _, matrix, confidence = tf.while_loop(
        lambda index, _, highest: (index < tf.shape(guesses)[0]) & (highest < _SURE),
        attempt,
        (0, stretch(size_of(first), size_of(second)), tf.constant(0, tf.float64)),
    )
    matrix = tf.cond(confidence > 0.1, lambda: _finish(first, second, matrix, side), lambda: matrix)
    matrix = unit_corner(adjugate(from_target) @ matrix @ from_source)
    return tf.cast(matrix, tf.float32), tf.cast(confidence, tf.float32)


def _working_copy(image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns it grey and not too large, [1, h, w, 1], and the matrix to that from the original."""
    size = size_of(image)
    scale = tf.minimum(_FINEST_SIDE / mean_side(size), 1)
    smaller = tf.cast(tf.math.ceil(scale * tf.cast(size, tf.float64)), tf.int32)
    copy = resize(image[None], smaller)
    return grey(copy), stretch(size, smaller)


def _guesses(settings: AlignerSettings, size_ratio: tf.Tensor) -> tf.Tensor:
    """Returns turns and zooms [K, 2], the likeliest first. At a zoom of 1, areas are made equal."""
    steps = math.ceil(settings.rotation_range / TURN_STEP - 0.5)
    turns = sorted({TURN_STEP * k % 360 for k in range(-steps, steps + 1)}, key=lambda t: t % 90)
    steps = math.ceil(math.log(settings.zoom_range, ZOOM_STEP) - 0.5)
    zooms = ZOOM_STEP ** np.array(sorted(range(-steps, steps + 1), key=abs))
    # One image may be a cut from the other, with pixels of the same size.
    cut = tf.clip_by_value(size_ratio, 1 / 8, 8)[None]
    cut = tf.boolean_mask(cut, tf.reduce_min(tf.abs(tf.math.log(cut / zooms)))[None] > 0.2)
    grid = tf.meshgrid(np.array(turns), tf.concat([zooms[:1], cut, zooms[1:]], 0), indexing="ij")
    return tf.reshape(tf.stack(grid, -1), [-1, 2])


def _from_guess(
    describe: Describe,
    source: tf.Tensor,
    target: tf.Tensor,
    side: tf.Tensor,
    degrees: tf.Tensor,
    zoom: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Matches, matches again on the warped source, and refines; returns a matrix and confidence."""
    view = whole_view(size_of(target), side / tf.sqrt(zoom), multiple=8)
    small, cut = shrink_for(target, view)
    described = describe(warp(small, cut, view.size, "reflect"))

    def match(seen: View) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the matrix between the images, and how many matches agree with it."""
        small, cut = shrink_for(source, seen)
        maps = describe(warp(small, cut, seen.size, "reflect"))
        inside = tf.nn.avg_pool2d(warp(tf.ones_like(small), cut, seen.size), 4, 4, "VALID")
        inside = tf.cast(matching.queries(inside)[0, :, 0] > 0.9, tf.float64)
        found, chances = (tf.cast(x[0], tf.float64) for x in matching.best_matches(maps, described))
        # Both in the same unit, so that a change of area between them means one between the views.
        centred = centring(view.size)
        starts, ends = (
            (matching.STRIDE * (places + 0.5) - 0.5 + centred[:2, 2]) / centred[2, 2]
            for places in (tf.cast(matching.query_places(maps), tf.float64), found)
        )
        fit, agreed = fit_homography(starts, ends, inside * chances, _TOLERANCE / centred[2, 2])
        matrix = unit_corner(adjugate(centred @ view.matrix) @ fit @ centred @ seen.matrix)
        return matrix, tf.reduce_sum(agreed)

    def improve() -> tuple[tf.Tensor, tf.Tensor]:
        again, count = match(View(view.matrix @ rough, view.size))

        def polish() -> tuple[tf.Tensor, tf.Tensor]:
            halved, _ = refine(source, target, again, whole_view(size_of(target), side / 2))
            matrix, evidence = refine(source, target, halved, whole_view(size_of(target), side))
            return matrix, _confidence(evidence)

        return tf.cond(count >= _LEAST_MATCHES, polish, lambda: (again, nothing))

    rough, count = match(whole_view(size_of(source), side * tf.sqrt(zoom), degrees, multiple=8))
    nothing = tf.constant(0, tf.float64)
    return tf.cond(count >= _LEAST_MATCHES, improve, lambda: (rough, nothing))


def _confidence(evidence: Evidence) -> tf.Tensor:
    """Is over a half only if the slopes correlate, and hold the overlap's corners in place."""
    correlated = tf.sigmoid((evidence.correlation - 0.3) / 0.05)
    return correlated / (1 + tf.square(evidence.deviation / 0.8))


def _finish(source: tf.Tensor, target: tf.Tensor, matrix: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    """Refines at ever finer views, up to the target's own pixels."""
    size = size_of(target)

    def finer(side: tf.Tensor, matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        side = tf.where(3 * side > mean_side(size), mean_side(size), 2 * side)
        refined, evidence = refine(source, target, matrix, whole_view(size, side))
        # Blurred or noisy images may have nothing more to say at this scale.
        return side, tf.where(evidence.correlation > 0.1, refined, matrix)

    return tf.while_loop(lambda side, _: side < mean_side(size), finer, (side, matrix))[1]
