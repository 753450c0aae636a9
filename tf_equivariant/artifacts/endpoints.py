"""The signatures of a method's export."""

import inspect
from collections.abc import Callable

import tensorflow as tf

from tf_equivariant.artifacts.decoding import decode_files
from tf_equivariant.data.fitting import fit, value_levels
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.description import PREPARED
from tf_equivariant.recipes.joined import Frozen
from tf_equivariant.recipes.method import Method, Tensors

Endpoints = dict[str, Callable[..., Tensors]]


def endpoints_of(model: Method | Frozen, image: ImageFormat) -> Endpoints:
    def shared(function: Callable[[tf.Tensor], Tensors]) -> Callable[[tf.Tensor], Tensors]:
        """Is traced and stored once, however many signatures call it."""
        spec = tf.TensorSpec([None, *image.shape], image.dtype)
        return tf.function(function, input_signature=[spec], autograph=False)

    encode = shared(lambda images: {"features": model(images)})
    maps = shared(lambda images: model.feature_maps(images))
    endpoints: Endpoints = {
        "serving_default": lambda images: encode(model.resize(images)),
        "encode_bytes": lambda image_bytes: encode(decode_files(image_bytes, image)),
        "encode_values": lambda values: encode(fit(value_levels(values, image), image)),
        "feature_maps": lambda images: maps(model.resize(images)),
        **model.endpoints(),
    }
    if image.bands not in (None, 1, 3):
        del endpoints["encode_bytes"]  # No file that it decodes has those channels.
    return with_twins(endpoints, image)


def with_twins(endpoints: Endpoints, image: ImageFormat) -> Endpoints:
    """Adds signatures for prepared images, where uint8 would round them or fit them twice."""
    if not (image.intensity or image.rescales):
        return endpoints
    return endpoints | {
        PREPARED + name: function
        for name, function in endpoints.items()
        if "images" in inspect.signature(function).parameters
    }
