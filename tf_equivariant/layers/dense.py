"""A dense layer that trains faster on a processor."""

import keras
import tensorflow as tf


class Dense(keras.layers.Dense):
    """Keras's `Dense`, with its arguments, weights and results.

    TensorFlow joins a product and its bias into one oneDNN op, which in float32 takes up to twice
    as long on a training batch as the two do apart. A reshape between them prevents that.

    It must keep its parent's name: a `.keras` file finds a layer's weights by that of its class.
    """

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        known_batch = inputs.shape.rank == 2 and inputs.shape[0]
        if not (known_batch and self.use_bias and inputs.dtype == tf.float32):
            return super().call(inputs)
        products = tf.reshape(tf.matmul(inputs, self.kernel.value), [-1, 1, self.units])
        return tf.reshape(self.activation(products + self.bias.value), [-1, self.units])
