"""Small convolutional networks that train in minutes on a CPU."""

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.base import ConvolutionalBackbone, normalise_input
from tf_equivariant.layers.convolution import Conv2D
from tf_equivariant.layers.whitening import WhitenedConv2D


@keras.saving.register_keras_serializable("tf_equivariant")
class SmallConvNet(ConvolutionalBackbone):
    """A VGG-style network of six convolutions, in four blocks of 64, 128, 256 and 256 channels.

    Example:
        >>> import keras
        >>> from tf_equivariant.backbones import SmallConvNet
        >>> SmallConvNet()(keras.Input((32, 32, 3)))["block4"].shape
        (None, 4, 4, 256)
    """

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        pool = self.halving
        return {
            # The stem is strided, since full-size maps cost much memory traffic and add little.
            "block1": self.unit("block1_1", 64, 4, stride=2) + self.unit("block1_2", 64, 3),
            "block2": [pool(), *self.unit("block2_1", 128, 3), *self.unit("block2_2", 128, 3)],
            "block3": [pool(), *self.unit("block3_1", 256, 3)],
            "block4": self.unit("block4_1", 256, 3),
        }


@keras.saving.register_keras_serializable("tf_equivariant")
class QuickConvNet(SmallConvNet):
    """`SmallConvNet`, initialised to learn the most from its first few thousand steps.

    The stem has ZCA patch whitening, and the later convolutions have a partial Dirac (identity)
    initialisation, as in the fast CIFAR-10 training of Jordan (2024).
    """

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        blocks = super().define_blocks()
        blocks["block1"][0] = WhitenedConv2D(
            64, 4, 2, "same", dtype=self.dtype_policy, name="block1_1_conv"
        )
        for block in blocks.values():
            for layer in block:
                if isinstance(layer, Conv2D):
                    layer.kernel_initializer = _dirac_initialiser
        return blocks

    def adapt(self, images: tf.Tensor) -> None:
        self.blocks["block1"][0].adapt(normalise_input(images))


@keras.saving.register_keras_serializable("tf_equivariant")
class SlimConvNet(ConvolutionalBackbone):
    """A narrow network for large images: six convolutions, in blocks of 16, 32 and 64 channels.

    Example:
        >>> import keras
        >>> from tf_equivariant.backbones import SlimConvNet
        >>> SlimConvNet()(keras.Input((128, 128, 3)))["block3"].shape
        (None, 16, 16, 64)
    """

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


@keras.saving.register_keras_serializable("tf_equivariant")
class TinyConvNet(ConvolutionalBackbone):
    """A network for digits and glyphs: three convolutions, of 32, 64 and 128 channels."""

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        return {
            "block1": self.unit("block1", 32, 4, stride=2),
            "block2": [self.halving(), *self.unit("block2", 64, 3)],
            "block3": [self.halving(), *self.unit("block3", 128, 3)],
        }


def _dirac_initialiser(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    """Returns a kernel [h, w, C, D ≥ C] whose first C filters copy a channel each."""
    height, width, inputs, outputs = shape
    kernel = keras.initializers.VarianceScaling(1 / 3)(shape, dtype)
    identity = np.zeros(shape, dtype)
    identity[height // 2, width // 2] = np.eye(inputs, outputs)
    return tf.concat([identity[..., :inputs], kernel[..., inputs:]], -1)
