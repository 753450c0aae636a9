"""Losses between homographies: AETv2's geodesic loss, and the Euclidean ones that it replaces.

The geodesic distance on the Lie group of homographies has no closed form, so `geodesic_loss`
approximates it by projecting onto the subgroup of scaled rotations, SR(3). `matrix_loss` is
AETv1's (Zhang et al., 2019), and `corner_loss` is the four-point loss of DeTone et al. (2016).
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_equivariant.geometry.matrices import (
    UNIT_CORNERS,
    adjugate,
    away_from_zero,
    determinant,
    transform_points,
    unit_corner,
    unit_norm,
    widen,
)

# At a Frobenius norm of 1. This caps the loss near 1e8 at its poles, where det → 0.
_LEAST_DETERMINANT = 1e-12


def project_to_sr3(matrices: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the scaled rotation αP nearest to each matrix [..., 3, 3]: AETv2's equation (6).

    This is the orthogonal Procrustes problem, solved by an SVD.

    Returns:
        α [...] and P [..., 3, 3]. Their gradients stay correct where singular values are equal.

    Example:
        >>> scale, rotation = project_to_sr3([[2, 0, 0], [0, 2, 0], [0, 0, 2]])
        >>> float(scale)
        2.0
    """
    matrices, dtype = widen(matrices, (3, 3), "matrices")
    rotations = _nearest_rotation(matrices)
    scales = tf.reduce_sum(rotations * matrices, [-2, -1]) / 3
    return tf.cast(scales, dtype), tf.cast(rotations, dtype)


def geodesic_loss(true: Any, predicted: Any, residual_weight: float = 1.0) -> tf.Tensor:
    """Returns 3 (log α)² + 2 θ² + λ ‖M − αP‖², where M = T⁻¹T̂ at determinant +1.

    αP is M's projection onto SR(3), and θ is P's angle in radians.

    Args:
        true: T, [..., 3, 3], at any scale and of either sign. Give it in the unit frame
            (`to_unit`): in pixels, translations outweigh all else.
        predicted: T̂, likewise. The leading dimensions broadcast.
        residual_weight: λ.

    Returns:
        Losses [...]. They and their gradients are finite for singular matrices too.

    Example:
        >>> import numpy as np
        >>> quarter_turn = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
        >>> float(geodesic_loss(np.eye(3), quarter_turn))  # 2 (π/2)²
        4.9348
    """
    true, _ = widen(true, (3, 3), "true")
    predicted, dtype = widen(predicted, (3, 3), "predicted")
    relative = unit_norm(adjugate(unit_norm(true)) @ unit_norm(predicted))
    volume = away_from_zero(determinant(relative), _LEAST_DETERMINANT)[..., None, None]
    relative *= tf.sign(volume) * tf.abs(volume) ** (-1 / 3)

    scale, rotation = project_to_sr3(relative)
    residual = tf.reduce_sum(tf.square(relative - scale[..., None, None] * rotation), [-2, -1])
    log_scale = tf.math.log(away_from_zero(scale, 1e-12))
    loss = 3 * tf.square(log_scale) + 2 * _squared_angle(rotation) + residual_weight * residual
    return tf.cast(loss, dtype)


def inverse_coefficients(matrices: tf.Tensor) -> tf.Tensor:
    """Returns the eight free entries, float64 [N, 8], of the inverses of matrices [N, 3, 3]."""
    return tf.reshape(unit_corner(adjugate(tf.cast(matrices, tf.float64))), [-1, 9])[:, :8]


def matrix_loss(true: tf.Tensor, predicted: tf.Tensor, deviations: tf.Tensor) -> tf.Tensor:
    """Returns AETv1's loss [N]: the MSE of `inverse_coefficients`, in units of `deviations` [8]."""
    errors = (inverse_coefficients(predicted) - inverse_coefficients(true)) / deviations
    return tf.reduce_mean(tf.square(errors), -1)


def corner_loss(true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    """Returns the mean squared distance [N] between the transformed corners, in the unit frame."""
    first, second = (
        transform_points(tf.cast(each, tf.float64), UNIT_CORNERS) for each in (true, predicted)
    )
    return tf.reduce_mean(tf.reduce_sum(tf.square(first - second), -1), -1)


@tf.custom_gradient
def _nearest_rotation(matrices: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    s, u, v = tf.linalg.svd(matrices)
    one = tf.ones_like(s[..., 0])
    signs = tf.stack([one, one, tf.sign(determinant(u) * determinant(v))], -1)
    s, u = s * signs, u * signs[..., None, :]

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        # Autodiff through U and V divides by σᵢ² − σⱼ². Their product needs only σᵢ + σⱼ.
        inner = tf.matmul(u, upstream, transpose_a=True) @ v
        sums = away_from_zero(s[..., :, None] + s[..., None, :], 1e-9)
        skew = (inner - tf.linalg.matrix_transpose(inner)) / sums
        return tf.matmul(u @ skew, v, transpose_b=True)

    return tf.matmul(u, v, transpose_b=True), gradient


def _squared_angle(rotations: tf.Tensor) -> tf.Tensor:
    """Returns θ² through atan2: the derivative of arccos is infinite at 0° and at 180°."""
    cosine = (tf.linalg.trace(rotations) - 1) / 2
    skew = rotations - tf.linalg.matrix_transpose(rotations)
    sine_squared = tf.reduce_sum(tf.square(skew), [-2, -1]) / 8
    angle = tf.atan2(tf.sqrt(away_from_zero(sine_squared, 1e-30)), cosine)
    return tf.where((sine_squared < 1e-12) & (cosine > 0), sine_squared, tf.square(angle))
