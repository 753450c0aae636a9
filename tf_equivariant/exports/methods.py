"""Exports a method's model as a SavedModel, with its preprocessing inside every signature.

Use `export` for a model that Keras's own `fit` has trained. The trainers call `export_model`.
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
from tf_equivariant.core import migrations
from tf_equivariant.core.description import PREPARED, Description
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.core.progress import doing
from tf_equivariant.core.settings import Config, TrainingSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.resizing import fit, to_intensities
from tf_equivariant.exports.image_decoding import decode_files
from tf_equivariant.exports.manifest import Manifest
from tf_equivariant.exports.saved_model import Endpoint, add_version
from tf_equivariant.recipes.joined import Frozen, Joined
from tf_equivariant.recipes.method import Method, Tensors

# Images that the feature whitening is fitted to. More would steady it, and take longer to encode.
WHITENING_SAMPLE = 3_000


def export(
    model: Method,
    export_dir: PathLike,
    images: np.ndarray | None = None,
    class_names: Sequence[str] = (),
) -> Path:
    """Exports a Keras model as a new version in a folder, which `load` and every verb then take.

    Args:
        model: One of `tf_equivariant.methods`, or your own subclass of `Method`, in any precision.
        export_dir: The export folder.
        images: Training images [N, H, W, C]. If the model ends in a whitening layer, the export's
            copy of that layer is fitted to them, as in the trainers. `model` is left unchanged.
        class_names: The names of a supervised model's classes.

    Returns:
        The version's path.

    Example:
        >>> from tf_equivariant import export
        >>> from tf_equivariant.methods import AE
        >>> export(AE((8, 8, 1), {"hidden_sizes": [16]}), "exported_models/mine").name
        '1'
    """
    if not isinstance(model, Method):
        raise UserError(
            f"export takes a model of tf_equivariant.methods, not {type(model).__name__}"
        )
    folder = as_path(export_dir, "export_dir")
    copy = type(model).from_config({**model.get_config(), "dtype": "float32"})
    copy.set_weights(model.get_weights())
    if images is not None and copy.whitening and not copy.whitening.adapted:
        rows = np.random.default_rng(0).permutation(len(images))[:WHITENING_SAMPLE]
        batches = np.array_split(rows, -(-len(rows) // copy.image.batch_size))
        copy.whitening.adapt(np.concatenate([copy(np.asarray(images)[each]) for each in batches]))
    optimizer = getattr(model, "optimizer", None)
    steps = int(optimizer.iterations) if optimizer else 0
    method = type(model).__name__.lower()
    config = _KerasFitConfig(method, "keras", model.settings, TrainingSettings())
    return export_model(copy, config, copy.image, steps, folder, tuple(class_names))


@doing("exporting")
def export_model(
    model: Method | Frozen,
    config: Config,
    image: ImageFormat,
    steps: int,
    folder: Path,
    class_names: tuple[str, ...] = (),
) -> Path:
    """Adds a version to `folder`, unless the newest is the same model; returns its path.

    `model` must be float32, and built outside any strategy, which would store each weight twice.
    """
    if not all(np.isfinite(weight.numpy()).all() for weight in model.weights):
        raise UserError(
            "the weights are not finite, so nothing was exported; train at a lower rate"
        )
    description = Description(**vars(model.traits()), signatures={}, class_names=class_names)
    digest = fingerprint(model, config, image)
    settings = config.flat()
    if isinstance(model, Frozen):
        settings["pretrained_revision"] = model.encoder.revision
    draft = Manifest(config.method, config.preset, settings, image, steps, digest, [], description)
    weights = [weight.value for weight in model.weights]
    backbone = getattr(model.trained if isinstance(model, Joined) else model, "backbone", None)
    with folded(backbone):
        return add_version(folder, _endpoints(model, image), weights, draft)


def fingerprint(model: Method | Frozen, config: Config, image: ImageFormat) -> str:
    """Returns a digest of everything that decides the features."""
    # Implied values are left out, so that a release with more settings finds the same fingerprint.
    implied = migrations.implied_settings(type(config.model))
    chosen = {k: v for k, v in dataclasses.asdict(config.model).items() if v != implied[k]}
    chosen |= {
        k: v for k, v in image.non_defaults().items() if k not in ("intensity_range", "frames")
    }
    if isinstance(model, Frozen):
        chosen["pretrained_size"] = tuple(model.encoder.size)
    form = (*image.shape, image.intensity_range)
    digest = hashlib.sha256(repr((form, sorted(chosen.items()))).encode())
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()[:16]


class _KerasFitConfig(Config):
    def flat(self) -> dict[str, Any]:
        """Returns the model's settings alone, since the trainer's played no part."""
        return dataclasses.asdict(self.model)


def _endpoints(model: Method | Frozen, image: ImageFormat) -> dict[str, Endpoint]:
    def shared(function: Callable[[tf.Tensor], Tensors]) -> Callable[[tf.Tensor], Tensors]:
        """Wraps a function so that it is stored once, however many signatures call it."""
        spec = tf.TensorSpec([None, *image.shape], image.dtype)
        return tf.function(function, input_signature=[spec], autograph=False)

    encode = shared(lambda images: {"features": model(images)})
    maps = shared(lambda images: model.feature_maps(images))
    endpoints: dict[str, Endpoint] = {
        "serving_default": lambda images: encode(model.resize(images)),
        "encode_bytes": lambda image_bytes: encode(decode_files(image_bytes, image)),
        "encode_values": lambda values: encode(fit(to_intensities(values, image), image)),
        "feature_maps": lambda images: maps(model.resize(images)),
        **model.endpoints(),
    }
    if image.bands not in (None, 1, 3):
        del endpoints["encode_bytes"]  # Picture files have no such number of channels.
    if image.intensity or image.rescales:
        # Uint8 would round prepared images, or fit them twice, so they get signatures of their own.
        endpoints |= {
            PREPARED + name: function
            for name, function in endpoints.items()
            if "images" in inspect.signature(function).parameters
        }
    return endpoints
