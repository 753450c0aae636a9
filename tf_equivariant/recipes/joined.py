"""The models that `--pretrained` exports: a frozen pretrained encoder, alone or with a trained one.

`Frozen` and `Joined` have the part of `Method`'s interface that an export needs. `Joining` is the
layer that fuses the two encoders' features, by a weighted concatenation.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy.fft import dct

from tf_equivariant.backbones.pretrained import Pretrained
from tf_equivariant.backbones.pretrained.tokens import find_foreground
from tf_equivariant.core.description import Traits
from tf_equivariant.core.standardisation import MAX_CODE_WIDTH, deviations
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.resizing import fit
from tf_equivariant.geometry.warping import resize_by_products
from tf_equivariant.layers.whitening import VARIANCE_CEILING
from tf_equivariant.recipes.method import Method, Tensors

_CHUNK_SIZE = 8  # images; the encoder enlarges them, so a whole batch could take gigabytes

# With fewer images than this, the principal components would be the images themselves.
_MIN_ROWS = 40


class Frozen(keras.Model):
    """Gives the pretrained encoder's features of preprocessed images [N, *image.shape].

    If `chunked`, the encoder takes a few images at a time, which bounds an export's memory. With
    `merge_tokens`, a transformer merges the patches that show only the images' background.
    """

    def __init__(
        self,
        encoder: Pretrained,
        image: ImageFormat,
        chunked: bool = True,
        merge_tokens: bool = False,
    ) -> None:
        super().__init__(autocast=False, dtype="float32")
        self.encoder, self.image, self.chunked = encoder, image, chunked
        self.merge_tokens = merge_tokens
        # A tile shows a texture, which the mean of its patches holds better than the class token.
        self.pools_patches = image.regions == "tiles" and encoder.has_tokens
        self.built = True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        def features(chunk: tf.Tensor) -> Tensors:
            return {"features": self._maps(chunk)["features"]}

        if not self.chunked:
            return features(images)["features"]
        # For one image, LiteRT's converter drops the loop, for which it has no built-in ops.
        is_small = tf.shape(images)[0] <= _CHUNK_SIZE
        found = tf.cond(is_small, lambda: features(images), lambda: _in_chunks(features, images))
        return found["features"]

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        return _in_chunks(self._maps, images) if self.chunked else self._maps(images)

    def encoder_layers(self) -> list[keras.Layer]:
        return [self.encoder]

    def encoder_weights(self) -> dict[str, keras.Variable]:
        return {f"pretrained/{name}": weight for name, weight in self.encoder.frozen.items()}

    def resize(self, images: tf.Tensor) -> tf.Tensor:
        prepared = images.dtype == tf.float32
        return fit(images, self.image.without_fitting() if prepared else self.image)

    def traits(self) -> Traits:
        return Traits(("features",), backbone=self.encoder.name)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        return {}

    def _maps(self, images: tf.Tensor) -> Tensors:
        foreground = tf.ones_like(images[..., 0], tf.bool) if self.pools_patches else None
        if self.merge_tokens:
            foreground = find_foreground(images, self.image.fill())
        return self.encoder(images, foreground=foreground)


class Joined(Frozen):
    """Fuses the features of both encoders. Its other signatures are the trained model's own.

    `image` is the trained model's format, at a size that may be larger.
    """

    def __init__(
        self,
        encoder: Pretrained,
        trained: Method,
        image: ImageFormat,
        chunked: bool = True,
        merge_tokens: bool = False,
    ) -> None:
        super().__init__(encoder, image, chunked, merge_tokens)
        self.trained = trained
        blank = tf.zeros((2, *trained.image.shape))
        widths = self._maps(blank)["features"].shape[1], trained(blank).shape[1]
        self.joining = Joining(*widths, name="joining")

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

    def encoder_layers(self) -> list[keras.Layer]:
        return [self.encoder, *self.trained.encoder_layers(), self.joining]

    def encoder_weights(self) -> dict[str, keras.Variable]:
        joining = {f"joining/{name}": weight for name, weight in self.joining.parts.items()}
        return super().encoder_weights() | self.trained.encoder_weights() | joining

    def parts(self, images: tf.Tensor) -> Tensors:
        """Returns the two inputs of the `joining`."""
        return {"frozen": super().call(images), "trained": self.trained(self._shrink(images))}

    def _shrink(self, images: tf.Tensor) -> tf.Tensor:
        return self.trained.resize(resize_by_products(images, self.trained.image_size))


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


class Joining(keras.layers.Layer):
    """Fuses features [N, frozen] and [N, trained] into [N, frozen + trained].

    Each input is standardised, L2-normalised and weighted. An orthogonal matrix (random signs and
    a DCT) then spreads both over all the outputs, so that the weights survive standardisation.
    """

    def __init__(self, frozen: int, trained: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        shapes: dict[str, tuple[int, ...]] = {"lengths": (2,)}
        for side, width in {"frozen": frozen, "trained": trained}.items():
            shapes |= {f"{side}_mean": (width,), f"{side}_kernel": (width, frozen + trained)}
        self.parts = {
            name: self.add_weight(shape, "zeros", trainable=False, name=name)
            for name, shape in shapes.items()
        }
        self.built = True

    def adapt(
        self, frozen: np.ndarray, trained: np.ndarray, share: float, posed: np.ndarray | None = None
    ) -> None:
        """Fits the layer to a sample of its inputs. `frozen` gets a `share` of the squared norm.

        `posed` holds the pretrained features of each image in another pose. The directions in which
        they differ from `frozen` are shrunk, which makes that side nearly pose-invariant.
        """
        width = frozen.shape[1] + trained.shape[1]
        rotation = dct(np.diag(np.random.RandomState(0).choice([-1.0, 1.0], width)), norm="ortho")
        first, second = np.split(rotation, [frozen.shape[1]])
        scales = [deviations(each) for each in (frozen, trained)]
        if posed is not None:
            first = pose_damping((posed - frozen) / scales[0]) @ first
        if trained.shape[1] <= MAX_CODE_WIDTH:
            scales[1] = np.ones_like(scales[1])
        elif len(trained) >= _MIN_ROWS:
            second = _whitened(second, (trained - trained.mean(0)) / scales[1], VARIANCE_CEILING)
        lengths = np.sqrt([share, 1 - share])
        first, second = first / scales[0][:, None], second / scales[1][:, None]
        self.set_weights([lengths, frozen.mean(0), first, trained.mean(0), second])

    def call(self, frozen: tf.Tensor, trained: tf.Tensor) -> tf.Tensor:
        def unit(side: str, features: tf.Tensor) -> tf.Tensor:
            centred = features - self.parts[f"{side}_mean"]
            return tf.math.l2_normalize(centred @ self.parts[f"{side}_kernel"].value, 1)

        lengths = self.parts["lengths"]
        return lengths[0] * unit("frozen", frozen) + lengths[1] * unit("trained", trained)


def pose_damping(differences: np.ndarray) -> np.ndarray:
    """Returns a matrix [D, D] that shrinks the directions in which a pose moves features.

    `differences` [N, D] are those between the standardised features of two poses of each image.
    """
    return _whitened(np.eye(differences.shape[1]), differences, np.square(differences).mean())


def _whitened(kernel: np.ndarray, rows: np.ndarray, ceiling: float) -> np.ndarray:
    """Returns `kernel` preceded by a partial whitening of `rows`.

    A principal component of variance v ends with v / (1 + v / `ceiling`).
    """
    _, values, axes = np.linalg.svd(rows, full_matrices=False)
    removed = 1 - (1 + np.square(values) / len(rows) / (ceiling or 1)) ** -0.5
    return kernel - axes.T * removed @ (axes @ kernel)
