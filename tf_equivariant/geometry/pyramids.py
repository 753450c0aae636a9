"""Looking at grey images through float64 pixel matrices, at any scale."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.matrices import Size, adjugate, determinant, from_rows, to_pixels
from tf_equivariant.geometry.warping import warp

_LEVELS = 5
LEAST_SIDE = 2 ** (_LEVELS - 1)
# A level's pixels in one of a view's, beyond which they would alias.
_LONGEST_STRIDE = 1.6
# Places all over an image, as shares of its sides: [P, 2].
_SHARES = np.indices((33, 33)).reshape(2, -1).T / 32


class View(NamedTuple):
    matrix: tf.Tensor  # [3, 3], from the image's pixels to the view's
    size: tf.Tensor  # (height, width)


class Pyramids:
    """Float32 images [1, H, W, 1], with sides of `LEAST_SIDE` or more, and their halvings."""

    def __init__(self, images: Sequence[tf.Tensor]) -> None:
        self.sizes = tf.stack([size_of(image) for image in images])
        self._levels = tf.TensorArray(
            tf.float32,
            _LEVELS * len(images),
            clear_after_read=False,
            infer_shape=False,
            element_shape=[1, None, None, 1],
        )
        for index, image in enumerate(images):
            for level in range(_LEVELS):
                image = _halved(image) if level else image
                self._levels = self._levels.write(index * _LEVELS + level, image)

    def look(self, index: Any, view: View, fill: str, fill_value: float = 0.0) -> tf.Tensor:
        """Returns a view [1, h, w, 1] of one image, from the finest level that will not alias."""
        middle = (tf.cast(tf.reverse(view.size, [0]), tf.float64) - 1) / 2
        stride = tf.maximum(stride_at(adjugate(view.matrix), middle) / _LONGEST_STRIDE, 1)
        level = tf.minimum(tf.math.ceil(tf.math.log(stride) / math.log(2)), _LEVELS - 1)
        scale = 2**level
        back = from_rows([scale, 0, (scale - 1) / 2], [0, scale, (scale - 1) / 2], [0, 0, 1])
        image = self._levels.read(index * _LEVELS + tf.cast(level, tf.int32))
        return warp(image, view.matrix @ back, view.size, fill, fill_value)


def _halved(image: tf.Tensor) -> tf.Tensor:
    """Halves [1, H, W, 1] with the filter [1, 3, 3, 1] / 8, which `conv2d` does more slowly."""
    plane = image[0, :, :, 0]
    for _ in range(2):
        rows = tf.concat([plane[:1], plane, plane[-1:]], 0)
        plane = tf.transpose(rows[:-3:2] + 3 * (rows[1:-2:2] + rows[2:-1:2]) + rows[3::2])
    return plane[None, :, :, None] / 64


def size_of(images: tf.Tensor) -> tf.Tensor:
    return tf.shape(images)[-3:-1]


def mean_side(size: Size) -> tf.Tensor:
    """Returns the side of a square of the same area."""
    return tf.sqrt(tf.reduce_prod(tf.cast(size, tf.float64)))


def stretch(size: Size, new_size: Size) -> tf.Tensor:
    """Returns the matrix of a resize."""
    return to_pixels(tf.eye(3, dtype=tf.float64), size, new_size)


def centring(size: Size, unit: Any) -> tf.Tensor:
    """Returns the matrix that puts the origin at the centre, and makes `unit` pixels 1."""
    y, x = tf.unstack((tf.cast(size, tf.float64) - 1) / 2, 2)
    return from_rows([1, 0, -x], [0, 1, -y], [0, 0, unit])


def stride_at(matrix: tf.Tensor, point: tf.Tensor) -> tf.Tensor:
    """Returns the factor by which a matrix changes lengths near an (x, y) point; 0 if unknown."""
    depth = tf.reduce_sum(matrix[2, :2] * point) + matrix[2, 2]
    area = tf.abs(determinant(matrix) / depth**3)
    return tf.sqrt(tf.where(tf.math.is_finite(area), area, 0))


def landing(matrix: tf.Tensor, points: tf.Tensor, size: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns where float64 points [P, 2] go, and whether that is in an image of `size`, [P]."""
    placed = tf.matmul(points, matrix[:, :2], transpose_b=True) + matrix[:, 2]
    ends, half = placed[:, :2] / placed[:, 2:], tf.cast(tf.reverse(size, [0]), tf.float64) / 2
    # What lies behind the camera would land mirrored.
    in_front = placed[:, 2] * determinant(matrix) > 0
    return ends, in_front & tf.reduce_all(tf.abs(ends + 0.5 - half) <= half, 1)


