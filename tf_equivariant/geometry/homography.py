"""Making homographies: from four point correspondences, from affine parameters, or at random.

`homography_from_points` is the normalised direct linear transformation (DLT; Hartley and
Zisserman, 2004), made differentiable. `affine_matrices` is the AEAE paper's five-parameter
transformation. `sample_homographies` draws the transformations that AET learns to decode, and
`draw_crops` draws random resized crops. Those two answer in the unit frame.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry.geodesic import inverse_coefficients
from tf_equivariant.geometry.matrices import (
    UNIT_CORNERS,
    Size,
    adjugate,
    from_rows,
    unit_corner,
    widen,
)

# The parameters of `affine_matrices`, and the values with which they change nothing.
PARAMETER_NAMES = ("rotation", "translation_x", "translation_y", "scale", "shear")
IDENTITY = (0.0, 0.0, 0.0, 1.0, 0.0)
# AEAE's equation (10): the change in each parameter that moves its unit of the code by 1.
CODE_UNITS = (100.0, 10.0, 10.0, 1.0, 100.0)


def homography_from_points(source: Any, target: Any) -> tf.Tensor:
    """Returns the homographies that take four points to four others, by the normalised DLT.

    Args:
        source: (x, y) points [..., 4, 2], in any unit.
        target: Where they go, [..., 4, 2]. The leading dimensions broadcast.

    Returns:
        Matrices [..., 3, 3] whose last entry is 1. If three points are collinear no homography
        exists: the matrix is then singular, but it and its gradient are finite.

    Example:
        >>> square = [[0, 0], [1, 0], [1, 1], [0, 1]]
        >>> matrix = homography_from_points(square, [[2, 0], [3, 0], [3, 1], [2, 1]])
        >>> round(float(matrix[0, 2]), 4)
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


def affine_matrices(parameters: Any, size: Size) -> tf.Tensor:
    """Returns pixel matrices [..., 3, 3]: shear, scale and rotate about the centre, then shift.

    Args:
        parameters: [..., 5]: rotation in degrees, anticlockwise; pixels rightward; pixels
            downward; scale factor; and shear in degrees, which leans the top to the right.
        size: The image's (height, width).

    Example:
        >>> affine_matrices([0, 3, 5, 1, 0], (28, 28))[:2, 2].numpy().tolist()
        [3.0, 5.0]
    """
    parameters, dtype = widen(parameters, (5,), "parameters")
    rotation, right, down, scale, shear = tf.unstack(parameters, 5, axis=-1)
    cosine = scale * tf.cos(rotation * (math.pi / 180))
    sine = scale * tf.sin(rotation * (math.pi / 180))
    lean = tf.tan(shear * (math.pi / 180))
    a, b, c, d = cosine, sine - cosine * lean, -sine, cosine + sine * lean
    y, x = tf.unstack((tf.cast(size, tf.float64) - 1) / 2, 2)
    rows = [a, b, x + right - a * x - b * y], [c, d, y + down - c * x - d * y], [0, 0, 1]
    return tf.cast(from_rows(*rows), dtype)


def sample_homographies(
    count: int, seed: int = 0, scale_range: float = 0.2, corner_shift: float = 0.125
) -> tf.Tensor:
    """Returns float32 [count, 3, 3] in the unit frame, drawn as the AET papers draw them.

    The image's corners are scaled by 1 ± `scale_range` and rotated by a multiple of 90°, and then
    each coordinate is shifted by up to `corner_shift` of a side. Apply `to_pixels` before `warp`.

    Example:
        >>> sample_homographies(8, seed=1).shape
        TensorShape([8, 3, 3])
    """
    return draw_homographies(Draws(count, seed), scale_range, corner_shift)[0]


def draw_homographies(
    draws: Draws, scale_range: float, corner_shift: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the matrices [N, 3, 3] of `sample_homographies`, and their rotations [N] in 90°s."""
    if scale_range < 0 or corner_shift < 0 or 4 * corner_shift >= 1 - scale_range:
        raise ValueError(
            "scale_range and corner_shift must not be negative, and corners stay convex only if "
            f"4 * corner_shift < 1 - scale_range; received {scale_range} and {corner_shift}"
        )
    turns = tf.cast(draws.uniform(high=4.0), tf.int32)
    scales = draws.uniform(1, 1, low=1 - scale_range, high=1 + scale_range)
    shifts = draws.uniform(4, 2, low=-2 * corner_shift, high=2 * corner_shift)
    return homography_from_points(UNIT_CORNERS, scales * turned_corners(turns) + shifts), turns


@functools.cache
def coefficient_deviations(scale_range: float, corner_shift: float) -> np.ndarray:
    """Returns the standard deviations [8] of the sampled homographies' `inverse_coefficients`."""
    # NumPy's legacy generator gives the same numbers on every device, replica and version.
    unit = np.random.RandomState(0).uniform(-1, 1, (2_000, 9, 1))
    with tf.init_scope():
        corners = turned_corners(tf.range(len(unit)) % 4).numpy() * (1 + scale_range * unit[:, :1])
        corners += 2 * corner_shift * unit[:, 1:].reshape(-1, 4, 2)
        coefficients = inverse_coefficients(homography_from_points(UNIT_CORNERS, corners)).numpy()
    # Without corner shifts four coefficients are constant, and the loss would divide by 0.
    return np.maximum(coefficients.std(0), 0.01)


def turned_corners(turns: tf.Tensor) -> tf.Tensor:
    """Returns the unit corners [N, 4, 2] after a clockwise rotation by `turns` [N] × 90°."""
    return tf.gather(tf.constant(UNIT_CORNERS), (tf.range(4) + turns[:, None]) % 4)


def draw_crops(
    draws: Draws, size: tuple[int, int], areas: tuple[float, float], shift: float, flip: bool
) -> tf.Tensor:
    """Returns matrices [N, 3, 3] of random resized crops: each takes a window to the whole frame.

    Args:
        draws: The source of random numbers.
        size: The image's (height, width).
        areas: The smallest and the largest fraction of the image that a window covers. If the
            smallest is below 1, the aspect ratio also changes, by up to 4:3.
        shift: The window then moves by whole pixels, up to this fraction of a side, as it does in
            a crop from a padded image.
        flip: Whether half of the windows are mirrored.
    """
    side = tf.sqrt(draws.uniform(1, low=areas[0], high=areas[1]))
    stretch = math.log(4 / 3) / 2 if areas[0] < 1 else 0.0
    aspect = tf.exp(draws.uniform(1, low=-stretch, high=stretch) * [1.0, -1.0])
    half = tf.minimum(side * aspect, 1.0)
    centre = (1 - half) * draws.uniform(2, low=-1.0)

    sides = tf.constant(size[::-1], tf.float32)
    max_shift = tf.round(shift * sides)
    centre += tf.floor(draws.uniform(2, low=-max_shift, high=max_shift + 1)) * 2 / sides

    mirror = tf.where(draws.chance(0.5 * flip), -1.0, 1.0)
    x, y = mirror / half[:, 0], 1 / half[:, 1]
    return from_rows([x, 0, -x * centre[:, 0]], [0, y, -y * centre[:, 1]], [0, 0, 1])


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
