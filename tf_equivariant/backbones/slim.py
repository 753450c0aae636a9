"""A backbone narrow enough for large inputs on a processor."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.convolutional import ConvolutionalBackbone, centred


@keras.saving.register_keras_serializable("tf_equivariant")
class SlimConvNet(ConvolutionalBackbone):
    """Six convolutions. At 128 px, its blocks are 64×64×16, 32×32×32 and 16×16×64."""

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        def block(name: str, width: int, depth: int) -> list[keras.Layer]:
            # An even kernel centres each output on the pixels that it stands for.
            layers = self.unit(f"{name}_1", width, 4, stride=2)
            for index in range(2, depth + 1):
                layers += self.unit(f"{name}_{index}", width, 3)
            return layers

        return {
            "block1": block("block1", 16, 1),
            "block2": block("block2", 32, 2),
            "block3": block("block3", 64, 3),
        }

    def folded(self) -> Callable[[tf.Tensor], dict[str, tf.Tensor]]:
        """Returns inference in float32, with today's weights and normalisations as constants.

        Without AVX-512, oneDNN is 500 times slower on a batch of one image, unless the kernel is
        a constant and has a bias.
        """
        units = []
        for name, block in self.blocks.items():
            for convolution, norm in zip(block[::3], block[1::3], strict=True):
                gamma, beta, mean, variance = norm.get_weights()
                scale = gamma / np.sqrt(variance + norm.epsilon)
                kernel = convolution.get_weights()[0] * scale
                units.append((name, kernel, convolution.strides, beta - mean * scale))

        def call(images: tf.Tensor) -> dict[str, tf.Tensor]:
            x, maps = centred(images), {}
            for name, kernel, strides, bias in units:
                x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, strides, "SAME"), bias))
                maps[name] = x
            return maps

        return call
