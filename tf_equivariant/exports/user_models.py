"""A user's own Keras model around an encoder from `load_keras`, as an export needs it."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.description import Traits
from tf_equivariant.core.errors import UserError
from tf_equivariant.data.resizing import fit
from tf_equivariant.recipes.extractor import FeatureNetwork, Preprocessing, sublayers
from tf_equivariant.recipes.method import Tensors

# Outputs are probabilities, and not logits, if they are not negative and sum to 1 within this.
_SUM_TOLERANCE = 1e-3
_HALF_TYPES = ("float16", "bfloat16")


class UserModel:
    """Has the part of `Method`'s interface that an export needs.

    With `class_names` the model is a classifier, and the features are its encoder's. Without, the
    features are the model's output.
    """

    def __init__(self, model: keras.Model, class_names: Sequence[str]) -> None:
        _network_of(model)
        self.model = _in_float32_on_one_device(model)
        self.network = _network_of(self.model)
        self.encoder, self.weights = self.network.source.model, self.model.variables
        self.image, self.is_classifier = self.network.image, bool(len(class_names))
        layers = sublayers(self.model)
        self._preprocessing: list[Any] = [x for x in layers if isinstance(x, Preprocessing)]
        inputs = getattr(self.model, "inputs", None)
        height, width = inputs[0].shape[1:3] if inputs else (None, None)
        size = height or self.image.height, width or self.image.width
        self._input_shape = *size, self.image.channels

        images = np.random.default_rng(0).integers(0, 256, (2, *self._input_shape))
        images = tf.constant(images, tf.float32)
        prepared, received = fit(images, self.image), list[tf.Tensor]()

        def record(given: tf.Tensor) -> tf.Tensor:
            received.append(given)
            return fit(given, self.image)

        outputs = self._called_on(images, record).numpy()
        # As a rule, only augmentation precedes the encoder, and its preprocessing is the export's.
        unchanged = all(np.array_equal(each, images) for each in received)
        self._sees_only_prepared = unchanged and np.allclose(outputs, self._after(prepared))
        if self._preprocessing and not self._sees_only_prepared:
            self.image = dataclasses.replace(self.image.at_size(*size), zoom=1.0, scale=None)
        if self.is_classifier:
            _check_classifier(self.model, outputs.shape[1], class_names)
        self._gives_logits = outputs.min() < 0 or abs(outputs.sum(1) - 1).max() > _SUM_TOLERANCE
        # Layers without weights change the answers too, so the fingerprint includes some answers.
        self.answers_digest = hashlib.sha256(outputs.tobytes()).hexdigest()
        self.has_encoders_features = self.is_classifier or np.array_equal(
            outputs, self.encoder(prepared)
        )

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        if self.is_classifier:
            return self.encoder(self._for_encoder(images))
        return self._outputs(images)

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        return self.encoder.feature_maps(self._for_encoder(images))

    def resize(self, images: tf.Tensor) -> tf.Tensor:
        return fit(images, self.image.without_fitting() if images.dtype.is_floating else self.image)

    def traits(self) -> Traits:
        # What the encoder once decoded was left behind with its heads.
        return dataclasses.replace(self.encoder.traits(), transformations=None)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def class_probabilities(images: tf.Tensor) -> Tensors:
            outputs = self._outputs(self.resize(images))
            return {"probabilities": tf.nn.softmax(outputs) if self._gives_logits else outputs}

        return {"class_probabilities": class_probabilities} if self.is_classifier else {}

    def _for_encoder(self, images: tf.Tensor) -> tf.Tensor:
        return images if self.image == self.network.image else fit(images, self.network.image)

    def _outputs(self, images: tf.Tensor) -> tf.Tensor:
        if self._sees_only_prepared:
            return self._after(images)
        # With no preprocessing, or an input of its own size, the model takes the export's images.
        return self._called_on(images, lambda given: fit(given, self.network.image))

    def _after(self, prepared: tf.Tensor) -> tf.Tensor:
        """Returns the model's outputs if its encoder's preprocessing had given these images."""
        blank = tf.zeros([tf.shape(prepared)[0], *self._input_shape])
        return self._called_on(blank, lambda given: prepared)

    def _called_on(
        self, images: tf.Tensor, preprocess: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """Returns the model's output [N, D], with `preprocess` in place of its encoder's."""
        for layer in self._preprocessing:
            layer.call = lambda given: tf.cast(preprocess(given), tf.float32)
        try:
            outputs = tf.nest.flatten(self.model(tf.cast(images, tf.float32), training=False))
        finally:
            for layer in self._preprocessing:
                del layer.call
        if len(outputs) != 1 or len(outputs[0].shape) != 2:
            shapes = " and ".join(str(["N", *each.shape[1:]]).replace("'", "") for each in outputs)
            raise UserError(
                f"the verbs need one output of shape [N, D], and this model gives {shapes}; "
                "export a model that ends in such a layer, or use Keras's own model.export"
            )
        return tf.cast(outputs[0], tf.float32)


def _network_of(model: Any) -> FeatureNetwork:
    layers = sublayers(model) if isinstance(model, keras.Model) else []
    networks = [layer for layer in layers if isinstance(layer, FeatureNetwork)]
    if len(networks) != 1:
        raise UserError(
            "export takes a model of tf_equivariant.methods, or a Keras model around one encoder "
            f"from load_keras, not {type(model).__name__} with {len(networks)} of those"
        )
    if len(getattr(model, "inputs", None) or ()) > 1:
        raise UserError("an export takes images alone, and this model has several inputs")
    return networks[0]


def _check_classifier(model: keras.Model, width: int, class_names: Sequence[str]) -> None:
    if len(set(class_names)) < len(class_names):
        raise UserError(f"class_names must all differ; got {', '.join(class_names)}")
    is_sigmoid = getattr(model.layers[-1], "activation", None) is keras.activations.sigmoid
    if width != len(class_names) or is_sigmoid:
        raise UserError(
            f"a classifier of {len(class_names)} class_names needs as many logits or softmax "
            f"outputs, and this model has {width}{' of a sigmoid' * is_sigmoid}; without "
            "class_names, its outputs are exported as features"
        )


def _in_float32_on_one_device(model: keras.Model) -> keras.Model:
    """Returns the model; or a copy, if it has mixed precision or a replica of each weight."""
    layers = sublayers(model)
    replicated = any(isinstance(w.value, tf.distribute.DistributedValues) for w in model.weights)
    if not replicated and all(layer.compute_dtype == "float32" for layer in layers):
        return model

    def in_float32(config: Any) -> Any:
        if isinstance(config, dict):
            return {key: in_float32(value) for key, value in config.items()}
        if isinstance(config, list):
            return list(map(in_float32, config))
        is_half = isinstance(config, str) and config.removeprefix("mixed_") in _HALF_TYPES
        return "float32" if is_half else config

    config = keras.saving.serialize_keras_object(model)
    config.pop("compile_config", None)
    # The configuration comes from this process's own objects, so it is safe to run its lambdas.
    classes = {type(layer).__name__: type(layer) for layer in layers if _is_users(layer)}
    copy = keras.saving.deserialize_keras_object(in_float32(config), classes, safe_mode=False)
    copy.set_weights(model.get_weights())
    return copy


def _is_users(layer: keras.Layer) -> bool:
    return type(layer).__module__.partition(".")[0] not in ("keras", "tf_equivariant")
