"""`Method`, the base class of every model that the trainers train.

A method states named per-example losses. From those, this class makes an ordinary Keras model that
`fit` can train, and the trainers' own loop calls `objective`.
"""

import dataclasses
import hashlib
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
from tf_equivariant.core.settings import MOST_CHANNELS, TrainingSettings
from tf_equivariant.core.storage import parsed
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.format_selection import background_of
from tf_equivariant.data.in_memory import Images, sample_images
from tf_equivariant.data.resizing import fit, fitting_matrix
from tf_equivariant.data.tf_data import is_tf_dataset
from tf_equivariant.layers.augmentation import jitter_bands, jitter_colour
from tf_equivariant.layers.whitening import WHITENING_SAMPLE, FeatureWhitening
from tf_equivariant.optimizers import apply_gradients, make_optimizer
from tf_equivariant.recipes import keras_config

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
        recipe: The `TrainingSettings` that `fit` follows, or a mapping of their fields.
            `from_preset` gives these.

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
    # The attributes whose layers `call` and `feature_maps` do not use. `load_keras` omits them.
    heads: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        image_shape: Sequence[int],
        settings: Any = None,
        seed: int = 0,
        *,
        reading: Mapping[str, Any] | None = None,
        recipe: TrainingSettings | Mapping[str, Any] | None = None,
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
        self.recipe = TrainingSettings(**recipe) if isinstance(recipe, Mapping) else recipe
        self._untouched: bytes | None = None  # the weights' digest as `from_preset` left them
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

    @classmethod
    def from_preset(
        cls,
        preset: str,
        input_shape: Sequence[int],
        *,
        method: str | None = None,
        reading: Mapping[str, Any] | None = None,
        dtype: str | None = None,
        **changes: Any,
    ) -> Self:
        """Returns the model that a trainer builds for a preset, whose `fit` follows its recipe.

        Before the first step, `fit` estimates the images' background and calls `adapt`. It clips
        and penalises gradients as the preset says, and ends by fitting any feature whitening.
        Compile the model with `preset_optimizer`, and use `recipe.batch_size`.

        Args:
            preset: A name that the trainer's `--preset` takes.
            input_shape: The images' (H, W, C).
            method: The trainer, if the class has several: "aetv1" in place of "aetv2".
            reading: As for the constructor, in addition to the preset's `--fit`.
            dtype: A Keras precision policy, such as "mixed_bfloat16"; by default the global one.
            changes: Settings of the model or of its training, such as `learning_rate`.

        Example:
            >>> from tf_equivariant.methods import AET
            >>> model = AET.from_preset("paper-small", (32, 32, 3), learning_rate=3e-3)
            >>> model.compile(model.preset_optimizer(steps=1_000))
            >>> model.settings.decoder, model.recipe.batch_size
            ('turns', 128)
        """
        config = keras_config(cls, method, preset, changes)
        fitting = {"centre_crop": config.data.fit == "crop", "pad": config.data.fit == "pad"}
        model = cls(
            input_shape,
            config.model,
            config.training.seed,
            reading=fitting | dict(reading or {}),
            recipe=config.training,
            dtype=dtype,
        )
        model._untouched = model._digest()
        return model

    def preset_optimizer(self, steps: int) -> keras.Optimizer:
        """Returns the preset's optimiser, with its schedule spread over `steps` updates in all."""
        if not self.recipe:
            raise UserError("only a model from `from_preset` has a preset's optimiser")
        if steps < 1:
            raise UserError(f"steps must be at least 1, not {steps}")
        return make_optimizer(self.recipe, self.trainable_weights, steps)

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

    def taught_terms(
        self, images: tf.Tensor, targets: tf.Tensor, draws: Draws, training: bool
    ) -> Tensors:
        """Takes the place of `terms` in a method that has a `target_size`.

        `targets` are a teacher's features [N, target_size], or zeros where it has not seen an
        image. The trainers compute them for `posefree` alone; for `fit`, give them as `y`.
        """
        raise NotImplementedError

    @property
    def target_size(self) -> int:
        """The width of the teacher's features that the model learns to predict, or 0 for none."""
        return 0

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

    def sample(self, images: Images, count: int | None = None) -> np.ndarray:
        """Returns prepared images from an array, a list of paths or a `tf.data.Dataset`.

        There are at most `count`; by default, as many as the trainers give to `adapt`.
        """
        return sample_images(images, self.image, count or self.image.batch_size)

    def fit_whitening(self, images: Images) -> None:
        """Fits the feature whitening, if there is one, to the features that `images` now have."""
        if self.whitening:
            self.whitening.reset()
            sample = self.sample(images, WHITENING_SAMPLE)
            batches = np.array_split(sample, -(-len(sample) // self.image.batch_size))
            self.whitening.adapt(np.concatenate([self(batch) for batch in batches]))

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

        `batch` is images, or a tuple of images and their labels or targets.
        """
        images, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
        draws = Draws(images.shape[0] or tf.shape(images)[0], self.seed, step)
        if not tf.TensorShape(images.shape).is_compatible_with([None, *self.image.shape]):
            raise UserError(
                f"this model trains on batches of {list(self.image.shape)} images, not "
                f"{list(images.shape)}; batch and resize them, or build it for their shape"
            )
        images = tf.ensure_shape(images, [None, *self.image_size, self.channels])
        images = tf.cast(images, tf.float32)
        if self.target_size:
            if labels is None or tuple(labels.shape[1:]) != (self.target_size,):
                raise UserError(
                    f"a model that distils needs a teacher's features [N, {self.target_size}], as "
                    "in fit(images, targets); `train` computes them from its pretrained encoder"
                )
            terms = self.taught_terms(images, tf.cast(labels, tf.float32), draws, training)
        elif not self.uses_labels:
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

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        # A generator would lose the batches that were looked at.
        follows_recipe = self.recipe and (hasattr(x, "shape") or is_tf_dataset(x))
        if follows_recipe and self._untouched == self._digest():
            sample = self.sample(x)
            if not self.image.background:
                self.image = dataclasses.replace(self.image, background=background_of(sample))
            self.adapt(sample)
        history = super().fit(x, *args, **kwargs)
        if follows_recipe:
            self.fit_whitening(x)
        return history

    def train_step(self, data: Any) -> Tensors:
        with tf.GradientTape() as tape:
            terms = self.objective(data, self.optimizer.iterations.value)
            # Replicas' gradients are summed, so the mean is over the global batch.
            loss = self.optimizer.scale_loss(tf.nn.compute_average_loss(terms["loss"]))
        weights = self.trainable_weights
        if self.recipe:
            apply_gradients(self.optimizer, tape.gradient(loss, weights), weights, self.recipe)
        else:
            self.optimizer.apply(tape.gradient(loss, weights), weights)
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
            **({"recipe": dataclasses.asdict(self.recipe)} if self.recipe else {}),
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

    def encoder_layers(self) -> list[keras.Layer]:
        """Returns the model's layers, less its `heads`."""
        heads = [getattr(self, name, None) for name in self.heads]
        return [layer for layer in self.layers if not any(layer is head for head in heads)]

    def encoder_weights(self) -> dict[str, keras.Variable]:
        """Returns the `named_weights`, less those of the `heads`."""
        return {k: v for k, v in self.named_weights().items() if k.split("/")[0] not in self.heads}

    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(w.numpy().tobytes() for w in self.weights)).digest()

    def _format_for(self, images: tf.Tensor) -> ImageFormat:
        # Float32 images have been cropped, padded and zoomed already.
        return self.image.without_fitting() if images.dtype == tf.float32 else self.image

    def _track(self, terms: Tensors) -> Tensors:
        for name, mean in self.term_means.items():
            mean.update_state(terms[name])
        return {name: mean.result() for name, mean in self.term_means.items()}
