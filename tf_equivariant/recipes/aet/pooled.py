"""The papers' task: the homography from a view to its warp, from both pooled maps."""

import keras
import tensorflow as tf

from tf_equivariant.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.geometry.sampling import draw_homographies
from tf_equivariant.geometry.warping import GREY
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.recipes.aet.decoders import DECODERS
from tf_equivariant.recipes.aet.task import Task
from tf_equivariant.recipes.method import Tensors


class PooledPairs(Task):
    def layers(self) -> dict[str, keras.Layer]:
        decoder = DECODERS[self.settings.decoder](self.settings, name="decoder")
        decoder.build((None, 2 * self.model.last_width * self.settings.decoder_grid**2))
        return {"decoder": decoder}

    def term_weights(self) -> dict[str, float]:
        turn = dict.fromkeys(self.model.decoder.term_names, self.settings.turn_weight)
        return {self.settings.loss: self.settings.geodesic_weight, **turn}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> tuple[Tensors, tf.Tensor]:
        views, true, turns = self.views(images, draws)
        maps = self.model.backbone(tf.concat(views, 0), training=training)[self.model.last_layer]
        source, target, *other = tf.split(maps, len(views))
        predicted, terms = self._decode(source, target, turns)
        terms[self.settings.loss] = tf.cast(self.distance(true, predicted), tf.float32)
        return terms, tf.reshape(tf.stack([source, *other], 1), [-1, *maps.shape[1:]])

    def views(
        self, images: tf.Tensor, draws: Draws
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the views, the matrices from the first to the second, and their quarter turns.

        The views are a crop, its warp and, for the contrastive term, the other crops.
        """
        model, settings, crops = self.model, self.settings, self.model.draw_crops(draws)
        true, turns = draw_homographies(draws, settings.scale_range, settings.corner_shift)
        source = model.view(images, crops)
        # Sampled from the whole image, the target has no outline that gives the answer away.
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
        return [model.jitter(each, draws, settings.colour_jitter) for each in views], true, turns

    def shown(self, images: tf.Tensor, draws: Draws) -> list[tf.Tensor]:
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
        self, source: tf.Tensor, target: tf.Tensor, turns: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        grid = self.settings.decoder_grid
        pairs = tf.concat([pool_to_grid(source, grid), pool_to_grid(target, grid)], 1)
        return self.model.decoder(pairs, turns)
