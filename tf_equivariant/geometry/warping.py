"""Resampling images: `warp` by a homography, `resize` with antialiasing, and greyscale.

Warping is inverse mapping with bilinear interpolation. `interpolate` is the differentiable sampler
of spatial transformer networks (Jaderberg et al., 2015). It gives the same values as TensorFlow's
`ImageProjectiveTransformV3`, which `warp` uses where it can.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.geodesic import inverse_coefficients
from tf_equivariant.geometry.matrices import Size, away_from_zero, widen

GREY = 128.0  # the middle of 0–255
_FILLS = ("constant", "reflect", "nearest", "wrap")
_LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in ITU-R BT.601


def warp(
    images: Any,
    matrices: Any,
    size: Size = None,
    fill: str = "constant",
    fill_value: Any = 0.0,
    *,
    differentiable: bool = False,
) -> tf.Tensor:
    """Warps each image by its homography, with bilinear interpolation.

    Args:
        images: [N, H, W, C], integers or floats.
        matrices: [N, 3, 3], or [3, 3] for all, from source pixels to target pixels.
        size: The result's (height, width); by default the images'.
        fill: What lies beyond the image: "constant", "reflect", "nearest" or "wrap".
        fill_value: The constant, in the images' units: one number, or one for each channel.
        differentiable: Whether to sample by gathers, which give exact gradients to the images
            and the matrices. TensorFlow's own op is faster, but gives none to the matrices. It
            has no XLA kernel, so a function that XLA compiles always gets the gathers.

    Returns:
        [N, height, width, C] of the images' type; integers are rounded.

    Example:
        >>> import numpy as np
        >>> image = np.uint8([10, 20, 30]).reshape(1, 1, 3, 1)
        >>> one_pixel_right = [[1, 0, 1], [0, 1, 0], [0, 0, 1]]
        >>> warp(image, one_pixel_right).numpy().ravel().tolist()
        [0, 10, 20]
    """
    images = tf.convert_to_tensor(images)
    if images.shape.rank != 4:
        raise ValueError(f"images must have shape [N, H, W, C]; received {images.shape}")
    if fill not in _FILLS:
        raise ValueError(f"fill must be one of {_FILLS}; received {fill!r}")
    matrices, _ = widen(matrices, (3, 3), "matrices")
    # The op maps output to input, and takes the last entry to be 1.
    inverses = tf.cast(inverse_coefficients(tf.reshape(matrices, [-1, 3, 3])), tf.float32)
    sides = tf.unstack(tf.shape(images)[1:3] if size is None else size, 2)
    intensities, colour = tf.cast(images, tf.float32), None
    if np.ndim(fill_value) and np.ptp(fill_value):
        # The op has one constant for all channels.
        colour, fill_value = np.array(fill_value, np.float32), 0.0
        intensities -= colour
    fill_value = float(np.max(fill_value))
    if differentiable or inside_xla():
        warped = _gather(intensities, inverses, sides, fill, fill_value)
    else:
        warped = tf.raw_ops.ImageProjectiveTransformV3(
            images=intensities,
            transforms=inverses,
            output_shape=sides,
            fill_value=fill_value,
            interpolation="BILINEAR",
            fill_mode=fill.upper(),
        )
    warped = warped if colour is None else warped + colour
    known = images.shape[1:3] if size is None else (None, None) if tf.is_tensor(size) else size
    known = [None if tf.is_tensor(side) else side for side in known]
    warped.set_shape([images.shape[0], *known, images.shape[3]])
    return tf.cast(tf.round(warped) if images.dtype.is_integer else warped, images.dtype)


def resize(images: tf.Tensor, size: Size) -> tf.Tensor:
    """Stretches [N, H, W, C] to float32 [N, height, width, C], with antialiasing."""
    if not tf.is_tensor(size) and images.shape[1:3] == size:
        return tf.cast(images, tf.float32)
    resized = tf.cond(
        tf.reduce_all(tf.shape(images)[1:3] == size),
        lambda: tf.cast(images, tf.float32),
        lambda: tf.image.resize(images, size, antialias=True),
    )
    known = (None, None) if tf.is_tensor(size) else [None if tf.is_tensor(x) else x for x in size]
    resized.set_shape([images.shape[0], *known, images.shape[3]])
    return resized


def resize_by_products(
    images: tf.Tensor, size: tuple[int, int], method: str = "bilinear"
) -> tf.Tensor:
    """Stretches [N, H, W, C] as `tf.image.resize` does with antialiasing; returns float32.

    That op exists in neither LiteRT nor XLA. For images of a static size, this is the same filter
    as two matrix products.
    """
    images = tf.cast(images, tf.float32)
    if not images.shape[1:].is_fully_defined():
        return tf.image.resize(images, size, method, antialias=True)
    if images.shape[1:3] == size:
        return images
    _, height, width, channels = images.shape
    rows = tf.reshape(tf.transpose(images, [0, 3, 1, 2]), [-1, width])
    rows = tf.reshape(rows @ _filter_matrix(width, size[1], method), [-1, height, size[1]])
    columns = tf.reshape(tf.transpose(rows, [0, 2, 1]), [-1, height])
    columns = columns @ _filter_matrix(height, size[0], method)
    return tf.transpose(tf.reshape(columns, [-1, channels, size[1], size[0]]), [0, 3, 2, 1])


@functools.cache
def _filter_matrix(old: int, new: int, method: str) -> np.ndarray:
    """Returns the weights [old, new] with which TensorFlow resizes one axis."""
    with tf.init_scope():
        impulses = tf.eye(old)[:, :, None, None]
        return tf.image.resize(impulses, (new, 1), method, antialias=True)[:, :, 0, 0].numpy()


def pixel_grid(height: int | tf.Tensor, width: int | tf.Tensor) -> tf.Tensor:
    """Returns the (x, y) of every pixel, row by row: float32 [height · width, 2]."""
    columns, rows = tf.meshgrid(tf.range(width), tf.range(height))
    return tf.cast(tf.reshape(tf.stack([columns, rows], -1), [-1, 2]), tf.float32)


def interpolate(
    images: tf.Tensor, x: tf.Tensor, y: tf.Tensor, fill: str = "constant", fill_value: float = 0.0
) -> tf.Tensor:
    """Samples float32 [N, H, W, C] bilinearly at pixel coordinates x, y [N, P], as [N, P, C]."""
    count, height, width, channels = tf.unstack(tf.shape(images), 4)
    pixels = tf.reshape(images, [-1, images.shape[-1] or channels])
    first_rows = tf.range(count)[:, None] * height
    values = fill_value
    for row, row_weight in _neighbours(y, height, fill):
        for column, column_weight in _neighbours(x, width, fill):
            read = tf.gather(pixels, (first_rows + row) * width + column)
            values += (row_weight * column_weight)[..., None] * (read - fill_value)
    return values


def inside_xla() -> bool:
    """Returns whether XLA will compile the current trace. TensorFlow has no public way to ask."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def luma(images: tf.Tensor) -> tf.Tensor:
    """Returns the luma [..., 1] of float32 RGB [..., 3]."""
    return tf.reduce_sum(images * _LUMA, -1, keepdims=True)


