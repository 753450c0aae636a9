"""The models that `--pretrained` exports: a frozen pretrained encoder, alone or fused.

Both have the chunk of `Method`'s interface that an export needs.
"""

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf

from tf_equivariant.backbones.pretrained import Pretrained
from tf_equivariant.core.description import Traits
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.resizing import fit
from tf_equivariant.layers.joining import Joining
from tf_equivariant.recipes.method import Method, Tensors

_CHUNK_SIZE = 8  # images; the encoder enlarges them, so a whole batch could take gigabytes


class Frozen(keras.Model):
    """Gives the pretrained encoder's features of preprocessed images [N, *image.shape]."""

    def __init__(self, encoder: Pretrained, image: ImageFormat) -> None:
        super().__init__(autocast=False, dtype="float32")
        self.encoder, self.image = encoder, image
        self.built = True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return _in_chunks(lambda chunk: {"": self.encoder(chunk)["features"]}, images)[""]

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        return _in_chunks(self.encoder, images)

    def resize(self, images: tf.Tensor) -> tf.Tensor:
        prepared = images.dtype == tf.float32
        return fit(images, self.image.without_fitting() if prepared else self.image)

    def traits(self) -> Traits:
        return Traits(("features",), backbone=self.encoder.name)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        return {}


class Joined(Frozen):
    """Fuses the features of both encoders. Its other signatures are the trained model's own.

    `image` is the trained model's format, at a size that may be larger.
    """

    def __init__(self, encoder: Pretrained, trained: Method, image: ImageFormat) -> None:
        super().__init__(encoder, image)
        self.trained = trained
        spec = tf.TensorSpec([None, *image.shape], image.dtype)
        self.parts = tf.function(self._parts, input_signature=[spec], autograph=False)
        shapes = self.parts.get_concrete_function().structured_outputs
        self.joining = Joining(*(shapes[name].shape[1] for name in ("frozen", "trained")))

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return self.joining(**self.parts(images))

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        frozen = {f"pretrained_{k}": v for k, v in super().feature_maps(images).items()}
        return {**self.trained.feature_maps(self._shrink(images)), **frozen}

    def traits(self) -> Traits:
        own = self.trained.traits()
        return dataclasses.replace(own, feature_layers=(*own.feature_layers, "pretrained_features"))

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        return self.trained.endpoints()

    def _parts(self, images: tf.Tensor) -> Tensors:
        return {"frozen": super().call(images), "trained": self.trained(self._shrink(images))}

    def _shrink(self, images: tf.Tensor) -> tf.Tensor:
        return self.trained.resize(tf.cast(images, tf.float32))


def _in_chunks(function: Callable[[tf.Tensor], Tensors], images: tf.Tensor) -> Tensors:
    """Runs `function`, whose results are float32, on a few images at a time."""
    spec = tf.TensorSpec([None, *images.shape[1:]], images.dtype)
    traced = tf.function(function, autograph=False).get_concrete_function(spec)
    total = tf.shape(images)[0]
    count = -(-total // _CHUNK_SIZE)
    # The chunks are even, since a lone image may be slow: see `hardware.slow_on_one_image`.
    ends = tf.range(count + 1) * total // tf.maximum(count, 1)

    def step(number: tf.Tensor, results: dict[str, tf.TensorArray]) -> tuple[tf.Tensor, object]:
        chunk = traced(images[ends[number] : ends[number + 1]])
        return number + 1, {name: results[name].write(number, chunk[name]) for name in results}

    empty = {
        name: tf.TensorArray(tf.float32, count, element_shape=each.shape, infer_shape=False)
        for name, each in traced.structured_outputs.items()
    }
    _, results = tf.while_loop(lambda n, _: n < count, step, (0, empty), parallel_iterations=2)
    return {
        name: tf.ensure_shape(results[name].concat(), each.shape)
        for name, each in traced.structured_outputs.items()
    }
