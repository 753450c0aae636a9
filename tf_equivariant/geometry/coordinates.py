"""Points, and the two frames: pixels, and the unit frame in which an image spans [-1, 1]."""

from typing import Any

import tensorflow as tf

from tf_equivariant.geometry.matrices import away_from_zero, from_rows, unit_corner, widen

Size = Any  # (height, width), as integers or a tensor

# Clockwise on the screen, from the top left.
UNIT_CORNERS = ((-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0))


def transform_points(matrices: Any, points: Any) -> tf.Tensor:
    """Applies homographies [..., 3, 3] to (x, y) points [..., P, 2]; returns [..., P, 2]."""
    matrices, dtype = widen(matrices, (3, 3), "matrices")
    points, _ = widen(points, (2,), "points")
    homogeneous = tf.concat([points, tf.ones_like(points[..., :1])], -1)
    moved = tf.matmul(homogeneous, unit_corner(matrices), transpose_b=True)
    return tf.cast(moved[..., :2] / away_from_zero(moved[..., 2:], 1e-12), dtype)


def to_pixels(matrices: Any, source_size: Size, target_size: Size = None) -> tf.Tensor:
    """Rewrites unit-frame matrices [..., 3, 3] for images of the given (height, width).

    The target's size defaults to the source's. The result's last entry is 1.
    """
    target_size = source_size if target_size is None else target_size
    return _between(_pixels_from_unit(target_size), matrices, _unit_from_pixels(source_size))


def to_unit(matrices: Any, source_size: Size, target_size: Size = None) -> tf.Tensor:
    """Rewrites pixel matrices [..., 3, 3] in the unit frame: the inverse of `to_pixels`."""
    target_size = source_size if target_size is None else target_size
    return _between(_unit_from_pixels(target_size), matrices, _pixels_from_unit(source_size))


def corner_error(true: Any, predicted: Any, size: Size) -> tf.Tensor:
    """Returns the mean distance [...], in pixels, between two images of the source's corners.

    `true` and `predicted` are pixel matrices [..., 3, 3]; `size` is the source's (height, width).
    """
    corners = transform_points(_pixels_from_unit(size), UNIT_CORNERS)
    first, second = transform_points(true, corners), transform_points(predicted, corners)
    return tf.reduce_mean(tf.norm(first - tf.cast(second, first.dtype), axis=-1), -1)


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
    """Numbers stay numbers, which cost a graph no ops."""
    if any(map(tf.is_tensor, tf.nest.flatten(size))):
        return tf.unstack(tf.cast(size, tf.float64), 2)
    return map(float, size)
