"""Random homographies and crops, in the unit frame."""

import functools
import math

import numpy as np
import tensorflow as tf

from tf_equivariant.draws import Draws
from tf_equivariant.geometry.coordinates import UNIT_CORNERS
from tf_equivariant.geometry.distances import inverse_coefficients
from tf_equivariant.geometry.homography import homography_from_points
from tf_equivariant.geometry.matrices import from_rows


def sample_homographies(
    count: int, seed: int = 0, scale_range: float = 0.2, corner_shift: float = 0.125
) -> tf.Tensor:
    """Returns float32 [count, 3, 3] in the unit frame, drawn as the AET papers draw them.

    The image's corners are scaled by 1 ± `scale_range`, given 0 to 3 quarter turns, and each
    coordinate is shifted by up to `corner_shift` of a side. `to_pixels` readies them for `warp`.
    """
    return draw_homographies(Draws(count, seed), scale_range, corner_shift)[0]


def draw_homographies(
    draws: Draws, scale_range: float, corner_shift: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the matrices [N, 3, 3] of `sample_homographies`, and their quarter turns [N]."""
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
    """Returns the deviations [8] of the sampled homographies' `inverse_coefficients`."""
    # From NumPy, whose numbers depend on no device or replica and never change.
    unit = np.random.RandomState(0).uniform(-1, 1, (2_000, 9, 1))
    with tf.init_scope():
        corners = turned_corners(tf.range(len(unit)) % 4).numpy() * (1 + scale_range * unit[:, :1])
        corners += 2 * corner_shift * unit[:, 1:].reshape(-1, 4, 2)
        coefficients = inverse_coefficients(homography_from_points(UNIT_CORNERS, corners)).numpy()
    # With no shifts, four of them are constant.
    return np.maximum(coefficients.std(0), 0.01)


def turned_corners(turns: tf.Tensor) -> tf.Tensor:
    """Returns where `turns` [N] clockwise quarter turns take the unit corners: [N, 4, 2]."""
    return tf.gather(tf.constant(UNIT_CORNERS), (tf.range(4) + turns[:, None]) % 4)


def draw_crops(
    draws: Draws, size: tuple[int, int], areas: tuple[float, float], shift: float, flip: bool
) -> tf.Tensor:
    """Returns matrices [N, 3, 3] that take a random window of the image to the whole frame.

    Args:
        draws: The source of random numbers.
        size: The image's (height, width).
        areas: The least and the largest share of the image that a window covers. If the least
            is below 1, its aspect also changes by up to 4:3.
        shift: The window then moves by whole pixels, up to this share of a side, as it does in a
            crop from a padded image.
        flip: Whether half of the windows are mirrored.
    """
    side = tf.sqrt(draws.uniform(1, low=areas[0], high=areas[1]))
    stretch = math.log(4 / 3) / 2 if areas[0] < 1 else 0.0
    aspect = tf.exp(draws.uniform(1, low=-stretch, high=stretch) * [1.0, -1.0])
    half = tf.minimum(side * aspect, 1.0)
    centre = (1 - half) * draws.uniform(2, low=-1.0)

    sides = tf.constant(size[::-1], tf.float32)
    reach = tf.round(shift * sides)
    centre += tf.floor(draws.uniform(2, low=-reach, high=reach + 1)) * 2 / sides

    mirror = tf.where(draws.chance(0.5 * flip), -1.0, 1.0)
    x, y = mirror / half[:, 0], 1 / half[:, 1]
    return from_rows([x, 0, -x * centre[:, 0]], [0, y, -y * centre[:, 1]], [0, 0, 1])
