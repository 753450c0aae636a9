"""What our own backbones share."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.backbones.backbone import Backbone
from tf_equivariant.backbones.folding import Step, fold
from tf_equivariant.errors import choose
from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.layers.convolution import Conv2D


class ConvolutionalBackbone(Backbone):
    """A chain of named blocks. A subclass says what they are, in `define_blocks`.

    Args:
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.
        last_block: The chain ends with this one; by default it is whole.
    """

    def __init__(
        self, sync_batch_norm: bool = False, last_block: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(sync_batch_norm, **kwargs)
        self.last_block = last_block
        blocks = self.define_blocks()
        if last_block:
            end = choose({name: end for end, name in enumerate(blocks, 1)}, last_block, "block")
            blocks = dict(list(blocks.items())[:end])
        self.blocks = blocks
        self._folded: Callable[[str], list[Step]] | None = None

    def define_blocks(self) -> dict[str, list[keras.Layer]]:
        """Returns each block's layers, in order, made with `self.dtype_policy`."""
        raise NotImplementedError

    def unit(
        self, name: str, width: int, kernel: int, stride: int = 1, padding: str = "same"
    ) -> list[keras.Layer]:
        """Returns a bias-free convolution, batch normalisation and ReLU."""
        convolution = Conv2D(
            width,
            kernel,
            stride,
            padding,
            kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out"),
            dtype=self.dtype_policy,
            name=f"{name}_conv",
        )
        return [convolution, *self.activation(name)]

    def activation(self, name: str) -> list[keras.Layer]:
        """Returns batch normalisation and ReLU."""
        norm = FusedBatchNormalization(
            momentum=0.9,
            epsilon=1e-5,
            synchronized=self.sync_batch_norm,
            dtype=self.dtype_policy,
            name=f"{name}_norm",
        )
        return [norm, keras.layers.ReLU(dtype=self.dtype_policy)]

    def halving(self) -> keras.Layer:
        """Returns 2×2 max pooling."""
        return keras.layers.MaxPooling2D(2, padding="same", dtype=self.dtype_policy)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        for block in self.blocks.values():
            for layer in block:
                layer.build(input_shape)
                input_shape = layer.compute_output_shape(input_shape)

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        x = tf.cast(centred(images), self.compute_dtype)
        maps = {}
        for name, block in self.blocks.items():
            if self._folded and not training:
                x = functools.reduce(lambda x, step: step(x), self._folded(name), x)
            else:
                x = functools.reduce(lambda x, layer: layer(x, training=training), block, x)
            maps[name] = x
        return maps

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "last_block": self.last_block}


@contextmanager
def folded(backbone: object) -> Iterator[None]:
    """Surrounds the tracing of an export, in which one of ours takes its weights for constants."""
    if not isinstance(backbone, ConvolutionalBackbone):
        yield
        return
    # Behind a function, where Keras does not look for layers.
    backbone._folded = {name: fold(block) for name, block in backbone.blocks.items()}.__getitem__
    try:
        yield
    finally:
        backbone._folded = None


def centred(images: tf.Tensor) -> tf.Tensor:
    """Takes levels in 0–255 to float32 in about ±2, which is what the first layer sees."""
    return (tf.cast(images, tf.float32) - 127.5) / 64
