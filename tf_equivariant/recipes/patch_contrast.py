"""The *patch contrast* of a tile: how far its most unusual patch stands out from its other ones.

A small defect hardly moves a tile's features, which are averages. As in PaDiM (Defard et al.,
2020), each patch token is therefore scored by its Mahalanobis distance, here from one Gaussian of
the whole collection's patches. Unlike a nearest neighbour, that does not excuse a defect for
occurring twice, and it needs no bank of patches in the export.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# The transformer's maps that are scored. The last would cost another layer, and adds nothing.
BLOCKS = ("block1", "block2", "block3")
# This share of the mean variance is added in every direction, so that few patches suffice.
_SHRINKAGE = 0.01
_EPSILON = 1e-6


class PatchDistances(keras.layers.Layer):
    """Maps the `BLOCKS`, each [N, rows, columns, `width`], to distances [N, rows, columns, 1].

    A distance is the geometric mean, over the blocks, of the squared Mahalanobis distance for each
    dimension. It is about 1 for an ordinary patch.
    """

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.parts = {
            f"{block}_{name}": self.add_weight(
                shape, "zeros", trainable=False, name=f"{block}_{name}"
            )
            for block in BLOCKS
            for name, shape in {"mean": (width,), "kernel": (width, width)}.items()
        }
        self.built = True

    def adapt(self, batches: Iterable[Mapping[str, tf.Tensor]]) -> None:
        """Fits each block's Gaussian to batches of maps, of which it holds one at a time."""
        count, sums, products = 0, np.zeros(()), np.zeros(())
        for maps in batches:
            tokens = np.array([_normalised(maps[block]) for block in BLOCKS], np.float64)
            count, sums = count + tokens.shape[1], sums + tokens.sum(1)
            products = products + tokens.transpose(0, 2, 1) @ tokens
        for block, mean, moment in zip(BLOCKS, sums / count, products / count, strict=True):
            variances, axes = np.linalg.eigh(moment - np.outer(mean, mean))
            variances = variances.clip(0) + _SHRINKAGE * variances.mean() + _EPSILON
            self.parts[f"{block}_mean"].assign(mean)
            # The symmetric root does not depend on the axes' signs, which differ between machines.
            self.parts[f"{block}_kernel"].assign(axes / np.sqrt(variances) @ axes.T)

    def call(self, maps: Mapping[str, tf.Tensor]) -> tf.Tensor:
        def log_distances(block: str) -> tf.Tensor:
            centred = _normalised(maps[block]) - self.parts[f"{block}_mean"]
            whitened = centred @ self.parts[f"{block}_kernel"].value
            return tf.math.log(tf.reduce_mean(tf.square(whitened), 1) + _EPSILON)

        distances = tf.exp(tf.add_n([*map(log_distances, BLOCKS)]) / len(BLOCKS))
        return tf.reshape(distances, [-1, *maps[BLOCKS[0]].shape[1:3], 1])


def patch_contrast(distances: tf.Tensor) -> tf.Tensor:
    """Returns [N, 1]: the logarithm of each tile's greatest patch distance over its mean one.

    The ratio cancels what all of a tile's patches share, such as its exposure, which its other
    features show already.
    """
    return tf.math.log(tf.reduce_max(distances, [1, 2]) / tf.reduce_mean(distances, [1, 2]))


def _normalised(tokens: tf.Tensor) -> tf.Tensor:
    """Returns a map's tokens as rows [P, D], each with a mean of 0 and a variance of 1."""
    rows = tf.reshape(tokens, [-1, tokens.shape[-1]])
    centred = rows - tf.reduce_mean(rows, 1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + _EPSILON)
