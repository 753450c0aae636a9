"""Convolutions that wrap round a polar view, so that their maps turn as it does."""

from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.recipes.posefree.polar import RINGS, SPOKES

# The last map has this many places round the circle, so turns by 45° roll it exactly.
SECTORS = 8


class PolarNetwork(keras.layers.Layer):
    """From polar views [N, 48, 16, C], in levels about 0, to maps [N, sectors, rings, c] by name.

    The blocks have 16×8, 16×4, 8×2 and 8×1 places. Each of the last sees most of the circle.

    Args:
        channels: C.
        widths: The four blocks' channels.
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.
    """

    def __init__(
        self, channels: int, widths: tuple[int, ...], sync_batch_norm: bool, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        dtype, plain = self.dtype_policy, {"use_bias": False, "dtype": self.dtype_policy}
        self.mixers = [
            keras.layers.Conv2D(widths[0], (5, 4), (3, 2), name="block1_conv", **plain),
            keras.layers.Conv2D(widths[1], 3, name="block2_conv", **plain),
            keras.layers.Conv2D(widths[2], 3, name="block3_conv", **plain),
            # A convolution too, but on maps this small a product is twice as fast.
            keras.layers.Dense(widths[3], name="block4_conv", **plain),
        ]
        self.norms = [
            FusedBatchNormalization(
                momentum=0.9,
                epsilon=1e-5,
                synchronized=sync_batch_norm,
                dtype=dtype,
                name=f"block{number}_norm",
            )
            for number in range(1, 5)
        ]
        self.built = True
        self.call(tf.zeros((1, SPOKES, RINGS, channels)))

    def call(self, views: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        maps: dict[str, tf.Tensor] = {}

        def block(x: tf.Tensor) -> tf.Tensor:
            index = len(maps)
            x = tf.nn.relu(self.norms[index](self.mixers[index](x), training=training))
            return maps.setdefault(f"block{index + 1}", x)

        x = block(_padded(tf.cast(views / 64, self.compute_dtype)))
        x = block(_padded(tf.nn.max_pool2d(x, (1, 2), (1, 2), "VALID")))
        x = block(_wrapped(tf.nn.max_pool2d(x, (2, 1), (2, 1), "VALID")))
        x = tf.reshape(x, [-1, SECTORS, 1, x.shape[2] * x.shape[3]])
        first, middle, last = _ends(x)
        before, after = tf.concat([last, first, middle], 1), tf.concat([middle, last, first], 1)
        block(tf.concat([before, x, after], 3))
        return maps


def _ends(maps: tf.Tensor) -> list[tf.Tensor]:
    """Splits off the first and last sectors. The gradients of slices would take 15% of a step."""
    return tf.split(maps, [1, maps.shape[1] - 2, 1], 1)


def _wrapped(maps: tf.Tensor) -> tf.Tensor:
    first, middle, last = _ends(maps)
    return tf.concat([last, first, middle, last, first], 1)


def _padded(maps: tf.Tensor) -> tf.Tensor:
    return tf.pad(_wrapped(maps), [[0, 0], [0, 0], [1, 1], [0, 0]])
