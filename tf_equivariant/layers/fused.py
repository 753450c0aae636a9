"""Drop-in Keras layers that train faster on a CPU, by controlling which ops are fused.

`FusedBatchNormalization` runs as one op where Keras uses many, and `Dense` keeps two ops apart.
"""

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("tf_equivariant")
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Keras's `BatchNormalization`, with its arguments, weights and results, but faster.

    Keras's layer casts to float32 and runs a dozen ops, which take almost half of a bfloat16
    step. This one runs `FusedBatchNormV3` on NHWC maps, and leaves other cases to Keras.

    Example:
        >>> import numpy as np
        >>> maps = np.float32([1, 3]).reshape(2, 1, 1, 1)
        >>> FusedBatchNormalization()(maps, training=True).numpy().ravel().tolist()
        [-1.0, 1.0]
    """

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        standard = self.scale and self.center and not self.renorm and not self.synchronized
        if not (standard and mask is None and inputs.shape.rank == 4 and self.axis in (-1, 3)):
            return super().call(inputs, training=training, mask=mask)

        updating = bool(training and self.trainable)
        outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=tf.cast(inputs, self.compute_dtype),
            scale=self.gamma.value,
            offset=self.beta.value,
            mean=[] if updating else self.moving_mean.value,
            variance=[] if updating else self.moving_variance.value,
            epsilon=self.epsilon,
            is_training=updating,
        )
        if updating:
            # The op reports the unbiased variance, and Keras tracks the biased one.
            count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)
            variance *= (count - 1) / count
            for moving, batch in (self.moving_mean, mean), (self.moving_variance, variance):
                moving.assign(moving.value * self.momentum + batch * (1 - self.momentum))
        return outputs


class Dense(keras.layers.Dense):
    """Keras's `Dense`, with its arguments, weights and results.

    TensorFlow fuses a product and its bias into one oneDNN op, which in float32 takes up to twice
    as long on a training batch as the two do apart. A reshape between them prevents that.

    The class must keep its parent's name, by which a `.keras` file finds the layer's weights.
    """

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        known_batch = inputs.shape.rank == 2 and inputs.shape[0]
        if not (known_batch and self.use_bias and inputs.dtype == tf.float32):
            return super().call(inputs)
        products = tf.reshape(tf.matmul(inputs, self.kernel.value), [-1, 1, self.units])
        return tf.reshape(self.activation(products + self.bias.value), [-1, self.units])
