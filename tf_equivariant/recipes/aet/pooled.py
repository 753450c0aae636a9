"""The papers' pretext task: homography regression from the pooled features of a Siamese encoder.

Each decoder is one linear layer, which starts at the identity. `DECODERS` names them.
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
from tf_equivariant.recipes.aet import AETSettings
from tf_equivariant.recipes.aet.task import Task
from tf_equivariant.recipes.method import Tensors

# In the unit frame. Corners that move by less than 0.5 stay convex. Sampled ones reach 0.45.
_OFFSET_BOUND = 0.48
# An example's gradient norm; this is well above the geodesic loss's, away from its singularities.
_CORNER_GRADIENT_LIMIT = 100.0


class CornerDecoder(keras.layers.Layer):
    """AETv2's decoder regresses four corner offsets, and the DLT makes a homography of them."""

    outputs = 8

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
        self, pairs: tf.Tensor, rotations: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns unit-frame matrices [N, 3, 3] and any loss terms [N], for features [N, D].

        `rotations` [N] are the true multiples of 90°, which only training knows.
        """
        offsets = tf.reshape(self.dense(pairs), [-1, 4, 2])
        return homography_from_points(UNIT_CORNERS, _clip_gradient(offsets + UNIT_CORNERS)), {}


class MatrixDecoder(CornerDecoder):
    """AETv1's decoder regresses the inverse matrix's eight entries, standardised."""

    def call(
        self, pairs: tf.Tensor, rotations: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        outputs = _clip_gradient(tf.reshape(self.dense(pairs), [-1, 4, 2]))
        deviations = coefficient_deviations(self.settings.scale_range, self.settings.corner_shift)
        # The matrix loss inverts this again, and its best first guess is singular: hence float64.
        changes = tf.cast(tf.reshape(outputs, [-1, 8]), tf.float64) * deviations
        changes = tf.reshape(tf.pad(changes, [[0, 0], [0, 1]]), [-1, 3, 3])
        return adjugate(tf.eye(3, dtype=tf.float64) + changes), {}


class TurnDecoder(CornerDecoder):
    """Classifies the rotation in multiples of 90°, and regresses bounded corner offsets from it.

    No path from one prediction to another then crosses a singularity of the geodesic loss.
    """

    outputs = 4 + 4 * 8

    def call(
        self, pairs: tf.Tensor, rotations: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        logits, offsets = tf.split(self.dense(pairs), [4, 4 * 8], axis=-1)
        if rotations is None:
            rotations = tf.argmax(logits, -1, output_type=tf.int32)
        offsets = tf.reshape(offsets, [-1, 4, 4, 2])
        chosen = tf.einsum("nt,ntcx->ncx", tf.one_hot(rotations, 4), offsets)
        corners = turned_corners(rotations) + _OFFSET_BOUND * tf.tanh(chosen)
        cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(rotations, logits)
        return homography_from_points(UNIT_CORNERS, corners), {"turn": cross_entropy}


DECODERS = {"corners": CornerDecoder, "matrix": MatrixDecoder, "turns": TurnDecoder}


@tf.custom_gradient
def _clip_gradient(corners: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Clips each example's gradient, so that one near a singularity cannot dominate the batch."""
    # The loss is a mean, so each example's share of the gradient shrinks with the global batch.
    count = tf.shape(corners)[0] * tf.distribute.get_strategy().num_replicas_in_sync

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        limit = _CORNER_GRADIENT_LIMIT / tf.cast(count, tf.float64)
        # Near a singularity, the squared norm overflows float32.
        clipped = tf.clip_by_norm(tf.cast(upstream, tf.float64), limit, axes=[1, 2])
        return tf.cast(clipped, upstream.dtype)

    return tf.identity(corners), gradient


class PooledTask(Task):
    """Regresses the homography between a crop and its warp from their pooled last maps."""

    def layers(self) -> dict[str, keras.Layer]:
        decoder = DECODERS[self.settings.decoder](self.settings, name="decoder")
        decoder.build((None, 2 * self.model.last_width * self.settings.decoder_grid**2))
        return {"decoder": decoder}

    def term_weights(self) -> dict[str, float]:
        rotation = {"turn": self.settings.turn_weight} if self.settings.decoder == "turns" else {}
        return {self.settings.loss: self.settings.geodesic_weight, **rotation}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> tuple[Tensors, tf.Tensor]:
        views, true, rotations = self.views(images, draws)
        maps = self.model.backbone(tf.concat(views, 0), training=training)[self.model.last_layer]
        source, target, *other = tf.split(maps, len(views))
        predicted, terms = self._decode(source, target, rotations)
        terms[self.settings.loss] = tf.cast(self.distance(true, predicted), tf.float32)
        return terms, tf.reshape(tf.stack([source, *other], 1), [-1, *maps.shape[1:]])

    def views(
        self, images: tf.Tensor, draws: Draws
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the views, the matrices from the first to the second, and their rotations.

        The views are a crop, its warp and, for the contrastive term, the other crops.
        """
        model, settings = self.model, self.settings
        crops = model.draw_crops(draws)
        true, rotations = draw_homographies(draws, settings.scale_range, settings.corner_shift)
        source = model.view(images, crops)
        # Sampled from the whole image, the target has no border that gives the answer away.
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
        views = [model.jitter(each, draws, settings.colour_jitter) for each in views]
        return views, true, rotations

    def example_views(self, images: tf.Tensor, draws: Draws) -> list[tf.Tensor]:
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
        self, source: tf.Tensor, target: tf.Tensor, rotations: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        grid = self.settings.decoder_grid
        pairs = tf.concat([pool_to_grid(source, grid), pool_to_grid(target, grid)], 1)
        return self.model.decoder(pairs, rotations)
