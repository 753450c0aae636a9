"""Exports a Keras model as a SavedModel, with its preprocessing inside every signature.

Use `export` for a model that Keras's own `fit` has trained. The trainers call `export_model`.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.base import folded
from tf_equivariant.core import migrations
from tf_equivariant.core.description import PATCH_NOVELTY, PREPARED, Description
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.core.progress import doing
from tf_equivariant.core.settings import Config, ModelSettings, TrainingSettings
from tf_equivariant.data.format import REGION_FIELDS, ImageFormat
from tf_equivariant.data.in_memory import Images
from tf_equivariant.data.resizing import fit, to_intensities
from tf_equivariant.exports.image_decoding import decode_files
from tf_equivariant.exports.manifest import USER_MODEL, Manifest
from tf_equivariant.exports.saved_model import Endpoint, add_version
from tf_equivariant.exports.stored_encoder import StoredEncoder
from tf_equivariant.exports.user_models import UserModel
from tf_equivariant.recipes.extractor import blueprint_of
from tf_equivariant.recipes.joined import Frozen, Joined
from tf_equivariant.recipes.method import Method, Tensors
from tf_equivariant.recipes.patch_novelty import PatchNovelty

Exportable = Method | Frozen | UserModel


def export(
    model: keras.Model,
    export_dir: PathLike,
    images: Images | None = None,
    class_names: Sequence[str] = (),
) -> Path:
    """Exports a Keras model as a new version in a folder, which `load` and every verb then take.

    Args:
        model: One of `tf_equivariant.methods`, or your own subclass of `Method`; or your own model
            around an encoder from `load_keras`, from images in 0–255 to one output [N, D]. It may
            have any precision and any distribution strategy, and is left unchanged.
        export_dir: The export folder.
        images: Training images. If a method's model ends in a whitening layer that has not been
            fitted, the export's copy of that layer is fitted to them, as in the trainers.
        class_names: The names of a classifier's outputs, which are logits or a softmax. With them,
            `predict` runs your own model, and the features are its encoder's. Without them, the
            features are its output.

    Returns:
        The version's path.

    Example:
        >>> from tf_equivariant import export
        >>> from tf_equivariant.methods import AE
        >>> export(AE((8, 8, 1), {"hidden_sizes": [16]}), "exported_models/mine").name
        '1'
    """
    folder, names = as_path(export_dir, "export_dir"), tuple(map(str, class_names))
    exported: Method | UserModel
    if isinstance(model, Method):
        exported = type(model).from_config({**model.get_config(), "dtype": "float32"})
        exported.set_weights(model.get_weights())
        if images is not None and exported.whitening and not exported.whitening.adapted:
            exported.fit_whitening(images)
        method, settings = type(model).__name__.lower(), model.settings
    else:
        exported, method, settings = UserModel(model, names), USER_MODEL, ModelSettings()
    optimizer = getattr(model, "optimizer", None)
    steps = int(optimizer.iterations.numpy()) if optimizer else 0
    config = _KerasFitConfig(method, "keras", settings, TrainingSettings())
    return export_model(exported, config, exported.image, steps, folder, names)


def stored_encoder(model: Method | Frozen) -> StoredEncoder:
    weights = {name: weight.value for name, weight in model.encoder_weights().items()}
    return StoredEncoder(blueprint_of(model), weights)


@doing("exporting")
def export_model(
    model: Exportable,
    config: Config,
    image: ImageFormat,
    steps: int,
    folder: Path,
    class_names: tuple[str, ...] = (),
    patches: PatchNovelty | None = None,
) -> Path:
    """Adds a version to `folder`, unless the newest is the same model; returns its path.

    `model` must be float32, and built outside any strategy, which would store each weight twice.
    `patches` is what scores the frames of a model of tiles. It does not change the fingerprint.
    """
    if not all(np.isfinite(weight.numpy()).all() for weight in model.weights):
        raise UserError(
            "the weights are not finite, so nothing was exported; train at a lower rate"
        )
    description = Description(**vars(model.traits()), signatures={}, class_names=class_names)
    digest, endpoints = fingerprint(model, config, image), _endpoints(model, image)
    weights = [weight.value for weight in model.weights]
    if patches:
        description = dataclasses.replace(description, patches=patches.description())
        endpoints[PATCH_NOVELTY] = lambda frames: {"novelty": patches(frames)}
        weights += [weight.value for weight in patches.own_weights]
    settings = config.flat()
    if isinstance(model, Frozen):
        settings["pretrained_revision"] = model.encoder.revision
    draft = Manifest(config.method, config.preset, settings, image, steps, digest, [], description)
    inner = model.encoder if isinstance(model, UserModel) else model
    is_whole = not isinstance(model, UserModel) or model.has_encoders_features
    encoder = stored_encoder(inner) if is_whole else None
    with folded(getattr(inner.trained if isinstance(inner, Joined) else inner, "backbone", None)):
        return add_version(folder, endpoints, weights, draft, encoder)


def fingerprint(model: Exportable, config: Config, image: ImageFormat) -> str:
    """Returns a digest of everything that decides the features."""
    # Implied values are left out, so that a release with more settings finds the same fingerprint.
    implied = migrations.implied_settings(type(config.model))
    chosen = {k: v for k, v in dataclasses.asdict(config.model).items() if v != implied[k]}
    # These say what to read, and a command may override them.
    reading = "intensity_range", "frames", *REGION_FIELDS
    chosen |= {k: v for k, v in image.non_defaults().items() if k not in reading}
    if isinstance(model, Frozen):
        chosen["pretrained_size"] = tuple(model.encoder.size)
        chosen |= {"merge_tokens": True} if model.merge_tokens else {}
        chosen |= {"pools_patches": True} if model.pools_patches else {}
    if isinstance(model, UserModel):
        chosen["answers"] = model.answers_digest
    form = (*image.shape, image.intensity_range)
    digest = hashlib.sha256(repr((form, sorted(chosen.items()))).encode())
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()[:16]


class _KerasFitConfig(Config):
    def flat(self) -> dict[str, Any]:
        """Returns the model's settings alone, since the trainer's played no part."""
        return dataclasses.asdict(self.model)


def _endpoints(model: Exportable, image: ImageFormat) -> dict[str, Endpoint]:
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
