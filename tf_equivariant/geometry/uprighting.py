"""From a thing's pose to the picture of it upright.

A pose takes the upright thing, centred at the origin, to an image's pixels.
"""

import math
from typing import Any

import tensorflow as tf

from tf_equivariant.geometry.isometry import Isometry


def before_fitting(poses: Isometry, fitting: tf.Tensor) -> Isometry:
    """Returns poses [N] as they were before `fitting` [3, 3] scaled and shifted the images."""
    scale, offset = tf.linalg.diag_part(fitting)[:2], fitting[:2, 2]
    # If the images were stretched, so was the direction that is up.
    x, y = tf.unstack(Isometry.of(poses.angle).apply([[0, -1]])[:, 0] / scale, axis=1)
    angle = tf.atan2(-x, -y) * (180 / math.pi)
    return Isometry.of(angle, poses.mirrored, (poses.shift - offset) / scale)


def upright_side(size: Any) -> tf.Tensor:
    """Returns the side of the square in which an image of (H, W) `size` is shown turned.

    A frame within 2% of a square keeps its size. Any other is likely a tight crop, and gets its
    diagonal.
    """
    diagonal = tf.cast(tf.math.ceil(tf.norm(tf.cast(size, tf.float32))), tf.int32)
    longer = tf.reduce_max(size)
    return tf.where(50 * tf.abs(size[0] - size[1]) <= longer, longer, diagonal)


def upright_matrix(poses: Isometry, side: tf.Tensor) -> tf.Tensor:
    """Returns [N, 3, 3], from images' pixels to squares with the thing upright in the middle."""
    middle = (tf.cast(side, tf.float32) - 1) / 2
    return Isometry.of(shift=[middle, middle]).compose(poses.inverse()).matrix()
