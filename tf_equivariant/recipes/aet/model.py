"""AET: a Siamese encoder, trained by decoding the homography between two views."""

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf

from tf_equivariant.core.description import Traits, Transformations
from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import corner_error, to_pixels, warp
from tf_equivariant.geometry.warping import GREY, resize, to_uint8
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.recipes.aet.correlation import MatchedCrops, refined
from tf_equivariant.recipes.aet.pooled import PooledPairs
from tf_equivariant.recipes.aet.recipe import AETSettings
from tf_equivariant.recipes.aet.task import Task
from tf_equivariant.recipes.encoder.model import ConvolutionalMethod
from tf_equivariant.recipes.method import Tensors

# Of a batch, for the diagnostics: decoding a pair costs more than training on it.
_MOST_DECODED = 32


@keras.saving.register_keras_serializable("tf_equivariant")
class AET(ConvolutionalMethod):
    """Auto-encoding transformations: AETv2 by default. `AETSettings` has the choices."""

    settings_class = AETSettings
    settings: AETSettings

    @property
    def _task(self) -> Task:
        return (MatchedCrops if self.settings.decoder == "correlation" else PooledPairs)(self)

    def create_layers(self) -> None:
        super().create_layers()
        for name, layer in self._task.layers().items():
            setattr(self, name, layer)
        if self.settings.contrastive_weight:
            self.projector = self._task.perceptron("projector", 512, 128)

    @property
    def compares_examples(self) -> bool:
        return super().compares_examples or bool(self.settings.contrastive_weight)

    def term_weights(self) -> dict[str, float]:
        weight = self.settings.contrastive_weight
        return self._task.term_weights() | ({"contrastive": weight} if weight else {})

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        terms, crops = self._task.terms(images, draws, training)
        if self.settings.contrastive_weight:
            projected = self.projector(pool_to_grid(crops, 1), training=training)
            projected = tf.reshape(projected, [-1, self.settings.crops, projected.shape[1]])
            terms["contrastive"] = contrastive_loss(projected, self.settings.temperature)
        return terms

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        source, target, true = (each[:_MOST_DECODED] for each in self._task.pair(images, draws))
        predicted, size = self._task.predict(source, target), self.image_size
        error = corner_error(to_pixels(true, size), to_pixels(predicted, size), size)
        return {"corner_error_px": tf.reduce_mean(error)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        task = self._task
        views, (source, target, _) = task.shown(images, draws), task.pair(images, draws)
        aligned = warp(source, to_pixels(task.predict(source, target), task.size), fill_value=GREY)
        return {"views": views, "source_target_prediction": [source, target, aligned]}

    def traits(self) -> Traits:
        ranges = {"scale": self.settings.scale_range, "corner_shift": self.settings.corner_shift}
        decoded = Transformations("homography", ranges)
        return dataclasses.replace(super().traits(), transformations=decoded)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        task = self._task

        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            unit = task.predict(*(to_uint8(resize(each, task.size)) for each in (source, target)))
            rough = to_pixels(unit, tf.shape(source)[1:3], tf.shape(target)[1:3])
            if not isinstance(task, MatchedCrops):
                return {"matrix": rough}
            matrix, confidence = refined(source, target, unit)
            return {"matrix": matrix, "confidence": confidence, "unrefined": rough}

        return {"decode_transformation": decode_transformation}
