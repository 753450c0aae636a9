"""A backbone that learns in minutes on a processor.

`small`, set up to learn the most from its first few thousand steps.

A backbone narrow enough for large inputs on a processor.

A backbone for digits, glyphs and other small pictures of one thing.
"""

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.base import ConvolutionalBackbone, centred
from tf_equivariant.layers.convolution import Conv2D
from tf_equivariant.layers.whitening import WhitenedConv2D


@keras.saving.register_keras_serializable("tf_equivariant")
class SmallConvNet(ConvolutionalBackbone):
    """Six convolutions. At 32 px, its blocks are 16×16×64, 8×8×128, 4×4×256 and 4×4×256."""

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        pool = self.halving
        return {
            # A strided stem: full-size maps cost much memory traffic and add little.
            "block1": self.unit("block1_1", 64, 4, stride=2) + self.unit("block1_2", 64, 3),
            "block2": [pool(), *self.unit("block2_1", 128, 3), *self.unit("block2_2", 128, 3)],
            "block3": [pool(), *self.unit("block3_1", 256, 3)],
            "block4": self.unit("block4_1", 256, 3),
        }


@keras.saving.register_keras_serializable("tf_equivariant")
class QuickConvNet(SmallConvNet):
    """The stem sees whitened patches, and each later layer starts by passing its inputs on."""

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        blocks = super().define_blocks()
        blocks["block1"][0] = WhitenedConv2D(
            64, 4, 2, "same", dtype=self.dtype_policy, name="block1_1_conv"
        )
        for block in blocks.values():
            for layer in block:
                if isinstance(layer, Conv2D):
                    layer.kernel_initializer = _passing_on
        return blocks

    def adapt(self, images: tf.Tensor) -> None:
        self.blocks["block1"][0].adapt(centred(images))


def _passing_on(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    """Returns a kernel [h, w, C, D ≥ C] whose first C filters copy a channel each."""
    height, width, inputs, outputs = shape
    kernel = keras.initializers.VarianceScaling(1 / 3)(shape, dtype)
    copies = np.zeros(shape, dtype)
    copies[height // 2, width // 2] = np.eye(inputs, outputs)
    return tf.concat([copies[..., :inputs], kernel[..., inputs:]], -1)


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


@keras.saving.register_keras_serializable("tf_equivariant")
class TinyConvNet(ConvolutionalBackbone):
    """Three convolutions. At 32 px, its blocks are 16×16×32, 8×8×64 and 4×4×128."""

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        return {
            "block1": self.unit("block1", 32, 4, stride=2),
            "block2": [self.halving(), *self.unit("block2", 64, 3)],
            "block3": [self.halving(), *self.unit("block3", 128, 3)],
        }
