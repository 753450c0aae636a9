"""Homographies as 3×3 matrices: applying them to points, changing their frame, and algebra.

There are two frames. In pixels, the centre of the top left pixel is (0, 0). In the unit frame, the
outer edges of an image are at ±1. The algebra stays finite on singular matrices, which an untrained
network predicts, and on which `tf.linalg.inv` raises an error.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

Size = Any  # (height, width), as integers or a tensor

# Clockwise on the screen, from the top left.
UNIT_CORNERS = ((-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0))


def transform_points(matrices: Any, points: Any) -> tf.Tensor:
    """Applies homographies [..., 3, 3] to (x, y) points [..., P, 2]; returns [..., P, 2].

    Example:
        >>> transform_points([[1, 0, 5], [0, 1, 0], [0, 0, 1]], [[1, 2]]).numpy().tolist()
        [[6.0, 2.0]]
    """
    matrices, dtype = widen(matrices, (3, 3), "matrices")
    points, _ = widen(points, (2,), "points")
    homogeneous = tf.concat([points, tf.ones_like(points[..., :1])], -1)
    moved = tf.matmul(homogeneous, unit_corner(matrices), transpose_b=True)
    return tf.cast(moved[..., :2] / away_from_zero(moved[..., 2:], 1e-12), dtype)


def to_pixels(matrices: Any, source_size: Size, target_size: Size = None) -> tf.Tensor:
    """Rewrites unit-frame matrices [..., 3, 3] for images of the given (height, width).

    The target's size defaults to the source's. The result's last entry is 1.

    Example:
        >>> half_a_width = [[1, 0, 1], [0, 1, 0], [0, 0, 1]]
        >>> float(to_pixels(half_a_width, (48, 64))[0, 2])
        32.0
    """
    target_size = source_size if target_size is None else target_size
    return _between(_pixels_from_unit(target_size), matrices, _unit_from_pixels(source_size))


def to_unit(matrices: Any, source_size: Size, target_size: Size = None) -> tf.Tensor:
    """Rewrites pixel matrices [..., 3, 3] in the unit frame: the inverse of `to_pixels`.

    Example:
        >>> float(to_unit([[1, 0, 32], [0, 1, 0], [0, 0, 1]], (48, 64))[0, 2])
        1.0
    """
    target_size = source_size if target_size is None else target_size
    return _between(_unit_from_pixels(target_size), matrices, _pixels_from_unit(source_size))


def corner_error(true: Any, predicted: Any, size: Size) -> tf.Tensor:
    """Returns the mean corner error [...] of an estimated homography, in the target's pixels.

    `true` and `predicted` are pixel matrices [..., 3, 3]; `size` is the source's (height, width).

    Example:
        >>> import numpy as np
        >>> float(corner_error(np.eye(3), [[1, 0, 3], [0, 1, 4], [0, 0, 1]], (48, 64)))
        5.0
    """
    corners = transform_points(_pixels_from_unit(size), UNIT_CORNERS)
    first, second = transform_points(true, corners), transform_points(predicted, corners)
    return tf.reduce_mean(tf.norm(first - tf.cast(second, first.dtype), axis=-1), -1)


def widen(values: Any, trailing: tuple[int, ...], name: str) -> tuple[tf.Tensor, tf.DType]:
    """Checks the last dimensions; returns `values` in float64, and the dtype for the result.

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
    """Returns det(M) M⁻¹, [..., 3, 3]. A homography has no scale, so this is its inverse."""
    a, b, c = tf.unstack(matrices, 3, axis=-2)
    return tf.stack([tf.linalg.cross(b, c), tf.linalg.cross(c, a), tf.linalg.cross(a, b)], -1)


def determinant(matrices: tf.Tensor) -> tf.Tensor:
    """Returns determinants [...]. Unlike `tf.linalg.det`, it needs no inverse for its gradient."""
    a, b, c = tf.unstack(matrices, 3, axis=-2)
    return tf.reduce_sum(a * tf.linalg.cross(b, c), -1)


def unit_norm(matrices: tf.Tensor) -> tf.Tensor:
    """Scales float64 [..., 3, 3] to a Frobenius norm of 1; zero stays zero."""
    squared = tf.reduce_sum(tf.square(matrices), [-2, -1], keepdims=True)
    return matrices * tf.math.rsqrt(tf.where(tf.equal(squared, 0), tf.ones_like(squared), squared))


def unit_corner(matrices: tf.Tensor) -> tf.Tensor:
    """Scales float64 [..., 3, 3] so that the last entry is 1. If it is 0, the result is finite."""
    matrices = unit_norm(matrices)
    return matrices / away_from_zero(matrices[..., 2:, 2:], 1e-12)


def away_from_zero(values: tf.Tensor, least: float) -> tf.Tensor:
    """Raises magnitudes to `least`, keeping signs; zero counts as positive."""
    magnitude = tf.maximum(tf.abs(values), tf.constant(least, values.dtype))
    return tf.where(values < 0, -magnitude, magnitude)


def _between(left: tf.Tensor, matrices: Any, right: tf.Tensor) -> tf.Tensor:
    matrices, dtype = widen(matrices, (3, 3), "matrices")
    return tf.cast(unit_corner(left @ matrices @ right), dtype)


def _pixels_from_unit(size: Size) -> tf.Tensor:
    height, width = _sides(size)
    return from_rows([width / 2, 0, (width - 1) / 2], [0, height / 2, (height - 1) / 2], [0, 0, 1])


def _unit_from_pixels(size: Size) -> tf.Tensor:
    height, width = _sides(size)
    return from_rows([2 / width, 0, 1 / width - 1], [0, 2 / height, 1 / height - 1], [0, 0, 1])


def _sides(size: Size) -> Any:
    """Returns (height, width) as floats, and as tensors only if need be: those add graph ops."""
    if any(map(tf.is_tensor, tf.nest.flatten(size))):
        return tf.unstack(tf.cast(size, tf.float64), 2)
    return map(float, size)
