"""A first convolution that learns as if its patches were white noise."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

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
