"""Looking at one image [1, H, W, C] through a float64 pixel matrix, at any scale."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_equivariant.geometry.coordinates import Size, to_pixels
from tf_equivariant.geometry.matrices import adjugate, determinant, from_rows
from tf_equivariant.geometry.warping import resize


class View(NamedTuple):
    matrix: tf.Tensor  # [3, 3], from the image's pixels to the view's
    size: tf.Tensor  # (height, width)


def size_of(images: tf.Tensor) -> tf.Tensor:
    return tf.shape(images)[-3:-1]


def mean_side(size: Size) -> tf.Tensor:
    """Returns the side of a square of the same area."""
    return tf.sqrt(tf.reduce_prod(tf.cast(size, tf.float64)))


def stretch(size: Size, new_size: Size) -> tf.Tensor:
    """Returns the matrix of a resize."""
    return to_pixels(tf.eye(3, dtype=tf.float64), size, new_size)


def centring(size: Size) -> tf.Tensor:
    """Returns the matrix that puts the origin at the centre, and makes `mean_side` span 2."""
    y, x = tf.unstack((tf.cast(size, tf.float64) - 1) / 2, 2)
    return from_rows([1, 0, -x], [0, 1, -y], [0, 0, mean_side(size) / 2])


def whole_view(size: Size, side: Any, degrees: Any = 0.0, multiple: int = 1) -> View:
    """Returns a view of all of an image, turned clockwise and scaled to a `mean_side` of `side`.

    Its sides are multiples of `multiple`. A very long image is scaled down further.
    """
    sides, angle = tf.cast(size, tf.float64), tf.cast(degrees, tf.float64) * math.pi / 180
    scale = side / tf.maximum(mean_side(size), tf.reduce_max(sides) / 3)
    cosine, sine = scale * tf.cos(angle), scale * tf.sin(angle)
    extent = tf.abs(cosine) * sides + tf.abs(sine) * tf.reverse(sides, [0])
    canvas = multiple * tf.maximum(tf.round(extent / multiple), 1)
    (y, x), (v, u) = tf.unstack((sides - 1) / 2, 2), tf.unstack((canvas - 1) / 2, 2)
    across, down = u - cosine * x + sine * y, v - sine * x - cosine * y
    matrix = from_rows([cosine, -sine, across], [sine, cosine, down], [0, 0, 1])
    return View(matrix, tf.cast(canvas, tf.int32))


def shrink_for(image: tf.Tensor, view: View) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the image, in float32 and small enough not to alias in the view; and its matrix."""
    inverse = adjugate(view.matrix)
    y, x = tf.unstack((tf.cast(view.size, tf.float64) - 1) / 2, 2)
    depth = inverse[2, 0] * x + inverse[2, 1] * y + inverse[2, 2]
    # The image's pixels in one of the view's, at the view's centre.
    area = tf.abs(tf.math.divide_no_nan(determinant(inverse), depth**3))
    size = size_of(image)
    smaller = tf.cast(size, tf.float64) * tf.math.rsqrt(tf.where(area > 1.5, area, 1))
    smaller = tf.maximum(tf.cast(tf.round(smaller), tf.int32), 1)
    return resize(image, smaller), view.matrix @ stretch(smaller, size)
