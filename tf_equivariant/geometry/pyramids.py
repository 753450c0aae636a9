"""Image pyramids for coarse-to-fine alignment, and the views that are sampled from them.

`Pyramids` holds Gaussian pyramids of greyscale images. It samples any `View` from the finest level
that does not alias, as mipmapping does. `whole_view` frames an image, and `overlap` frames the part
that two images share. Matrices are float64 [3, 3], in pixels.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.matrices import Size, adjugate, determinant, from_rows, to_pixels
from tf_equivariant.geometry.warping import warp

_LEVELS = 5  # each of half the side of the last
LEAST_SIDE = 2 ** (_LEVELS - 1)  # in pixels: the coarsest level must not be empty
# The most pixels of a level that one pixel of a view may span. More would alias, and fewer blur.
_MAX_STRIDE = 1.6
# The points [P, 2] at which an overlap is tested, as fractions of an image's sides.
_TEST_GRID = np.indices((33, 33)).reshape(2, -1).T / 32


class View(NamedTuple):
    """A warped window on an image."""

    matrix: tf.Tensor  # [3, 3], from the image's pixels to the view's
    size: tf.Tensor  # (height, width)


class Pyramids:
    """The pyramids of float32 images [1, H, W, 1], whose sides are at least `LEAST_SIDE`."""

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

    def sample(self, index: Any, view: View, fill: str, fill_value: float = 0.0) -> tf.Tensor:
        """Samples a view [1, h, w, 1] of image `index`. The fill is as in `warp`."""
        middle = (tf.cast(tf.reverse(view.size, [0]), tf.float64) - 1) / 2
        stride = tf.maximum(_local_scale(adjugate(view.matrix), middle) / _MAX_STRIDE, 1)
        level = tf.minimum(tf.math.ceil(tf.math.log(stride) / math.log(2)), _LEVELS - 1)
        scale = 2**level
        back = from_rows([scale, 0, (scale - 1) / 2], [0, scale, (scale - 1) / 2], [0, 0, 1])
        image = self._levels.read(index * _LEVELS + tf.cast(level, tf.int32))
        return warp(image, view.matrix @ back, view.size, fill, fill_value)


class Overlap(NamedTuple):
    """The bounding box, in a target image, of the part that it shares with a source."""

    corner: tf.Tensor  # (x, y) of its first pixel
    sides: tf.Tensor  # (width, height)
    finest: tf.Tensor  # the mean side of a view that has all the detail of the coarser image

    def view(self, side: tf.Tensor, multiple: Any, margin: int = 0) -> View:
        """Returns a view of the box at a mean `side`, rounded up to a `multiple`, plus margins."""
        scale = side / mean_side(self.sides)
        size = tf.cast(tf.math.ceil(scale * tf.reverse(self.sides, [0]) - 0.01), tf.int32)
        x, y = tf.unstack(scale * (0.5 - self.corner) - 0.5 + margin, 2)
        size = tf.maximum((size + multiple - 1) // multiple, 1) * multiple + 2 * margin
        return View(from_rows([scale, 0, x], [0, scale, y], [0, 0, 1]), size)


def whole_view(size: Size, side: Any, degrees: Any = 0.0, aspect: Any = 1.0) -> View:
    """Returns a view of a whole image, with a `mean_side` of `side` and sides in multiples of 8.

    The image is widened by `aspect`, and then rotated clockwise, which may cut off its corners. A
    very elongated image is scaled down further.
    """
    sides, angle = tf.cast(size, tf.float64), tf.cast(degrees, tf.float64) * math.pi / 180
    scale = side / tf.maximum(mean_side(size), tf.reduce_max(sides) / 3)
    scales = scale * tf.cast(aspect, tf.float64) ** [-0.5, 0.5]
    cosine, sine, extent = tf.cos(angle), tf.sin(angle), sides * scales
    canvas = cosine**2 * extent + sine**2 * tf.reverse(extent, [0])
    canvas = tf.cast(8 * tf.maximum(tf.round(canvas / 8), 1), tf.int32)
    down, across = tf.unstack(scales, 2)
    rotation = from_rows(
        [cosine * across, -sine * down, 0], [sine * across, cosine * down, 0], [0, 0, 1]
    )
    return View(adjugate(centring(canvas, 1)) @ rotation @ centring(size, 1), canvas)


def overlap(matrix: tf.Tensor, sizes: tf.Tensor) -> Overlap:
    """Returns the overlap of a source and a target of `sizes` [2, 2], or else the whole target."""
    last_pixels = tf.cast(tf.reverse(sizes, [1]), tf.float64) - 1
    # Both directions are tested, since a small image may fall between the other's grid points.
    projected, in_target = landing(matrix, _TEST_GRID * last_pixels[0], sizes[1])
    _, in_source = landing(adjugate(matrix), _TEST_GRID * last_pixels[1], sizes[0])
    points = tf.concat([projected, _TEST_GRID * last_pixels[1]], 0)
    shared = tf.concat([in_target, in_source | ~tf.reduce_any(in_source | in_target)], 0)[:, None]
    low = tf.maximum(tf.floor(tf.reduce_min(tf.where(shared, points, np.inf), 0)), 0)
    high = tf.math.ceil(tf.reduce_max(tf.where(shared, points, -np.inf), 0))
    sides = tf.minimum(high, last_pixels[1]) - low + 1
    # The aspect ratio is capped, since a view of a sliver could be arbitrarily long.
    sides = tf.maximum(sides, tf.math.ceil(tf.reduce_max(sides) / 16))
    detail = tf.clip_by_value(1.5 * _local_scale(adjugate(matrix), (low + high) / 2), 1 / 16, 1)
    return Overlap(low, sides, detail * mean_side(sides))


def size_of(images: tf.Tensor) -> tf.Tensor:
    """Returns the (height, width) of images [..., H, W, C]."""
    return tf.shape(images)[-3:-1]


def mean_side(size: Size) -> tf.Tensor:
    """Returns the geometric mean of (height, width): the side of a square of the same area."""
    return tf.sqrt(tf.reduce_prod(tf.cast(size, tf.float64)))


def stretch(size: Size, new_size: Size) -> tf.Tensor:
    """Returns the pixel matrix that resizes an image from `size` to `new_size`."""
    return to_pixels(tf.eye(3, dtype=tf.float64), size, new_size)


def centring(size: Size, unit: Any) -> tf.Tensor:
    """Returns the matrix that moves the origin to the centre, and scales `unit` pixels to 1."""
    y, x = tf.unstack((tf.cast(size, tf.float64) - 1) / 2, 2)
    return from_rows([1, 0, -x], [0, 1, -y], [0, 0, unit])


def landing(matrix: tf.Tensor, points: tf.Tensor, size: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """Transforms float64 points [P, 2]; also returns which [P] fall in an image of `size`."""
    homogeneous = tf.matmul(points, matrix[:, :2], transpose_b=True) + matrix[:, 2]
    projected = homogeneous[:, :2] / homogeneous[:, 2:]
    half = tf.cast(tf.reverse(size, [0]), tf.float64) / 2
    # A point behind the camera would project to a mirrored position (the cheirality constraint).
    in_front = homogeneous[:, 2] * determinant(matrix) > 0
    return projected, in_front & tf.reduce_all(tf.abs(projected + 0.5 - half) <= half, 1)


def _local_scale(matrix: tf.Tensor, point: tf.Tensor) -> tf.Tensor:
    """Returns the factor by which `matrix` scales lengths near an (x, y) point; 0 if undefined."""
    depth = tf.reduce_sum(matrix[2, :2] * point) + matrix[2, 2]
    area = tf.abs(determinant(matrix) / depth**3)
    return tf.sqrt(tf.where(tf.math.is_finite(area), area, 0))


def _halved(image: tf.Tensor) -> tf.Tensor:
    """Downsamples [1, H, W, 1] with the binomial filter [1, 3, 3, 1] / 8, faster than `conv2d`."""
    plane = image[0, :, :, 0]
    for _ in range(2):
        rows = tf.concat([plane[:1], plane, plane[-1:]], 0)
        plane = tf.transpose(rows[:-3:2] + 3 * (rows[1:-2:2] + rows[2:-1:2]) + rows[3::2])
    return plane[None, :, :, None] / 64
