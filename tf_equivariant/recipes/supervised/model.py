"""Supervised training of the same backbones, which is the upper bound in the AET papers' tables."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.recipes.encoder.model import ConvolutionalMethod
from tf_equivariant.recipes.method import Tensors
from tf_equivariant.recipes.supervised import SupervisedSettings


@keras.saving.register_keras_serializable("tf_equivariant")
class Supervised(ConvolutionalMethod):
    """A softmax classifier on the last block's global average. Use `fit(images, labels)`.

    Example:
        >>> from tf_equivariant.methods import Supervised
        >>> Supervised((32, 32, 3), {"backbone": "tiny", "classes": 10}).classifier.units
        10
    """

    settings_class = SupervisedSettings
    settings: SupervisedSettings
    uses_labels = True
    joins_pretrained = False
    heads = ("classifier",)
    descriptions = ConvolutionalMethod.descriptions | {
        "cross_entropy": "The softmax cross-entropy of the labels."
    }

    def create_layers(self) -> None:
        if self.settings.classes is None:
            raise ValueError('give the number of classes, as in settings={"classes": 10}')
        super().create_layers()
        self.classifier = keras.layers.Dense(
            self.settings.classes, dtype="float32", name="classifier"
        )
        self.classifier.build((None, self.last_width))

    def term_weights(self) -> dict[str, float]:
        return {"cross_entropy": 1.0}

    def labelled_terms(
        self, images: tf.Tensor, labels: tf.Tensor, draws: Draws, training: bool
    ) -> Tensors:
        logits = self._logits(self.backbone(self._crops(images, draws), training=training))
        labels = tf.cast(tf.reshape(labels, [-1]), tf.int32)
        return {"cross_entropy": tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        return {"views": [self._crops(images, draws)]}

    def captions(self) -> dict[str, list[str]]:
        return {"views": ["Crop"]}

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def class_probabilities(images: tf.Tensor) -> Tensors:
            logits = self._logits(self.feature_maps(self.resize(images)))
            return {"probabilities": tf.nn.softmax(logits)}

        return {"class_probabilities": class_probabilities}

    def _crops(self, images: tf.Tensor, draws: Draws) -> tf.Tensor:
        crops = self.view(images, self.draw_crops(draws))
        return self.jitter(crops, draws, self.settings.colour_jitter)

    def _logits(self, maps: Tensors) -> tf.Tensor:
        return self.classifier(pool_to_grid(maps[self.last_layer], 1))
