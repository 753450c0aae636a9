"""The built-in convolutional networks.

The first five are small, and train in minutes on a CPU. The others are the AET papers' backbones:
Network in Network for CIFAR-10, and AlexNet for ImageNet.
"""

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.base import ConvolutionalBackbone, normalise_input
from tf_equivariant.layers.accelerated import Conv2D
from tf_equivariant.layers.pooling import GridPooling
from tf_equivariant.layers.whitening import WhitenedConv2D

_DENSE_WIDTH = 4_096  # units in AlexNet's `fc6` and `fc7`, as published


@keras.saving.register_keras_serializable("tf_equivariant")
class SmallConvNet(ConvolutionalBackbone):
    """A VGG-style network of six convolutions, in four blocks of 64, 128, 256 and 256 channels.

    Example:
        >>> import keras
        >>> from tf_equivariant.backbones import SmallConvNet
        >>> SmallConvNet()(keras.Input((32, 32, 3)))["block4"].shape
        (None, 4, 4, 256)
    """

    width = 128  # the channels of block 2; the later blocks have twice as many

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        pool, width = self.halving, self.width
        return {
            # The stem is strided, since full-size maps cost much memory traffic and add little.
            "block1": self.unit("block1_1", 64, 4, stride=2) + self.unit("block1_2", 64, 3),
            "block2": [pool(), *self.unit("block2_1", width, 3), *self.unit("block2_2", width, 3)],
            "block3": [pool(), *self.unit("block3_1", 2 * width, 3)],
            "block4": self.unit("block4_1", 2 * width, 3),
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
class WideConvNet(QuickConvNet):
    """`QuickConvNet` with blocks of 64, 256, 512 and 512 channels, for longer runs.

    The first block stays narrow: its maps are the largest, so its channels cost the most time.
    """

    width = 256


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


@keras.saving.register_keras_serializable("tf_equivariant")
class NIN(ConvolutionalBackbone):
    """Network in Network (Lin et al., 2014), in four blocks of three convolutions.

    Example:
        >>> import keras
        >>> from tf_equivariant.backbones import NIN
        >>> NIN()(keras.Input((32, 32, 3)))["block2"].shape
        (None, 8, 8, 192)
    """

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        def block(name: str, kernel: int, *widths: int) -> list[keras.Layer]:
            return [
                layer
                for index, width in enumerate(widths)
                for layer in self.unit(f"{name}_{index + 1}", width, 1 if index else kernel)
            ]

        def pool(kind: type[keras.Layer]) -> list[keras.Layer]:
            # "same" would pad one side only, and the authors pad both.
            dtype = self.dtype_policy
            return [keras.layers.ZeroPadding2D(1, dtype=dtype), kind(3, 2, dtype=dtype)]

        return {
            "block1": block("block1", 5, 192, 160, 96) + pool(keras.layers.MaxPooling2D),
            "block2": block("block2", 5, 192, 192, 192) + pool(keras.layers.AveragePooling2D),
            "block3": block("block3", 3, 192, 192, 192),
            "block4": block("block4", 3, 192, 192, 192),
        }


@keras.saving.register_keras_serializable("tf_equivariant")
class AlexNet(ConvolutionalBackbone):
    """AlexNet (Krizhevsky et al., 2012), with batch normalisation and no groups, LRN or dropout.

    At 224 px, `conv1` to `conv5` are 55×55×64, 27×27×192, 13×13×384, 13×13×256 and 13×13×256, each
    before its pooling. `fc6` and `fc7` are 1×1×4096.

    Example:
        >>> import keras
        >>> from tf_equivariant.backbones import AlexNet
        >>> AlexNet(last_block="conv2")(keras.Input((224, 224, 3)))["conv2"].shape
        (None, 27, 27, 192)
    """

    least_side = 63

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        dtype = self.dtype_policy

        def pool() -> keras.Layer:
            return keras.layers.MaxPooling2D(3, 2, dtype=dtype)

        def dense(name: str) -> list[keras.Layer]:
            return [
                keras.layers.Flatten(dtype=dtype),
                keras.layers.Dense(_DENSE_WIDTH, use_bias=False, dtype=dtype, name=f"{name}_dense"),
                keras.layers.Reshape((1, 1, _DENSE_WIDTH), dtype=dtype),
                *self.activation(name),
            ]

        stem = self.unit("conv1", 64, 11, stride=4, padding="valid")
        return {
            "conv1": [keras.layers.ZeroPadding2D(2, dtype=dtype), *stem],
            "conv2": [pool(), *self.unit("conv2", 192, 5)],
            "conv3": [pool(), *self.unit("conv3", 384, 3)],
            "conv4": self.unit("conv4", 256, 3),
            "conv5": self.unit("conv5", 256, 3),
            # The grid changes nothing at 224 px, and lets the same weights take other sizes.
            "fc6": [pool(), GridPooling(6, dtype=dtype), *dense("fc6")],
            "fc7": dense("fc7"),
        }
