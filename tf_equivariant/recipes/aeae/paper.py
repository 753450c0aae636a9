"""The affine equivariant autoencoder as published: f(T_σ x) ≈ f(x) + t(σ)."""

from collections.abc import Callable

import tensorflow as tf

from tf_equivariant.description import Traits, Transformations
from tf_equivariant.draws import Draws
from tf_equivariant.geometry import affine_matrices, to_pixels, to_unit, warp
from tf_equivariant.geometry.affine import CODE_UNITS, IDENTITY, PARAMETER_NAMES
from tf_equivariant.geometry.warping import resize, to_uint8
from tf_equivariant.recipes.aeae.recipe import PaperSettings
from tf_equivariant.recipes.autoencoder.model import AE, squared_error
from tf_equivariant.recipes.method import Tensors

POSE = len(PARAMETER_NAMES)


class PaperAEAE(AE):
    """Three reconstruction losses. The code's last five values are pose, and the rest content."""

    settings_class = PaperSettings
    settings: PaperSettings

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
        """Objective (6), and the last term of equation (5), for x and Tx, f of each, and t(σ)."""
        (clean, moved), (code, moved_code) = views, codes
        drawn = tf.split(self.decode(tf.concat([code, moved_code, code + shift], 0)), 3)
        return {
            "reconstruction": squared_error(clean, drawn[0]),
            "transformed_reconstruction": squared_error(moved, drawn[1]),
            "shifted_reconstruction": squared_error(moved, drawn[2]),
            "equivariance": squared_error(moved_code, code + shift),
        }

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        error = self.terms(images, draws, training=False)["equivariance"]
        return {**super().diagnostics(images, draws), "equivariance_error": tf.reduce_mean(error)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        (clean, moved, *others), parameters = self._views(images, draws)
        code = self.encode(clean)
        shifted = self.decode(code + self._shift(parameters))
        grids = {
            "views": [moved, *others],
            "reconstructions": [clean, self.decode(code), moved, shifted],
        }
        size = self.settings.code_size
        for unit, name in enumerate(PARAMETER_NAMES, size - POSE):
            steps = (-0.4, -0.2, 0.0, 0.2, 0.4)
            grids[f"sweep_{name}"] = [self.decode(code + s * tf.one_hot(unit, size)) for s in steps]
        return {name: [255 * row for row in rows] for name, rows in grids.items()}

    def traits(self) -> Traits:
        ranges = dict(zip(PARAMETER_NAMES, self.settings.ranges, strict=True))
        return Traits(("code",), Transformations("affine", ranges))

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def whole(images: tf.Tensor) -> tf.Tensor:
            # Never cropped, since the results span the images as given.
            return self(to_uint8(resize(images, self.image_size)))

        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            change = whole(target) - whole(source)
            parameters = change[:, -POSE:] * CODE_UNITS + IDENTITY
            unit = to_unit(affine_matrices(parameters, self.image_size), self.image_size)
            matrix = to_pixels(unit, tf.shape(source)[1:3], tf.shape(target)[1:3])
            return {"matrix": matrix, "parameters": parameters}

        def transform(images: tf.Tensor, parameters: tf.Tensor) -> Tensors:
            drawn = self.decode(whole(images) + self._shift(parameters))
            border = self.settings.padding
            drawn = drawn[:, border : border + self.height, border : border + self.width]
            resized = tf.image.resize(255 * drawn, tf.shape(images)[1:3], antialias=True)
            return {"images": to_uint8(resized)}

        def encode_transformed(images: tf.Tensor, parameters: tf.Tensor) -> Tensors:
            # Moving the image before it is padded would cut off what the padding is there to keep.
            moved = self._move(self.canvas(self.resize(images)), parameters)
            return {"features": self.encode(moved)}

        return {fn.__name__: fn for fn in (decode_transformation, transform, encode_transformed)}

    def _views(self, images: tf.Tensor, draws: Draws) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the canvas and its move, and the parameters σ between them."""
        clean, parameters = self.canvas(images), self._draw(draws)
        return [clean, self._move(clean, parameters)], parameters

    def _draw(self, draws: Draws) -> tf.Tensor:
        return draws.uniform(POSE, low=-1.0) * self.settings.ranges + IDENTITY

    def _move(self, canvases: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        matrices = affine_matrices(parameters, self.canvas_shape[:2])
        return warp(canvases, matrices, fill_value=self.background / 255)

    def _shift(self, parameters: tf.Tensor) -> tf.Tensor:
        """t(σ), [N, code_size]: equation (10)."""
        pose = (parameters - IDENTITY) / CODE_UNITS
        return tf.pad(pose, [[0, 0], [self.settings.code_size - POSE, 0]])
