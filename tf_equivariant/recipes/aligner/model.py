"""Self-supervised homography estimation, with a Siamese encoder of dense descriptors.

Training matches two patches of one image through a correlation volume, under a cross-entropy on
each match and AETv2's geodesic loss (Lin et al., 2021) on the DLT of the outermost ones. The export
registers whole images with `search.register`.
"""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones import SlimConvNet
from tf_equivariant.core.description import Traits, Transformations
from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import geodesic_loss, homography_from_points, to_pixels, warp
from tf_equivariant.geometry.matrices import UNIT_CORNERS
from tf_equivariant.geometry.warping import GREY, grey, resize_by_products
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.recipes.aligner import ROTATION_STEP, ZOOM_STEP, AlignerSettings
from tf_equivariant.recipes.aligner.search import DESCRIPTOR_SIZE, MATCHER, register
from tf_equivariant.recipes.method import Method, Tensors

# Each direction picks four outer matches, whose homography the geodesic loss judges.
_DLT_DEGREES = 22, 45, 68

_MIN_SCALE = 0.4  # a pair's smallest size over the largest that fits; trades variety against blur


@keras.saving.register_keras_serializable("tf_equivariant")
class Aligner(Method):
    """Learns dense descriptors that match between two views of a scene.

    Example:
        >>> import tensorflow as tf
        >>> from tf_equivariant.methods import Aligner
        >>> Aligner((128, 128, 3)).describe(tf.zeros((1, 64, 96, 1))).shape
        TensorShape([1, 16, 24, 48])
    """

    settings_class = AlignerSettings
    settings: AlignerSettings
    joins_pretrained = False
    heads = ("fine", "coarse")
    descriptions = Method.descriptions | {
        "matching": "The cross-entropy of finding each cell of the source in the target.",
        "geodesic": "The geodesic loss of the homography through four of the matches.",
        "matches_within_4_px": "The share of visible cells that are matched to within 4 px.",
    }

    def create_layers(self) -> None:
        dtype = self.dtype_policy
        self.backbone = SlimConvNet(self.settings.sync_batch_norm, dtype=dtype, name="backbone")
        maps = self.backbone(keras.Input((None, None, 1)))
        self.fine, self.coarse = (
            keras.layers.Dense(DESCRIPTOR_SIZE, use_bias=bias, dtype=dtype, name=name)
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
        patches = grey(resize_by_products(images, (self.settings.patch_size,) * 2))
        return self.backbone(_normalise_contrast(patches))

    def describe(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Returns unit descriptors [N, H/4, W/4, D] of [N, H, W, 1], with sides divisible by 8."""
        maps = self.backbone(_normalise_contrast(images), training=training)
        fine = tf.cast(self.fine(maps["block2"]), tf.float32)
        coarse = _upsample(tf.cast(self.coarse(maps["block3"]), tf.float32), 2)
        return tf.math.l2_normalize(fine + coarse, -1)

    def term_weights(self) -> dict[str, float]:
        return {"matching": 1.0, "geodesic": self.settings.geodesic_weight}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        distance = functools.partial(geodesic_loss, residual_weight=self.settings.residual_weight)
        pairs = MATCHER.compare(*self._described_pairs(images, draws, training))
        geodesic = pairs.homography_loss(distance, _DLT_DEGREES)
        terms = {"matching": pairs.cross_entropy(), "geodesic": geodesic}
        shape = [-1, self.settings.pairs_per_image]
        return {name: tf.reduce_mean(tf.reshape(term, shape), 1) for name, term in terms.items()}

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        source, target, true = self._described_pairs(images, draws, False)
        pairs = MATCHER.compare(source, target, true)
        errors = tf.norm(MATCHER.match(source, target)[0] - pairs.targets, axis=-1)
        accuracy = pairs.visible_mean(tf.cast(errors < 1, tf.float32))
        return {"matches_within_4_px": tf.reduce_mean(accuracy)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        *views, _ = draw_pairs(grey(images), draws, self.settings)
        return {"views": [each[:: self.settings.pairs_per_image] for each in views]}

    def captions(self) -> dict[str, list[str]]:
        return {"views": ["Source", "Target"]}

    def traits(self) -> Traits:
        ranges = {"rotation": self.settings.rotation_range, "zoom": self.settings.zoom_range}
        return Traits(("block3",), Transformations("registration", ranges), "slim")

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            matrices, confidences = tf.map_fn(
                lambda pair: register(self.describe, self.settings, *pair),
                (source, target),
                parallel_iterations=1,
                fn_output_signature=(tf.TensorSpec([3, 3]), tf.TensorSpec([])),
            )
            return {"matrix": matrices, "confidence": confidences}

        return {"decode_transformation": decode_transformation}

    def _described_pairs(
        self, images: tf.Tensor, draws: Draws, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns both descriptor maps, and the unit-frame matrices between them."""
        *patches, true = draw_pairs(grey(images), draws, self.settings)
        source, target = tf.split(self.describe(tf.concat(patches, 0), training), 2)
        return source, target, true


def _upsample(maps: tf.Tensor, factor: int) -> tf.Tensor:
    known = maps.shape[1:3].is_fully_defined()
    size = np.array(maps.shape[1:3], np.int32) if known else tf.shape(maps)[1:3]
    return tf.image.resize(maps, factor * size)


def _normalise_contrast(images: tf.Tensor) -> tf.Tensor:
    """Applies local contrast normalisation over 24 px. A floor keeps flat regions flat."""

    def local_mean(values: tf.Tensor) -> tf.Tensor:
        return _upsample(tf.nn.avg_pool2d(tf.nn.avg_pool2d(values, 8, 8, "VALID"), 3, 1, "SAME"), 8)

    detail = images - local_mean(images)
    return GREY + 64 * detail * tf.math.rsqrt(local_mean(tf.square(detail)) + 25)


def draw_pairs(
    images: tf.Tensor, draws: Draws, settings: AlignerSettings
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Cuts M = N · `pairs_per_image` pairs from grey float32 images [N, H, W, 1].

    A random homography relates each pair. As in DeTone et al. (2016), both patches lie inside the
    image, so that no border reveals the answer. Each gets its own blur, gain, gamma and noise.

    Returns:
        Sources and targets [M, side, side, 1], and the unit-frame matrices [M, 3, 3] between them.
    """
    pairs, side, size = settings.pairs_per_image, settings.patch_size, images.shape[1:3]

    def uniform(*shape: int) -> tf.Tensor:
        return tf.reshape(draws.uniform(pairs, *shape, low=-1.0), [-1, *shape])

    # These are the target's corners, in the source's unit frame.
    corners = UNIT_CORNERS + 2 * settings.perspective_range * uniform(4, 2)
    corners *= min(settings.zoom_range, math.sqrt(ZOOM_STEP)) ** uniform(1, 1)
    corners = _rotate(corners, min(settings.rotation_range, ROTATION_STEP / 2) * uniform(1))
    corners += 2 * settings.shift_range * uniform(1, 2)
    true = homography_from_points(corners, UNIT_CORNERS)

    # Both quadrilaterals are rotated, reflected, scaled and shifted together into the image.
    both = tf.concat([tf.zeros_like(corners) + UNIT_CORNERS, corners], 1)
    both = _rotate(both, 180 * uniform(1)) * tf.where(uniform(1, 2) < 0, -1.0, 1.0)
    both *= np.array([size[0] / size[1], 1], np.float32)
    low, high = tf.reduce_min(both, 1, keepdims=True), tf.reduce_max(both, 1, keepdims=True)
    room = 1 - 1 / np.float32(size[::-1])
    scale = tf.reduce_min(2 * room / (high - low), 2, keepdims=True)
    scale *= _MIN_SCALE ** tf.square(uniform(1, 1))
    both = scale * (both - (low + high) / 2) + (room - scale * (high - low) / 2) * uniform(1, 2)

    images, patches = tf.repeat(images, pairs, 0), []
    for quadrilateral in tf.split(both, 2, axis=1):
        unit = homography_from_points(quadrilateral, UNIT_CORNERS)
        patch = warp(images, to_pixels(unit, size, (side, side)), (side, side))
        patch += tf.abs(uniform(1, 1, 1)) * (_gaussian_blur(patch, settings.blur) - patch)
        gain, gamma = (1 + settings.brightness_range * uniform(1, 1, 1) for _ in range(2))
        patch = 255 * gain * tf.exp(gamma * tf.math.log(patch / 255 + 1e-6))
        patch += settings.noise * math.sqrt(3) * uniform(1, 1, 1) * uniform(side, side, 1)
        patches.append(tf.clip_by_value(patch, 0, 255))
    return patches[0], patches[1], true


def _rotate(points: tf.Tensor, degrees: tf.Tensor) -> tf.Tensor:
    x, y = tf.unstack(points, 2, axis=-1)
    cosine, sine = tf.cos(degrees * (math.pi / 180)), tf.sin(degrees * (math.pi / 180))
    return tf.stack([cosine * x - sine * y, sine * x + cosine * y], -1)


def _gaussian_blur(patches: tf.Tensor, deviation: float) -> tf.Tensor:
    pixels = np.arange(patches.shape[1])
    weights = np.exp(-np.square((pixels[:, None] - pixels) / max(deviation, 1e-3)) / 2)
    weights = np.float32(np.where(weights > 1e-6, weights, 0) / weights.sum(0))
    return (tf.matmul(weights, patches[..., 0], transpose_a=True) @ weights)[..., None]
