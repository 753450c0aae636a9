"""The functions of `geometry` as Keras layers. They keep float32 under any dtype policy."""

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
    """Solves the DLT for the new positions [N, 4, 2] of an image's corners; returns [N, 3, 3].

    Both are in the unit frame. The corners are (-1, -1), (1, -1), (1, 1) and (-1, 1), in order.

    Example:
        >>> import numpy as np
        >>> doubled = np.float32([[[-2, -2], [2, -2], [2, 2], [-2, 2]]])
        >>> round(float(FourPointDLT()(doubled)[0, 0, 0]), 4)
        2.0
    """

    def call(self, corners: tf.Tensor) -> tf.Tensor:
        return homography_from_points(UNIT_CORNERS, corners)


@register
class Warp(_GeometricLayer):
    """Warps images [N, H, W, C] by pixel matrices [N, 3, 3]. The fill is as in `geometry.warp`.

    Example:
        >>> import numpy as np
        >>> one_pixel_right = np.float32([[[1, 0, 1], [0, 1, 0], [0, 0, 1]]])
        >>> Warp(fill_value=9)(np.ones((1, 1, 3, 1)), one_pixel_right).numpy().ravel().tolist()
        [9.0, 1.0, 1.0]
    """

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
    """Warps images [N, H, W, C] by the parameters [N, 5] that `affine_matrices` defines.

    Example:
        >>> import numpy as np
        >>> rotate_30_degrees = np.float32([[30, 0, 0, 1, 0]])
        >>> AffineWarp()(np.ones((1, 8, 8, 1)), rotate_30_degrees).shape
        TensorShape([1, 8, 8, 1])
    """

    def call(self, images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return super().call(images, affine_matrices(parameters, tf.shape(images)[1:3]))


@register
class RandomHomography(Warp):
    """Warps images [N, H, W, C] at random; returns them and the unit-frame matrices [N, 3, 3].

    It acts in inference too, since the matrices are what a model is to predict. The ranges are
    those of `sample_homographies`. Each call and each replica draws new matrices.

    Example:
        >>> import numpy as np
        >>> warped, matrices = RandomHomography()(np.ones((2, 8, 8, 3)))
        >>> matrices.shape
        TensorShape([2, 3, 3])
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
