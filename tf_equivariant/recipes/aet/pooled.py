"""The papers' task: the homography from a view to its warp, from both pooled maps.

AET's decoders: from the features of a pair to its homography.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import homography_from_points, to_pixels, warp
from tf_equivariant.geometry.homography import (
    coefficient_deviations,
    draw_homographies,
    turned_corners,
)
from tf_equivariant.geometry.matrices import UNIT_CORNERS, adjugate
from tf_equivariant.geometry.warping import GREY
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.recipes.aet.recipe import AETSettings
from tf_equivariant.recipes.aet.task import Task
from tf_equivariant.recipes.method import Tensors

# Corners that each move by less than 0.5 stay convex. Sampled ones move by up to 0.45.
_OFFSET_BOUND = 0.48
# Well above the gradient of the geodesic loss away from its poles.
_CORNER_GRADIENT_LIMIT = 100.0


class CornerDecoder(keras.layers.Layer):
    """AETv2's decoder: one linear layer to the four corners, starting at the identity."""

    outputs = 8
    term_names: tuple[str, ...] = ()

    def __init__(self, settings: AETSettings, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.settings = settings
        self.dense = keras.layers.Dense(
            self.outputs,
            kernel_initializer=keras.initializers.RandomNormal(stddev=1e-3),
            dtype="float32",
            name="decoder_dense",
        )

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.dense.build(input_shape)

    def call(
        self, pairs: tf.Tensor, turns: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns unit-frame matrices [N, 3, 3] and any loss terms [N], for features [N, D].

        `turns` [N] are the true quarter turns, which only training knows.
        """
        offsets = tf.reshape(self.dense(pairs), [-1, 4, 2])
        return homography_from_points(UNIT_CORNERS, _limit_gradient(offsets + UNIT_CORNERS)), {}


class MatrixDecoder(CornerDecoder):
    """AETv1's decoder: one linear layer to the inverse's eight entries, in their deviations."""

    def call(
        self, pairs: tf.Tensor, turns: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        outputs = _limit_gradient(tf.reshape(self.dense(pairs), [-1, 4, 2]))
        deviations = coefficient_deviations(self.settings.scale_range, self.settings.corner_shift)
        # In float64, since the matrix loss inverts it again, and its best first guess is singular.
        changes = tf.cast(tf.reshape(outputs, [-1, 8]), tf.float64) * deviations
        changes = tf.reshape(tf.pad(changes, [[0, 0], [0, 1]]), [-1, 3, 3])
        return adjugate(tf.eye(3, dtype=tf.float64) + changes), {}


class TurnDecoder(CornerDecoder):
    """Chooses a quarter turn, and gives bounded offsets from that turn's corners.

    No path from one answer to another then crosses a pole of the geodesic loss.
    """

    outputs = 4 + 4 * 8
    term_names = ("turn",)

    def call(
        self, pairs: tf.Tensor, turns: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        logits, offsets = tf.split(self.dense(pairs), [4, 4 * 8], axis=-1)
        if turns is None:
            turns = tf.argmax(logits, -1, output_type=tf.int32)
        chosen = tf.einsum("nt,ntcx->ncx", tf.one_hot(turns, 4), tf.reshape(offsets, [-1, 4, 4, 2]))
        corners = turned_corners(turns) + _OFFSET_BOUND * tf.tanh(chosen)
        choice = tf.nn.sparse_softmax_cross_entropy_with_logits(turns, logits)
        return homography_from_points(UNIT_CORNERS, corners), {"turn": choice}


DECODERS = {"corners": CornerDecoder, "matrix": MatrixDecoder, "turns": TurnDecoder}


@tf.custom_gradient
def _limit_gradient(corners: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Clips each example's gradient, so that one near a pole cannot drown the batch."""
    # The loss is a mean, so each example's share of the gradient shrinks with the global batch.
    count = tf.shape(corners)[0] * tf.distribute.get_strategy().num_replicas_in_sync

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        limit = _CORNER_GRADIENT_LIMIT / tf.cast(count, tf.float64)
        # Near a pole, the squared norm overflows float32.
        clipped = tf.clip_by_norm(tf.cast(upstream, tf.float64), limit, axes=[1, 2])
        return tf.cast(clipped, upstream.dtype)

    return tf.identity(corners), gradient


class PooledPairs(Task):
    def layers(self) -> dict[str, keras.Layer]:
        decoder = DECODERS[self.settings.decoder](self.settings, name="decoder")
        decoder.build((None, 2 * self.model.last_width * self.settings.decoder_grid**2))
        return {"decoder": decoder}

    def term_weights(self) -> dict[str, float]:
        turn = dict.fromkeys(self.model.decoder.term_names, self.settings.turn_weight)
        return {self.settings.loss: self.settings.geodesic_weight, **turn}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> tuple[Tensors, tf.Tensor]:
        views, true, turns = self.views(images, draws)
        maps = self.model.backbone(tf.concat(views, 0), training=training)[self.model.last_layer]
        source, target, *other = tf.split(maps, len(views))
        predicted, terms = self._decode(source, target, turns)
        terms[self.settings.loss] = tf.cast(self.distance(true, predicted), tf.float32)
        return terms, tf.reshape(tf.stack([source, *other], 1), [-1, *maps.shape[1:]])

    def views(
        self, images: tf.Tensor, draws: Draws
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the views, the matrices from the first to the second, and their quarter turns.

        The views are a crop, its warp and, for the contrastive term, the other crops.
        """
        model, settings, crops = self.model, self.settings, self.model.draw_crops(draws)
        true, turns = draw_homographies(draws, settings.scale_range, settings.corner_shift)
        source = model.view(images, crops)
        # Sampled from the whole image, the target has no outline that gives the answer away.
        target = (
            model.view(images, true @ crops)
            if settings.fill == "reflect" or model.image.pad
            else warp(source, to_pixels(true, self.size), fill_value=GREY)
        )
        views = [source, target]
        if settings.contrastive_weight:
            views += [
                model.view(images, model.draw_crops(draws)) for _ in range(settings.crops - 1)
            ]
        return [model.jitter(each, draws, settings.colour_jitter) for each in views], true, turns

    def shown(self, images: tf.Tensor, draws: Draws) -> list[tf.Tensor]:
        return self.views(images, draws)[0]

    def pair(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        (source, target, *_), true, _ = self.views(images, draws)
        return source, target, true

    @property
    def size(self) -> tuple[int, int]:
        return self.model.view_size

    def predict(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        maps = self.model.backbone(tf.concat([source, target], 0), training=False)
        return tf.cast(self._decode(*tf.split(maps[self.model.last_layer], 2))[0], tf.float32)

    def _decode(
        self, source: tf.Tensor, target: tf.Tensor, turns: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        grid = self.settings.decoder_grid
        pairs = tf.concat([pool_to_grid(source, grid), pool_to_grid(target, grid)], 1)
        return self.model.decoder(pairs, turns)
