"""The AlexNet of the AET papers' ImageNet experiments."""

import keras

from tf_equivariant.backbones.convolutional import ConvolutionalBackbone
from tf_equivariant.layers.pooling import GridPooling

_DENSE_WIDTH = 4_096


@keras.saving.register_keras_serializable("tf_equivariant")
class AlexNet(ConvolutionalBackbone):
    """With batch normalisation, and no groups, response normalisation or dropout.

    At 224 px, `conv1` to `conv5` are 55×55×64, 27×27×192, 13×13×384, 13×13×256 and 13×13×256, each
    before its pooling. `fc6` and `fc7` are 1×1×4096.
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
