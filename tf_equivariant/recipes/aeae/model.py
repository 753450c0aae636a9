"""The affine equivariant autoencoder (Guo et al., 2019), which learns f(T_σ x) ≈ f(x) + t(σ).

An affine transformation T_σ of the image adds its five parameters, scaled as t(σ), to the code's
last five values: the **pose**. The rest of the code, the **content**, is invariant. `PaperAEAE` is
the method as published. Use `AEAE`, which adds what clustering needs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.backbones import make_backbone
from tf_equivariant.core.description import Traits, Transformations
from tf_equivariant.core.draws import Draws, gather_replicas
from tf_equivariant.geometry import affine_matrices, to_pixels, to_unit, warp
from tf_equivariant.geometry.homography import CODE_UNITS, IDENTITY, PARAMETER_NAMES
from tf_equivariant.geometry.warping import resize, to_uint8
from tf_equivariant.layers.augmentation import elastic_deform, scribble, vary_brightness
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.recipes.aeae import AEAESettings, PaperSettings
from tf_equivariant.recipes.autoencoder.model import AE, flatten, squared_error
from tf_equivariant.recipes.memory_bank import NeighbourMemory
from tf_equivariant.recipes.method import Tensors

POSE = len(PARAMETER_NAMES)
_SWEEP = (-0.4, -0.2, 0.0, 0.2, 0.4)  # in code units; about the range of the training warps


class PaperAEAE(AE):
    """Trains on the paper's three reconstruction losses and its equivariance loss."""

    settings_class = PaperSettings
    settings: PaperSettings
    descriptions = AE.descriptions | {
        "transformed_reconstruction": "The squared error of reconstructing a warped image.",
        "shifted_reconstruction": "The squared error of decoding a shifted code as the warp.",
        "equivariance": "The squared distance of a warp's code from the image's shifted code.",
        "equivariance_error": "The equivariance term, whatever its weight in the loss.",
        "slope": "How far the pose units' regression slopes on the true parameters are from 1.",
        "contrastive": "The contrastive (NT-Xent) loss between the contents of an image's views.",
        **{
            f"sweep_{name}": f"Images decoded as the code's {name} unit alone is changed."
            for name in PARAMETER_NAMES
        },
    }

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        maps = super().feature_maps(images)
        return {**maps, "content": maps["code"][:, :-POSE], "pose": maps["code"][:, -POSE:]}

    def term_weights(self) -> dict[str, float]:
        return {
            "reconstruction": self.settings.reconstruction_weight,
            "transformed_reconstruction": self.settings.reconstruction_weight,
            "shifted_reconstruction": self.settings.reconstruction_weight,
            "equivariance": self.settings.equivariance_weight,
        }

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        views, parameters = self._views(images, draws)
        codes = tf.split(self.encode(tf.concat(views, 0)), 2)
        return self._paper_terms(views, codes, self._shift(parameters))

    def _paper_terms(
        self, views: list[tf.Tensor], codes: list[tf.Tensor], shift: tf.Tensor
    ) -> Tensors:
        """Returns objective (6) and the last term of (5), given (x, Tx), their codes and t(σ)."""
        (clean, warped), (code, warped_code) = views, codes
        decoded = tf.split(self.decode(tf.concat([code, warped_code, code + shift], 0)), 3)
        return {
            "reconstruction": squared_error(clean, decoded[0]),
            "transformed_reconstruction": squared_error(warped, decoded[1]),
            "shifted_reconstruction": squared_error(warped, decoded[2]),
            "equivariance": squared_error(warped_code, code + shift),
        }

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        error = self.terms(images, draws, training=False)["equivariance"]
        return {**super().diagnostics(images, draws), "equivariance_error": tf.reduce_mean(error)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        (clean, warped, *others), parameters = self._views(images, draws)
        code = self.encode(clean)
        shifted = self.decode(code + self._shift(parameters))
        grids = {
            "views": [warped, *others],
            "reconstructions": [clean, self.decode(code), warped, shifted],
        }
        size = self.settings.code_size
        for unit, name in enumerate(PARAMETER_NAMES, size - POSE):
            along = tf.one_hot(unit, size)
            grids[f"sweep_{name}"] = [self.decode(code + step * along) for step in _SWEEP]
        return {name: [255 * row for row in rows] for name, rows in grids.items()}

    def captions(self) -> dict[str, list[str]]:
        augmented = ["Augmented"] if "contrastive" in self.term_weights() else []
        return {
            "views": ["Warped", *augmented],
            "reconstructions": ["Image", "Decoded", "Warped", "Decoded from the shifted code"],
            **{f"sweep_{name}": [f"{step:+}" for step in _SWEEP] for name in PARAMETER_NAMES},
        }

    def traits(self) -> Traits:
        ranges = dict(zip(PARAMETER_NAMES, self.settings.ranges, strict=True))
        return Traits(("code",), Transformations("affine", ranges))

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def encode_uncropped(images: tf.Tensor) -> tf.Tensor:
            # The results refer to the whole of the images as given, so these are stretched.
            return self(to_uint8(resize(images, self.image_size)))

        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            change = encode_uncropped(target) - encode_uncropped(source)
            parameters = change[:, -POSE:] * CODE_UNITS + IDENTITY
            unit = to_unit(affine_matrices(parameters, self.image_size), self.image_size)
            matrix = to_pixels(unit, tf.shape(source)[1:3], tf.shape(target)[1:3])
            return {"matrix": matrix, "parameters": parameters}

        def transform(images: tf.Tensor, parameters: tf.Tensor) -> Tensors:
            decoded = self.decode(encode_uncropped(images) + self._shift(parameters))
            border = self.settings.padding
            decoded = decoded[:, border : border + self.height, border : border + self.width]
            resized = tf.image.resize(255 * decoded, tf.shape(images)[1:3], antialias=True)
            return {"images": to_uint8(resized)}

        def encode_transformed(images: tf.Tensor, parameters: tf.Tensor) -> Tensors:
            # Warping the image before it is padded would cut off what the padding is there to keep.
            warped = self._warp(self.canvas(self.resize(images)), parameters)
            return {"features": self.encode(warped)}

        return {fn.__name__: fn for fn in (decode_transformation, transform, encode_transformed)}

    def _views(self, images: tf.Tensor, draws: Draws) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the canvases x and their warps Tx, and the parameters σ [N, 5]."""
        clean, parameters = self.canvas(images), self._draw(draws)
        return [clean, self._warp(clean, parameters)], parameters

    def _draw(self, draws: Draws) -> tf.Tensor:
        return draws.uniform(POSE, low=-1.0) * self.settings.ranges + IDENTITY

    def _warp(self, canvases: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        matrices = affine_matrices(parameters, self.canvas_shape[:2])
        return warp(canvases, matrices, fill_value=self.background / 255)

    def _shift(self, parameters: tf.Tensor) -> tf.Tensor:
        """Returns t(σ) [N, code_size], as in equation (10)."""
        pose = (parameters - IDENTITY) / CODE_UNITS
        return tf.pad(pose, [[0, 0], [self.settings.code_size - POSE, 0]])


@keras.saving.register_keras_serializable("tf_equivariant")
class AEAE(PaperAEAE):
    """The affine equivariant autoencoder, with optional additions for clustering.

    They are a convolutional backbone, NT-Xent on the content with nearest-neighbour positives, and
    `slope_error` on the pose.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.methods import AEAE
        >>> model = AEAE((28, 28, 1), {"hidden_sizes": [64], "code_size": 15})
        >>> maps = model.feature_maps(np.zeros((2, 28, 28, 1), np.uint8))
        >>> maps["content"].shape, maps["pose"].shape
        (TensorShape([2, 10]), TensorShape([2, 5]))
    """

    settings_class = AEAESettings
    settings: AEAESettings
    heads = ("decoder", "memory")

    def create_layers(self) -> None:
        settings, self.backbone, self.memory = self.settings, None, None
        if settings.backbone:
            self.backbone = make_backbone(
                settings.backbone,
                channels=self.channels,
                sync_batch_norm=settings.sync_batch_norm,
                dtype=self.dtype_policy,
                name="backbone",
            )
            self.backbone.check_size(*self.canvas_shape[:2])
        super().create_layers()
        if self.backbone:
            # The pose is to follow shifts of about 0.1, so it starts at that size.
            kernel = self.encoder.layers[-1].kernel
            kernel.assign(0.1 * kernel.value)
        if settings.contrastive_weight and settings.neighbours:
            self.memory = NeighbourMemory(
                settings.code_size - POSE, settings.neighbours, name="memory"
            )

    @property
    def compares_examples(self) -> bool:
        settings = self.settings
        return any([settings.contrastive_weight, settings.slope_weight, settings.sync_batch_norm])

    def dense_inputs(self, canvases: tf.Tensor, **mode: bool) -> tf.Tensor:
        if not self.backbone:
            return super().dense_inputs(canvases)
        return flatten([*self.backbone(255 * canvases, **mode).values()][-1])

    def code_from(self, features: tf.Tensor) -> tf.Tensor:
        codes = super().code_from(features)
        if not self.settings.contrastive_weight:
            return codes
        # NT-Xent ignores length, so an unnormalised content could lower the rest by shrinking.
        return tf.concat([tf.math.l2_normalize(codes[:, :-POSE], 1), codes[:, -POSE:]], 1)

    def adapt(self, images: Any) -> None:
        super().adapt(images := self.sample(images))
        if self.backbone:
            self.backbone.adapt(255 * self.canvas(images))

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        blocks = self.backbone(255 * self.canvas(images)) if self.backbone else {}
        return {**blocks, **super().feature_maps(images)}

    def traits(self) -> Traits:
        return dataclasses.replace(super().traits(), backbone=self.settings.backbone)

    def term_weights(self) -> dict[str, float]:
        settings = self.settings
        added = {"slope": settings.slope_weight, "contrastive": settings.contrastive_weight}
        return super().term_weights() | {name: weight for name, weight in added.items() if weight}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        views, parameters = self._views(images, draws)
        features = self.dense_inputs(tf.concat(views, 0), training=training)
        codes, shift = tf.split(self.code_from(features), len(views)), self._shift(parameters)
        code, warped_code = codes[:2]
        terms = self._paper_terms(views[:2], codes[:2], shift)
        if self.settings.slope_weight:
            error = slope_error((warped_code - code)[:, -POSE:], shift[:, -POSE:])
            terms["slope"] = tf.fill(tf.shape(code)[:1], error)
        if self.settings.contrastive_weight:
            contents = [each[:, :-POSE] for each in codes]
            if self.memory:
                clean = features[: tf.shape(code)[0]]
                contents.append(self.memory.exchange(images, clean, contents[0], draws, training))
            terms["contrastive"] = contrastive_loss(
                tf.stack(contents, 1), self.settings.temperature
            )
        return terms

    def _views(self, images: tf.Tensor, draws: Draws) -> tuple[list[tf.Tensor], tf.Tensor]:
        views, parameters = super()._views(images, draws)
        if self.settings.contrastive_weight:
            views.append(self._augment(views[0], draws))
        return views, parameters

    def _augment(self, canvases: tf.Tensor, draws: Draws) -> tf.Tensor:
        """Adds a stray stroke, an elastic deformation, an affine warp and a brightness change."""
        settings, background = self.settings, self.background / 255

        def invert(x: tf.Tensor) -> tf.Tensor:
            """Makes a light background dark, as the augmentations expect; and back again."""
            return tf.where(background > 0.5, 1 - x, x) if background.max() > 0.5 else x

        x = invert(scribble(invert(canvases), draws, settings.stroke_chance))
        max_shift = settings.elastic * min(self.image_size)
        x = elastic_deform(x - background, draws, max_shift) + background
        x = self._warp(x, self._draw(draws))
        return invert(vary_brightness(invert(x), draws, settings.brightness_range))


def slope_error(changes: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the part of the mean ‖changes − targets‖² due to regression slopes other than 1.

    Both are [N, P], and the slopes are the global batch's. The term counters shrinkage: under least
    squares alone, an uncertain unit falls short of its target.
    """
    changes, targets = tf.unstack(gather_replicas(tf.stack([changes, targets], 1))[0], axis=1)
    bias = tf.reduce_mean((changes - targets) * targets, 0)
    return tf.reduce_sum(tf.math.divide_no_nan(bias**2, tf.reduce_mean(targets**2, 0)))
