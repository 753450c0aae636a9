"""Writes a method as a SavedModel that needs TensorFlow alone."""

import dataclasses
import hashlib
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from filelock import FileLock

from tf_equivariant.artifacts.decoding import decode_files
from tf_equivariant.artifacts.manifest import MANIFEST, Manifest, read_manifest, versions
from tf_equivariant.artifacts.warmup import write_warmup
from tf_equivariant.data.dataset import ImageFormat
from tf_equivariant.description import MANIFEST_SIGNATURE, Description, Signature
from tf_equivariant.errors import UserError
from tf_equivariant.geometry.affine import IDENTITY
from tf_equivariant.recipes.method import Method, Tensors
from tf_equivariant.settings import Config
from tf_equivariant.storage import staged

logger = logging.getLogger(__name__)

Endpoints = dict[str, Callable[..., Tensors]]


def export_model(
    model: Method,
    config: Config,
    image: ImageFormat,
    steps: int,
    folder: Path,
    class_names: tuple[str, ...] = (),
) -> Path:
    """Adds a version to `folder`, unless the newest is this very model; returns its path.

    `model` must be float32, and built outside any strategy, which would store each weight twice.
    """
    if not all(np.isfinite(weight).all() for weight in model.get_weights()):
        raise UserError("the weights are not finite, so nothing was exported")
    digest, endpoints = fingerprint(model, config, image), _endpoints(model, image)
    names, inputs = [*endpoints, "manifest"], _inputs(image)

    folder.mkdir(parents=True, exist_ok=True)
    # Not ".lock": this may be the run's folder too, whose lock is held.
    with FileLock(folder / ".export-lock"):
        newest = versions(folder)[-1:]
        if newest and _holds(newest[0], digest, names, class_names):
            return newest[0]
        traced = {name: _trace(function, inputs) for name, function in endpoints.items()}
        signatures = {name: _signature(function) for name, function in traced.items()}
        description = Description(
            **vars(model.traits()),
            signatures={**signatures, "manifest": MANIFEST_SIGNATURE},
            class_names=class_names,
        )
        text = Manifest(
            config.method,
            config.preset,
            config.flat(),
            image,
            steps,
            digest,
            names,
            description,
        ).to_json()
        # TF Serving cannot send a file, so a client asks the model what it is.
        traced["manifest"] = _trace(
            lambda query: {"manifest": tf.fill(tf.shape(query), text)}, inputs
        )
        version = folder / str(int(newest[0].name) + 1 if newest else 1)
        _write(version, model, text, traced, inputs)
    if newest:
        logger.info("%s now means the new model. The one before is still %s.", folder, newest[0])
    return version


def fingerprint(model: Method, config: Config, image: ImageFormat) -> str:
    """Digests all that decides the features."""
    # Defaults are left out, so that a release with more settings finds the same fingerprint.
    defaults = dataclasses.asdict(type(config.model)())
    chosen = {k: v for k, v in dataclasses.asdict(config.model).items() if v != defaults[k]}
    chosen |= {"centre_crop": True} if image.centre_crop else {}
    form = (*image.shape, image.intensity_range)
    digest = hashlib.sha256(repr((form, sorted(chosen.items()))).encode())
    for weight in model.get_weights():
        digest.update(weight.tobytes())
    return digest.hexdigest()[:16]


def _write(
    version: Path, model: Method, manifest: str, traced: dict[str, Any], inputs: dict[str, "_Input"]
) -> None:
    module = tf.Module()
    # Only the variables in use: no projection head, no metrics.
    used = {v.ref() for signature in traced.values() for v in signature.variables}
    module.weights = [weight.value for weight in model.weights if weight.value.ref() in used]

    with staged(version) as partial:
        tf.saved_model.save(module, str(partial), traced)
        (partial / MANIFEST).parent.mkdir()
        (partial / MANIFEST).write_text(manifest, encoding="utf-8")
        requests = {
            name: {key: inputs[key].example for key in _signature(function).inputs}
            for name, function in traced.items()
        }
        write_warmup(partial, requests)


def _holds(version: Path, digest: str, names: list[str], classes: tuple[str, ...]) -> bool:
    try:
        stored = read_manifest(version)
    except (UserError, OSError):
        return False
    found = stored.fingerprint, stored.signatures, stored.description.class_names
    return found == (digest, names, classes)


def _signature(traced: Any) -> Signature:
    inputs = {spec.name: spec.dtype.name for spec in traced.structured_input_signature[0]}
    return Signature(inputs, {k: v.dtype.name for k, v in traced.structured_outputs.items()})


def _endpoints(model: Method, image: ImageFormat) -> Endpoints:
    return {
        "serving_default": lambda images: {"features": model(model.resize(images))},
        "encode_bytes": lambda image_bytes: {"features": model(decode_files(image_bytes, image))},
        "feature_maps": lambda images: model.feature_maps(model.resize(images)),
        **model.endpoints(),
    }


@dataclasses.dataclass(frozen=True)
class _Input:
    shape: list[int | None]
    example: tf.Tensor


def _inputs(image: ImageFormat) -> dict[str, _Input]:
    """Returns the inputs that a signature may have, by name."""
    probe = np.full((1, *image.shape), 128, np.uint8)
    images = _Input([None, None, None, image.channels], tf.constant(probe))
    return {
        **dict.fromkeys(["images", "source", "target"], images),
        "image_bytes": _Input([None], tf.io.encode_jpeg(probe[0])[None]),
        "parameters": _Input([None, len(IDENTITY)], tf.constant([IDENTITY])),
        "query": _Input([None], tf.constant([""])),
    }


def _trace(function: Callable[..., Tensors], inputs: dict[str, _Input]) -> Any:
    names = inspect.signature(function).parameters
    specs = [tf.TensorSpec(inputs[name].shape, inputs[name].example.dtype, name) for name in names]
    return tf.function(function, autograph=False).get_concrete_function(*specs)
