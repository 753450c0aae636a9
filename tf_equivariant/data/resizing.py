"""Brings images to a model's shape. The cache and the export share it, so both see one thing."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_equivariant.data.format import STEPS, ImageFormat
from tf_equivariant.geometry.matrices import from_rows
from tf_equivariant.geometry.warping import luma, resize, to_uint8


def fit(images: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Brings levels [N, H, W, C], uint8 or float32, to [N, *image.shape] of `image.dtype`.

    C is the model's, or either of 1 and 3 for a model of grey or RGB pictures.
    """
    size = inner = image.shape[:2]
    if image.centre_crop or image.pad or image.rescales:
        start, kept, offset, placed = _placement(tf.shape(images)[1:3], image)
        images = images[:, start[0] : start[0] + kept[0], start[1] : start[1] + kept[1]]
        inner = placed if image.pad else size
    levels = resize(images, inner)
    if images.shape[-1] != image.channels:
        levels = luma(levels) if image.channels == 1 else tf.tile(levels, [1, 1, 1, 3])
    if image.pad:
        borders = tf.pad(tf.stack([offset, size - placed - offset], 1), [[1, 1], [0, 0]])
        levels = tf.pad(levels - image.fill(), borders) + image.fill()
    levels = tf.ensure_shape(levels, [None, *image.shape])
    if image.intensity:
        return tf.round(tf.clip_by_value(levels, 0, 255) * STEPS) / STEPS
    return to_uint8(levels)


def value_levels(values: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Does to float32 [N, H, W, C], in the files' own units, what reading the files does."""
    values = tf.gather(values, image.picked, axis=3) if image.picked else values
    if image.intensity:
        return image.intensity.levels(values, image.fill(values.shape[3]), tf)
    black, white = image.intensity_range or (0, 255)
    levels = (values - black) * (255 / (white - black))
    return fill_missing(to_uint8(tf.where(tf.math.is_finite(levels), levels, 0.0)), image)


def fill_missing(levels: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Sets the pixels of uint8 [..., C] that have the format's no-data level to the background."""
    if image.no_data_8bit is None:
        return levels
    missing = tf.reduce_all(levels == image.no_data_8bit, -1, keepdims=True)
    return tf.where(missing, image.fill().round().astype(np.uint8), levels)


def fitting_matrix(given: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Returns float32 [3, 3], from the pixels of an image of (H, W) `given` to the fitted one's."""
    start, kept, offset, placed = (tf.cast(x, tf.float32) for x in _placement(given, image))
    scale = placed / kept
    shift = offset + scale * (0.5 - start) - 0.5
    return tf.cast(
        from_rows([scale[1], 0, shift[1]], [0, scale[0], shift[0]], [0, 0, 1]), tf.float32
    )


def _placement(given: tf.Tensor, image: ImageFormat) -> tuple[tf.Tensor, ...]:
    """Returns the first pixel and the size of the part that is kept; and those of its new place."""

    def whole(lengths: tf.Tensor) -> tf.Tensor:
        return tf.maximum(tf.cast(tf.round(lengths), tf.int32), 1)

    size = placed = tf.constant(image.shape[:2])
    kept = whole(tf.cast(given, tf.float64) / image.zoom)
    if image.centre_crop:
        kept = tf.maximum(tf.minimum(kept, kept[::-1] * size // size[::-1]), 1)
    if image.pad:
        # What would not fit at the set's scale is shrunk, so that nothing is cut off.
        scale = tf.minimum(tf.reduce_min(size / kept), np.float64(image.scale or np.inf))
        placed = whole(tf.cast(kept, tf.float64) * scale)
    return (given - kept) // 2, kept, (size - placed) // 2, placed


@functools.cache
def traced_fit(image: ImageFormat, channels: int, dtype: str) -> Callable[[np.ndarray], tf.Tensor]:
    spec = tf.TensorSpec([None, None, None, channels], dtype)

    @tf.function(input_signature=[spec], autograph=False)
    def on_cpu(images: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            return fit(images, image)

    return on_cpu
