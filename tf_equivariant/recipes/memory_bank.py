"""A memory of the images seen, which finds an image's neighbours while the model trains."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws, gather_replicas
from tf_equivariant.recipes.autoencoder.model import flatten

_SLOTS, _KEY = 16_384, 128


class NeighbourMemory(keras.layers.Layer):
    """Holds a key and the last content of each of up to 16,384 images. Exports leave it out.

    An image's slot is a hash of its pixels. So a small set does not fill the memory with copies,
    and the model needs no index beside each image.

    Args:
        content_size: Values in a content.
        neighbours: The choice is among this many nearest keys, which may include the image's own.
    """

    def __init__(self, content_size: int, neighbours: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.content_size, self.neighbours = content_size, neighbours
        self.rows = self.add_weight(
            shape=(_SLOTS, _KEY + content_size),
            initializer="zeros",
            trainable=False,
            # Every replica writes the same rows to its own copy.
            aggregation="none",
            name="rows",
        )
        self.built = True

    def exchange(
        self,
        images: tf.Tensor,
        descriptions: tf.Tensor,
        contents: tf.Tensor,
        draws: Draws,
        training: bool,
    ) -> tf.Tensor:
        """Returns a random neighbour's stored content [N, C]; in training, stores these.

        Likeness is judged on `descriptions` [N, D] from an earlier layer. Judged on the contents,
        it would only confirm the clusters that they have already formed.
        """
        keys = _keys(tf.stop_gradient(tf.cast(descriptions, tf.float32)))
        queries = tf.pad(keys, [[0, 0], [0, self.content_size]])
        likeness = tf.matmul(queries, self.rows.value, transpose_b=True)
        rank = tf.cast(draws.uniform(high=float(self.neighbours)), tf.int32)
        slots = tf.gather(tf.math.top_k(likeness, self.neighbours).indices, rank, batch_dims=1)
        found = tf.gather(self.rows.value, slots)[:, _KEY:]
        if training:
            rows, _ = gather_replicas(tf.concat([keys, tf.stop_gradient(contents)], 1))
            self.rows.value.scatter_update(
                tf.IndexedSlices(rows, gather_replicas(_slots(images))[0])
            )
        return tf.where(tf.reduce_any(found != 0, 1, keepdims=True), found, contents)


def _keys(descriptions: tf.Tensor) -> tf.Tensor:
    """Returns a fixed random projection [N, _KEY], centred on the batch, of unit length."""
    projection = np.random.RandomState(0).normal(size=(descriptions.shape[1], _KEY))
    keys = descriptions @ tf.constant(projection, tf.float32)
    return tf.math.l2_normalize(keys - tf.reduce_mean(gather_replicas(keys)[0], 0), 1)


def _slots(images: tf.Tensor) -> tf.Tensor:
    levels = tf.cast(flatten(images), tf.int64)
    # Modulo a prime first: levels that are all even would reach only half of the slots.
    mixed = tf.reduce_sum(levels * np.random.RandomState(0).randint(2**30, size=levels.shape[1]), 1)
    return tf.cast(mixed % (2**31 - 1) % _SLOTS, tf.int32)
