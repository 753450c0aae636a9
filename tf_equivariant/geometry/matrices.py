"""Algebra on 3×3 matrices that never raises on a singular one."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def widen(values: Any, trailing: tuple[int, ...], name: str) -> tuple[tf.Tensor, tf.DType]:
    """Checks the last dimensions; returns `values` in float64, and the type to answer in.

    These tensors are tiny, so float64 is free. It keeps gradients accurate beside the identity,
    and keeps GPUs from multiplying them in TensorFloat-32.
    """
    values = tf.convert_to_tensor(values)
    if not values.shape[-len(trailing) :].is_compatible_with(trailing):
        expected = ", ".join(map(str, trailing))
        raise ValueError(f"{name} must have shape [..., {expected}]; received {values.shape}")
    return tf.cast(values, tf.float64), tf.float64 if values.dtype == tf.float64 else tf.float32


def from_rows(*rows: Sequence[Any]) -> tf.Tensor:
    """Builds [..., 3, 3] from entries that are numbers or tensors of one shape [...]."""
    tensors = [entry for row in rows for entry in row if tf.is_tensor(entry)]
    if not tensors:
        return tf.constant(rows, tf.float64)
    zero = tf.zeros_like(tensors[0])
    return tf.stack([tf.stack([zero + entry for entry in row], -1) for row in rows], -2)


def adjugate(matrices: tf.Tensor) -> tf.Tensor:
    """Returns det(M) M⁻¹, [..., 3, 3]: the inverse, as a homography."""
    a, b, c = tf.unstack(matrices, 3, axis=-2)
    return tf.stack([tf.linalg.cross(b, c), tf.linalg.cross(c, a), tf.linalg.cross(a, b)], -1)


def determinant(matrices: tf.Tensor) -> tf.Tensor:
    """Returns [...]. Unlike that of `tf.linalg.det`, its gradient inverts nothing."""
    a, b, c = tf.unstack(matrices, 3, axis=-2)
    return tf.reduce_sum(a * tf.linalg.cross(b, c), -1)


def unit_norm(matrices: tf.Tensor) -> tf.Tensor:
    """Scales float64 [..., 3, 3] to a Frobenius norm of 1; zero stays zero."""
    squared = tf.reduce_sum(tf.square(matrices), [-2, -1], keepdims=True)
    return matrices * tf.math.rsqrt(tf.where(tf.equal(squared, 0), tf.ones_like(squared), squared))


def unit_corner(matrices: tf.Tensor) -> tf.Tensor:
    """Scales float64 [..., 3, 3] so that the last entry is 1, or close to that if it is 0."""
    matrices = unit_norm(matrices)
    return matrices / away_from_zero(matrices[..., 2:, 2:], 1e-12)


def away_from_zero(values: tf.Tensor, least: float) -> tf.Tensor:
    """Raises magnitudes to `least`, keeping signs; zero counts as positive."""
    magnitude = tf.maximum(tf.abs(values), tf.constant(least, values.dtype))
    return tf.where(values < 0, -magnitude, magnitude)
