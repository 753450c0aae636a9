"""A backbone for digits, glyphs and other small pictures of one thing."""

import keras

from tf_equivariant.backbones.convolutional import ConvolutionalBackbone


@keras.saving.register_keras_serializable("tf_equivariant")
class TinyConvNet(ConvolutionalBackbone):
    """Three convolutions. At 32 px, its blocks are 16×16×32, 8×8×64 and 4×4×128."""

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        return {
            "block1": self.unit("block1", 32, 4, stride=2),
            "block2": [self.halving(), *self.unit("block2", 64, 3)],
            "block3": [self.halving(), *self.unit("block3", 128, 3)],
        }
