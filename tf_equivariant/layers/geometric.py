"""The geometry as Keras layers. They compute in float32 or better under any dtype policy."""

from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import affine_matrices, homography_from_points, to_pixels, warp
from tf_equivariant.geometry.homography import draw_homographies
from tf_equivariant.geometry.matrices import UNIT_CORNERS

register = keras.saving.register_keras_serializable("tf_equivariant")


class _GeometricLayer(keras.layers.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})


@register
class FourPointDLT(_GeometricLayer):
    """Turns the new places [N, 4, 2] of the image's corners into unit-frame matrices [N, 3, 3].

    The corners are (-1, -1), (1, -1), (1, 1) and (-1, 1), in that order.
    """

    def call(self, corners: tf.Tensor) -> tf.Tensor:
        return homography_from_points(UNIT_CORNERS, corners)


@register
class Warp(_GeometricLayer):
    """Moves images [N, H, W, C] by pixel matrices [N, 3, 3]; the arguments are `warp`'s."""

    def __init__(self, fill: str = "constant", fill_value: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fill = fill
        self.fill_value = fill_value

    def call(self, images: tf.Tensor, matrices: tf.Tensor) -> tf.Tensor:
        return warp(images, matrices, fill=self.fill, fill_value=self.fill_value)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "fill": self.fill, "fill_value": self.fill_value}


@register
class AffineWarp(Warp):
    """Moves images [N, H, W, C] by parameters [N, 5], which `affine_matrices` defines."""

    def call(self, images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return super().call(images, affine_matrices(parameters, tf.shape(images)[1:3]))


@register
class RandomHomography(Warp):
    """Warps images [N, H, W, C] at random; returns them and the unit-frame matrices [N, 3, 3].

    It acts in inference too, since the matrices are what a model is to predict. The ranges are
    those of `sample_homographies`. Each call and each replica draws anew.
    """

    def __init__(
        self, scale_range: float = 0.2, corner_shift: float = 0.125, seed: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.scale_range = scale_range
        self.corner_shift = corner_shift
        self.seed = seed
        self.calls = self.add_weight(
            shape=(),
            dtype="int64",
            initializer="zeros",
            trainable=False,
            aggregation="only_first_replica",
            name="calls",
        )

    def call(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:  # type: ignore[override]
        draws = Draws(tf.shape(images)[0], self.seed, self.calls.value)
        matrices, _ = draw_homographies(draws, self.scale_range, self.corner_shift)
        self.calls.assign_add(1)
        return super().call(images, to_pixels(matrices, tf.shape(images)[1:3])), matrices

    def get_config(self) -> dict[str, Any]:
        ranges = {"scale_range": self.scale_range, "corner_shift": self.corner_shift}
        return {**super().get_config(), **ranges, "seed": self.seed}
