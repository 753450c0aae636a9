"""AETv2: a Siamese encoder, trained by decoding the homography between two views."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tf_equivariant.backbones import BACKBONES
from tf_equivariant.draws import Draws
from tf_equivariant.errors import choose
from tf_equivariant.geometry import (
    corner_error,
    geodesic_loss,
    homography_from_points,
    to_pixels,
    warp,
)
from tf_equivariant.geometry.coordinates import UNIT_CORNERS
from tf_equivariant.geometry.sampling import draw_crops, draw_homographies
from tf_equivariant.geometry.warping import conform
from tf_equivariant.layers.colour import jitter_colour
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.methods.decoders import DECODERS
from tf_equivariant.methods.method import Method, Tensors
from tf_equivariant.settings import AETSettings

_GREY = 128.0
# Below this side, images are too small to shrink any further for a training view.
_LEAST_VIEW = 16


@keras.saving.register_keras_serializable("tf_equivariant")
class AET(Method):
    """Auto-encoding transformations under loss (9). `AETSettings` has the choices."""

    settings_class = AETSettings
    settings: AETSettings

    def create_layers(self) -> None:
        settings, dtype = self.settings, self.dtype_policy
        backbone = choose(BACKBONES, settings.backbone, "backbone")
        self.backbone = backbone(settings.sync_batch_norm, dtype=dtype, name="backbone")
        maps = self.backbone(keras.Input((*self.image_size, self.channels)))
        for name in settings.feature_layers:
            choose(maps, name, "feature layer")
        self.last_layer = list(self.backbone.blocks)[-1]
        width = maps[self.last_layer].shape[-1]

        self.decoder = DECODERS[settings.decoder](name="decoder")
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
    def view_size(self) -> tuple[int, int]:
        height, width = (
            max(round(side * self.settings.view_scale), min(side, _LEAST_VIEW))
            for side in self.image_size
        )
        return height, width

    def call(self, images: tf.Tensor) -> tf.Tensor:
        maps, grid = self.feature_maps(images), self.settings.feature_grid
        return tf.concat(
            [pool_to_grid(maps[name], grid) for name in self.settings.feature_layers], 1
        )

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        return self.backbone(images, training=False)

    def term_weights(self) -> dict[str, float]:
        weights = {"geodesic": self.settings.geodesic_weight}
        weights |= dict.fromkeys(self.decoder.term_names, self.settings.turn_weight)
        if self.settings.contrastive_weight:
            weights["contrastive"] = self.settings.contrastive_weight
        return weights

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        views, true, turns = self._views(images, draws)
        maps = self.backbone(tf.concat(views, 0), training=training)[self.last_layer]
        source, target, *other = tf.split(maps, len(views))
        predicted, terms = self._decode(source, target, turns)
        terms["geodesic"] = geodesic_loss(true, predicted, self.settings.residual_weight)
        if other:
            pooled = pool_to_grid(tf.concat([source, *other], 0), 1)
            first, second = tf.split(self.projector(pooled, training=training), 2)
            terms["contrastive"] = contrastive_loss(first, second, self.settings.temperature)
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
        aligned = warp(source, predicted, fill_value=_GREY)
        return {"views": views, "source_target_prediction": [source, target, aligned]}

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            views = (conform(images, self.view_size, self.channels) for images in (source, target))
            unit = self._predict(*views)
            return {"matrix": to_pixels(unit, tf.shape(source)[1:3], tf.shape(target)[1:3])}

        return {"decode_transformation": decode_transformation}

    def _views(
        self, images: tf.Tensor, draws: Draws
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the views, the unit-frame matrices from the first to the second, and the turns.

        The views are a crop, its warp and, for the contrastive term, another crop.
        """
        settings, size = self.settings, self.view_size
        reflect = settings.fill == "reflect"

        def crop() -> tf.Tensor:
            area, shift = settings.crop_area, settings.crop_shift
            return draw_crops(draws, self.image_size, area, shift, settings.flip)

        def view(unit: tf.Tensor) -> tf.Tensor:
            matrices = to_pixels(unit, self.image_size, size)
            return warp(images, matrices, size, fill="reflect" if reflect else "constant")

        window = crop()
        true, turns = draw_homographies(draws, settings.scale_range, settings.corner_shift)
        source = view(window)
        # Sampled from the whole image, the target has no outline that gives the answer away.
        target = (
            view(true @ window)
            if reflect
            else warp(source, to_pixels(true, size), fill_value=_GREY)
        )
        views = [source, target, *([view(crop())] if settings.contrastive_weight else [])]
        return [jitter_colour(each, draws, settings.colour_jitter) for each in views], true, turns

    def _predict(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        maps = self.feature_maps(tf.concat([source, target], 0))[self.last_layer]
        return self._decode(*tf.split(maps, 2))[0]

    def _decode(
        self, source: tf.Tensor, target: tf.Tensor, turns: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        grid = self.settings.decoder_grid
        pairs = tf.concat([pool_to_grid(source, grid), pool_to_grid(target, grid)], 1)
        corners, terms = self.decoder(pairs, turns)
        return homography_from_points(UNIT_CORNERS, corners), terms
