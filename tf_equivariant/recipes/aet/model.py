"""AET: a Siamese encoder, trained by decoding the homography between two views."""

import dataclasses
import math
from collections.abc import Callable

import keras
import tensorflow as tf

from tf_equivariant.description import Traits, Transformations
from tf_equivariant.draws import Draws
from tf_equivariant.geometry import corner_error, geodesic_loss, to_pixels, warp
from tf_equivariant.geometry.distances import corner_loss, matrix_loss
from tf_equivariant.geometry.matrices import adjugate
from tf_equivariant.geometry.sampling import coefficient_deviations, draw_homographies
from tf_equivariant.geometry.warping import GREY, resize, to_uint8
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.recipes.aet import correlation
from tf_equivariant.recipes.aet.correlation import CorrelationDecoder
from tf_equivariant.recipes.aet.decoders import DECODERS
from tf_equivariant.recipes.aet.recipe import AETSettings
from tf_equivariant.recipes.encoder.model import ConvolutionalMethod
from tf_equivariant.recipes.method import Tensors

# Of a batch, for the diagnostics: decoding a pair costs more than training on it.
_MOST_DECODED = 32


@keras.saving.register_keras_serializable("tf_equivariant")
class AET(ConvolutionalMethod):
    """Auto-encoding transformations: AETv2 by default. `AETSettings` has the choices."""

    settings_class = AETSettings
    settings: AETSettings

    def create_layers(self) -> None:
        super().create_layers()
        settings, dtype, width = self.settings, self.dtype_policy, self.last_width
        if self._correlates:
            # Later maps are too coarse, and the first knows too little of objects.
            self.matched_layer = list(self.map_shapes)[:2][-1]
            learns = bool(settings.matching_weight or settings.geodesic_weight)
            self.decoder = CorrelationDecoder(settings.sync_batch_norm, dtype=dtype, name="decoder")
            self.decoder.build((None, *self.map_shapes[self.matched_layer]))
            self.decoder.trainable = learns
        else:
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

    @property
    def _correlates(self) -> bool:
        return self.settings.decoder == "correlation"

    def term_weights(self) -> dict[str, float]:
        settings = self.settings
        weights: dict[str, float] = {settings.loss: settings.geodesic_weight}
        if self._correlates:
            weights = {
                k: v for k, v in (weights | {"matching": settings.matching_weight}).items() if v
            }
        else:
            weights |= dict.fromkeys(self.decoder.term_names, settings.turn_weight)
        if settings.contrastive_weight:
            weights["contrastive"] = settings.contrastive_weight
        return weights

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        terms, crops = (self._matched if self._correlates else self._pooled_pairs)(
            images, draws, training
        )
        if self.settings.contrastive_weight:
            projected = self.projector(pool_to_grid(crops, 1), training=training)
            projected = tf.reshape(projected, [-1, self.settings.crops, projected.shape[1]])
            terms["contrastive"] = contrastive_loss(projected, self.settings.temperature)
        return terms

    def _matched(
        self, images: tf.Tensor, draws: Draws, training: bool
    ) -> tuple[Tensors, tf.Tensor]:
        """Returns the decoder's terms, and the last maps [N · crops, ...], image by image.

        The crops of the contrastive term are the pairs too: each is matched with the next.
        """
        settings, terms = self.settings, {}
        views, unit = self._crops(images, draws)
        maps = self.backbone(views, training=training)

        def following(each: tf.Tensor) -> tf.Tensor:
            by_image = tf.reshape(each, [-1, settings.crops, math.prod(each.shape[1:])])
            rolled = tf.roll(by_image, -1, 1)
            return tf.reshape(rolled, [-1, *each.shape[1:]])

        if self.decoder.trainable:
            cells = self.decoder(maps[self.matched_layer], training=training)
            seen = correlation.MATCHER.compare(
                cells, following(cells), following(unit) @ adjugate(unit)
            )
            if settings.matching_weight:
                terms["matching"] = seen.entropy()
            if settings.geodesic_weight:
                terms[settings.loss] = seen.error(self._distance, [45])
        means = {
            k: tf.reduce_mean(tf.reshape(v, [-1, settings.crops]), 1) for k, v in terms.items()
        }
        return means, maps[self.last_layer]

    def _pooled_pairs(
        self, images: tf.Tensor, draws: Draws, training: bool
    ) -> tuple[Tensors, tf.Tensor]:
        """The same for the other decoders, which see a crop and its warp."""
        views, true, turns = self._views(images, draws)
        maps = self.backbone(tf.concat(views, 0), training=training)[self.last_layer]
        source, target, *other = tf.split(maps, len(views))
        predicted, terms = self._decode(source, target, turns)
        terms[self.settings.loss] = tf.cast(self._distance(true, predicted), tf.float32)
        return terms, tf.reshape(tf.stack([source, *other], 1), [-1, *maps.shape[1:]])

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        source, target, true = (each[:_MOST_DECODED] for each in self._pair(images, draws))
        predicted, size = self._predict(source, target), self.image_size
        error = corner_error(to_pixels(true, size), to_pixels(predicted, size), size)
        return {"corner_error_px": tf.reduce_mean(error)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        if self._correlates:
            views, count = self._crops(images, draws)[0], self.settings.crops
            rows = [views[start::count] for start in range(count)]
        else:
            rows = self._views(images, draws)[0]
        source, target, _ = self._pair(images, draws)
        predicted = to_pixels(self._predict(source, target), source.shape[1:3])
        aligned = warp(source, predicted, fill_value=GREY)
        return {"views": rows, "source_target_prediction": [source, target, aligned]}

    def traits(self) -> Traits:
        ranges = {"scale": self.settings.scale_range, "corner_shift": self.settings.corner_shift}
        decoded = Transformations("homography", ranges)
        return dataclasses.replace(super().traits(), transformations=decoded)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            size = self._decoded_size
            unit = self._predict(*(to_uint8(resize(each, size)) for each in (source, target)))
            rough = to_pixels(unit, tf.shape(source)[1:3], tf.shape(target)[1:3])
            if not self._correlates:
                return {"matrix": rough}
            matrix, confidence = correlation.refined(source, target, unit)
            return {"matrix": matrix, "confidence": confidence, "unrefined": rough}

        return {"decode_transformation": decode_transformation}

    def _crops(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns views [N · crops, ...], image by image, and the unit-frame matrices to them."""
        settings, draws = self.settings, draws.repeated(self.settings.crops)
        unit = self.draw_crops(draws)
        views = self.view(tf.repeat(images, settings.crops, 0), unit)
        return self.jitter(views, draws, settings.colour_jitter), unit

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

    def _pair(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns sources and targets to decode, and the unit-frame matrices between them."""
        if not self._correlates:
            (source, target, *_), true, _ = self._views(images, draws)
            return source, target, true
        true, _ = draw_homographies(draws, self.settings.scale_range, self.settings.corner_shift)
        source = resize(images, self._decoded_size)
        return source, warp(source, to_pixels(true, self._decoded_size), fill="reflect"), true

    @property
    def _decoded_size(self) -> tuple[int, int]:
        if not self._correlates:
            return self.view_size
        longest = max(self.window_size)
        stride = 2 ** round(math.log2(longest / max(self.map_shapes[self.matched_layer][:2])))
        least, most = (cells * stride for cells in correlation.CELLS)
        return (max(min(longest, most), least, self.backbone.least_side),) * 2

    def _distance(self, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
        settings = self.settings
        if settings.loss == "geodesic":
            return geodesic_loss(true, predicted, settings.residual_weight)
        if settings.loss == "corners":
            return corner_loss(true, predicted)
        deviations = coefficient_deviations(settings.scale_range, settings.corner_shift)
        return matrix_loss(true, predicted, deviations)

    def _predict(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        if self._correlates:
            return correlation.estimate(
                lambda x: self.decoder(self.backbone(x, training=False)[self.matched_layer]),
                source,
                target,
            )
        maps = self.backbone(tf.concat([source, target], 0), training=False)[self.last_layer]
        return tf.cast(self._decode(*tf.split(maps, 2))[0], tf.float32)

    def _decode(
        self, source: tf.Tensor, target: tf.Tensor, turns: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        grid = self.settings.decoder_grid
        pairs = tf.concat([pool_to_grid(source, grid), pool_to_grid(target, grid)], 1)
        return self.decoder(pairs, turns)
