"""The bare networks in stock Keras layers, in float32, on ready-made tensors."""

from collections.abc import Sequence

import keras
import tensorflow as tf
from keras import layers

from benchmarks.speed.timing import AEAE_SIZES, ALEXNET_LAYERS, NETWORKS, NIN_BLOCKS, measure

Parts = tuple[list[keras.Layer], ...]  # up to the features, the rest of the encoder, the decoder


def run(name: str, seconds: float) -> dict[str, float]:
    network = NETWORKS[name]
    parts = {"NIN": _nin, "AlexNet": _alexnet, "AEAE": _aeae}[name]()
    early, late, decoder = models = [keras.Sequential(part) for part in parts]
    optimizer = keras.optimizers.Adam(1e-5)
    views = tf.random.uniform((2 * network.batch_size, *network.seen))

    @tf.function
    def step(views: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            first, second = tf.split(late(early(views, training=True), training=True), 2)
            if name == "AEAE":
                clean, moved = tf.split(tf.reshape(views, [len(views), -1]), 2)
                drawn = tf.sigmoid(decoder(tf.concat([first, second, first + 0.1], 0)))
                loss = tf.reduce_mean(tf.square(drawn - tf.concat([clean, moved, moved], 0)))
            else:
                loss = tf.reduce_mean(tf.square(decoder(tf.concat([first, second], 1))))
        weights = [weight for model in models for weight in model.trainable_weights]
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    encode = tf.function(early)
    return measure(network, lambda: step(views), lambda count: encode(views[:count]), seconds)


def _activated(layer: keras.Layer) -> list[keras.Layer]:
    return [layer, layers.BatchNormalization(), layers.ReLU()]


def _nin() -> Parts:
    one, two, three, four = (
        [
            layer
            for side, width in zip((kernel, 1, 1), widths, strict=True)
            for layer in _activated(layers.Conv2D(width, side, padding="same", use_bias=False))
        ]
        for kernel, widths in NIN_BLOCKS
    )
    early = [*one, layers.MaxPooling2D(3, 2, "same"), *two, layers.AveragePooling2D(3, 2, "same")]
    return early, [*three, *four, layers.GlobalAveragePooling2D()], [layers.Dense(8)]


def _alexnet() -> Parts:
    *early, late = (
        _activated(layers.Conv2D(width, kernel, stride, padding, use_bias=False))
        + [layers.MaxPooling2D(3, 2)] * pooled
        for width, kernel, stride, _, pooled in ALEXNET_LAYERS
        for padding in ["same" if stride == 1 else "valid"]
    )
    late.append(layers.Flatten())
    for _ in range(2):
        late += _activated(layers.Dense(4_096, use_bias=False))
    padded = [layers.ZeroPadding2D(2), *(layer for block in early for layer in block)]
    return padded, late, [layers.Dense(8)]


def _aeae() -> Parts:
    def perceptron(sizes: Sequence[int]) -> list[keras.Layer]:
        return [*(layers.Dense(size, "relu") for size in sizes[1:-1]), layers.Dense(sizes[-1])]

    encoder = [layers.Flatten(), *perceptron(AEAE_SIZES)]
    return encoder, [layers.Identity()], perceptron(AEAE_SIZES[::-1])
