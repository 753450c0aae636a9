"""Whitening, of a model's output and of its input. Both are fitted by `adapt`, not trained.

`FeatureWhitening` is a partial PCA whitening of the features, which stops a few directions of high
variance from dominating every distance. `WhitenedConv2D` applies ZCA whitening (Bell and Sejnowski,
1997) to the patches of the first convolution.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.decomposition import PCA

from tf_equivariant.core.standardisation import deviations

# No principal component keeps more than this variance, in units of one standardised feature's.
# Full whitening would amplify noise, and blur clusters.
VARIANCE_CEILING = 10.0
# Images that the feature whitening is fitted to. More would steady it, and take longer to encode.
WHITENING_SAMPLE = 3_000
# The most components to shrink. It sets the shape of a stored weight.
_MAX_COMPONENTS = 128
# With fewer images than this for each component, the components would be the images themselves.
_ROWS_PER_COMPONENT = 10
# ZCA's regulariser, as a fraction of the mean variance. Weaker directions are mostly noise.
_ZCA_EPSILON = 0.003


class FeatureWhitening(keras.layers.Layer):
    """Shrinks the principal components of standardised features [N, D], and keeps their units.

    A component of variance v ends with v / (1 + v / `VARIANCE_CEILING`). Until `adapt` is called,
    the layer is the identity.
    """

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        shapes = {"mean": (size,), "deviation": (size,), "axes": (size, _MAX_COMPONENTS)}
        self.mean, self.deviation, self.axes = (
            self.add_weight(shape=shape, initializer="zeros", trainable=False, name=name)
            for name, shape in shapes.items()
        )
        self.built = True

    @property
    def adapted(self) -> bool:
        return bool(self.mean.numpy().any())

    def reset(self) -> None:
        """Makes the layer the identity again."""
        self.set_weights([np.zeros(weight.shape) for weight in self.weights])

    def adapt(self, features: np.ndarray) -> None:
        """Fits the layer to a sample of its inputs [N, D]."""
        mean, deviation = features.mean(0), features.std(0)
        axes = np.zeros(self.axes.shape)
        count = min(_MAX_COMPONENTS, len(features) // _ROWS_PER_COMPONENT, len(mean))
        if count and deviation.any():
            deviation = deviations(features)
            pca = PCA(count, random_state=0).fit((features - mean) / deviation)
            removed = 1 - (1 + pca.explained_variance_ / VARIANCE_CEILING) ** -0.5
            axes[:, :count] = pca.components_.T * np.sqrt(removed)
        self.set_weights([mean, deviation, axes])

    def call(self, features: tf.Tensor) -> tf.Tensor:
        axes, deviation = self.axes.value, self.deviation.value
        along = tf.math.divide_no_nan(features - self.mean.value, deviation) @ axes
        return features - tf.matmul(along, axes, transpose_b=True) * deviation


class WhitenedConv2D(keras.layers.Conv2D):
    """A convolution without a bias, whose kernel acts on ZCA-whitened patches.

    Mean colour holds most of a patch's variance, so an ordinary kernel starts out blind to edges.
    The whitening is multiplied into the kernel, so the layer costs no more than one convolution.
    """

    # `Conv2D` overrides these to store only its kernel and bias, which would lose the whitening.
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
        self.whitening.assign(
            axes / np.sqrt(variances + _ZCA_EPSILON * variances.mean() + 1e-6) @ axes.T
        )

    def on_patches(self, kernel: tf.Tensor) -> tf.Tensor:
        """Returns the equivalent float32 kernel for patches that are not whitened."""
        mixed = self.whitening.value @ tf.reshape(tf.cast(kernel, tf.float32), [-1, self.filters])
        return tf.reshape(mixed, kernel.shape)

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return super().convolution_op(inputs, tf.cast(self.on_patches(kernel), inputs.dtype))
