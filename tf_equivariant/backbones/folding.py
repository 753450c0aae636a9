"""Inference with each normalisation multiplied into the convolution before it."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.layers.convolution import Conv2D
from tf_equivariant.layers.patch_whitening import WhitenedConv2D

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
