"""Writes a SavedModel that needs TensorFlow alone, as the next version of an export folder.

Use `add_version`. It traces the signatures, and adds the manifest and the warm-up requests that
TF Serving replays before it offers a version.
"""

import dataclasses
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from filelock import FileLock

from tf_equivariant.core.description import MANIFEST_SIGNATURE, PREPARED, Signature
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import staged
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.exports.manifest import MANIFEST, Manifest, read_manifest, versions
from tf_equivariant.geometry.affine import IDENTITY

logger = logging.getLogger(__name__)

Endpoint = Callable[..., dict[str, tf.Tensor]]
WARMUP = Path("assets.extra", "tf_serving_warmup_requests")


def add_version(
    folder: Path, endpoints: Mapping[str, Endpoint], weights: Sequence[tf.Variable], draft: Manifest
) -> Path:
    """Writes a version and returns its folder. If the newest is this very model, returns that.

    Args:
        folder: The export folder.
        endpoints: A function for each signature. Its parameters' names decide its inputs' types.
        weights: Every variable that those functions may use.
        draft: The manifest, whose signatures are filled in here.
    """
    draft = dataclasses.replace(draft, signatures=[*endpoints, "manifest"])
    folder.mkdir(parents=True, exist_ok=True)
    # The name is not ".lock", since this may be the run's folder too, whose lock is held.
    with FileLock(folder / ".export-lock"):
        newest = versions(folder)[-1:]
        if newest and _is_same_model(newest[0], draft):
            return newest[0]
        traced = {name: _trace(name, each, draft.image) for name, each in endpoints.items()}
        signatures = {name: _signature(function) for name, function in traced.items()}
        signatures["manifest"] = MANIFEST_SIGNATURE
        description = dataclasses.replace(draft.description, signatures=signatures)
        text = dataclasses.replace(draft, description=description).to_json()
        # TF Serving cannot send a file, so a client asks the model what it is.
        traced["manifest"] = _trace(
            "manifest", lambda query: {"manifest": tf.fill(tf.shape(query), text)}, draft.image
        )
        version = folder / str(int(newest[0].name) + 1 if newest else 1)
        _write(version, weights, text, traced, draft.image)
    if newest:
        logger.info("%s now means the new model. The one before is still %s.", folder, newest[0])
    return version


def write_warmup(version: Path, requests: Mapping[str, Mapping[str, tf.Tensor]]) -> None:
    """Writes one `PredictionLog` for each signature's inputs.

    The four enclosing messages are written by field number, so that exporting does not need
    `tensorflow-serving-api`. The tests read them back with that package.
    """
    with tf.io.TFRecordWriter(str(version / WARMUP)) as writer:
        for signature, inputs in requests.items():
            request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
            for name, tensor in inputs.items():
                value = tf.make_tensor_proto(tensor.numpy(), tensor.dtype).SerializeToString()
                request += _field(2, _field(1, name.encode()) + _field(2, value))  # inputs[name]
            writer.write(_field(6, _field(1, request)))  # predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """Encodes a length-delimited protocol buffer field."""
    head, length = bytearray([number << 3 | 2]), len(payload)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + payload


def _is_same_model(version: Path, draft: Manifest) -> bool:
    def identity(manifest: Manifest) -> tuple[Any, ...]:
        description = dataclasses.replace(manifest.description, signatures={})
        return manifest.fingerprint, manifest.signatures, manifest.image, description

    try:
        return identity(read_manifest(version)) == identity(draft)
    except (UserError, OSError):
        return False


def _write(
    version: Path,
    weights: Sequence[tf.Variable],
    manifest: str,
    traced: dict[str, Any],
    image: ImageFormat,
) -> None:
    module = tf.Module()
    # Only variables in use are saved, which leaves out projection heads and metrics.
    used = {v.ref() for signature in traced.values() for v in signature.variables}
    module.weights = [weight for weight in weights if weight.ref() in used]

    with staged(version) as partial:
        tf.saved_model.save(module, str(partial), traced)
        (partial / MANIFEST).parent.mkdir()
        (partial / MANIFEST).write_text(manifest, encoding="utf-8")
        requests = {
            name: {key: _input(key, name, image)[1] for key in _signature(function).inputs}
            for name, function in traced.items()
        }
        write_warmup(partial, requests)


def _signature(traced: Any) -> Signature:
    inputs = {spec.name: spec.dtype.name for spec in traced.structured_input_signature[0]}
    return Signature(inputs, {k: v.dtype.name for k, v in traced.structured_outputs.items()})


def _input(name: str, signature: str, image: ImageFormat) -> tuple[list[int | None], tf.Tensor]:
    """Returns the shape of the input of this name, and an example."""
    grey = np.full((1, *image.shape[:2], image.bands or image.channels), 128, np.uint8)
    at_model_shape = np.full((1, *image.shape), 128, np.uint8)
    if name == "images" and signature.startswith(PREPARED):
        return [None, *image.shape], tf.constant(at_model_shape, tf.float32)
    if name == "image_bytes":
        return [None], tf.io.encode_jpeg(grey[0])[None]
    table: dict[str, tuple[list[int | None], Any]] = {
        **dict.fromkeys(
            ["images", "source", "target"], ([None, None, image.channels], at_model_shape)
        ),
        "values": ([None, None, grey.shape[3]], np.float32(grey)),
        "parameters": ([len(IDENTITY)], [IDENTITY]),
        "query": ([], [""]),
    }
    shape, example = table[name]
    return [None, *shape], tf.constant(example)


def _trace(signature: str, function: Endpoint, image: ImageFormat) -> Any:
    inputs = {
        name: _input(name, signature, image) for name in inspect.signature(function).parameters
    }
    specs = [tf.TensorSpec(shape, example.dtype, name) for name, (shape, example) in inputs.items()]
    return tf.function(function, autograph=False).get_concrete_function(*specs)