def grey(images: tf.Tensor) -> tf.Tensor:
    """Returns one channel [..., 1] for float32 [..., C]: the luma of three, or else the mean."""
    return luma(images) if images.shape[-1] == 3 else tf.reduce_mean(images, -1, keepdims=True)


def to_uint8(intensities: tf.Tensor) -> tf.Tensor:
    """Rounds float intensities, and clips them to 0–255."""
    return tf.cast(tf.clip_by_value(tf.round(intensities), 0, 255), tf.uint8)


def _gather(
    images: tf.Tensor, inverses: tf.Tensor, size: list[tf.Tensor], fill: str, fill_value: float
) -> tf.Tensor:
    x, y = tf.unstack(pixel_grid(*size), 2, axis=-1)
    # This is written entry by entry, since a GPU would round a matrix product to TensorFloat-32.
    a, b, c, d, e, f, g, h = tf.split(inverses, 8, axis=-1)
    depth = away_from_zero(g * x + h * y + 1, 1e-12)
    columns, rows = (a * x + b * y + c) / depth, (d * x + e * y + f) / depth
    values = interpolate(images, columns, rows, fill, fill_value)
    return tf.reshape(values, [tf.shape(images)[0], *size, tf.shape(images)[3]])


def _neighbours(
    position: tf.Tensor, length: tf.Tensor, fill: str
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns the index and weight of the pixel on each side. A pixel outside has weight 0."""
    last = tf.cast(length - 1, tf.float32)
    if fill == "reflect":
        position %= 2 * last + 2
        position = tf.where(position >= last + 1, 2 * last + 1 - position, position)
    elif fill == "wrap":
        # As the op does, this divides by `length` - 1 but subtracts multiples of `length`.
        position -= (
            (last + 1)
            * tf.floor(position / tf.maximum(last, 1))
            * tf.cast((position < 0) | (position > last), tf.float32)
        )
    beyond = 1.0 if fill == "constant" else 0.0
    position = tf.clip_by_value(position, -beyond, last + beyond)
    before = tf.floor(position)
    return [
        (
            tf.cast(tf.clip_by_value(index, 0, last), tf.int32),
            tf.where((index >= 0) & (index <= last), weight, 0.0),
        )
        for index, weight in ((before, 1 + before - position), (before + 1, position - before))
    ]
