"""The pretext tasks of `--decoder correlation`: dense matching of crops, and rotation prediction.

Each cell of an early feature map is sought in another crop through a correlation volume, and the
DLT makes a homography of four matches for the geodesic loss. A separate head classifies a crop's
rotation, as in RotNet (Gidaris et al., 2018) and E-SSL (Dangovski et al., 2022).
"""

import math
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

_QUARTER_ROTATION = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])  # clockwise on the screen
_ROTATIONS = np.stack([np.linalg.matrix_power(_QUARTER_ROTATION, k) for k in range(4)])
_MATCHER = Matcher(spacing=1, temperature=0.1)  # every cell is a query, since a small view has few
_HIDDEN_UNITS = 128  # trades the decoder's capacity against its time
_DESCRIPTOR_SIZE = 64  # dimensions; trades distinctiveness against the time of matching
# A rotated crop's area over the others'. A small part of an object hardly shows which way is up.
_ROTATED_AREA = 2.0

_MIN_CELLS = 8  # along a side of the maps that inference matches; fewer would give few matches
_MAX_CELLS = 16  # the correlation volume grows with the fourth power of this
_DISPLACEMENT = 0.5  # in the unit frame; how far a point usually moves, once rotation is undone
_INLIER_TOLERANCE = 0.06  # in the unit frame; the usual error of a correct match
_FIT_SEEDS = 8  # starts of the robust fit; trades its reliability against its time
_REFINEMENT_START = 32  # pixels; at this side, `predict` is within a pixel or two
_MIN_REFINED_SIDE = 64  # pixels; smaller images are enlarged, so that a confidence has enough tiles


