"""Fully connected autoencoders, as in the AEAE paper (Guo et al., 2019): `AE` and `DAE`."""

import math
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.description import Traits
from tf_equivariant.core.draws import Draws
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import free_memory
from tf_equivariant.layers.accelerated import Dense
from tf_equivariant.recipes.autoencoder import AESettings, DAESettings
from tf_equivariant.recipes.method import Method, Tensors


@keras.saving.register_keras_serializable("tf_equivariant")
class AE(Method):
    """An autoencoder of **canvases**: images padded with their background and scaled to [0, 1].

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.methods import AE
        >>> model = AE((28, 28, 1), {"hidden_sizes": [64], "code_size": 10})
        >>> codes = model(np.zeros((2, 28, 28, 1), np.uint8))
        >>> codes.shape, model.decode(codes).shape
        (TensorShape([2, 10]), TensorShape([2, 32, 32, 1]))
    """

    settings_class = AESettings
    settings: AESettings
    heads: ClassVar[tuple[str, ...]] = ("decoder",)
    descriptions = Method.descriptions | {
        "reconstruction": "The squared error of reconstructing an image from its code.",
        "reconstruction_error": "The squared error of reconstructing an image with no noise.",
        "reconstruction_spread": "How much of the images' variation their reconstructions keep.",
        "reconstructions": "Images, and what the decoder makes of their codes.",
    }

    def create_layers(self) -> None:
        hidden, code = self.settings.hidden_sizes, self.settings.code_size
        inputs = self.dense_inputs(tf.zeros([1, *self.canvas_shape])).shape[1]
        pixels = math.prod(self.canvas_shape)
        # These two layers grow with the image, and making them takes twice their size.
        if (needed := 8 * (inputs + pixels) * hidden[0]) > free_memory():
            raise UserError(
                f"dense layers on {self.width}×{self.height} images need {needed / 1e9:.0f} GB, "
                "which is more memory than is free; give a smaller --image-size"
            )
        self.encoder = self._mlp("encoder", [inputs, *hidden, code])
        self.decoder = self._mlp("decoder", [code, *hidden[::-1], pixels])

    def _mlp(self, name: str, sizes: list[int]) -> keras.Sequential:
        layers = [keras.Input(sizes[:1], dtype=self.compute_dtype)]
        options = {"kernel_initializer": "he_normal", "dtype": self.dtype_policy}
        for index, size in enumerate(sizes[1:], 1):
            activation = "relu" if index < len(sizes) - 1 else None
            layers.append(Dense(size, activation, name=f"{name}_{index}", **options))
        return keras.Sequential(layers, name=name)

    @property
    def canvas_shape(self) -> tuple[int, int, int]:
        border = 2 * self.settings.padding
        return self.height + border, self.width + border, self.channels

    def canvas(self, images: tf.Tensor) -> tf.Tensor:
        border = [self.settings.padding] * 2
        foreground = tf.cast(images, tf.float32) - self.background
        return (tf.pad(foreground, [[0, 0], border, border, [0, 0]]) + self.background) / 255

    def dense_inputs(self, canvases: tf.Tensor, **mode: bool) -> tf.Tensor:
        """Returns what the encoder's dense layers see, [N, D]. `mode` may give `training`."""
        return flatten(canvases)

    def code_from(self, features: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.encoder(features), tf.float32)

    def encode(self, canvases: tf.Tensor) -> tf.Tensor:
        """Maps canvases [N, H', W', C] to float32 codes [N, code_size]. The paper calls it f."""
        return self.code_from(self.dense_inputs(canvases))

    def decode(self, codes: tf.Tensor) -> tf.Tensor:
        """Maps codes [N, code_size] to float32 canvases [N, H', W', C]. The paper calls it g."""
        logits = tf.cast(self.decoder(codes), tf.float32)
        return tf.reshape(tf.sigmoid(logits), [-1, *self.canvas_shape])

    def adapt(self, images: Any) -> None:
        """Initialises the output bias to the logit of the mean intensity of `images`.

        From mid-grey, the first updates on mostly black images can saturate the sigmoid for good.
        """
        mean = float(np.clip(np.mean(self.canvas(self.sample(images))), 0.01, 0.99))
        bias = self.decoder.layers[-1].bias
        bias.assign(np.full(bias.shape, math.log(mean / (1 - mean)), np.float32))

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return self.encode(self.canvas(images))

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        x = features = self.dense_inputs(self.canvas(images))
        maps = {}
        for index, layer in enumerate(self.encoder.layers[:-1], 1):
            x = maps[f"hidden{index}"] = layer(x)
        return {**maps, "code": self.code_from(features)}

    def traits(self) -> Traits:
        return Traits(("code",))

    def corrupt(self, canvases: tf.Tensor, draws: Draws) -> tf.Tensor:
        """Returns what the encoder is shown in training."""
        return canvases

    def term_weights(self) -> dict[str, float]:
        return {"reconstruction": 1.0}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        clean = self.canvas(images)
        decoded = self.decode(self.encode(self.corrupt(clean, draws)))
        return {"reconstruction": squared_error(clean, decoded)}

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        clean = self.canvas(images)
        decoded = self.decode(self.encode(clean))
        given, kept = (tf.reduce_mean(tf.math.reduce_variance(x, 0)) for x in (clean, decoded))
        return {
            "reconstruction_error": tf.reduce_mean(squared_error(clean, decoded)),
            "reconstruction_spread": tf.sqrt(tf.math.divide_no_nan(kept, given)),
        }

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        clean = self.canvas(images)
        return {
            "views": [255 * self.corrupt(clean, draws)],
            "reconstructions": [255 * clean, 255 * self.decode(self.encode(clean))],
        }

    def captions(self) -> dict[str, list[str]]:
        return {"views": ["The encoder's input"], "reconstructions": ["Image", "Decoded"]}


@keras.saving.register_keras_serializable("tf_equivariant")
class DAE(AE):
    """The denoising autoencoder (Vincent et al., 2008), with dropout on its input as the noise.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.methods import DAE
        >>> model = DAE((28, 28, 1), {"hidden_sizes": [64], "code_size": 10, "dropout": 0.3})
        >>> model(np.zeros((2, 28, 28, 1), np.uint8)).shape
        TensorShape([2, 10])
    """

    settings_class = DAESettings
    settings: DAESettings

    def corrupt(self, canvases: tf.Tensor, draws: Draws) -> tf.Tensor:
        keep = 1 - self.settings.dropout
        return tf.where(draws.chance(keep, *self.canvas_shape), canvases / keep, 0.0)


def squared_error(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Returns the sum of squared errors [N] between two tensors [N, ...]."""
    return tf.reduce_sum(tf.square(flatten(first - second)), 1)


def flatten(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, math.prod(values.shape[1:])])
