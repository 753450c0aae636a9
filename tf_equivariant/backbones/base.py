"""What every backbone states.

What our own backbones share.

Inference with each normalisation multiplied into the convolution before it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.layers.convolution import Conv2D
from tf_equivariant.layers.whitening import WhitenedConv2D


class Backbone(keras.Model):
    """Takes images [N, H, W, C] in 0–255, and returns each block's map [N, h, w, c] by name.

    Its `call` takes `images` and `training`. `least_side` is the smallest image that it can take.

    Args:
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.
    """

    least_side = 1

    def __init__(self, sync_batch_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.sync_batch_norm = sync_batch_norm

    def check_size(self, height: int, width: int) -> None:
        if min(height, width) < self.least_side:
            raise UserError(
                f"this backbone needs views of at least {self.least_side} px, not "
                f"{width}×{height}; give a larger --image-size"
            )

    def adapt(self, images: tf.Tensor) -> None:
        """Fits to a sample of training views whatever must be set before the first step."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sync_batch_norm": self.sync_batch_norm}


Step = Callable[[tf.Tensor], tf.Tensor]


def fold(layers: Sequence[keras.Layer]) -> list[Step]:
    """Returns float32 steps that give what the layers give today.

    oneDNN runs a constant kernel, its bias and a ReLU as one op, and reorders the kernel just once.
    """
    steps: list[Step] = []
    for before, layer in zip([None, *layers], layers, strict=False):
        if type(layer) is FusedBatchNormalization and _is_plain(before, layer):
            steps[-1] = _folded(before, layer)
        else:
            steps.append(layer)
    return steps


def _is_plain(convolution: keras.Layer, norm: FusedBatchNormalization) -> bool:
    return (
        type(convolution) in (Conv2D, WhitenedConv2D)
        and convolution.activation is keras.activations.linear
        and {*convolution.dilation_rate, convolution.groups} == {1}
        and norm.axis in (-1, 3)
        and len(norm.weights) == 4
    )


def _folded(convolution: keras.layers.Conv2D, norm: FusedBatchNormalization) -> Step:
    gamma, beta, mean, variance = norm.get_weights()
    scale, kernel = gamma / np.sqrt(variance + norm.epsilon), convolution.kernel.value
    if isinstance(convolution, WhitenedConv2D):
        kernel = convolution.on_patches(kernel)
    # Tensors, not arrays: an export then stores each once, however many functions use it.
    kernel, bias = kernel * scale, tf.constant(beta - mean * scale)
    strides, padding = convolution.strides, convolution.padding.upper()
    return lambda maps: tf.nn.bias_add(tf.nn.conv2d(maps, kernel, strides, padding), bias)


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
