"""A backbone narrow enough for large inputs on a processor."""

import keras

from tf_equivariant.backbones.convolutional import ConvolutionalBackbone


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
