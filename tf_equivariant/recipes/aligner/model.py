"""AETv2 for alignment: the two feature maps are correlated, not pooled."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones import SlimConvNet
from tf_equivariant.description import Traits, Transformations
from tf_equivariant.draws import Draws
from tf_equivariant.geometry import (
    geodesic_loss,
    homography_from_points,
    to_pixels,
    transform_points,
)
from tf_equivariant.geometry.warping import GREY, grey, resize
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.recipes.aligner import matching
from tf_equivariant.recipes.aligner.patch_pairs import draw_pairs
from tf_equivariant.recipes.aligner.recipe import AlignerSettings
from tf_equivariant.recipes.aligner.registration import register
from tf_equivariant.recipes.method import Method, Tensors

# The geodesic loss is taken on quadruples of the matches that lie farthest in these directions.
_ANGLES = np.radians(np.add.outer([22, 45, 68], [0, 90, 180, 270]))
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], -1, dtype=np.float32)
# A quadruple with a smaller triangle, as a share of the patch, is too near a pole of that loss.
_LEAST_TRIANGLE = 0.04


@keras.saving.register_keras_serializable("tf_equivariant")
class Aligner(Method):
    """Learns descriptors that find their own place in another view of the same scene."""

    settings_class = AlignerSettings
    joins_pretrained = False
    settings: AlignerSettings

    def create_layers(self) -> None:
        dtype = self.dtype_policy
        self.backbone = SlimConvNet(self.settings.sync_batch_norm, dtype=dtype, name="backbone")
        maps = self.backbone(keras.Input((None, None, 1)))
        self.fine, self.coarse = (
            keras.layers.Dense(matching.WIDTH, use_bias=bias, dtype=dtype, name=name)
            for name, bias in (("fine_head", False), ("coarse_head", True))
        )
        self.fine.build(maps["block2"].shape)
        self.coarse.build(maps["block3"].shape)

    @property
    def compares_examples(self) -> bool:
        return self.settings.sync_batch_norm

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return pool_to_grid(self.feature_maps(images)["block3"], 2)

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        side = self.settings.patch_size
        return self.backbone(_even_contrast(grey(resize(images, (side, side)))), training=False)

    def describe(self, grey: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Returns unit descriptors [N, H/4, W/4, D] of [N, H, W, 1], with sides divisible by 8."""
        return self._descriptors(self.backbone(_even_contrast(grey), training=training))

    def _descriptors(self, maps: Tensors) -> tf.Tensor:
        fine = tf.cast(self.fine(maps["block2"]), tf.float32)
        coarse = _enlarged(tf.cast(self.coarse(maps["block3"]), tf.float32), 2)
        return tf.math.l2_normalize(fine + coarse, -1)

    def term_weights(self) -> dict[str, float]:
        return {"matching": 1.0, "geodesic": self.settings.geodesic_weight}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        source, target, true, wanted, visible = self._described_pairs(images, draws, training)
        size = tf.shape(target)[1:3]
        cells, scores = matching.around(matching.correlate(source, target), wanted, size)
        # Bilinear labels, whose mean is the true place.
        labels = tf.reduce_prod(tf.nn.relu(1 - tf.abs(cells - wanted[..., None, :])), -1)
        entropies = -tf.reduce_sum(labels * scores, -1)

        # Around the true cell, so that a gross mismatch, which the fit drops, meets no pole.
        found = matching.expected_places(cells, scores)
        places = matching.query_places(source)
        reach = tf.einsum("kcx,qx->kcq", _DIRECTIONS, places) + 1e4 * visible[:, None, None]
        picks = tf.argmax(reach, -1)
        starts, ends = tf.gather(places, picks), tf.gather(found, picks, batch_dims=1)
        starts, ends = ((2 * x + 1) / tf.cast(size, tf.float32) - 1 for x in (starts, ends))
        predicted = homography_from_points(starts, ends)
        distances = geodesic_loss(true[:, None], predicted, self.settings.residual_weight)
        sound = _is_spread(starts) & _is_spread(ends)
        sound &= tf.reduce_all(tf.gather(visible, picks, batch_dims=1) > 0, -1)
        return {
            "matching": self._by_image(entropies, visible),
            "geodesic": self._by_image(distances, tf.cast(sound, tf.float32)),
        }

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        source, target, _, wanted, visible = self._described_pairs(images, draws, False)
        errors = tf.norm(matching.best_matches(source, target)[0] - wanted, axis=-1)
        right = tf.cast(errors < 1, tf.float32)
        return {"matches_within_4_px": tf.reduce_mean(self._by_image(right, visible))}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        *views, _ = draw_pairs(grey(images), draws, self.settings)
        return {"views": [each[:: self.settings.pairs_per_image] for each in views]}

    def traits(self) -> Traits:
        ranges = {"rotation": self.settings.rotation_range, "zoom": self.settings.zoom_range}
        return Traits(("block3",), Transformations("registration", ranges), "slim")

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        backbone = self.backbone.folded()

        def describe(grey: tf.Tensor) -> tf.Tensor:
            return self._descriptors(backbone(_even_contrast(grey)))

        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            matrices, confidences = tf.map_fn(
                lambda pair: register(describe, self.settings, *pair),
                (source, target),
                parallel_iterations=1,
                fn_output_signature=(tf.TensorSpec([3, 3]), tf.TensorSpec([])),
            )
            return {"matrix": matrices, "confidence": confidences}

        return {"decode_transformation": decode_transformation}

    def _described_pairs(
        self, images: tf.Tensor, draws: Draws, training: bool
    ) -> tuple[tf.Tensor, ...]:
        """Returns both descriptor maps, the matrices, each query's true place, and 1 if inside."""
        *patches, true = draw_pairs(grey(images), draws, self.settings)
        source, target = tf.split(self.describe(tf.concat(patches, 0), training), 2)
        side = self.settings.patch_size // matching.STRIDE
        wanted = transform_points(to_pixels(true, (side, side)), matching.query_places(source))
        visible = tf.reduce_all((wanted >= 0) & (wanted <= side - 1), -1)
        return (
            source,
            target,
            true,
            tf.clip_by_value(wanted, 0, side - 1),
            tf.cast(visible, "float32"),
        )

    def _by_image(self, values: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
        """Returns each image's mean [N] of the counted values [pairs, K]."""
        totals = (tf.reduce_sum(each, -1) for each in (values * counted, counted))
        means = tf.math.divide_no_nan(*totals)
        return tf.reduce_mean(tf.reshape(means, [-1, self.settings.pairs_per_image]), 1)


def _enlarged(maps: tf.Tensor, factor: int) -> tf.Tensor:
    known = maps.shape[1:3].is_fully_defined()
    size = np.array(maps.shape[1:3], np.int32) if known else tf.shape(maps)[1:3]
    return tf.image.resize(maps, factor * size)


def _even_contrast(grey: tf.Tensor) -> tf.Tensor:
    """Gives every 24 px neighbourhood the same mean and, unless it is flat, the same deviation."""

    def local_mean(values: tf.Tensor) -> tf.Tensor:
        return _enlarged(tf.nn.avg_pool2d(tf.nn.avg_pool2d(values, 8, 8, "VALID"), 3, 1, "SAME"), 8)

    detail = grey - local_mean(grey)
    return GREY + 64 * detail * tf.math.rsqrt(local_mean(tf.square(detail)) + 25)


def _is_spread(corners: tf.Tensor) -> tf.Tensor:
    """Whether unit-frame quadrilaterals [..., 4, 2] are clockwise, with no thin triangle."""
    first = tf.roll(corners, -1, -2) - corners
    second = tf.roll(first, -1, -2)
    areas = (first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]) / 2
    return tf.reduce_all(areas / 4 > _LEAST_TRIANGLE, -1)
