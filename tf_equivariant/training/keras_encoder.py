"""`load_keras`: the encoder of a run or an export, as a Keras model to freeze or fine-tune."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

import tf_equivariant.methods  # noqa: F401 (a blueprint names its method's class)
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.exports.manifest import (
    MANIFEST,
    USER_MODEL,
    Manifest,
    find_version,
    read_manifest,
    versions,
)
from tf_equivariant.exports.methods import stored_encoder
from tf_equivariant.exports.model import Model
from tf_equivariant.exports.stored_encoder import StoredEncoder, read_encoder
from tf_equivariant.recipes import RECIPES
from tf_equivariant.recipes.extractor import FEATURES, at_size, make_extractor
from tf_equivariant.training.run_folder import RunFolder
from tf_equivariant.training.trainer import restore_run, with_pretrained


def load_keras(
    source: Model | PathLike,
    outputs: str | Sequence[str] = FEATURES,
    *,
    image_size: int | tuple[int, int] | None = None,
    train_pretrained: bool = False,
) -> keras.Model:
    """Returns a trainable Keras model from images to an export's features, with no training heads.

    It takes images [N, H, W, C] of any size, in 0–255, and preprocesses them as the export does.
    It follows Keras's global precision policy, and any distribution strategy that is in scope.

    Args:
        source: A run folder, finished or not; an export, or its folder; or `explore`'s folder.
        outputs: "features", or the name of one of the export's `feature_maps`; or a list of such
            names, for a model that gives a dictionary. Every output is float32.
        image_size: The side, or the (height, width), at which an AET or supervised network sees
            the images, for larger feature maps. By default it is the size that it trained at.
        train_pretrained: Whether the weights of a `--pretrained` encoder are trainable too.

    Example:
        >>> import keras
        >>> encoder = load_keras("exported_models/aetv2")
        >>> classifier = keras.Sequential([encoder, keras.layers.Dense(3)])
        >>> classifier.output_shape
        (None, 3)
        >>> load_keras("exported_models/aetv2", "block2", image_size=64).output_shape
        (None, 16, 16, 128)
    """
    blueprint, weights = _read(source)
    if not len(outputs):
        raise UserError('outputs must name at least one output, such as "features"')
    if image_size is not None:
        sides = np.ravel(image_size)
        if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < 4:
            raise UserError(
                f"image_size must be one or two sides of 4 px or more, not {image_size}"
            )
        blueprint = at_size(blueprint, *np.broadcast_to(sides, 2).tolist())
    if train_pretrained and "pretrained" not in blueprint:
        raise UserError("this model has no pretrained encoder; leave out train_pretrained")
    extractor = make_extractor(blueprint, outputs, train_pretrained)
    for name, weight in extractor.get_layer("network").source.model.encoder_weights().items():
        if name not in weights or tuple(weights[name].shape) != tuple(weight.shape):
            raise UserError(f"{source} is of another network: it has no {name} of this shape")
        weight.assign(weights[name])
    return extractor


def _read(source: Model | PathLike) -> StoredEncoder:
    if isinstance(source, keras.Model):
        raise UserError(
            "load_keras takes a folder; for a model, use load_keras(export(model, DIR))"
        )
    location = source.location if isinstance(source, Model) else source
    if location is None or "://" in str(location):
        raise UserError("a served model has no weights to give; give its export or run folder")
    folder = RunFolder(as_path(location, "source"))
    if folder.config_file.is_file():
        record, model, step = restore_run(folder)
        try:
            return stored_encoder(with_pretrained(model, record, step))
        except UserError as error:
            raise UserError(
                f"{folder.path} needs its images and {record.config.training.pretrained} to join "
                f"them again, so give its export instead ({error})"
            ) from error
    # `explore` keeps its export in a folder called model.
    places = folder.path, folder.path / "model"
    if not (
        found := [p for p in places if any((v / MANIFEST).is_file() for v in (p, *versions(p)))]
    ):
        raise UserError(
            f"{folder.path} is neither a run folder nor an export of tf-equivariant; for a .keras "
            "file, use keras.saving.load_model"
        )
    version = find_version(found[0])
    manifest = read_manifest(version)
    if manifest.method in RECIPES:
        RECIPES[manifest.method].model_class()  # Imports a method of the user's own.
    if not (encoder := read_encoder(version)):
        raise UserError(_how_to_get_an_encoder(version, manifest))
    return encoder


def _how_to_get_an_encoder(version: Path, manifest: Manifest) -> str:
    if manifest.method == USER_MODEL:
        return (
            f"the features of {version} come from layers of your own; open that model's .keras "
            "file with keras.saving.load_model"
        )
    cause = f"{version} is from an earlier release, and keeps no trainable weights"
    if "data" not in manifest.settings:
        return f"{cause}; call tf_equivariant.export on its Keras model again"
    folder = "DIR" if manifest.description.head else str(version.parent)
    command = shlex.join(["tf-equivariant", "export", "RUN_DIR", "--export-dir", folder])
    return f"{cause}; give its run folder, or make a new export with `{command}`"
