"""The task of `fast`: where each cell of a crop lies in another, and which way up a crop is.

The decoder of `fast`, which matches places between two early maps instead of pooling them.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.geometry.homography import draw_homographies
from tf_equivariant.geometry.lucas_kanade import polish, working_copy
from tf_equivariant.geometry.matrices import adjugate, unit_corner
from tf_equivariant.geometry.pyramids import Pyramids, size_of
from tf_equivariant.geometry.robust_fitting import fit_homographies
from tf_equivariant.geometry.warping import resize
from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.recipes.aet.task import Task
from tf_equivariant.recipes.matching import Matcher, in_unit_frame
from tf_equivariant.recipes.method import Tensors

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


_CELLS = 8, 16  # the least and the most along a side of the maps that are decoded
# A turned crop's area over the others': a small part of a thing hardly shows which way is up.
_TURNED_AREA = 2.0


class MatchedCrops(Task):
    """A term with a weight of 0 is left out, so that it costs no time."""

    @property
    def _layer(self) -> str:
        """The second: later maps are too coarse, and the first knows too little of objects."""
        return list(self.model.map_shapes)[:2][-1]

    def layers(self) -> dict[str, keras.Layer]:
        model, settings = self.model, self.settings
        decoder = CorrelationDecoder(
            settings.sync_batch_norm, dtype=model.dtype_policy, name="decoder"
        )
        decoder.build((None, *model.map_shapes[self._layer]))
        decoder.trainable = bool(settings.matching_weight or settings.geodesic_weight)
        turner = {"turner": self.perceptron("turner", 256, 4)} if settings.turn_weight else {}
        return {"decoder": decoder, **turner}

    def term_weights(self) -> dict[str, float]:
        weights = {
            self.settings.loss: self.settings.geodesic_weight,
            "matching": self.settings.matching_weight,
            "turn": self.settings.turn_weight,
        }
        return {name: weight for name, weight in weights.items() if weight}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> tuple[Tensors, tf.Tensor]:
        model, wanted, terms = self.model, self.term_weights(), {}
        views, unit = self.crops(images, draws)
        count = views.shape[0] or tf.shape(views)[0]
        if "turn" in wanted:
            # Of every other image, since these views serve no other term.
            some = tf.gather(images, tf.range(0, draws.count, 2))
            turned, turns = self.turned(some, draws.apart(some.shape[0] or tf.shape(some)[0]))
            views = tf.concat([views, turned], 0)
        maps = model.backbone(views, training=training)
        # A split, since the gradient of a slice is several times slower.
        (early, _), (last, apart) = (
            tf.split(maps[name], [count, -1]) for name in (self._layer, model.last_layer)
        )
        if model.decoder.trainable:
            terms = self._matching(model.decoder(early, training=training), unit)
        if "turn" in wanted:
            logits = tf.cast(model.turner(pool_to_grid(apart, 1), training=training), tf.float32)
            choice = tf.nn.sparse_softmax_cross_entropy_with_logits(turns, logits)
            terms["turn"] = tf.repeat(choice, 2)[: draws.count]
        return terms, last

    def _matching(self, cells: tf.Tensor, unit: tf.Tensor) -> Tensors:
        """Matches each crop of an image with the next, and the last with the first."""
        settings, terms = self.settings, {}

        def following(each: tf.Tensor) -> tf.Tensor:
            by_image = tf.reshape(each, [-1, settings.crops, math.prod(each.shape[1:])])
            return tf.reshape(tf.roll(by_image, -1, 1), [-1, *each.shape[1:]])

        seen = MATCHER.compare(cells, following(cells), following(unit) @ adjugate(unit))
        if settings.matching_weight:
            terms["matching"] = tf.reduce_mean(tf.reshape(seen.entropy(), [-1, settings.crops]), 1)
        if settings.geodesic_weight:
            # Of each image's first pair alone, since the loss's SVD runs on one core.
            terms[settings.loss] = seen.every(settings.crops).error(self.distance, [45])
        return terms

    def crops(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns views [N · crops, ...], image by image, and the matrices to them."""
        draws = draws.apart(draws.count * self.settings.crops)
        unit = self.model.draw_crops(draws)
        # A gather, which is several times faster than `tf.repeat`.
        repeated = tf.gather(images, tf.range(draws.count) // self.settings.crops)
        return self._view(repeated, unit, draws), unit

    def turned(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a view of each image, and its clockwise quarter turns [N]."""
        turns = tf.cast(draws.uniform(high=4.0), tf.int32)
        unit = tf.gather(np.float32(QUARTER_TURNS), turns) @ self.model.draw_crops(
            draws, _TURNED_AREA
        )
        return self._view(images, unit, draws), turns

    def _view(self, images: tf.Tensor, unit: tf.Tensor, draws: Draws) -> tf.Tensor:
        return self.model.jitter(self.model.view(images, unit), draws, self.settings.colour_jitter)

    def shown(self, images: tf.Tensor, draws: Draws) -> list[tf.Tensor]:
        views, count = self.crops(images, draws)[0], self.settings.crops
        turned = [self.turned(images, draws)[0]] if self.settings.turn_weight else []
        return [*(views[start::count] for start in range(count)), *turned]

    def pair(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        true, _ = draw_homographies(draws, self.settings.scale_range, self.settings.corner_shift)
        source = resize(images, self.size)
        return source, warp(source, to_pixels(true, self.size), fill="reflect"), true

    @property
    def size(self) -> tuple[int, int]:
        longest = max(self.model.window_size)
        stride = 2 ** round(math.log2(longest / max(self.model.map_shapes[self._layer][:2])))
        least, most = (cells * stride for cells in _CELLS)
        return (max(min(longest, most), least, self.model.backbone.least_side),) * 2

    def predict(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        def describe(images: tf.Tensor) -> tf.Tensor:
            return self.model.decoder(self.model.backbone(images, training=False)[self._layer])

        return estimate(describe, source, target)
