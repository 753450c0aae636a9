"""The Euclidean distances between homographies that the geodesic loss is compared with."""

import tensorflow as tf

from tf_equivariant.geometry.coordinates import UNIT_CORNERS, transform_points
from tf_equivariant.geometry.matrices import adjugate, unit_corner


def inverse_coefficients(matrices: tf.Tensor) -> tf.Tensor:
    """Returns the eight free entries, float64 [N, 8], of the inverses of matrices [N, 3, 3]."""
    return tf.reshape(unit_corner(adjugate(tf.cast(matrices, tf.float64))), [-1, 9])[:, :8]


def matrix_loss(true: tf.Tensor, predicted: tf.Tensor, deviations: tf.Tensor) -> tf.Tensor:
    """AETv1's loss [N]: the mean squared error of `inverse_coefficients`, in `deviations` [8]."""
    errors = (inverse_coefficients(predicted) - inverse_coefficients(true)) / deviations
    return tf.reduce_mean(tf.square(errors), -1)


def corner_loss(true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    """Returns the mean squared distance [N] between the corners' places, in the unit frame."""
    first, second = (
        transform_points(tf.cast(each, tf.float64), UNIT_CORNERS) for each in (true, predicted)
    )
    return tf.reduce_mean(tf.reduce_sum(tf.square(first - second), -1), -1)
