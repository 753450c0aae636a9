"""The normalised four-point direct linear transformation (DLT)."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_equivariant.geometry.matrices import adjugate, from_rows, unit_corner, widen


def homography_from_points(source: Any, target: Any) -> tf.Tensor:
    """Returns the homographies that take four points to four others.

    Args:
        source: (x, y) points [..., 4, 2], in any unit.
        target: Where they go, [..., 4, 2]. The leading dimensions broadcast.

    Returns:
        Matrices [..., 3, 3] whose last entry is 1. With three points in a line no homography
        exists: the matrix is then singular, and it and its gradient are finite.

    >>> square = [[0, 0], [1, 0], [1, 1], [0, 1]]
    >>> moved = homography_from_points(square, [[2, 0], [3, 0], [3, 1], [2, 1]])
    >>> round(float(moved[0, 2]), 4)
    2.0
    """
    source, source_type = widen(source, (4, 2), "source")
    target, target_type = widen(target, (4, 2), "target")
    source, target = source + tf.zeros_like(target), target + tf.zeros_like(source)
    source, from_source = _normalise(source)
    target, from_target = _normalise(target)

    p = tf.concat([source, tf.ones_like(source[..., :1])], -1)
    x, y, zero = target[..., :1], target[..., 1:], tf.zeros_like(p)
    system = tf.concat(
        [tf.concat([zero, -p, y * p], -1), tf.concat([p, zero, -x * p], -1)], axis=-2
    )
    # The paper says columns, but its system is for the matrix stacked by rows.
    normalised = tf.stack(tf.split(_null_vector(system), 3, axis=-1), -2)
    matrices = unit_corner(adjugate(from_target) @ normalised @ from_source)
    return tf.cast(matrices, tf.float64 if tf.float64 in (source_type, target_type) else tf.float32)


def _normalise(points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Centres points at a mean distance of √2; returns them and the matrix that does it."""
    # Four points fix the homography whatever the normalisation, so it needs no gradient.
    fixed = tf.stop_gradient(points)
    centre = tf.reduce_mean(fixed, -2, keepdims=True)
    radius = tf.reduce_mean(tf.norm(fixed - centre, axis=-1), -1)
    scale = math.sqrt(2) / tf.where(radius > 1e-12, radius, tf.ones_like(radius))
    x, y = tf.unstack(centre[..., 0, :], 2, axis=-1)
    matrix = from_rows([scale, 0, -scale * x], [0, scale, -scale * y], [0, 0, 1])
    return (points - centre) * scale[..., None, None], matrix


@tf.custom_gradient
def _null_vector(system: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Returns the unit h, [..., 9], with A h = 0, for A of shape [..., 8, 9]."""
    # Without full_matrices, the ninth column of V is missing.
    s, u, v = tf.linalg.svd(system, full_matrices=True)
    null = v[..., 8]

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        # dh = -A⁺ dA h. The damping keeps A⁺ finite when the points are degenerate.
        along = tf.linalg.matvec(v[..., :8], upstream, transpose_a=True)
        rows = tf.linalg.matvec(u, along * s / (tf.square(s) + 1e-12))
        return -rows[..., :, None] * null[..., None, :]

    return null, gradient
