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
from tf_equivariant.exports.stored_encoder import ENCODER, StoredEncoder
from tf_equivariant.geometry.homography import IDENTITY

logger = logging.getLogger(__name__)

Endpoint = Callable[..., dict[str, tf.Tensor]]
WARMUP = Path("assets.extra", "tf_serving_warmup_requests")


def add_version(
    folder: Path,
    endpoints: Mapping[str, Endpoint],
    weights: Sequence[tf.Variable],
    draft: Manifest,
    encoder: StoredEncoder | None,
) -> Path:
    """Writes a version and returns its folder. If the newest is this very model, returns that.

    `endpoints` has a function for each signature, whose parameters' names decide its inputs' types.
    `weights` are all the variables that those may use. The `draft` gets its signatures here.
    `encoder` is what `load_keras` needs.
    """
    draft = dataclasses.replace(draft, signatures=[*endpoints, "manifest"])
    folder.mkdir(parents=True, exist_ok=True)
    # The name is not ".lock", since this may be the run's folder too, whose lock is held.
    with FileLock(folder / ".export-lock"):
        newest = versions(folder)[-1:]
        is_complete = newest and (not encoder or (newest[0] / ENCODER).is_file())
        if is_complete and _is_same_model(newest[0], draft):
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
        module = tf.Module()
        # Only variables in use are saved, which leaves out projection heads and metrics.
        used = {v.ref() for signature in traced.values() for v in signature.variables}
        module.weights = [weight for weight in weights if weight.ref() in used]
        with staged(version) as partial:
            tf.saved_model.save(module, str(partial), traced)
            (partial / MANIFEST).parent.mkdir()
            (partial / MANIFEST).write_text(text, encoding="utf-8")
            write_warmup(partial, signatures, draft.image)
            if encoder:
                encoder.write(partial, module.weights)
    if newest:
        logger.info("%s now means the new model. The one before is still %s.", folder, newest[0])
    return version


def write_warmup(version: Path, signatures: Mapping[str, Signature], image: ImageFormat) -> None:
    """Writes one `PredictionLog` for each signature, with an example of each input.

    The four enclosing messages are written by field number, so that exporting does not need
    `tensorflow-serving-api`. The tests read them back with that package.
    """
    with tf.io.TFRecordWriter(str(version / WARMUP)) as writer:
        for signature, described in signatures.items():
            request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
            for name in described.inputs:
                tensor = _input(name, signature, image)[1]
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


def _signature(traced: Any) -> Signature:
    inputs = {spec.name: spec.dtype.name for spec in traced.structured_input_signature[0]}
    return Signature(inputs, {k: v.dtype.name for k, v in traced.structured_outputs.items()})


def _input(name: str, signature: str, image: ImageFormat) -> tuple[list[int | None], tf.Tensor]:
    """Returns the shape of the input of this name, and an example."""
    grey = np.full((1, *image.shape[:2], image.bands or image.channels), 128, np.uint8)
    at_model_shape = np.full((1, *image.shape), 128, np.uint8)
    if name == "images" and signature.startswith(PREPARED):
        return [None, *image.shape], tf.constant(at_model_shape, tf.float32)
    if name in ("images", "source", "target"):
        return [None, None, None, image.channels], tf.constant(at_model_shape)
    if name == "image_bytes":
        return [None], tf.io.encode_jpeg(grey[0])[None]
    others: dict[str, tuple[list[int | None], tf.Tensor]] = {
        "values": ([None, None, None, grey.shape[3]], tf.constant(grey, tf.float32)),
        "frames": ([None, None, None, image.channels], tf.zeros((1, 1, 1, image.channels))),
        "parameters": ([None, len(IDENTITY)], tf.constant([IDENTITY])),
        "query": ([None], tf.constant([""])),
    }
    return others[name]


def _trace(signature: str, function: Endpoint, image: ImageFormat) -> Any:
    inputs = {
        name: _input(name, signature, image) for name in inspect.signature(function).parameters
    }
    specs = [tf.TensorSpec(shape, example.dtype, name) for name, (shape, example) in inputs.items()]
    return tf.function(function, autograph=False).get_concrete_function(*specs)
