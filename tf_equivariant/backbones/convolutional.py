"""What the convolutional backbones share."""

from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.layers import FusedBatchNormalization


class ConvolutionalBackbone(keras.Model):
    """A chain of named blocks. A subclass says what they are, in `define_blocks`.

    It takes images [N, H, W, C] in 0–255, and returns each block's map [N, h, w, c] by name.

    Args:
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.
    """

    def __init__(self, sync_batch_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.sync_batch_norm = sync_batch_norm
        self.blocks = self.define_blocks()

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        raise NotImplementedError

    def unit(self, name: str, width: int, kernel: int, stride: int = 1) -> list[keras.Layer]:
        """Returns a bias-free convolution, batch normalisation and ReLU."""
        dtype = self.dtype_policy
        return [
            keras.layers.Conv2D(
                width,
                kernel,
                stride,
                padding="same",
                use_bias=False,
                kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out"),
                dtype=dtype,
                name=f"{name}_conv",
            ),
            FusedBatchNormalization(
                momentum=0.9,
                epsilon=1e-5,
                synchronized=self.sync_batch_norm,
                dtype=dtype,
                name=f"{name}_norm",
            ),
            keras.layers.ReLU(dtype=dtype),
        ]

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        for block in self.blocks.values():
            for layer in block:
                layer.build(input_shape)
                input_shape = layer.compute_output_shape(input_shape)

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        x = tf.cast((tf.cast(images, tf.float32) - 127.5) / 64, self.compute_dtype)
        maps = {}
        for name, block in self.blocks.items():
            for layer in block:
                x = layer(x, training=training)
            maps[name] = x
        return maps

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sync_batch_norm": self.sync_batch_norm}
