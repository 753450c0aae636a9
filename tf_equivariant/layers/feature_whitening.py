"""A last layer that keeps a few strong directions from ruling every distance."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.decomposition import PCA

_MOST_AXES, _ROWS_PER_AXIS = 128, 10
# In units of one feature's variance. Full whitening would lift noise, and blur clusters.
_CEILING = 10.0


class FeatureWhitening(keras.layers.Layer):
    """Damps the main axes of standardised features [N, D], and keeps the features' own units.

    An axis of variance v ends with v / (1 + v / 10). Until `adapt`, nothing is changed.
    """

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        shapes = {"mean": (size,), "deviation": (size,), "axes": (size, _MOST_AXES)}
        self.mean, self.deviation, self.axes = (
            self.add_weight(shape=shape, initializer="zeros", trainable=False, name=name)
            for name, shape in shapes.items()
        )
        self.built = True

    @property
    def adapted(self) -> bool:
        return bool(self.mean.numpy().any())

    def adapt(self, features: np.ndarray) -> None:
        """Fits to a sample of its inputs [N, D]."""
        mean, deviation = features.mean(0), features.std(0)
        axes = np.zeros(self.axes.shape)
        # The axes of a few images would be the images themselves.
        count = min(_MOST_AXES, len(features) // _ROWS_PER_AXIS, len(mean))
        if count and deviation.any():
            # A unit that is nearly dead here may wake on other images.
            deviation = np.maximum(deviation, 0.05 * deviation.mean())
            pca = PCA(count, random_state=0).fit((features - mean) / deviation)
            removed = 1 - (1 + pca.explained_variance_ / _CEILING) ** -0.5
            axes[:, :count] = pca.components_.T * np.sqrt(removed)
        self.set_weights([mean, deviation, axes])

    def call(self, features: tf.Tensor) -> tf.Tensor:
        axes, deviation = self.axes.value, self.deviation.value
        along = tf.math.divide_no_nan(features - self.mean.value, deviation) @ axes
        return features - tf.matmul(along, axes, transpose_b=True) * deviation