def whole_view(size: Size, side: Any, degrees: Any = 0.0, aspect: Any = 1.0) -> View:
    """Returns a view of an image, scaled to a `mean_side` of `side`. Its sides are multiples of 8.

    The image is widened by `aspect`, and then turned clockwise, which may cut off its corners. A
    very long one is scaled down further.
    """
    sides, angle = tf.cast(size, tf.float64), tf.cast(degrees, tf.float64) * math.pi / 180
    scale = side / tf.maximum(mean_side(size), tf.reduce_max(sides) / 3)
    scales = scale * tf.cast(aspect, tf.float64) ** [-0.5, 0.5]
    cosine, sine, extent = tf.cos(angle), tf.sin(angle), sides * scales
    canvas = cosine**2 * extent + sine**2 * tf.reverse(extent, [0])
    canvas = tf.cast(8 * tf.maximum(tf.round(canvas / 8), 1), tf.int32)
    down, across = tf.unstack(scales, 2)
    turn = from_rows(
        [cosine * across, -sine * down, 0], [sine * across, cosine * down, 0], [0, 0, 1]
    )
    return View(adjugate(centring(canvas, 1)) @ turn @ centring(size, 1), canvas)


class Overlap(NamedTuple):
    """The box in a target that holds what it shares with a source."""

    corner: tf.Tensor  # (x, y) of its first pixel
    sides: tf.Tensor  # (width, height)
    finest: tf.Tensor  # the mean side of a view that has all the detail of the coarser image

    def view(self, side: tf.Tensor, multiple: Any, margin: int = 0) -> View:
        """Returns a view of it, at a mean `side`. Its sides are multiples, plus the margins."""
        scale = side / mean_side(self.sides)
        size = tf.cast(tf.math.ceil(scale * tf.reverse(self.sides, [0]) - 0.01), tf.int32)
        x, y = tf.unstack(scale * (0.5 - self.corner) - 0.5 + margin, 2)
        size = tf.maximum((size + multiple - 1) // multiple, 1) * multiple + 2 * margin
        return View(from_rows([scale, 0, x], [0, scale, y], [0, 0, 1]), size)


def overlap(matrix: tf.Tensor, sizes: tf.Tensor) -> Overlap:
    """Returns that of a source and a target with these `sizes` [2, 2]; without one, the target."""
    lasts = tf.cast(tf.reverse(sizes, [1]), tf.float64) - 1
    # Either image may be too small, within the other, to be hit by the other's points.
    ends, landed = landing(matrix, _SHARES * lasts[0], sizes[1])
    _, seen = landing(adjugate(matrix), _SHARES * lasts[1], sizes[0])
    points = tf.concat([ends, _SHARES * lasts[1]], 0)
    shared = tf.concat([landed, seen | ~tf.reduce_any(seen | landed)], 0)[:, None]
    low = tf.maximum(tf.floor(tf.reduce_min(tf.where(shared, points, np.inf), 0)), 0)
    high = tf.math.ceil(tf.reduce_max(tf.where(shared, points, -np.inf), 0))
    sides = tf.minimum(high, lasts[1]) - low + 1
    # A sliver would make a view of any length.
    sides = tf.maximum(sides, tf.math.ceil(tf.reduce_max(sides) / 16))
    detail = tf.clip_by_value(1.5 * stride_at(adjugate(matrix), (low + high) / 2), 1 / 16, 1)
    return Overlap(low, sides, detail * mean_side(sides))
