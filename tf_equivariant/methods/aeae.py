"""The affine equivariant autoencoder: f(T_σ x) ≈ f(x) + t(σ)."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tf_equivariant.draws import Draws
from tf_equivariant.geometry import affine_matrices, to_pixels, to_unit, warp
from tf_equivariant.geometry.affine import CODE_UNITS, IDENTITY, PARAMETER_NAMES
from tf_equivariant.geometry.warping import conform, to_uint8
from tf_equivariant.methods.autoencoders import AE, squared_error
from tf_equivariant.methods.method import Tensors
from tf_equivariant.settings import AEAESettings

_POSE = len(PARAMETER_NAMES)


@keras.saving.register_keras_serializable("tf_equivariant")
class AEAE(AE):
    """Trains on objective (6). The code's last five values are the pose, the rest the content."""

    settings_class = AEAESettings
    settings: AEAESettings

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        maps = super().feature_maps(images)
        return {**maps, "content": maps["code"][:, :-_POSE], "pose": maps["code"][:, -_POSE:]}

    def term_weights(self) -> dict[str, float]:
        return {
            "reconstruction": 1.0,
            "transformed_reconstruction": 1.0,
            "shifted_reconstruction": 1.0,
            "equivariance": self.settings.equivariance_weight,
        }

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        clean, parameters = self.canvas(images), self._draw(draws)
        moved = self._move(clean, parameters)
        code, moved_code = tf.split(self.encode(tf.concat([clean, moved], 0)), 2)
        shifted = code + self._shift(parameters)
        drawn = tf.split(self.decode(tf.concat([code, moved_code, shifted], 0)), 3)
        return {
            "reconstruction": squared_error(clean, drawn[0]),
            "transformed_reconstruction": squared_error(moved, drawn[1]),
            "shifted_reconstruction": squared_error(moved, drawn[2]),
            "equivariance": squared_error(moved_code, shifted),
        }

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        error = self.terms(images, draws, training=False)["equivariance"]
        return {**super().diagnostics(images, draws), "equivariance_error": tf.reduce_mean(error)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        clean, parameters = self.canvas(images), self._draw(draws)
        moved, code = self._move(clean, parameters), self.encode(clean)
        shifted = self.decode(code + self._shift(parameters))
        grids = {"views": [moved], "reconstructions": [clean, self.decode(code), moved, shifted]}
        size = self.settings.code_size
        for unit, name in enumerate(PARAMETER_NAMES, size - _POSE):
            steps = (-0.4, -0.2, 0.0, 0.2, 0.4)
            grids[f"sweep_{name}"] = [self.decode(code + s * tf.one_hot(unit, size)) for s in steps]
        return {name: [255 * row for row in rows] for name, rows in grids.items()}

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def whole(images: tf.Tensor) -> tf.Tensor:
            # Never cropped, since the results span the images as given.
            return self(conform(images, self.image_size, self.channels))

        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            change = whole(target) - whole(source)
            parameters = change[:, -_POSE:] * CODE_UNITS + IDENTITY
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

    def _draw(self, draws: Draws) -> tf.Tensor:
        return draws.uniform(_POSE, low=-1.0) * self.settings.ranges + IDENTITY

    def _move(self, canvases: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return warp(canvases, affine_matrices(parameters, self.canvas_shape[:2]))

    def _shift(self, parameters: tf.Tensor) -> tf.Tensor:
        """t(σ), [N, code_size]: equation (10)."""
        pose = (parameters - IDENTITY) / CODE_UNITS
        return tf.pad(pose, [[0, 0], [self.settings.code_size - _POSE, 0]])
