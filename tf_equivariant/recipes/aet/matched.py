"""The task of `fast`: where each cell of a crop lies in another, and which way up a crop is."""

import math

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.geometry.matrices import adjugate
from tf_equivariant.geometry.sampling import draw_homographies
from tf_equivariant.geometry.warping import resize
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.recipes.aet.correlation import (
    MATCHER,
    QUARTER_TURNS,
    CorrelationDecoder,
    estimate,
)
from tf_equivariant.recipes.aet.task import Task
from tf_equivariant.recipes.method import Tensors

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
