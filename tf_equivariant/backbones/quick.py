"""`small`, set up to learn the most from its first few thousand steps."""

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.convolutional import centred
from tf_equivariant.backbones.small import SmallConvNet
from tf_equivariant.layers.convolution import Conv2D
from tf_equivariant.layers.patch_whitening import WhitenedConv2D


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
