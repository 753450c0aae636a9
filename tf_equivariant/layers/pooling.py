"""Pooling a feature map of any size to a fixed grid."""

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


def _cells(length: int, side: int) -> np.ndarray:
    cell, place = np.arange(side)[:, None], np.arange(length)
    inside = (place >= cell * length // side) & (place < np.ceil((cell + 1) * length / side))
    return inside / inside.sum(1, keepdims=True)
