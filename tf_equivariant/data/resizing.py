"""Cropping, resizing and padding images to a model's shape, in TensorFlow.

`fit` runs both when the cache is filled and inside the export, so that a model is served the same
pixels that it was trained on. `images.conform` calls it on NumPy arrays.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_equivariant.data.format import STEPS, ImageFormat
from tf_equivariant.geometry.matrices import from_rows
from tf_equivariant.geometry.warping import luma, resize, to_uint8


def fit(images: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Brings intensities [N, H, W, C], uint8 or float32, to [N, *image.shape] of `image.dtype`.

    C is the model's, or either of 1 and 3 for a model of grey or RGB pictures.
    """
    return quantise(resample(images, image), image)


def resample(images: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Does the differentiable part of `fit`, and returns float32."""
    size = inner = image.shape[:2]
    if image.centre_crop or image.pad or image.rescales:
        start, kept, offset, placed = _placement(tf.shape(images)[1:3], image)
        images = images[:, start[0] : start[0] + kept[0], start[1] : start[1] + kept[1]]
        inner = placed if image.pad else size
    intensities = resize(images, inner)
    if images.shape[-1] != image.channels:
        is_grey = image.channels == 1
        intensities = luma(intensities) if is_grey else tf.tile(intensities, [1, 1, 1, 3])
    if image.pad:
        borders = tf.pad(tf.stack([offset, size - placed - offset], 1), [[1, 1], [0, 0]])
        intensities = tf.pad(intensities - image.fill(), borders) + image.fill()
    return tf.ensure_shape(intensities, [None, *image.shape])


def quantise(intensities: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Rounds float32 intensities to the steps in which images of this format are stored."""
    if image.intensity:
        return tf.round(tf.clip_by_value(intensities, 0, 255) * STEPS) / STEPS
    return to_uint8(intensities)


@functools.cache
def traced_fit(image: ImageFormat, channels: int, dtype: str) -> Callable[[np.ndarray], tf.Tensor]:
    """Returns `fit` on the CPU, traced once for images of any size."""
    spec = tf.TensorSpec([None, None, None, channels], dtype)

    @tf.function(input_signature=[spec], autograph=False)
    def on_cpu(images: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            return fit(images, image)

    return on_cpu


def to_intensities(values: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Maps float32 values [N, H, W, C] to intensities, as `Frame.intensities` does a file's."""
    values = tf.gather(values, image.picked, axis=3) if image.picked else values
    if image.intensity:
        return image.intensity.apply(values, image.fill(values.shape[3]), tf)
    black, white = image.intensity_range or (0, 255)
    intensities = (values - black) * (255 / (white - black))
    return fill_missing(to_uint8(tf.where(tf.math.is_finite(intensities), intensities, 0.0)), image)


def fill_missing(intensities: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Sets the pixels of uint8 [..., C] that have the no-data value to the background."""
    if image.no_data_8bit is None:
        return intensities
    missing = tf.reduce_all(intensities == image.no_data_8bit, -1, keepdims=True)
    return tf.where(missing, image.fill().round().astype(np.uint8), intensities)


def fitting_matrix(given: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Returns what `fit` does to an image of size (H, W), as a float32 [3, 3] on pixels."""
    start, kept, offset, placed = (tf.cast(x, tf.float32) for x in _placement(given, image))
    scale = placed / kept
    shift = offset + scale * (0.5 - start) - 0.5
    matrix = from_rows([scale[1], 0, shift[1]], [0, scale[0], shift[0]], [0, 0, 1])
    return tf.cast(matrix, tf.float32)


def _placement(given: tf.Tensor, image: ImageFormat) -> tuple[tf.Tensor, ...]:
    """Returns the corner and the size of the crop, then those of its place in the output."""

    def rounded(lengths: tf.Tensor) -> tf.Tensor:
        return tf.maximum(tf.cast(tf.round(lengths), tf.int32), 1)

    size = placed = tf.constant(image.shape[:2])
    kept = rounded(tf.cast(given, tf.float64) / image.zoom)
    if image.centre_crop:
        kept = tf.maximum(tf.minimum(kept, kept[::-1] * size // size[::-1]), 1)
    if image.pad:
        # What would not fit at the set's scale is shrunk, so that nothing is cut off.
        scale = tf.minimum(tf.reduce_min(size / kept), np.float64(image.scale or np.inf))
        placed = rounded(tf.cast(kept, tf.float64) * scale)
    return (given - kept) // 2, kept, (size - placed) // 2, placed
