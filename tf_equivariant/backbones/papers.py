"""The backbones of the AET papers: Network in Network for CIFAR-10, and AlexNet for ImageNet."""

import keras

from tf_equivariant.backbones.base import ConvolutionalBackbone
from tf_equivariant.layers.pooling import GridPooling

_DENSE_WIDTH = 4_096  # units in AlexNet's `fc6` and `fc7`, as published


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
