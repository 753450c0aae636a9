"""The `predict` verb, which runs an export that has a head: a classifier or clusters on top.

`heads` builds such exports. `head_target` is here so that it can refuse without TensorFlow.
"""

import dataclasses
import logging
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from tf_equivariant.core.description import PREDICT
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike, as_path, real
from tf_equivariant.data.format import REGION_FIELDS
from tf_equivariant.data.in_memory import Data
from tf_equivariant.data.loading import data_settings, select
from tf_equivariant.data.regions.source import NothingFound
from tf_equivariant.exports.manifest import Manifest, find_version, read_manifest
from tf_equivariant.exports.model import Arrays, Model, in_batches, loaded
from tf_equivariant.features.files import Features
from tf_equivariant.features.patch_scores import score_tiles
from tf_equivariant.features.tables import table_path, write_or_return

logger = logging.getLogger(__name__)

# The signature of a supervised model, which serves in place of a head.
_SUPERVISED = "class_probabilities"


def predict(
    model: Model | PathLike, data: Data, out: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Labels images with an export that has a classifier or clusters on top.

    Args:
        model: What `classify` or `cluster` put in their `export_dir`; or a supervised model, which
            flags no outliers, and whose `novelty` is empty.
        data: Anything that `--data` takes; or an array, a list of paths or a `tf.data.Dataset`.
        out: A CSV for the columns `id`, `label`, `confidence`, `outlier` (0 or 1) and `novelty`.
        settings: `split`, `data_dir`, `intensity_range`, `frames`, `strict`, `keep_masks`,
            `objects` or `tiles`, as for `embed`.

    Returns:
        "images", "predicted" (counts by label), "outliers", "skipped" (each reason by id); and
        "out", or with no `out` the columns.

    Example:
        >>> from tf_equivariant import classify
        >>> _ = classify("features.npz", export_dir="classifier")
        >>> predict("classifier", "photos", "predictions.csv")["images"]
        60
    """
    out, model = table_path(out, Guard(data, settings.get("objects"))), loaded(model)
    if not {PREDICT, _SUPERVISED} & {*model.manifest.signatures}:
        raise UserError(
            "this model has no classifier or clusters on top; make one with "
            "`classify FEATURES --labels FILE.csv --export-dir DIR`, or with no labels "
            "`cluster FEATURES --out DIR --export-dir DIR`"
        )
    if PREDICT not in model.manifest.signatures:
        logger.warning(
            "a supervised model flags no outliers; for that, `embed` with it, and then "
            "`classify --export-dir`"
        )
    try:
        with TemporaryDirectory() as folder:  # An array is in memory again once it is loaded.
            images = data_settings(data, Path(folder), **settings)
            dataset = (selection := select(images, model.manifest.image)).load()
    except NothingFound as nothing:
        logger.warning("%s", nothing)
        empty = dict.fromkeys(
            ("id", "label", "confidence", "outlier", "novelty"), nothing.catalog.ids
        )
        summary = {"images": 0, "predicted": {}, "outliers": 0, "skipped": {}}
        return summary | write_or_return(empty, out, nothing.catalog)
    found = in_batches("predicting", dataset, lambda rows: _predict(model, dataset.read(rows)))
    head = model.manifest.description.head
    scores = score_tiles(model, selection, dataset.catalog) if head and head.by_patches else None
    if scores is not None:
        found |= {"novelty": scores, "outlier": scores > 1}
    # REST gives text, where TensorFlow and gRPC give bytes.
    names = [each.decode() if isinstance(each, bytes) else str(each) for each in found["label"]]
    columns = {
        "id": dataset.catalog.ids,
        "label": np.array(names, object),
        "confidence": found["confidence"].round(3),
        "outlier": found["outlier"].astype(int),
        "novelty": found["novelty"].round(3) if "novelty" in found else np.full(len(names), None),
    }
    return {
        "images": len(dataset),
        "predicted": dict(Counter(names).most_common()),
        "outliers": int(columns["outlier"].sum()),
        "skipped": dataset.survey.unusable,
        **write_or_return(columns, out, dataset.catalog),
    }


class HeadTarget(NamedTuple):
    """The export on which to put a head, and where the result goes."""

    base: Path  # one version
    manifest: Manifest  # the base's
    folder: Path


def head_target(
    features: Features, model: Model | PathLike | None, export_dir: PathLike | None
) -> HeadTarget | None:
    """Checks that a head on these features can be exported. Returns None with no `export_dir`."""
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
    if features.image:  # `predict` must cut regions as `embed` did, which may not be as trained.
        cutting = {name: getattr(features.image, name) for name in REGION_FIELDS}
        manifest = dataclasses.replace(
            manifest, image=dataclasses.replace(manifest.image, **cutting)
        )
    return HeadTarget(base, manifest, folder)


def _predict(model: Model, images: np.ndarray) -> Arrays:
    if PREDICT in model.manifest.signatures:
        return model.run_prepared(PREDICT, images)
    probabilities = model.run_prepared(_SUPERVISED, images)["probabilities"]
    # The model may have more outputs than its data had names.
    known = model.manifest.description.class_names
    names = np.array([*known, *range(len(known), probabilities.shape[1])], object)
    return {
        "label": names[probabilities.argmax(1)],
        "confidence": probabilities.max(1),
        "outlier": np.zeros(len(images), int),
    }
