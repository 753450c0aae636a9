"""Runs a model over a data set."""

import itertools
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.artifacts.encoding import Encoding
from tf_equivariant.artifacts.features import feature_facts, write_features
from tf_equivariant.artifacts.local import LocalExport
from tf_equivariant.artifacts.model import Model, loaded
from tf_equivariant.artifacts.projector import MOST_POINTS, check_projector, write_projector
from tf_equivariant.data.given import Data, data_settings
from tf_equivariant.data.intensity import IntensityRange
from tf_equivariant.data.loading import select
from tf_equivariant.errors import UserError, choose
from tf_equivariant.hardware import processor_has_bfloat16
from tf_equivariant.paths import Guard, PathLike, as_path
from tf_equivariant.settings import Frames
from tf_equivariant.storage import write_csv


def embed(
    model: Model | PathLike,
    data: Data,
    out: PathLike | None = None,
    *,
    split: str = "all",
    labels: PathLike | np.ndarray | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    data_dir: PathLike | None = None,
    intensity_range: IntensityRange = None,
    frames: Frames | None = None,
    strict: bool = False,
    keep_masks: bool = False,
    projector: PathLike | None = None,
    shard: str | None = None,
    precision: str = "float32",
) -> dict[str, Any]:
    """Finds the features of every usable image.

    Args:
        model: A model, or what `load` takes.
        data: Anything that `--data` takes, or an array of images.
        out: `NAME.npz` or `NAME.csv`. The other steps read both, but only the first records the
            model and the images. If it holds this model's features already, only images that are
            new or changed are encoded.
        split: "all", or one split's name.
        labels: A table of file name and label; or with an array, a label for each image.
        id_column: The heading of that table's image names, if it is not a usual one.
        label_column: The heading of its labels, likewise.
        data_dir: Where TFDS keeps its data sets.
        intensity_range: Black and white in data of more than 8 bits; by default the model's.
        frames: What a stack is: "first", "each", "mean" or "max"; by default as in training.
        strict: Whether an unreadable file is an error, not a warning.
        keep_masks: Whether segmentation masks that lie beside their images are read too.
        projector: A folder to fill for TensorBoard's projector.
        shard: "K/N" takes only the Kth of N equal parts, counted from 1. The other steps read the
            parts' files as one.
        precision: "bfloat16" is quicker on processors that have it, and differs by about 1%.

    Returns:
        "images", "encoded" (how many were not in `out`), "dimensions", "fingerprint", "skipped"
        (each reason by id); and "out", or with no `out` what the file would hold, such as
        "features" [N, D] and "ids". The other steps take either result.
    """
    out = None if out is None else as_path(out, "out")
    if out and out.suffix not in (".npz", ".csv"):
        raise UserError(f"the feature file's name must end in .npz or .csv, and {out} does not")
    guard = Guard(data, labels)
    if out:
        guard.named(out)
    if projector is not None:
        check_projector(as_path(projector, "projector"), guard)
    part = None if shard is None else _parse_shard(shard)
    model = at_precision(loaded(model), precision)
    settings = data_settings(
        data,
        split=split,
        labels=labels,
        id_column=id_column,
        label_column=label_column,
        data_dir=data_dir,
        intensity_range=intensity_range,
        frames=frames,
        strict=strict,
        keep_masks=keep_masks,
    )
    selection = select(settings, model.manifest.image)
    selection = selection.shard(*part) if part else selection

    with closing(Encoding(model, out)) as encoder:
        with encoder.head_start() as selection.source.on_decoded:
            dataset = selection.load()
        digests = np.zeros(len(dataset), np.uint64)
        first = next(rest := encoder.batches(dataset, digests))
        batches, width = itertools.chain([first], rest), first.shape[1]
        # Written after the features, by which time the encoder has filled in the digests.
        facts = {**feature_facts(dataset, model, settings, part, out), "digests": digests}
        result = {"out": str(out)} if out else {"features": np.concatenate(list(batches)), **facts}
        if out and out.suffix == ".npz":
            write_features(out, batches, facts)
        elif out:
            headings = [f"f{index}" for index in range(width)]
            rows = itertools.chain.from_iterable(batches)
            write_csv(out, dataset.catalog.columns(), (headings, rows))
    if projector is not None:
        shown = dataset.sample(MOST_POINTS)
        with closing(Encoding(model, out)) as again:
            values = np.concatenate([*again.batches(shown, np.zeros(len(shown), np.uint64))])
        write_projector(Path(projector), values, shown)
    return {
        "images": len(dataset),
        "encoded": encoder.encoded,
        "dimensions": width,
        "fingerprint": model.manifest.fingerprint,
        "skipped": dataset.survey.unusable,
        **result,
    }


def _parse_shard(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(shard))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--shard takes K/N, with K from 1 to N, such as 1/8; not {shard!r}")
    return int(found[1]), int(found[2])


def at_precision(model: Model, precision: str) -> Model:
    if not choose({"float32": False, "bfloat16": True}, precision, "precision"):
        return model
    if model.location is None:
        raise UserError("a served model has its server's precision; leave out --precision")
    if not processor_has_bfloat16():
        raise UserError("this processor has no bfloat16, so it would be slower; use float32")
    call = LocalExport(model.location, model.manifest, bfloat16=True)
    return Model(model.manifest, call, model.location)
