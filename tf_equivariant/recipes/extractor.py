"""The Keras model that `load_keras` gives: an export's preprocessing, and then its network.

`make_extractor` builds one from a **blueprint**, which is JSON that describes a method's model, a
pretrained encoder, or both. Exports and `.keras` files store blueprints, so their keys must stay.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.backbones.pretrained import rebuild_pretrained
from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.storage import parsed
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.resizing import quantise, resample
from tf_equivariant.recipes.encoder.model import ConvolutionalMethod
from tf_equivariant.recipes.joined import Frozen, Joined
from tf_equivariant.recipes.method import Method

Blueprint = dict[str, Any]
FEATURES = "features"


def blueprint_of(model: Method | Frozen) -> Blueprint:
    blueprint: Blueprint = {"image": dataclasses.asdict(model.image)}
    if isinstance(model, Frozen):
        blueprint["pretrained"] = model.encoder.get_config()
        blueprint |= {"merge_tokens": True} if model.merge_tokens else {}
    if isinstance(trained := model.trained if isinstance(model, Joined) else model, Method):
        name = keras.saving.get_registered_name(type(trained))
        blueprint |= {"method": name, "config": trained.get_config() | {"trainable": True}}
    return blueprint


def at_size(blueprint: Blueprint, height: int, width: int) -> Blueprint:
    """Returns the blueprint of the same weights, for images of another size."""
    kind = _method_class(blueprint["method"]) if "pretrained" not in blueprint else Frozen
    if not issubclass(kind, ConvolutionalMethod):
        raise UserError(
            "only an AET or a supervised encoder with no pretrained side can change its size; "
            "leave out image_size"
        )
    image = parsed(ImageFormat, blueprint["image"], "the encoder").at_size(height, width)
    changes = {"image_shape": list(image.shape), "reading": image.non_defaults()}
    return blueprint | {"image": dataclasses.asdict(image), "config": blueprint["config"] | changes}


def make_extractor(
    blueprint: Blueprint, outputs: str | Sequence[str], train_pretrained: bool
) -> keras.Model:
    """Returns an untrained functional model of two layers, "preprocessing" and "network"."""
    network = FeatureNetwork(blueprint, outputs, train_pretrained, name="network")
    images = keras.Input((None, None, network.image.channels), dtype="float32", name="images")
    prepared = Preprocessing(blueprint["image"], name="preprocessing")(images)
    name = f"encoder_{keras.backend.get_uid('encoder')}"  # Those of one model must differ.
    return keras.Model(images, network(prepared), name=name)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns a layer and all the layers within it. Keras has no public way."""
    return layer._flatten_layers()


@keras.saving.register_keras_serializable("tf_equivariant")
class Preprocessing(keras.layers.Layer):
    """Crops, pads and resizes intensities [N, H, W, C] exactly as an export does.

    `image` holds the fields of an `ImageFormat`. The result is rounded, as the training images
    were, and gradients pass straight through that.
    """

    def __init__(self, image: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.image = parsed(ImageFormat, dict(image), "the encoder")
        self.supports_jit = False  # XLA has no kernel for antialiased resizing.
        self.built = True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        exact = resample(tf.cast(images, tf.float32), self.image)
        return exact + tf.stop_gradient(tf.cast(quantise(exact, self.image), tf.float32) - exact)

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return shape[0], *self.image.shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "image": dataclasses.asdict(self.image)}


