"""Exports a method.

The signatures of a method's export.

Exports a model that Keras's own `fit` has trained.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.base import folded
from tf_equivariant.core.description import PREPARED, Description
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.core.progress import doing
from tf_equivariant.core.settings import Config, TrainingSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.resizing import fit, value_levels
from tf_equivariant.exports.image_decoding import decode_files
from tf_equivariant.exports.manifest import Manifest
from tf_equivariant.exports.saved_model import add_version
from tf_equivariant.recipes.joined import Frozen, Joined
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


@doing("exporting")
def export_model(
    model: Method | Frozen,
    config: Config,
    image: ImageFormat,
    steps: int,
    folder: Path,
    class_names: tuple[str, ...] = (),
) -> Path:
    """Adds a version to `folder`, unless the newest is this very model; returns its path.

    `model` must be float32, and built outside any strategy, which would store each weight twice.
    """
    if not all(np.isfinite(weight.numpy()).all() for weight in model.weights):
        raise UserError("the weights are not finite, so nothing was exported")
    description = Description(**vars(model.traits()), signatures={}, class_names=class_names)
    digest = fingerprint(model, config, image)
    settings = config.flat()
    if isinstance(model, Frozen):
        settings["pretrained_revision"] = model.encoder.revision
    draft = Manifest(config.method, config.preset, settings, image, steps, digest, [], description)
    weights = [weight.value for weight in model.weights]
    backbone = getattr(model.trained if isinstance(model, Joined) else model, "backbone", None)
    with folded(backbone):
        return add_version(folder, endpoints_of(model, image), weights, draft)


def fingerprint(model: Method | Frozen, config: Config, image: ImageFormat) -> str:
    """Digests all that decides the features."""
    # Defaults are left out, so that a release with more settings finds the same fingerprint.
    defaults = dataclasses.asdict(type(config.model)())
    chosen = {k: v for k, v in dataclasses.asdict(config.model).items() if v != defaults[k]}
    chosen |= {
        k: v for k, v in image.particulars().items() if k not in ("intensity_range", "frames")
    }
    if isinstance(model, Frozen):
        chosen["pretrained_size"] = tuple(model.encoder.size)
    form = (*image.shape, image.intensity_range)
    digest = hashlib.sha256(repr((form, sorted(chosen.items()))).encode())
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()[:16]


_WHITENING_SAMPLE = 3_000


class _Fitted(Config):
    def flat(self) -> dict[str, Any]:
        """Leaves out the trainer's settings, which played no part."""
        return dataclasses.asdict(self.model)


def export(
    model: Method,
    export_dir: PathLike,
    images: np.ndarray | None = None,
    class_names: Sequence[str] = (),
) -> Path:
    """Adds a version to an export folder, which `load` and every verb then take.

    Args:
        model: One of `tf_equivariant.methods`, or your own subclass of `Method`, in any precision.
        export_dir: The folder.
        images: Training images [N, H, W, C]. With them, a method that ends in a whitening gets it
            fitted, as the trainers do. `model` itself is left as it is.
        class_names: Those of a supervised model's classes.

    Returns:
        The version's path.
    """
    if not isinstance(model, Method):
        raise UserError(
            f"export takes a model of tf_equivariant.methods, not {type(model).__name__}"
        )
    folder = as_path(export_dir, "export_dir")
    copy = type(model).from_config({**model.get_config(), "dtype": "float32"})
    copy.set_weights(model.get_weights())
    if images is not None and copy.whitening and not copy.whitening.adapted:
        rows = np.random.default_rng(0).permutation(len(images))[:_WHITENING_SAMPLE]
        batches = np.array_split(rows, -(-len(rows) // copy.image.batch_size))
        copy.whitening.adapt(np.concatenate([copy(np.asarray(images)[each]) for each in batches]))
    optimizer = getattr(model, "optimizer", None)
    steps = int(optimizer.iterations) if optimizer else 0
    config = _Fitted(type(model).__name__.lower(), "keras", model.settings, TrainingSettings())
    return export_model(copy, config, copy.image, steps, folder, tuple(class_names))
