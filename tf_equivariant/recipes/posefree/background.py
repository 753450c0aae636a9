"""Background subtraction for images whose background varies in tint. Use `subtract_own`."""

import numpy as np
import tensorflow as tf

# The background is estimated from about this many samples on each side of an image.
_SAMPLES = 32
# Steps of Weiszfeld's algorithm for the geometric median. They trade convergence against time.
_MEDIAN_STEPS = 8
# Resizing moves the padding's intensity by less than this, of 255.
_PADDING_TOLERANCE = 0.75


def subtract_own(images: tf.Tensor, padded_axes: int) -> tf.Tensor:
    """Subtracts each image's own background from float32 [N, H, W, C], whose padding is 0.

    That is the geometric median of the corners, outside the ellipse that fills the unpadded image.
    A median ignores the neighbours that reach into some corners. The padding stays 0. It lies
    along at most `padded_axes` axes, so zeros along more than that are an image's real background.
    """
    _, height, width, channels = images.shape
    contrast = tf.reduce_max(tf.abs(images), 3)
    rows, columns = (_unpadded(tf.reduce_max(contrast, axis)) for axis in (2, 1))
    trimmed = 2 - tf.reduce_min(rows, 1, keepdims=True) - tf.reduce_min(columns, 1, keepdims=True)
    rows, columns = (tf.where(trimmed > padded_axes, 1.0, lines) for lines in (rows, columns))
    inside = rows[:, :, None] * columns[:, None]
    is_corner = _squared_offsets(rows)[:, :, None] + _squared_offsets(columns)[:, None] > 1
    # The samples are symmetric about the middle, so that a rotated image gives the same ones.
    across, down = (_symmetric_samples(side) for side in (width, height))

    def sampled(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.gather(values, down, axis=1), across, axis=2)

    count = len(down) * len(across)
    corners = tf.reshape(sampled(inside * tf.cast(is_corner, tf.float32)), [-1, 1, count])
    pixels, weights = tf.reshape(sampled(images), [-1, count, channels]), corners
    for _ in range(_MEDIAN_STEPS):
        median = weights @ pixels / (tf.reduce_sum(weights, 2, keepdims=True) + 1e-6)
        distances = tf.sqrt(tf.reduce_sum(tf.square(pixels - median), 2) + 1)
        weights = corners / distances[:, None]
    return (images - median[:, None]) * inside[..., None]


def _unpadded(contrast: tf.Tensor) -> tf.Tensor:
    """Returns 1 for the lines [N, L] that are neither padding nor blended with it by resizing."""
    used = tf.cast(contrast > _PADDING_TOLERANCE, tf.float32)
    # Padding lies only at the ends.
    used = tf.sign(tf.cumsum(used, 1) * tf.cumsum(used, 1, reverse=True))
    extended = tf.concat([used[:, :1], used, used[:, -1:]], 1)
    return extended[:, :-2] * extended[:, 2:]


def _squared_offsets(lines: tf.Tensor) -> tf.Tensor:
    """Returns each line's squared distance [N, L] from the middle; the unpadded ends are at 1."""
    length = tf.reduce_sum(lines, 1, keepdims=True) + 1e-6
    places = tf.range(lines.shape[1], dtype=tf.float32)
    middle = tf.reduce_sum(lines * places, 1, keepdims=True) / length
    return tf.square(2 * (places - middle) / length)


def _symmetric_samples(side: int) -> np.ndarray:
    first_half = np.arange(0, side // 2, max(side // _SAMPLES, 1), dtype=np.int32)
    return np.concatenate([first_half, side - 1 - first_half])