@keras.saving.register_keras_serializable("tf_equivariant")
class FeatureNetwork(keras.Model):
    """Maps prepared images [N, *image.shape] to float32 features, or to named feature maps.

    Its layers are those of the blueprint's model, less the training heads. Weights that the
    outputs do not depend on are never trainable, since they would get no gradient.

    Args:
        blueprint: What `blueprint_of` returned.
        selected: One output's name; or several names, for a dictionary of outputs.
        train_pretrained: Whether a pretrained encoder's weights are trainable.
        frozen_layers: The indices of those `sublayers` that are not trainable.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        selected: str | Sequence[str] = FEATURES,
        train_pretrained: bool = False,
        frozen_layers: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        model = _rebuild(blueprint, self.dtype_policy.name, train_pretrained)
        self.image = model.image
        self.parts = model.encoder_layers()
        self.loose_weights = [
            weight
            for weight in model.encoder_weights().values()
            if not any(weight is each for part in self.parts for each in part.weights)
        ]
        # `tf.saved_model.save` does not find the layers in a backbone's dictionary of lists.
        self.tensorflow_variables = [weight.value for weight in self.weights]
        # Keras does not look into this object, so it neither trains nor saves the heads.
        self.source = SimpleNamespace(
            model=model,
            selected=selected if isinstance(selected, str) else list(selected),
            arguments=json.dumps({"blueprint": blueprint, "train_pretrained": train_pretrained}),
        )
        self.source.shapes, self.source.idle = self._probe()
        self._set_trainable(self.trainable)
        for index, layer in enumerate(sublayers(self)):
            if index in frozen_layers:
                layer.trainable = False
        self.built = True

    def _set_trainable(self, value: bool) -> None:
        keras.Model.trainable.fset(self, value)
        for weight in self.source.idle:
            weight.trainable = False

    trainable = keras.Model.trainable.setter(_set_trainable)

    def call(self, images: tf.Tensor, training: bool = False) -> Any:
        # Keras hands `training` on to every layer that is called meanwhile.
        model, selected = self.source.model, self.source.selected
        names = [selected] if isinstance(selected, str) else selected
        images = tf.ensure_shape(tf.cast(images, tf.float32), [None, *self.image.shape])
        found = {FEATURES: None, **(model.feature_maps(images) if names != [FEATURES] else {})}
        if FEATURES in names:
            found[FEATURES] = model(images)
        chosen = {name: tf.cast(choose(found, name, "output"), tf.float32) for name in names}
        return chosen[selected] if isinstance(selected, str) else chosen

    def compute_output_spec(self, images: keras.KerasTensor, training: bool = False) -> Any:
        def spec(shape: tf.TensorShape) -> keras.KerasTensor:
            return keras.KerasTensor((images.shape[0], *shape[1:]), "float32")

        return tf.nest.map_structure(spec, self.source.shapes)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            **json.loads(self.source.arguments),
            "selected": self.source.selected,
            "frozen_layers": [n for n, layer in enumerate(sublayers(self)) if not layer.trainable],
        }

    def _probe(self) -> tuple[Any, list[keras.Variable]]:
        """Returns the outputs' shapes, and the trainable weights that they do not depend on."""
        weights = [weight for weight in self.weights if weight.trainable]
        with tf.GradientTape() as tape:
            # There are two images, because of `hardware.slow_on_one_image`.
            outputs = self.call(tf.zeros((2, *self.image.shape)))
        replicas = [
            tf.distribute.get_strategy().experimental_local_results(w.value) for w in weights
        ]
        pairs = zip(weights, tape.gradient(outputs, replicas), strict=True)
        idle = [weight for weight, found in pairs if all(each is None for each in found)]
        return tf.nest.map_structure(lambda each: each.shape, outputs), idle


def _rebuild(blueprint: Blueprint, dtype: str, train_pretrained: bool) -> Method | Frozen:
    trained: Any = None
    if "method" in blueprint:
        config = blueprint["config"] | {"dtype": dtype}
        trained = _method_class(blueprint["method"]).from_config(config)
    if "pretrained" not in blueprint:
        return trained
    encoder = rebuild_pretrained(blueprint["pretrained"] | {"tunable": train_pretrained})
    image = parsed(ImageFormat, blueprint["image"], "the encoder")
    merge_tokens = blueprint.get("merge_tokens", False)
    if trained is None:
        return Frozen(encoder, image, chunked=False, merge_tokens=merge_tokens)
    return Joined(encoder, trained, image, chunked=False, merge_tokens=merge_tokens)


def _method_class(name: str) -> type[Method]:
    """Finds a method by its name in Keras's registry, or else by the name of its class."""

    def descendants(kind: type[Method]) -> Iterator[type[Method]]:
        for child in kind.__subclasses__():
            yield from (child, *descendants(child))

    known = {keras.saving.get_registered_name(kind): kind for kind in descendants(Method)}
    if name not in known:
        raise UserError(f"this encoder is a {name}; import the module that defines that class")
    return known[name]
