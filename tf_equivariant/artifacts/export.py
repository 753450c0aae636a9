"""Exports a method."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from tf_equivariant.artifacts.endpoints import endpoints_of
from tf_equivariant.artifacts.manifest import Manifest
from tf_equivariant.artifacts.saving import add_version
from tf_equivariant.backbones.convolutional import folded
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.description import Description
from tf_equivariant.errors import UserError
from tf_equivariant.progress import doing
from tf_equivariant.recipes.joined import Frozen, Joined
from tf_equivariant.recipes.method import Method
from tf_equivariant.settings import Config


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
