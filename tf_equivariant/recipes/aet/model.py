"""Auto-encoding transformations: self-supervised learning by predicting a random homography.

A Siamese encoder sees two views of an image, and a decoder predicts the homography between them.
AETv1 (Zhang et al., 2019) minimises the squared error of the matrix, and AETv2 (Lin et al., 2021) a
geodesic distance. SimCLR's contrastive loss (Chen et al., 2020) between crops can be added.
"""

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
from tf_equivariant.recipes.aet import AETSettings
from tf_equivariant.recipes.aet.correlation import CorrelationTask, refine_on_pixels
from tf_equivariant.recipes.aet.pooled import PooledTask
from tf_equivariant.recipes.aet.task import Task
from tf_equivariant.recipes.encoder.model import ConvolutionalMethod
from tf_equivariant.recipes.method import Tensors

_DIAGNOSTIC_PAIRS = 32  # of a batch, since decoding a pair costs more than training on it


@keras.saving.register_keras_serializable("tf_equivariant")
class AET(ConvolutionalMethod):
    """Learns features by predicting homographies. It is AETv2 unless `AETSettings` say otherwise.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.methods import AET
        >>> model = AET((32, 32, 3), {"backbone": "tiny", "feature_layers": ["block3"]})
        >>> model(np.zeros((2, 32, 32, 3), np.uint8)).shape
        TensorShape([2, 512])
    """

    settings_class = AETSettings
    settings: AETSettings
    heads = ("decoder", "turner", "projector")
    descriptions = ConvolutionalMethod.descriptions | {
        "geodesic": "AETv2's geodesic loss between the true and the predicted homography.",
        "matrix": "AETv1's mean squared error of the homography's standardised entries.",
        "corners": "The mean squared distance of the predicted corners from the true ones.",
        "matching": "The cross-entropy of finding each cell of one crop in another.",
        "turn": "The cross-entropy of predicting a crop's rotation. Chance is 1.39.",
        "contrastive": "The contrastive (InfoNCE) loss between crops of one image.",
        "corner_error_px": "The mean distance of the predicted corners from the true, in pixels.",
        "source_target_prediction": "If the homography is decoded well, the last two rows match.",
    }

    @property
    def task(self) -> Task:
        """The pretext task that `--decoder` names."""
        return (CorrelationTask if self.settings.decoder == "correlation" else PooledTask)(self)

    def create_layers(self) -> None:
        super().create_layers()
        for name, layer in self.task.layers().items():
            setattr(self, name, layer)
        if self.settings.contrastive_weight:
            self.projector = self.task.mlp_head("projector", 512, 128)

    @property
    def compares_examples(self) -> bool:
        return super().compares_examples or bool(self.settings.contrastive_weight)

    def term_weights(self) -> dict[str, float]:
        weight = self.settings.contrastive_weight
        return self.task.term_weights() | ({"contrastive": weight} if weight else {})

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        terms, crops = self.task.terms(images, draws, training)
        if self.settings.contrastive_weight:
            projected = self.projector(pool_to_grid(crops, 1), training=training)
            projected = tf.reshape(projected, [-1, self.settings.crops, projected.shape[1]])
            terms["contrastive"] = contrastive_loss(projected, self.settings.temperature)
        return terms

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        source, target, true = (each[:_DIAGNOSTIC_PAIRS] for each in self.task.pair(images, draws))
        predicted, size = self.task.predict(source, target), self.image_size
        error = corner_error(to_pixels(true, size), to_pixels(predicted, size), size)
        return {"corner_error_px": tf.reduce_mean(error)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        task = self.task
        views, (source, target, _) = task.example_views(images, draws), task.pair(images, draws)
        aligned = warp(source, to_pixels(task.predict(source, target), task.size), fill_value=GREY)
        return {"views": views, "source_target_prediction": [source, target, aligned]}

    def captions(self) -> dict[str, list[str]]:
        decoded = ["Source", "Target", "Source, warped by the predicted homography"]
        return {"views": self.task.view_captions(), "source_target_prediction": decoded}

    def traits(self) -> Traits:
        ranges = {"scale": self.settings.scale_range, "corner_shift": self.settings.corner_shift}
        decoded = Transformations("homography", ranges)
        return dataclasses.replace(super().traits(), transformations=decoded)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        task = self.task

        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            unit = task.predict(*(to_uint8(resize(each, task.size)) for each in (source, target)))
            coarse = to_pixels(unit, tf.shape(source)[1:3], tf.shape(target)[1:3])
            if not isinstance(task, CorrelationTask):
                return {"matrix": coarse}
            matrix, confidence = refine_on_pixels(source, target, unit)
            return {"matrix": matrix, "confidence": confidence, "unrefined": coarse}

        return {"decode_transformation": decode_transformation}
