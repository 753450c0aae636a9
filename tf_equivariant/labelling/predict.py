"""Exports that have a classifier or clusters on top: where one goes, and the `predict` job."""

import logging
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.description import PREDICT
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike, as_path, real
from tf_equivariant.data.loading import Data, data_settings, load_dataset
from tf_equivariant.exports.manifest import Manifest, find_version, read_manifest
from tf_equivariant.exports.model import Model, loaded
from tf_equivariant.features.files import Features
from tf_equivariant.features.tables import deliver, table_path

logger = logging.getLogger(__name__)

_SUPERVISED = "class_probabilities"


class Target(NamedTuple):
    base: Path  # the version to build on
    manifest: Manifest  # its own
    folder: Path


def head_target(
    features: Features, model: Model | PathLike | None, export_dir: PathLike | None
) -> Target | None:
    """Checks, before the work, that a head on these features can be exported. None if not asked."""
    if export_dir is None:
        return None
    base = model.location if isinstance(model, Model) else model or features.model
    if base is None or "://" in str(base):
        raise UserError("--export-dir needs --model: the export folder that made the features")
    base, folder = find_version(as_path(base, "model")), as_path(export_dir, "export_dir")
    manifest = read_manifest(base)
    features.require_fingerprint(manifest.fingerprint, "the model")
    if folder.is_file() or real(folder).is_relative_to(real(base)):
        raise UserError(f"--export-dir {folder} must be a folder for versions, outside {base}")
    return Target(base, manifest, folder)


def predict(
    model: Model | PathLike, data: Data, out: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Labels images with an export that has a classifier or clusters on top.

    Args:
        model: What `classify` or `cluster` put in their `export_dir`; or a supervised model, which
            flags no outliers.
        data: Anything that `--data` takes, or an array of images.
        out: A CSV for the columns `id`, `label`, `confidence` and `outlier` (0 or 1).
        settings: `split`, `data_dir`, `intensity_range`, `frames`, `strict` or `keep_masks`, as for
            `embed`.

    Returns:
        "images", "predicted" (counts by label), "outliers", "skipped" (each reason by id); and
        "out", or with no `out` the columns.
    """
    out, model = table_path(out, Guard(data)), loaded(model)
    if not {PREDICT, _SUPERVISED} & {*model.manifest.signatures}:
        raise UserError(
            "this model has no classifier or clusters on top; make one with "
            "`classify FEATURES --labels FILE.csv --export-dir DIR`"
        )
    if PREDICT not in model.manifest.signatures:
        logger.warning(
            "a supervised model flags no outliers; for that, `embed` with it, and then "
            "`classify --export-dir`"
        )
    with TemporaryDirectory() as folder:  # An array is in memory again once it is loaded.
        dataset = load_dataset(data_settings(data, Path(folder), **settings), model.manifest.image)
    parts = []
    with progress.bar("predicting", total=len(dataset)) as bar:
        for batch in dataset.batches():
            parts.append(_answers(model, batch))
            bar.update(len(batch))
    label, confidence, outlier = (
        np.concatenate([part[name] for part in parts])
        for name in ("label", "confidence", "outlier")
    )
    # REST gives text, where TensorFlow and gRPC give bytes.
    names = [each.decode() if isinstance(each, bytes) else str(each) for each in label]
    columns = {
        "id": dataset.catalog.ids,
        "label": np.array(names, object),
        "confidence": confidence.round(3),
        "outlier": outlier.astype(int),
    }
    return {
        "images": len(dataset),
        "predicted": dict(Counter(names).most_common()),
        "outliers": int(columns["outlier"].sum()),
        "skipped": dataset.survey.unusable,
        **deliver(columns, out),
    }


def _answers(model: Model, images: np.ndarray) -> dict[str, np.ndarray]:
    if PREDICT in model.manifest.signatures:
        return model.run_prepared(PREDICT, images)
    chances = model.run_prepared(_SUPERVISED, images)["probabilities"]
    # It may have more outputs than its data had names.
    known = model.manifest.description.class_names
    names = np.array([*known, *range(len(known), chances.shape[1])], object)
    outlier = np.zeros(len(images), int)
    return {"label": names[chances.argmax(1)], "confidence": chances.max(1), "outlier": outlier}
