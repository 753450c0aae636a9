"""A memory bank (Wu et al., 2018) that supplies nearest-neighbour positives to a contrastive loss.

As in NNCLR (Dwibedi et al., 2021), a stored neighbour's embedding counts as one more view.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws, gather_replicas
from tf_equivariant.recipes.autoencoder.model import flatten

_SLOTS = 16_384  # images; more would give closer neighbours, but every step searches them all
_KEY_SIZE = 128  # dimensions; trades the fidelity of the similarities against the search's time


class NeighbourMemory(keras.layers.Layer):
    """Holds a search key and the latest content embedding of each image. Exports leave it out.

    An image's slot is a hash of its pixels. So a small data set does not fill the bank with copies,
    and the model needs no index beside each image.

    A positive is drawn from the `neighbours` nearest keys, which include the image's own.
    """

    def __init__(self, content_size: int, neighbours: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.content_size, self.neighbours = content_size, neighbours
        self.rows = self.add_weight(
            shape=(_SLOTS, _KEY_SIZE + content_size),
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
        features: tf.Tensor,
        contents: tf.Tensor,
        draws: Draws,
        training: bool,
    ) -> tf.Tensor:
        """Returns a random neighbour's embedding [N, C] for each image; training stores `contents`.

        Similarity is measured on `features` [N, D] from an earlier layer. Measured on the contents,
        it would only confirm the clusters that they have already formed.
        """
        keys = _keys(tf.stop_gradient(tf.cast(features, tf.float32)))
        queries = tf.pad(keys, [[0, 0], [0, self.content_size]])
        similarity = tf.matmul(queries, self.rows.value, transpose_b=True)
        rank = tf.cast(draws.uniform(high=float(self.neighbours)), tf.int32)
        slots = tf.gather(tf.math.top_k(similarity, self.neighbours).indices, rank, batch_dims=1)
        positives = tf.gather(self.rows.value, slots)[:, _KEY_SIZE:]
        if training:
            rows, _ = gather_replicas(tf.concat([keys, tf.stop_gradient(contents)], 1))
            own_slots, _ = gather_replicas(_hash_to_slots(images))
            self.rows.value.scatter_update(tf.IndexedSlices(rows, own_slots))
        # An image whose neighbour's slot is still empty is its own positive.
        return tf.where(tf.reduce_any(positives != 0, 1, keepdims=True), positives, contents)


def _keys(features: tf.Tensor) -> tf.Tensor:
    """Returns a fixed Gaussian random projection, centred on the batch, as unit vectors."""
    projection = np.random.RandomState(0).normal(size=(features.shape[1], _KEY_SIZE))
    keys = features @ tf.constant(projection, tf.float32)
    return tf.math.l2_normalize(keys - tf.reduce_mean(gather_replicas(keys)[0], 0), 1)


def _hash_to_slots(images: tf.Tensor) -> tf.Tensor:
    pixels = tf.cast(flatten(images), tf.int64)
    mixed = tf.reduce_sum(pixels * np.random.RandomState(0).randint(2**30, size=pixels.shape[1]), 1)
    # The prime comes first, or intensities that are all even would reach only half of the slots.
    return tf.cast(mixed % (2**31 - 1) % _SLOTS, tf.int32)
