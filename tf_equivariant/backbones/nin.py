"""The Network-in-Network of the AET papers' CIFAR-10 experiments."""

import keras

from tf_equivariant.backbones.convolutional import ConvolutionalBackbone


@keras.saving.register_keras_serializable("tf_equivariant")
class NIN(ConvolutionalBackbone):
    """Four blocks of three convolutions. At 32 px, `block2` to `block4` are 8×8×192."""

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
