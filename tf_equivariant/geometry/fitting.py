"""A homography from many matches, most of which may be wrong."""

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.homography import homography_from_points
from tf_equivariant.geometry.matrices import away_from_zero, determinant, unit_corner

# Each hypothesis's four matches, as shares of the ranking. Fixed, so that answers repeat.
_PICKS = np.random.RandomState(0).uniform(size=(192, 4)) ** 2
_REFITS = 3
# A map that changes areas by more than this is taken to have collapsed onto one repeated match.
_AREA_LIMIT = 10.0


def fit_homography(
    source: tf.Tensor, target: tf.Tensor, weights: tf.Tensor, tolerance: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Takes the best of many four-point DLTs (RANSAC), and refits it to the matches that agree.

    Args:
        source: Float64 points [P, 2], within about ±1.
        target: Their matches, at about the same scale.
        weights: How likely each match is, [P]; 0 leaves it out.
        tolerance: A right match's usual distance from its place, in the points' unit.

    Returns:
        The matrix [3, 3], and how well each match agrees with it, [P] in [0, 1].
    """
    points = tf.concat([source, tf.ones_like(source[:, :1])], 1)
    usable = tf.cast(weights > 0, tf.float64)

    def agreement(matrices: tf.Tensor) -> tf.Tensor:
        x, y, depth = tf.unstack(tf.matmul(matrices, points, transpose_b=True), 3, axis=-2)
        depth = away_from_zero(depth, 1e-9)
        squared = tf.square(x / depth - target[:, 0]) + tf.square(y / depth - target[:, 1])
        area = determinant(matrices)[..., None] / (depth * depth * depth)
        plausible = tf.cast((area > 1 / _AREA_LIMIT) & (area < _AREA_LIMIT), tf.float64)
        return usable * plausible * tf.square(tf.nn.relu(1 - squared / tf.square(3 * tolerance)))

    ranks = tf.cast(tf.reduce_sum(usable) * _PICKS, tf.int32)
    picks = tf.gather(tf.argsort(weights, direction="DESCENDING"), ranks)
    guesses = homography_from_points(tf.gather(source, picks), tf.gather(target, picks))
    matrix = guesses[tf.argmax(tf.linalg.matvec(agreement(guesses), weights))]

    zero = tf.zeros_like(points)
    rows = [[points, zero, -target[:, :1] * points], [zero, points, -target[:, 1:] * points]]
    system = tf.concat([tf.concat(row, 1) for row in rows], 0)
    for _ in range(_REFITS):
        trust = tf.tile(agreement(matrix) * weights, [2])[:, None]
        _, vectors = tf.linalg.eigh(tf.matmul(system, trust * system, transpose_a=True))
        matrix = unit_corner(tf.reshape(vectors[:, 0], [3, 3]))
    return matrix, agreement(matrix)
