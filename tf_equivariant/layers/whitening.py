"""A last layer that keeps a few strong directions from ruling every distance.

A first convolution that learns as if its patches were white noise.
"""

import math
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


# Directions with less than this share of the mean variance are mostly noise, and gain less.
_FLOOR = 0.003


class WhitenedConv2D(keras.layers.Conv2D):
    """A bias-free convolution whose kernel acts on whitened patches.

    Mean colour holds most of a patch's variance, so a plain kernel starts out blind to edges. The
    two matrices are multiplied first, so this costs no more than one convolution.
    """

    # A convolution's own versions store only its kernel and bias.
    save_own_variables = keras.Layer.save_own_variables
    load_own_variables = keras.Layer.load_own_variables

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "use_bias": False})

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        self.whitening = self.add_weight(
            shape=[math.prod(self.kernel.shape[:3])] * 2,
            initializer="identity",
            trainable=False,
            autocast=False,
            name="whitening",
        )

    def adapt(self, maps: tf.Tensor) -> None:
        """Sets the ZCA whitening of the patches of float32 inputs [N, H, W, C]."""
        patches = tf.image.extract_patches(
            maps, [1, *self.kernel_size, 1], [1, *self.strides, 1], [1] * 4, "VALID"
        )
        covariance = np.cov(np.reshape(patches, (-1, patches.shape[-1])), rowvar=False, bias=True)
        variances, axes = np.linalg.eigh(covariance)
        self.whitening.assign(axes / np.sqrt(variances + _FLOOR * variances.mean() + 1e-6) @ axes.T)

    def on_patches(self, kernel: tf.Tensor) -> tf.Tensor:
        """Returns the float32 kernel that does the same to patches as they are."""
        mixed = self.whitening.value @ tf.reshape(tf.cast(kernel, tf.float32), [-1, self.filters])
        return tf.reshape(mixed, kernel.shape)

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return super().convolution_op(inputs, tf.cast(self.on_patches(kernel), inputs.dtype))
