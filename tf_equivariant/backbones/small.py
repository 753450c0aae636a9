"""A backbone that learns in minutes on a processor."""

import keras

from tf_equivariant.backbones.convolutional import ConvolutionalBackbone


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
