"""The base classes of backbones, and batch-normalisation folding for their exports."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.layers.accelerated import Conv2D
from tf_equivariant.layers.whitening import WhitenedConv2D

Step = Callable[[tf.Tensor], tf.Tensor]


class Backbone(keras.Model):
    """Maps images [N, H, W, C] in 0–255 to each block's feature map [N, h, w, c], by name.

    A subclass writes `call`, and sets `least_side` if it needs images of at least so many pixels.

    Args:
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.

    Example:
        >>> from tf_equivariant.backbones import Backbone
        >>> class Pixels(Backbone):
        ...     def call(self, images, training=False):
        ...         return {"block1": images / 255}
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
        """Does any data-dependent initialisation, from a sample of training views."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sync_batch_norm": self.sync_batch_norm}


class ConvolutionalBackbone(Backbone):
    """A sequence of named blocks, which a subclass lists in `define_blocks`.

    Args:
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.
        last_block: The block at which to truncate the network; by default it is whole.

    Example:
        >>> import keras
        >>> from tf_equivariant.backbones import ConvolutionalBackbone
        >>> class OneBlock(ConvolutionalBackbone):
        ...     def define_blocks(self):
        ...         return {"block1": [*self.unit("block1", 8, 3), self.halving()]}
        >>> OneBlock()(keras.Input((32, 32, 3)))["block1"].shape
        (None, 16, 16, 8)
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
        x = tf.cast(normalise_input(images), self.compute_dtype)
        maps = {}
        for name, block in self.blocks.items():
            if self._folded and not training:
                for step in self._folded(name):
                    x = step(x)
            else:
                for layer in block:
                    x = layer(x, training=training)
            maps[name] = x
        return maps

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "last_block": self.last_block}


@contextmanager
def folded(backbone: object) -> Iterator[None]:
    """Folds a `ConvolutionalBackbone`'s batch normalisations into its convolutions, for an export.

    Its weights become float32 constants meanwhile. oneDNN runs a constant kernel, its bias and a
    ReLU as one op, and reorders the kernel only once.
    """
    if not isinstance(backbone, ConvolutionalBackbone):
        yield
        return
    steps = {name: _fold_block(block) for name, block in backbone.blocks.items()}
    # Keras would track the layers in a dictionary, but does not look behind a function.
    backbone._folded = steps.__getitem__
    try:
        yield
    finally:
        backbone._folded = None


def normalise_input(images: tf.Tensor) -> tf.Tensor:
    """Maps intensities in 0–255 to float32 in about ±2, which is what the first layer sees."""
    return (tf.cast(images, tf.float32) - 127.5) / 64


def _fold_block(layers: Sequence[keras.Layer]) -> list[Step]:
    steps: list[Step] = []
    for before, layer in zip([None, *layers], layers, strict=False):
        if type(layer) is FusedBatchNormalization and _can_fold(before, layer):
            steps[-1] = _fold_norm(before, layer)
        else:
            steps.append(layer)
    return steps


def _can_fold(convolution: keras.Layer, norm: FusedBatchNormalization) -> bool:
    return (
        type(convolution) in (Conv2D, WhitenedConv2D)
        and convolution.activation is keras.activations.linear
        and {*convolution.dilation_rate, convolution.groups} == {1}
        and norm.axis in (-1, 3)
        and len(norm.weights) == 4
    )


def _fold_norm(convolution: keras.layers.Conv2D, norm: FusedBatchNormalization) -> Step:
    gamma, beta, mean, variance = norm.get_weights()
    scale, kernel = gamma / np.sqrt(variance + norm.epsilon), convolution.kernel.value
    if isinstance(convolution, WhitenedConv2D):
        kernel = convolution.on_patches(kernel)
    # An export stores a tensor once, but an array again in each function that uses it.
    kernel, bias = kernel * scale, tf.constant(beta - mean * scale)
    strides, padding = convolution.strides, convolution.padding.upper()
    return lambda maps: tf.nn.bias_add(tf.nn.conv2d(maps, kernel, strides, padding), bias)