class CorrelationDecoder(keras.layers.Layer):
    """Projects feature maps [N, h, w, C] to float32 unit descriptors [N, h, w, D], cell by cell."""

    def __init__(self, synchronized: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        dtype = self.dtype_policy
        self.hidden = keras.layers.Dense(
            _HIDDEN_UNITS, use_bias=False, dtype=dtype, name="cell_hidden"
        )
        self.norm = FusedBatchNormalization(
            momentum=0.9, synchronized=synchronized, dtype=dtype, name="cell_norm"
        )
        self.last = keras.layers.Dense(_DESCRIPTOR_SIZE, dtype=dtype, name="cell_output")

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.hidden.build(input_shape)
        self.norm.build((None, 1, 1, _HIDDEN_UNITS))
        self.last.build((None, _HIDDEN_UNITS))

    def call(self, maps: tf.Tensor, training: bool = False) -> tf.Tensor:
        # Cells become rows: with more axes, a dense layer's gradient is a product for every image.
        _, height, width, channels = maps.shape
        x = tf.reshape(self.hidden(tf.reshape(maps, [-1, channels])), [-1, 1, 1, _HIDDEN_UNITS])
        x = tf.reshape(tf.nn.relu(self.norm(x, training=training)), [-1, _HIDDEN_UNITS])
        descriptors = tf.math.l2_normalize(tf.cast(self.last(x), tf.float32), -1)
        return tf.reshape(descriptors, [-1, height, width, _DESCRIPTOR_SIZE])


class CorrelationTask(Task):
    """Matches crops and predicts rotations. A term whose weight is 0 is not computed."""

    def layers(self) -> dict[str, keras.Layer]:
        model, settings = self.model, self.settings
        decoder = CorrelationDecoder(
            settings.sync_batch_norm, dtype=model.dtype_policy, name="decoder"
        )
        decoder.build((None, *model.map_shapes[self._block]))
        decoder.trainable = bool(settings.matching_weight or settings.geodesic_weight)
        # Checkpoints know the rotation-prediction head as "turner".
        head = {"turner": self.mlp_head("turner", 256, 4)} if settings.turn_weight else {}
        return {"decoder": decoder, **head}

    def term_weights(self) -> dict[str, float]:
        weights = {
            self.settings.loss: self.settings.geodesic_weight,
            "matching": self.settings.matching_weight,
            "turn": self.settings.turn_weight,
        }
        return {name: weight for name, weight in weights.items() if weight}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> tuple[Tensors, tf.Tensor]:
        model, terms = self.model, {}
        views, unit = self.crops(images, draws)
        count = views.shape[0] or tf.shape(views)[0]
        if self.settings.turn_weight:
            # Only every other image is rotated, since these views serve no other term.
            half = tf.gather(images, tf.range(0, draws.count, 2))
            rotated, labels = self.rotated(half, draws.apart(half.shape[0] or tf.shape(half)[0]))
            views = tf.concat([views, rotated], 0)
        maps = model.backbone(views, training=training)
        # The gradient of a split is several times faster than that of a slice.
        early, _ = tf.split(maps[self._block], [count, -1])
        last, last_rotated = tf.split(maps[model.last_layer], [count, -1])
        if model.decoder.trainable:
            terms = self._matching_terms(model.decoder(early, training=training), unit)
        if self.settings.turn_weight:
            logits = model.turner(pool_to_grid(last_rotated, 1), training=training)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels, tf.cast(logits, tf.float32)
            )
            terms["turn"] = tf.repeat(losses, 2)[: draws.count]
        return terms, last

    def crops(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns views [N · crops, ...], image by image, and the matrices to them."""
        draws = draws.apart(draws.count * self.settings.crops)
        unit = self.model.draw_crops(draws)
        # A gather is several times faster than `tf.repeat`.
        repeated = tf.gather(images, tf.range(draws.count) // self.settings.crops)
        return self._view(repeated, unit, draws), unit

    def rotated(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a rotated crop of each image, and its angle [N] in multiples of 90° clockwise."""
        labels = tf.cast(draws.uniform(high=4.0), tf.int32)
        crops = self.model.draw_crops(draws, _ROTATED_AREA)
        return self._view(images, tf.gather(np.float32(_ROTATIONS), labels) @ crops, draws), labels

    def example_views(self, images: tf.Tensor, draws: Draws) -> list[tf.Tensor]:
        views, count = self.crops(images, draws)[0], self.settings.crops
        rotated = [self.rotated(images, draws)[0]] if self.settings.turn_weight else []
        return [*(views[start::count] for start in range(count)), *rotated]

    def view_captions(self) -> list[str]:
        rotated = ["Rotated crop"] if self.settings.turn_weight else []
        return [*(f"Crop {n + 1}" for n in range(self.settings.crops)), *rotated]

    def pair(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        true, _ = draw_homographies(draws, self.settings.scale_range, self.settings.corner_shift)
        source = resize(images, self.size)
        return source, warp(source, to_pixels(true, self.size), fill="reflect"), true

    @property
    def size(self) -> tuple[int, int]:
        longest = max(self.model.window_size)
        stride = 2 ** round(math.log2(longest / max(self.model.map_shapes[self._block][:2])))
        side = max(min(longest, _MAX_CELLS * stride), _MIN_CELLS * stride)
        return (max(side, self.model.backbone.least_side),) * 2

    def predict(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """Fits a homography to the matches at each of four rotations, and keeps the best."""
        sources, count = [source], tf.shape(source)[0]
        for _ in range(3):
            sources.append(tf.reverse(tf.transpose(sources[-1], [0, 2, 1, 3]), [2]))
        blocks = self.model.backbone(tf.concat([*sources, target], 0), training=False)
        maps = self.model.decoder(blocks[self._block])
        rotated, targets = maps[: 4 * count], tf.tile(maps[4 * count :], [4, 1, 1, 1])
        ends, probabilities = _MATCHER.match(rotated, targets, _DISPLACEMENT * maps.shape[1] / 2)
        starts, ends = (in_unit_frame(x, maps.shape[1:3]) for x in (_MATCHER.queries(maps), ends))
        weights = tf.sqrt(probabilities)
        fits, inliers = fit_homographies(starts, ends, weights, _INLIER_TOLERANCE, _FIT_SEEDS)
        best = tf.argmax(tf.reshape(tf.reduce_sum(inliers * weights, 1), [4, count]), 0)
        fits = tf.gather(fits, tf.cast(best, tf.int32) * count + tf.range(count))
        return tf.cast(fits @ tf.gather(_ROTATIONS, best), tf.float32)

    @property
    def _block(self) -> str:
        """The second block is matched: later maps are too coarse, and the first too low-level."""
        return list(self.model.map_shapes)[:2][-1]

    def _view(self, images: tf.Tensor, unit: tf.Tensor, draws: Draws) -> tf.Tensor:
        return self.model.jitter(self.model.view(images, unit), draws, self.settings.colour_jitter)

    def _matching_terms(self, descriptors: tf.Tensor, unit: tf.Tensor) -> Tensors:
        """Matches each crop of an image with the next, and the last with the first."""
        settings, terms = self.settings, {}

        def next_crop(each: tf.Tensor) -> tf.Tensor:
            by_image = tf.reshape(each, [-1, settings.crops, math.prod(each.shape[1:])])
            return tf.reshape(tf.roll(by_image, -1, 1), [-1, *each.shape[1:]])

        true = next_crop(unit) @ adjugate(unit)
        pairs = _MATCHER.compare(descriptors, next_crop(descriptors), true)
        if settings.matching_weight:
            by_image = tf.reshape(pairs.cross_entropy(), [-1, settings.crops])
            terms["matching"] = tf.reduce_mean(by_image, 1)
        if settings.geodesic_weight:
            # Only each image's first pair counts, since the loss's SVD runs on one core.
            terms[settings.loss] = pairs.every(settings.crops).homography_loss(self.distance, [45])
        return terms


def refine_on_pixels(
    source: tf.Tensor, target: tf.Tensor, unit: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Refines unit-frame matrices by Lucas–Kanade, on images [N, H, W, C] of any two sizes.

    Returns:
        Pixel matrices [N, 3, 3], and confidences [N].
    """

    def one(pair: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        first, from_source = working_copy(pair[0], _MIN_REFINED_SIDE)
        second, from_target = working_copy(pair[1], _MIN_REFINED_SIDE)
        start = to_pixels(tf.cast(pair[2], tf.float64), size_of(first), size_of(second))
        best = polish(Pyramids([first, second]), start, tf.constant(_REFINEMENT_START, tf.float64))
        matrix = unit_corner(adjugate(from_target) @ best.matrix @ from_source)
        return tf.cast(matrix, tf.float32), tf.cast(best.confidence, tf.float32)

    outputs = tf.TensorSpec([3, 3]), tf.TensorSpec([])
    return tf.map_fn(one, (source, target, unit), fn_output_signature=outputs)
