"""The interface of AET's pretext tasks, which `pooled` and `correlation` implement."""

from abc import ABC, abstractmethod
from typing import Any, assert_never

import keras
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import geodesic_loss
from tf_equivariant.geometry.geodesic import corner_loss, matrix_loss
from tf_equivariant.geometry.homography import coefficient_deviations
from tf_equivariant.recipes.aet import AETSettings
from tf_equivariant.recipes.method import Tensors


class Task(ABC):
    """The stateless part of an `AET` that depends on its decoder. The model holds the layers.

    Matrices are in the unit frame: normalised coordinates, in which an image spans [-1, 1].
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.settings: AETSettings = model.settings

    @abstractmethod
    def layers(self) -> dict[str, keras.Layer]:
        """Returns new, built layers, keyed by the name of the model's attribute for each."""

    @abstractmethod
    def term_weights(self) -> dict[str, float]: ...

    @abstractmethod
    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> tuple[Tensors, tf.Tensor]:
        """Returns the losses [N], and the crops' last maps [N · crops, ...], image by image."""

    @abstractmethod
    def example_views(self, images: tf.Tensor, draws: Draws) -> list[tf.Tensor]:
        """Returns each kind of training view, [N, h, w, C]."""

    @abstractmethod
    def view_captions(self) -> list[str]:
        """Returns what each of the `example_views` is."""

    @abstractmethod
    def pair(self, images: tf.Tensor, draws: Draws) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns sources and targets of `size`, and the matrices between them."""

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The (height, width) of the images that `predict` takes."""

    @abstractmethod
    def predict(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """Returns the float32 homographies [N, 3, 3] from sources to targets."""

    def distance(self, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
        """Returns the loss [N] that `--loss` names, between two sets of matrices [N, 3, 3]."""
        settings = self.settings
        if settings.loss == "geodesic":
            return geodesic_loss(true, predicted, settings.residual_weight)
        if settings.loss == "corners":
            return corner_loss(true, predicted)
        if settings.loss == "matrix":
            deviations = coefficient_deviations(settings.scale_range, settings.corner_shift)
            return matrix_loss(true, predicted, deviations)
        assert_never(settings.loss)

    def mlp_head(self, name: str, hidden: int, outputs: int) -> keras.Sequential:
        """Returns a two-layer perceptron for the global average of the backbone's last map."""
        dtype, synchronized = self.model.dtype_policy, self.settings.sync_batch_norm
        layers = [
            keras.Input((self.model.last_width,)),
            keras.layers.Dense(hidden, use_bias=False, dtype=dtype, name=f"{name}_hidden"),
            keras.layers.BatchNormalization(
                momentum=0.9, synchronized=synchronized, dtype=dtype, name=f"{name}_norm"
            ),
            keras.layers.ReLU(dtype=dtype),
            keras.layers.Dense(outputs, dtype=dtype, name=f"{name}_output"),
        ]
        return keras.Sequential(layers, name=name)
