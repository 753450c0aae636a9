"""Bilinear sampling from gathers: what `ImageProjectiveTransformV3` does, but differentiable."""

import tensorflow as tf


def pixel_grid(height: int | tf.Tensor, width: int | tf.Tensor) -> tf.Tensor:
    """Returns the (x, y) of every pixel, row by row: float32 [height · width, 2]."""
    columns, rows = tf.meshgrid(tf.range(width), tf.range(height))
    return tf.cast(tf.reshape(tf.stack([columns, rows], -1), [-1, 2]), tf.float32)


def interpolate(
    images: tf.Tensor, x: tf.Tensor, y: tf.Tensor, fill: str = "constant", fill_value: float = 0.0
) -> tf.Tensor:
    """Reads float32 images [N, H, W, C] at pixel coordinates x, y [N, P]; returns [N, P, C]."""
    count, height, width, channels = tf.unstack(tf.shape(images), 4)
    pixels = tf.reshape(images, [-1, images.shape[-1] or channels])
    first_rows = tf.range(count)[:, None] * height
    values = fill_value
    for row, row_weight in _neighbours(y, height, fill):
        for column, column_weight in _neighbours(x, width, fill):
            read = tf.gather(pixels, (first_rows + row) * width + column)
            values += (row_weight * column_weight)[..., None] * (read - fill_value)
    return values


def _neighbours(
    place: tf.Tensor, length: tf.Tensor, fill: str
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns the index and weight of the pixel on each side. One outside has no weight."""
    last = tf.cast(length - 1, tf.float32)
    if fill == "reflect":
        place %= 2 * last + 2
        place = tf.where(place >= last + 1, 2 * last + 1 - place, place)
    elif fill == "wrap":
        # The op counts periods of one pixel less than those that it takes off.
        place -= (
            (last + 1)
            * tf.floor(place / tf.maximum(last, 1))
            * tf.cast((place < 0) | (place > last), tf.float32)
        )
    beyond = 1.0 if fill == "constant" else 0.0
    place = tf.clip_by_value(place, -beyond, last + beyond)
    before = tf.floor(place)
    return [
        (
            tf.cast(tf.clip_by_value(index, 0, last), tf.int32),
            tf.where((index >= 0) & (index <= last), weight, 0.0),
        )
        for index, weight in ((before, 1 + before - place), (before + 1, place - before))
    ]
