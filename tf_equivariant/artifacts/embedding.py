"""Runs a model over a data set."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tf_equivariant.artifacts.features import write_features
from tf_equivariant.artifacts.model import Model, loaded
from tf_equivariant.artifacts.projector import MOST_POINTS, check_projector, write_projector
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.intensity import IntensityRange
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.errors import UserError
from tf_equivariant.paths import Guard, PathLike, as_path
from tf_equivariant.settings import DataSettings, Frames, checked
from tf_equivariant.storage import write_csv


def embed(
    model: Model | PathLike,
    data: PathLike,
    out: PathLike,
    *,
    split: str = "all",
    labels: PathLike | None = None,
    data_dir: PathLike | None = None,
    intensity_range: IntensityRange = None,
    frames: Frames | None = None,
    strict: bool = False,
    projector: PathLike | None = None,
) -> dict[str, Any]:
    """Writes the features of every usable image to a file, a batch at a time.

    Args:
        model: A model, or what `load` takes.
        data: Anything that `--data` takes.
        out: `NAME.npz`, which the other steps read, or `NAME.csv`.
        split: "all", or one split's name.
        labels: A table of file name and label.
        data_dir: Where TFDS keeps its data sets.
        intensity_range: Black and white in data of more than 8 bits; by default the model's.
        frames: What a stack is: "first", "each", "mean" or "max"; by default as in training.
        strict: Whether an unreadable file is an error, not a warning.
        projector: A folder to fill for TensorBoard's projector.

    Returns:
        "images", "dimensions", "fingerprint", "out", and "skipped": each reason by id.
    """
    out = as_path(out, "out")
    if out.suffix not in (".npz", ".csv"):
        raise UserError(f"the feature file's name must end in .npz or .csv, and {out} does not")
    paths = {"data": data, "labels": labels, "data_dir": data_dir}
    # Not through `Path`, which would spoil gs://bucket.
    given = {k: os.fspath(v) for k, v in paths.items() if v is not None and as_path(v, k)}
    guard = Guard(data, labels)
    guard.named(out)
    if projector is not None:
        check_projector(as_path(projector, "projector"), guard)
    model = loaded(model)
    options = {
        "split": split,
        "strict": strict,
        "intensity_range": intensity_range,
        "frames": frames,
    }
    settings = checked(DataSettings, {**given, **options})
    dataset = load_dataset(settings, model.manifest.image)

    first = next(rest := _encode(model, dataset))
    batches, width = itertools.chain([first], rest), first.shape[1]
    if out.suffix == ".npz":
        write_features(out, batches, dataset, model.manifest.fingerprint, settings)
    else:
        headings = [f"f{index}" for index in range(width)]
        write_csv(
            out, dataset.catalog.columns(), (headings, itertools.chain.from_iterable(batches))
        )
    if projector is not None:
        shown = dataset.sample(MOST_POINTS)
        write_projector(Path(projector), np.concatenate(list(_encode(model, shown))), shown)
    return {
        "images": len(dataset),
        "dimensions": width,
        "fingerprint": model.manifest.fingerprint,
        "out": str(out),
        "skipped": dataset.survey.unusable,
    }


def _encode(model: Model, dataset: Dataset) -> Iterator[np.ndarray]:
    """Yields features [n, D], in order."""
    with tqdm(desc="embedding", total=len(dataset), leave=False, disable=None) as bar:
        for batch in dataset.batches():
            yield model.encode_prepared(batch)
            bar.update(len(batch))
