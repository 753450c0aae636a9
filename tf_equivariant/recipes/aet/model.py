"""AET: a Siamese encoder, trained by decoding the homography between two views."""

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf

from tf_equivariant.description import Traits, Transformations
from tf_equivariant.draws import Draws
from tf_equivariant.geometry import corner_error, geodesic_loss, to_pixels, warp
from tf_equivariant.geometry.distances import corner_loss, matrix_loss
from tf_equivariant.geometry.sampling import coefficient_deviations, draw_homographies
from tf_equivariant.geometry.warping import GREY, resize, to_uint8
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.recipes.aet.decoders import DECODERS
from tf_equivariant.recipes.aet.recipe import AETSettings
from tf_equivariant.recipes.encoder.model import ConvolutionalMethod
from tf_equivariant.recipes.method import Tensors


@keras.saving.register_keras_serializable("tf_equivariant")
class AET(ConvolutionalMethod):
    """Auto-encoding transformations: AETv2 by default. `AETSettings` has the choices."""

    settings_class = AETSettings
    settings: AETSettings

    def create_layers(self) -> None:
        super().create_layers()
        settings, dtype, width = self.settings, self.dtype_policy, self.last_width
        self.decoder = DECODERS[settings.decoder](settings, name="decoder")
        self.decoder.build((None, 2 * width * settings.decoder_grid**2))
        if settings.contrastive_weight:
            self.projector = keras.Sequential(
                [
                    keras.Input((width,)),
                    keras.layers.Dense(512, use_bias=False, dtype=dtype, name="projector_hidden"),
                    keras.layers.BatchNormalization(
                        momentum=0.9,
                        synchronized=settings.sync_batch_norm,
                        dtype=dtype,
                        name="projector_norm",
                    ),
                    keras.layers.ReLU(dtype=dtype),
                    keras.layers.Dense(128, dtype=dtype, name="projector_output"),
                ],
                name="projector",
            )

    @property
    def compares_examples(self) -> bool:
        return super().compares_examples or bool(self.settings.contrastive_weight)

    def term_weights(self) -> dict[str, float]:
        weights: dict[str, float] = {self.settings.loss: self.settings.geodesic_weight}
        weights |= dict.fromkeys(self.decoder.term_names, self.settings.turn_weight)
        if self.settings.contrastive_weight:
            weights["contrastive"] = self.settings.contrastive_weight
        return weights

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        views, true, turns = self._views(images, draws)
        maps = self.backbone(tf.concat(views, 0), training=training)[self.last_layer]
        source, target, *other = tf.split(maps, len(views))
        predicted, terms = self._decode(source, target, turns)
        terms[self.settings.loss] = tf.cast(self._distance(true, predicted), tf.float32)
        if other:
            pooled = pool_to_grid(tf.concat([source, *other], 0), 1)
            crops = tf.split(self.projector(pooled, training=training), self.settings.crops)
            terms["contrastive"] = contrastive_loss(tf.stack(crops, 1), self.settings.temperature)
        return terms

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        (source, target, *_), true, _ = self._views(images, draws)
        predicted, size = self._predict(source, target), self.image_size
        error = corner_error(to_pixels(true, size), to_pixels(predicted, size), size)
        return {"corner_error_px": tf.reduce_mean(error)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        views, _, _ = self._views(images, draws)
        source, target = views[:2]
        predicted = to_pixels(self._predict(source, target), self.view_size)
        aligned = warp(source, predicted, fill_value=GREY)
        return {"views": views, "source_target_prediction": [source, target, aligned]}

    def traits(self) -> Traits:
        ranges = {"scale": self.settings.scale_range, "corner_shift": self.settings.corner_shift}
        decoded = Transformations("homography", ranges)
        return dataclasses.replace(super().traits(), transformations=decoded)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            views = (to_uint8(resize(images, self.view_size)) for images in (source, target))
            unit = self._predict(*views)
            return {"matrix": to_pixels(unit, tf.shape(source)[1:3], tf.shape(target)[1:3])}

        return {"decode_transformation": decode_transformation}

    def _views(
        self, images: tf.Tensor, draws: Draws
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the views, the unit-frame matrices from the first to the second, and the turns.

        The views are a crop, its warp and, for the contrastive term, the other crops.
        """
        settings, crops = self.settings, self.draw_crops(draws)
        true, turns = draw_homographies(draws, settings.scale_range, settings.corner_shift)
        source = self.view(images, crops)
        # Sampled from the whole image, the target has no outline that gives the answer away.
        target = (
            self.view(images, true @ crops)
            if settings.fill == "reflect" or self.image.pad
            else warp(source, to_pixels(true, self.view_size), fill_value=GREY)
        )
        views = [source, target]
        if settings.contrastive_weight:
            views += [self.view(images, self.draw_crops(draws)) for _ in range(settings.crops - 1)]
        return [self.jitter(each, draws, settings.colour_jitter) for each in views], true, turns

    def _distance(self, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
        settings = self.settings
        if settings.loss == "geodesic":
            return geodesic_loss(true, predicted, settings.residual_weight)
        if settings.loss == "corners":
            return corner_loss(true, predicted)
        deviations = coefficient_deviations(settings.scale_range, settings.corner_shift)
        return matrix_loss(true, predicted, deviations)

    def _predict(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        maps = self.backbone(tf.concat([source, target], 0), training=False)[self.last_layer]
        return tf.cast(self._decode(*tf.split(maps, 2))[0], tf.float32)

    def _decode(
        self, source: tf.Tensor, target: tf.Tensor, turns: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        grid = self.settings.decoder_grid
        pairs = tf.concat([pool_to_grid(source, grid), pool_to_grid(target, grid)], 1)
        return self.decoder(pairs, turns)
