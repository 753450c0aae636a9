"""Refining a rough matrix from one scale to the finest, and judging the result."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_equivariant.geometry.refinement import Evidence, refine
from tf_equivariant.geometry.views import LEAST_SIDE, Pyramids, mean_side, overlap, size_of, stretch
from tf_equivariant.geometry.warping import grey, resize

# Larger images are shrunk to this mean side, which bounds the time and the memory.
_FINEST_SIDE = 1_024
# The most steps on each scale, and its side over that of the one before.
_STEPS, _FINER = (16, 10, 2, 1, 1), 2.2
# Below this correlation or confidence, a finer scale has nothing to add.
_LOST, _HOPELESS = 0.15, 0.01


class Polished(NamedTuple):
    matrix: tf.Tensor
    confidence: tf.Tensor
    share: tf.Tensor  # of the overlap's detail that agrees


def working_copy(image: tf.Tensor, least: int = LEAST_SIDE) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a grey [1, H, W, 1] with sides of `least` or more, and the matrix to it."""
    size = size_of(image)
    scale = tf.minimum(_FINEST_SIDE / mean_side(size), 1)
    smaller = tf.cast(tf.math.ceil(scale * tf.cast(size, tf.float64)), tf.int32)
    smaller = tf.maximum(smaller, least)
    copy = resize(image[None], smaller)
    # Three times as fast as `grey` itself.
    return tf.tensordot(copy, grey(tf.eye(image.shape[-1])), 1), stretch(size, smaller)


def polish(images: Pyramids, matrix: tf.Tensor, side: tf.Tensor) -> Polished:
    """Refines a float64 pixel matrix [3, 3], which is within a pixel or two at a mean `side`."""

    def finer(side: tf.Tensor, scale: tf.Tensor, found: Polished) -> tuple[Any, ...]:
        shared = overlap(found.matrix, images.sizes)
        last = 1.4 * side > shared.finest
        side = tf.where(last, shared.finest, side)
        refined, evidence = refine(images, found.matrix, shared, side, tf.gather(_STEPS, scale))
        confidence = tf.maximum(found.confidence, _confidence(evidence))
        lost = (evidence.correlation < _LOST) | (confidence < _HOPELESS)
        matrix = tf.where(lost & (scale > 0), found.matrix, refined)
        found = Polished(matrix, confidence, tf.maximum(found.share, evidence.share))
        return _FINER * side, tf.where(last | lost, len(_STEPS), scale + 1), found

    zero = tf.constant(0, tf.float64)
    start = side, 0, Polished(matrix, zero, zero)
    return tf.while_loop(lambda _, scale, __: scale < len(_STEPS), finer, start)[2]


def _confidence(evidence: Evidence) -> tf.Tensor:
    """Is over a half only if the slopes correlate, and hold all of the overlap in place."""
    # Noise weakens the correlation everywhere, while a false match is good only in places.
    needed = 0.55 - 0.05 * tf.clip_by_value(evidence.significance - 7, 0, 6)
    margins = (
        (evidence.correlation - needed) / 0.03,
        (evidence.significance - 3.3) / 0.25,
        (evidence.grip - 0.2) / 0.03,
        (0.008 - evidence.deviation) / 0.001,
    )
    return tf.reduce_prod(tf.sigmoid(tf.stack(margins)))
