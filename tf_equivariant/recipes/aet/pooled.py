"""The papers' pretext task: homography regression from the pooled features of a Siamese encoder.

Each of the `DECODERS` is one linear layer, and answers with one or more weighted hypotheses. The
loss is the negative log-likelihood of their mixture, as in a mixture density network (Bishop,
1994). With one hypothesis, that is just the papers' loss.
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
# In nats. Each loss is scaled so that a hypothesis that is 90° off costs this much. These values
# make the right rotation with no offsets cost about one nat, under each loss. A lower cost blurs
# the corners, and a higher one drowns the rotation, from which the features learn most.
_COST_OF_90_DEGREES = {"geodesic": 60.0, "corners": 60.0, "matrix": 2.0}
_ROTATION_BY_90_DEGREES = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]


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

    def call(self, pairs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns unit-frame hypotheses [N, K, 3, 3] and logits [N, K], for features [N, D]."""
        corners = _clip_gradient(tf.reshape(self.dense(pairs), [-1, 4, 2]) + UNIT_CORNERS)
        return _one_hypothesis(homography_from_points(UNIT_CORNERS, corners))


class MatrixDecoder(CornerDecoder):
    """AETv1's decoder regresses the inverse matrix's eight entries, standardised."""

    def call(self, pairs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = _clip_gradient(tf.reshape(self.dense(pairs), [-1, 4, 2]))
        deviations = coefficient_deviations(self.settings.scale_range, self.settings.corner_shift)
        # The matrix loss inverts this again, and its best first guess is singular: hence float64.
        changes = tf.cast(tf.reshape(outputs, [-1, 8]), tf.float64) * deviations
        changes = tf.reshape(tf.pad(changes, [[0, 0], [0, 1]]), [-1, 3, 3])
        return _one_hypothesis(adjugate(tf.eye(3, dtype=tf.float64) + changes))


class RotationDecoder(CornerDecoder):
    """Gives four hypotheses, each of bounded corner offsets from one rotation by a multiple of 90°.

    Pooled features often leave the rotation in doubt. One set of corners can hedge only by moving
    towards their centre, where the geodesic loss has a pole. Four sets hedge by their weights.
    """

    outputs = 4 + 4 * 8

    def call(self, pairs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits, offsets = tf.split(self.dense(pairs), [4, 4 * 8], axis=-1)
        offsets = _OFFSET_BOUND * tf.tanh(tf.reshape(offsets, [-1, 4, 4, 2]))
        return homography_from_points(UNIT_CORNERS, turned_corners(tf.range(4)) + offsets), logits


DECODERS = {"corners": CornerDecoder, "matrix": MatrixDecoder, "turns": RotationDecoder}


def _one_hypothesis(matrices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return matrices[:, None], tf.zeros_like(matrices[:, :1, 0], tf.float32)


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
        return {self.settings.loss: self.settings.geodesic_weight}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> tuple[Tensors, tf.Tensor]:
        views, true = self.views(images, draws)
        maps = self.model.backbone(tf.concat(views, 0), training=training)[self.model.last_layer]
        source, target, *other = tf.split(maps, len(views))
        loss = self.mixture_loss(true, *self._decode(source, target))
        crops = tf.reshape(tf.stack([source, *other], 1), [-1, *maps.shape[1:]])
        return {self.settings.loss: loss}, crops

    def mixture_loss(self, true: tf.Tensor, hypotheses: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns −log Σₖ πₖ exp(−ℓₖ / τ), float32 [N], where ℓₖ is hypothesis k's `distance`.

        `true` is [N, 3, 3], `hypotheses` [N, K, 3, 3], and π is the softmax of `logits` [N, K].
        A single hypothesis needs no temperature τ, so its loss is ℓ itself.
        """
        count = logits.shape[1]
        losses = self.distance(tf.repeat(true, count, 0), tf.reshape(hypotheses, [-1, 3, 3]))
        losses = tf.reshape(tf.cast(losses, tf.float32), [-1, count])
        if count == 1:
            return losses[:, 0]
        with tf.init_scope():
            rotated = tf.constant([_ROTATION_BY_90_DEGREES], tf.float32)
            distance = float(self.distance(tf.eye(3)[None], rotated)[0])
        temperature = distance / _COST_OF_90_DEGREES[self.settings.loss]
        likelihoods = tf.nn.log_softmax(logits) - losses / temperature
        return -tf.reduce_logsumexp(likelihoods, 1)

    def views(self, images: tf.Tensor, draws: Draws) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the views, and the matrices from the first to the second.

        The views are a crop, its warp and, for the contrastive term, the other crops.
        """
        model, settings = self.model, self.settings
        crops = model.draw_crops(draws)
        true, _ = draw_homographies(draws, settings.scale_range, settings.corner_shift)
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
        return views, true

    def example_views(self, images: tf.Tensor, draws: Draws) -> list[tf.Tensor]:
        return self.views(images, draws)[0]

    def view_captions(self) -> list[str]:
        crops = self.settings.crops if self.settings.contrastive_weight else 1
        return ["Crop", "Crop, warped", *(f"Crop {n + 1}" for n in range(1, crops))]

    def pair(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        (source, target, *_), true = self.views(images, draws)
        return source, target, true

    @property
    def size(self) -> tuple[int, int]:
        return self.model.view_size

    def predict(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        maps = self.model.backbone(tf.concat([source, target], 0), training=False)
        hypotheses, logits = self._decode(*tf.split(maps[self.model.last_layer], 2))
        return tf.cast(tf.gather(hypotheses, tf.argmax(logits, 1), batch_dims=1), tf.float32)

    def _decode(self, source: tf.Tensor, target: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        grid = self.settings.decoder_grid
        pairs = tf.concat([pool_to_grid(source, grid), pool_to_grid(target, grid)], 1)
        return self.model.decoder(pairs)
