"""The decoder of `fast`, which matches places between two early maps instead of pooling them."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import to_pixels
from tf_equivariant.geometry.fitting import fit_homographies
from tf_equivariant.geometry.matrices import adjugate, unit_corner
from tf_equivariant.geometry.polishing import polish, working_copy
from tf_equivariant.geometry.views import Pyramids, size_of
from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.recipes.matching import Matcher, in_unit_frame

# Clockwise on the screen, in the unit frame.
QUARTER_TURNS = np.stack(
    [
        np.linalg.matrix_power(np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]), turn)
        for turn in range(4)
    ]
)
# Every cell seeks a match, since a small view has few.
MATCHER = Matcher(spacing=1, temperature=0.1)
_HIDDEN, _WIDTH = 128, 64
# In the unit frame: how far a place usually moves once the turn is undone, and a match's error.
_REACH, _TOLERANCE = 0.5, 0.06
_SEEDS = 8
# The side at which the refinement starts, where `estimate` is within a pixel or two.
_FIRST_SIDE = 32
# Smaller images are enlarged for the refinement, which needs enough tiles to judge its result.
_LEAST_POLISHED = 64


class CorrelationDecoder(keras.layers.Layer):
    """Takes maps [N, h, w, C] to float32 unit descriptors [N, h, w, D] of their cells."""

    def __init__(self, synchronized: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        dtype = self.dtype_policy
        self.hidden = keras.layers.Dense(_HIDDEN, use_bias=False, dtype=dtype, name="cell_hidden")
        self.norm = FusedBatchNormalization(
            momentum=0.9, synchronized=synchronized, dtype=dtype, name="cell_norm"
        )
        self.last = keras.layers.Dense(_WIDTH, dtype=dtype, name="cell_output")

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.hidden.build(input_shape)
        self.norm.build((None, 1, 1, _HIDDEN))
        self.last.build((None, _HIDDEN))

    def call(self, maps: tf.Tensor, training: bool = False) -> tf.Tensor:
        # As rows: with more axes, a dense layer's gradient is a product for every image.
        _, height, width, channels = maps.shape
        hidden = tf.reshape(self.hidden(tf.reshape(maps, [-1, channels])), [-1, 1, 1, _HIDDEN])
        hidden = tf.reshape(tf.nn.relu(self.norm(hidden, training=training)), [-1, _HIDDEN])
        cells = tf.math.l2_normalize(tf.cast(self.last(hidden), tf.float32), -1)
        return tf.reshape(cells, [-1, height, width, _WIDTH])


def estimate(
    describe: Callable[[tf.Tensor], tf.Tensor], source: tf.Tensor, target: tf.Tensor
) -> tf.Tensor:
    """Returns unit-frame matrices [N, 3, 3] between square images [N, S, S, C].

    The source is matched at each quarter turn, and the plane that most matches agree on wins.
    """
    sources = [source]
    for _ in range(3):
        sources.append(tf.reverse(tf.transpose(sources[-1], [0, 2, 1, 3]), [2]))
    maps, count = describe(tf.concat([*sources, target], 0)), tf.shape(source)[0]
    turned, targets = maps[: 4 * count], tf.tile(maps[4 * count :], [4, 1, 1, 1])
    ends, chances = MATCHER.best(turned, targets, _REACH * maps.shape[1] / 2)
    starts, ends = (in_unit_frame(x, maps.shape[1:3]) for x in (MATCHER.places(maps), ends))
    weights = tf.sqrt(chances)
    fits, agreed = fit_homographies(starts, ends, weights, _TOLERANCE, _SEEDS)
    turns = tf.argmax(tf.reshape(tf.reduce_sum(agreed * weights, 1), [4, count]), 0)
    fits = tf.gather(fits, tf.cast(turns, tf.int32) * count + tf.range(count))
    return tf.cast(fits @ tf.gather(QUARTER_TURNS, turns), tf.float32)


def refined(source: tf.Tensor, target: tf.Tensor, unit: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Improves `estimate`'s matrices on the pixels of images [N, H, W, C] of any two sizes.

    Returns:
        Pixel matrices [N, 3, 3], and confidences [N].
    """

    def one(pair: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        (first, from_source), (second, from_target) = (
            working_copy(image, _LEAST_POLISHED) for image in pair[:2]
        )
        start = to_pixels(tf.cast(pair[2], tf.float64), size_of(first), size_of(second))
        found = polish(Pyramids([first, second]), start, tf.constant(_FIRST_SIDE, tf.float64))
        matrix = unit_corner(adjugate(from_target) @ found.matrix @ from_source)
        return tf.cast(matrix, tf.float32), tf.cast(found.confidence, tf.float32)

    outputs = tf.TensorSpec([3, 3]), tf.TensorSpec([])
    return tf.map_fn(one, (source, target, unit), fn_output_signature=outputs)
