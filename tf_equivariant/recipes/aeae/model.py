"""AEAE with what clustering adds to the paper's: a backbone, and contrastive and slope terms."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.backbones import make_backbone
from tf_equivariant.description import Traits
from tf_equivariant.draws import Draws
from tf_equivariant.layers.distortion import bend, scribble, vary_brightness
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.recipes.aeae.neighbours import NeighbourMemory
from tf_equivariant.recipes.aeae.paper import POSE, PaperAEAE
from tf_equivariant.recipes.aeae.recipe import AEAESettings
from tf_equivariant.recipes.autoencoder.model import flatten
from tf_equivariant.recipes.method import Tensors
from tf_equivariant.replicas import gather_replicas


@keras.saving.register_keras_serializable("tf_equivariant")
class AEAE(PaperAEAE):
    """The affine equivariant autoencoder. With its default settings, it is the paper's."""

    settings_class = AEAESettings
    settings: AEAESettings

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

    def describe(self, canvases: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not self.backbone:
            return super().describe(canvases)
        return flatten([*self.backbone(255 * canvases, training=training).values()][-1])

    def code(self, descriptions: tf.Tensor) -> tf.Tensor:
        codes = super().code(descriptions)
        if not self.settings.contrastive_weight:
            return codes
        # That term ignores length, so a free content could lower the other losses by shrinking.
        return tf.concat([tf.math.l2_normalize(codes[:, :-POSE], 1), codes[:, -POSE:]], 1)

    def adapt(self, images: Any) -> None:
        super().adapt(images)
        if self.backbone:
            self.backbone.adapt(255 * self.canvas(images))

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        blocks = self.backbone(255 * self.canvas(images), training=False) if self.backbone else {}
        return {**blocks, **super().feature_maps(images)}

    def traits(self) -> Traits:
        return dataclasses.replace(super().traits(), backbone=self.settings.backbone)

    def term_weights(self) -> dict[str, float]:
        settings = self.settings
        added = {"slope": settings.slope_weight, "contrastive": settings.contrastive_weight}
        return super().term_weights() | {name: weight for name, weight in added.items() if weight}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        views, parameters = self._views(images, draws)
        descriptions = self.describe(tf.concat(views, 0), training)
        codes, shift = tf.split(self.code(descriptions), len(views)), self._shift(parameters)
        code, moved_code = codes[:2]
        terms = self._paper_terms(views[:2], codes[:2], shift)
        if self.settings.slope_weight:
            lag = slope_error((moved_code - code)[:, -POSE:], shift[:, -POSE:])
            terms["slope"] = tf.fill(tf.shape(code)[:1], lag)
        if self.settings.contrastive_weight:
            contents = [each[:, :-POSE] for each in codes]
            if self.memory:
                own = descriptions[: tf.shape(code)[0]]
                contents.append(self.memory.exchange(images, own, contents[0], draws, training))
            terms["contrastive"] = contrastive_loss(
                tf.stack(contents, 1), self.settings.temperature
            )
        return terms

    def _views(self, images: tf.Tensor, draws: Draws) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Adds a distorted copy, for the contrastive term."""
        settings, (views, parameters) = self.settings, super()._views(images, draws)
        if settings.contrastive_weight:
            ground = self.background / 255

            def inked(canvases: tf.Tensor) -> tf.Tensor:
                """Makes a light background dark, as the distortions expect; and back again."""
                return (
                    tf.where(ground > 0.5, 1 - canvases, canvases)
                    if ground.max() > 0.5
                    else canvases
                )

            marked = inked(scribble(inked(views[0]), draws, settings.stroke_chance))
            bent = bend(marked - ground, draws, settings.elastic * min(self.image_size)) + ground
            moved = inked(self._move(bent, self._draw(draws)))
            views.append(inked(vary_brightness(moved, draws, settings.brightness_range)))
        return views, parameters


def slope_error(changes: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Returns the part of the mean ‖changes − wanted‖² that is due to slopes other than 1.

    Both are [N, P], and the slopes are the global batch's. Least squares alone makes an unsure
    unit fall short of its target.
    """
    changes, wanted = tf.unstack(gather_replicas(tf.stack([changes, wanted], 1))[0], axis=1)
    along = tf.reduce_mean((changes - wanted) * wanted, 0)
    return tf.reduce_sum(tf.math.divide_no_nan(along**2, tf.reduce_mean(wanted**2, 0)))
