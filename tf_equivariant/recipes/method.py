"""What every method states, and how that makes it an ordinary Keras model."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.description import Traits
from tf_equivariant.core.draws import Draws
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import MOST_CHANNELS
from tf_equivariant.core.storage import parsed
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.resizing import fit, fitting_matrix
from tf_equivariant.layers.augmentation import jitter_bands, jitter_colour
from tf_equivariant.layers.whitening import FeatureWhitening

Tensors = dict[str, tf.Tensor]


class Method(keras.Model):
    """A model that learns from images alone. Calling it on images gives float32 features [N, D].

    Images are [N, H, W, C] in 0–255, uint8 or float. `compile(optimizer)` and `fit(images)` train
    it; labels, if given, are dropped unless it `uses_labels`.

    A new method sets `settings_class`, and writes `create_layers`, `call`, `term_weights` and
    `terms`. The rest is optional. One that `uses_labels` has a setting called `classes`, which the
    trainer fills in.

    Args:
        image_shape: (H, W, C), with C of 1 to 64.
        settings: The method's settings, or a mapping of some of them.
        seed: Decides the transformations drawn in training.
        centre_crop: Whether the export cuts other shapes to this one, instead of stretching them.
        reading: More of the export's `image` entry, such as `{"colour": False}` for three
            stains, or `{"background": [255]}`.
    """

    settings_class: ClassVar[type]
    uses_labels: ClassVar[bool] = False
    # False if its job is not its features, so that `--pretrained` would add nothing to it.
    joins_pretrained: ClassVar[bool] = True

    def __init__(
        self,
        image_shape: Sequence[int],
        settings: Any = None,
        seed: int = 0,
        *,
        centre_crop: bool = False,
        reading: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if len(image_shape) != 3 or not 1 <= image_shape[2] <= MOST_CHANNELS:
            raise ValueError(f"image_shape must be (H, W, 1 to 64); received {image_shape}")
        if settings is None or isinstance(settings, Mapping):
            settings = self.settings_class(**settings or {})
        elif not isinstance(settings, self.settings_class):
            raise UserError(
                f"settings must be {self.settings_class.__name__} or a mapping of its fields, and "
                f"received {settings!r}; to train a preset by name, use train(data, preset=NAME)"
            )
        self.height, self.width, self.channels = map(int, image_shape)
        self.settings = settings
        self.seed = seed
        facts = {"height": self.height, "width": self.width, "channels": self.channels}
        if self.channels not in (1, 3):
            facts |= {"bands": self.channels, "colour": False}
        self.image = parsed(
            ImageFormat, {**facts, "centre_crop": centre_crop, **(reading or {})}, "reading"
        )
        # A method that has one ends with it, and the trainer adapts it after the last step.
        self.whitening: FeatureWhitening | None = None
        self.create_layers()
        self.term_means = {
            name: keras.metrics.Mean(name) for name in ("loss", *self.term_weights())
        }
        self.built = True

    def create_layers(self) -> None:
        """Makes the layers, as attributes, and builds them. A backbone goes in `self.backbone`."""
        raise NotImplementedError

    def term_weights(self) -> dict[str, float]:
        """Returns the weight of each term of the loss."""
        raise NotImplementedError

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        """Returns each term of the loss, float32 [N], for float32 images."""
        raise NotImplementedError

    def labelled_terms(
        self, images: tf.Tensor, labels: tf.Tensor, draws: Draws, training: bool
    ) -> Tensors:
        """Takes the place of `terms` in a method that `uses_labels`, which are integers [N]."""
        raise NotImplementedError

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        """Returns the named layers' activations, each [N, ...]."""
        return {"features": self(images)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        """Returns named grids, as lists of rows [N, h, w, C] in 0–255, for float32 images.

        The grid called "views" shows what training does to the images.
        """
        return {"views": [images]}

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        """Returns scalar measures for float32 images. Any "*_spread" near 0 means collapse."""
        return {}

    def traits(self) -> Traits:
        """Returns what the export is to say of this model."""
        return Traits()

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        """Returns the export's signatures that only this method has.

        Their arguments are `images`, `source` and `target` (uint8, any size) or `parameters`.
        Pass `images` through `resize`.
        """
        return {}

    def adapt(self, images: Any) -> None:
        """Fits to a sample of the training images whatever must be set before the first step."""

    @property
    def compares_examples(self) -> bool:
        """Whether an example's loss depends on those of other replicas."""
        return False

    @property
    def image_size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def centre_crop(self) -> bool:
        return self.image.centre_crop

    @property
    def colour(self) -> bool:
        """Whether the channels are red, green and blue."""
        return self.image.is_rgb

    @property
    def background(self) -> np.ndarray:
        """The level of the images' own background, float32 [C]."""
        return self.image.fill()

    def jitter(self, images: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
        """Changes the colours of float32 pictures at random; or of stains and bands, the gains."""
        change = jitter_colour if self.colour or self.channels == 1 else jitter_bands
        return change(images, draws, strength)

    def resize(self, images: tf.Tensor) -> tf.Tensor:
        """Brings a signature's `images` to the model's shape. Float32 ones lack only its size."""
        return fit(images, self._reading(images))

    def resizing_matrix(self, images: tf.Tensor) -> tf.Tensor:
        """Returns what `resize` does to the pixels of `images`, as float32 [3, 3]."""
        return fitting_matrix(tf.shape(images)[1:3], self._reading(images))

    def _reading(self, images: tf.Tensor) -> ImageFormat:
        prepared = images.dtype == tf.float32
        return self.image.without_fitting() if prepared else self.image

    def objective(self, batch: Any, step: tf.Tensor, training: bool = True) -> Tensors:
        """Returns the terms [N], and their weighted sum as "loss", with the draws of `step`.

        `batch` is images, or a tuple of images and labels.
        """
        images, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
        draws = Draws(images.shape[0] or tf.shape(images)[0], self.seed, step)
        images = tf.ensure_shape(images, [None, *self.image_size, self.channels])
        images = tf.cast(images, tf.float32)
        if not self.uses_labels:
            terms = self.terms(images, draws, training)
        elif labels is None:
            raise ValueError(f"{type(self).__name__} needs labels, as in fit(images, labels)")
        else:
            terms = self.labelled_terms(images, labels, draws, training)
        weighted = [weight * terms[name] for name, weight in self.term_weights().items()]
        return {"loss": tf.add_n(weighted), **terms}

    @property
    def metrics(self) -> list[keras.Metric]:
        return list(self.term_means.values())

    def train_step(self, data: Any) -> Tensors:
        with tf.GradientTape() as tape:
            terms = self.objective(data, self.optimizer.iterations.value)
            # Replicas' gradients are summed, so the mean is over the global batch.
            loss = self.optimizer.scale_loss(tf.nn.compute_average_loss(terms["loss"]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return self._track(terms)

    def test_step(self, data: Any) -> Tensors:
        return self._track(self.objective(data, tf.constant(0), training=False))

    def _track(self, terms: Tensors) -> Tensors:
        for name, mean in self.term_means.items():
            mean.update_state(terms[name])
        return {name: mean.result() for name, mean in self.term_means.items()}

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "image_shape": [*self.image_size, self.channels],
            "settings": dataclasses.asdict(self.settings),
            "seed": self.seed,
            "reading": self.image.particulars(),
        }

    def named_weights(self) -> dict[str, keras.Variable]:
        """Returns every weight by the name that checkpoints keep: "part/layer/weight:N".

        The part is the attribute that holds the layer. Keras numbers unnamed layers through the
        whole process, so those numbers are dropped, and N counts the weights of one name.
        """
        parts = {
            id(weight): name
            for name, layer in vars(self).items()
            if isinstance(layer, keras.Layer)
            for weight in layer.weights
        }
        named, seen = {}, Counter[str]()
        for weight in self.weights:
            steps = (re.sub(r"_\d+$", "", step) for step in weight.path.split("/")[-2:])
            name = "/".join([parts.get(id(weight), "other"), *steps])
            seen[name] += 1
            named[f"{name}:{seen[name]}"] = weight
        return named
