"""Adaptive average pooling: from a feature map of any size to a fixed grid."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf


def pool_to_grid(maps: tf.Tensor, side: int) -> tf.Tensor:
    """Averages [N, H, W, C] over side × side cells; returns float32 [N, side · side · C].

    Where the side does not divide the map, cells overlap, as in PyTorch's adaptive pooling.
    """
    _, height, width, channels = maps.shape
    cells = np.kron(_cells(height, side), _cells(width, side))
    flat = tf.reshape(tf.cast(maps, tf.float32), [-1, height * width, channels])
    return tf.reshape(tf.constant(cells, tf.float32) @ flat, [-1, side * side * channels])


class GridPooling(keras.layers.Layer):
    """`pool_to_grid` as a layer, from [N, H, W, C] to [N, side, side, C]."""

    def __init__(self, side: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.side = side

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        if maps.shape[1:3] == (self.side, self.side):
            return maps
        pooled = tf.cast(pool_to_grid(maps, self.side), maps.dtype)
        return tf.reshape(pooled, [-1, self.side, self.side, maps.shape[-1]])

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return shape[0], self.side, self.side, shape[-1]


def _cells(length: int, side: int) -> np.ndarray:
    """Returns the matrix [side, length] that averages one axis into its cells."""
    cell, position = np.arange(side)[:, None], np.arange(length)
    inside = (position >= cell * length // side) & (position < np.ceil((cell + 1) * length / side))
    return inside / inside.sum(1, keepdims=True)
