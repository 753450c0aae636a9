"""The base class of the methods that train a convolutional backbone on random crops."""

from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.backbones import make_backbone
from tf_equivariant.core.description import Traits
from tf_equivariant.core.draws import Draws
from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.geometry.homography import draw_crops
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.layers.whitening import FeatureWhitening
from tf_equivariant.recipes.encoder import EncoderSettings
from tf_equivariant.recipes.method import Method, Tensors

_MIN_VIEW = 16  # pixels; images are too small to shrink any further for a training view


class ConvolutionalMethod(Method):
    """A method whose features are a backbone's feature maps, average-pooled on a grid.

    At inference the backbone sees the **window**: the central crop inside the `margin`.
    """

    settings: EncoderSettings

    def create_layers(self) -> None:
        settings = self.settings
        if min(self.window_size) < 4:
            raise UserError(
                f"--margin {settings.margin} leaves too little of {self.width}×{self.height} "
                "images; give a smaller one, or a larger --image-size"
            )
        self.backbone = make_backbone(
            settings.backbone,
            settings.last_block,
            channels=self.channels,
            sync_batch_norm=settings.sync_batch_norm,
            dtype=self.dtype_policy,
            name="backbone",
        )
        self.backbone.check_size(*self.view_size)
        maps = self.backbone(keras.Input((*self.window_size, self.channels)))
        self.map_shapes = {name: each.shape[1:] for name, each in maps.items()}
        self.last_layer = list(maps)[-1]
        names = {**{name: name for name in maps}, "last": self.last_layer}
        chosen = [choose(names, name, "feature layer") for name in settings.feature_layers]
        # A short backbone's last block may be among the others already.
        self.feature_layers = tuple(
            dict.fromkeys(chosen) if "last" in settings.feature_layers else chosen
        )
        self.last_width = maps[self.last_layer].shape[-1]
        if settings.whiten_features:
            width = sum(maps[name].shape[-1] for name in self.feature_layers)
            self.whitening = FeatureWhitening(width * settings.feature_grid**2, name="whitening")

    @property
    def window_size(self) -> tuple[int, int]:
        return self.height - 2 * self.settings.margin, self.width - 2 * self.settings.margin

    @property
    def view_size(self) -> tuple[int, int]:
        height, width = (
            max(round(side * self.settings.view_scale), min(side, _MIN_VIEW))
            for side in self.window_size
        )
        return height, width

    @property
    def compares_examples(self) -> bool:
        return self.settings.sync_batch_norm

    def call(self, images: tf.Tensor) -> tf.Tensor:
        if self.settings.mirror_features and self.settings.flip:
            both = tf.concat([images, tf.reverse(images, [2])], 0)
            original, mirrored = tf.split(self._pooled(both), 2)
            features = (original + mirrored) / 2
        else:
            features = self._pooled(images)
        return self.whitening(features) if self.whitening else features

    def _pooled(self, images: tf.Tensor) -> tf.Tensor:
        maps, grid = self.feature_maps(images), self.settings.feature_grid
        return tf.concat([pool_to_grid(maps[name], grid) for name in self.feature_layers], 1)

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        if margin := self.settings.margin:
            images = images[:, margin:-margin, margin:-margin]
        return self.backbone(images)

    def adapt(self, images: Any) -> None:
        """Fits the backbone to views of `images`, since those are smoother than the images."""
        images = self.sample(images)
        crops = self.draw_crops(Draws(len(images), self.seed))
        self.backbone.adapt(self.view(tf.cast(images, tf.float32), crops))

    def traits(self) -> Traits:
        settings = self.settings
        return Traits(
            tuple(self.feature_layers), None, settings.backbone, settings.margin, settings.flip
        )

    def draw_crops(self, draws: Draws, area_factor: float = 1.0) -> tf.Tensor:
        """Returns unit-frame matrices [N, 3, 3] from the image to a random resized crop."""
        settings, (height, width) = self.settings, self.window_size
        # A view that could not shrink takes a larger crop, or it would be blurrier than any image.
        side = min(height, width)
        growth = area_factor * max(min(side, _MIN_VIEW) / (side * settings.view_scale), 1) ** 2
        smallest = min(growth * settings.crop_area, 1.0)
        areas = smallest, max(smallest, min(growth * settings.largest_crop, 1.0))
        crops = draw_crops(draws, self.window_size, areas, settings.crop_shift, settings.flip)
        return crops * [self.width / width, self.height / height, 1]

    def view(self, images: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
        """Returns views [N, *view_size, C] of float32 images, through unit-frame matrices."""
        matrices = to_pixels(unit, self.image_size, self.view_size)
        if self.image.pad:
            return warp(images, matrices, self.view_size, fill_value=self.background)
        fill = "reflect" if self.settings.fill == "reflect" else "constant"
        return warp(images, matrices, self.view_size, fill)
