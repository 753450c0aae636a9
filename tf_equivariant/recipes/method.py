"""`Method`, the base class of every model that the trainers train.

A method states named per-example losses. From those, this class makes an ordinary Keras model that
`fit` can train, and the trainers' own loop calls `objective`.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core import migrations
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
    """A self-supervised model. Calling it on images gives float32 features [N, D].

    Images are [N, H, W, C] in 0–255, uint8 or float. `compile(optimizer)` and `fit(images)` train
    it; labels, if given, are dropped unless it `uses_labels`.

    A new method sets `settings_class`, and writes `create_layers`, `call`, `term_weights` and
    `terms`. The rest is optional. One that `uses_labels` has a setting called `classes`, which the
    trainer fills in.

    Args:
        image_shape: (H, W, C), with C of 1 to 64.
        settings: The method's settings, or a mapping of those that differ from its `fast` preset.
        seed: Decides the transformations drawn in training.
        reading: Further fields of the export's `image` entry, such as `{"centre_crop": True}` to
            crop images of other shapes, `{"colour": False}` for three stains, or
            `{"background": [255]}`.

    Example:
        >>> import keras, numpy as np, tensorflow as tf
        >>> from tf_equivariant.methods import Method
        >>> from tf_equivariant.recipes import ModelSettings
        >>> class Shrink(Method):
        ...     settings_class = ModelSettings
        ...     def create_layers(self):
        ...         self.dense = keras.layers.Dense(4)
        ...         self.dense.build((None, self.channels))
        ...     def call(self, images):
        ...         return self.dense(tf.reduce_mean(tf.cast(images, "float32"), (1, 2)))
        ...     def term_weights(self):
        ...         return {"norm": 1.0}
        ...     def terms(self, images, draws, training):
        ...         return {"norm": tf.norm(self(images), axis=1)}
        >>> Shrink((8, 8, 3))(np.zeros((2, 8, 8, 3), np.uint8)).shape
        TensorShape([2, 4])
    """

    settings_class: ClassVar[type]
    uses_labels: ClassVar[bool] = False
    # False if the model is not used for its features, so that `--pretrained` would add nothing.
    joins_pretrained: ClassVar[bool] = True
    # What TensorBoard says of each of the `terms`, `diagnostics` and `pictures`, by name.
    descriptions: ClassVar[dict[str, str]] = {"views": "The images as training augments them."}

    def __init__(
        self,
        image_shape: Sequence[int],
        settings: Any = None,
        seed: int = 0,
        *,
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
        image = {"height": self.height, "width": self.width, "channels": self.channels}
        if self.channels not in (1, 3):
            image |= {"bands": self.channels, "colour": False}
        self.image = parsed(ImageFormat, {**image, **(reading or {})}, "reading")
        # An optional last layer, which the trainer fits to the features after the last step.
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
        """Returns image grids for TensorBoard, as lists of rows [N, h, w, C] in 0–255.

        `images` are float32. The grid called "views" shows their augmentations.
        """
        return {"views": [images]}

    def captions(self) -> dict[str, list[str]]:
        """Returns a caption for each row of the `pictures`. Without them, rows are numbered."""
        return {}

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        """Returns scalar measures for float32 images. Any "*_spread" near 0 means collapse."""
        return {}

    def traits(self) -> Traits:
        """Returns what the export's manifest says about this model."""
        return Traits()

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        """Returns the export's signatures that only this method has.

        Their arguments are `images`, `source` and `target` (uint8, any size) or `parameters`.
        Pass `images` through `resize`.
        """
        return {}

    def adapt(self, images: Any) -> None:
        """Does any data-dependent initialisation, from a sample of the training images."""

    @property
    def compares_examples(self) -> bool:
        """Whether an example's loss depends on those of other replicas."""
        return False

    @property
    def image_size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def colour(self) -> bool:
        """Whether the channels are red, green and blue."""
        return self.image.is_rgb

    @property
    def background(self) -> np.ndarray:
        """The intensity of the images' background, float32 [C]."""
        return self.image.fill()

    def jitter(self, images: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
        """Applies colour jitter to float32 images; or to stains and bands, random gains."""
        change = jitter_colour if self.colour or self.channels == 1 else jitter_bands
        return change(images, draws, strength)

    def resize(self, images: tf.Tensor) -> tf.Tensor:
        """Fits a signature's `images` to the model's shape. Float32 ones are only resized."""
        return fit(images, self._format_for(images))

    def resizing_matrix(self, images: tf.Tensor) -> tf.Tensor:
        """Returns the float32 [3, 3] matrix by which `resize` maps pixel coordinates."""
        return fitting_matrix(tf.shape(images)[1:3], self._format_for(images))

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

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "image_shape": [*self.image_size, self.channels],
            "settings": dataclasses.asdict(self.settings),
            "seed": self.seed,
            "reading": self.image.non_defaults(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = migrations.upgraded_keras_config(config, cls.settings_class)
        return super().from_config(config, custom_objects)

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

    def _format_for(self, images: tf.Tensor) -> ImageFormat:
        # Float32 images have been cropped, padded and zoomed already.
        return self.image.without_fitting() if images.dtype == tf.float32 else self.image

    def _track(self, terms: Tensors) -> Tensors:
        for name, mean in self.term_means.items():
            mean.update_state(terms[name])
        return {name: mean.result() for name, mean in self.term_means.items()}
