"""Runs a model over a data set."""

import hashlib
import io
import itertools
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from tqdm import tqdm

from tf_equivariant.artifacts.features import feature_facts, write_features
from tf_equivariant.artifacts.model import Model, loaded
from tf_equivariant.artifacts.projector import MOST_POINTS, check_projector, write_projector
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.given import Data, data_settings
from tf_equivariant.data.intensity import IntensityRange
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.errors import UserError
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
    data_dir: PathLike | None = None,
    intensity_range: IntensityRange = None,
    frames: Frames | None = None,
    strict: bool = False,
    projector: PathLike | None = None,
) -> dict[str, Any]:
    """Finds the features of every usable image.

    Args:
        model: A model, or what `load` takes.
        data: Anything that `--data` takes, or an array of images.
        out: `NAME.npz`, which the other steps read, or `NAME.csv`. If the first holds this model's
            features already, only images that are new or changed are encoded.
        split: "all", or one split's name.
        labels: A table of file name and label; or with an array, a label for each image.
        data_dir: Where TFDS keeps its data sets.
        intensity_range: Black and white in data of more than 8 bits; by default the model's.
        frames: What a stack is: "first", "each", "mean" or "max"; by default as in training.
        strict: Whether an unreadable file is an error, not a warning.
        projector: A folder to fill for TensorBoard's projector.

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
    model = loaded(model)
    settings = data_settings(
        data,
        split=split,
        labels=labels,
        data_dir=data_dir,
        intensity_range=intensity_range,
        frames=frames,
        strict=strict,
    )
    dataset = load_dataset(settings, model.manifest.image)

    encoder, digests = _Encoder(model, out), np.zeros(len(dataset), np.uint64)
    first = next(rest := encoder.batches(dataset, digests))
    batches, width = itertools.chain([first], rest), first.shape[1]
    facts = feature_facts(dataset, model, settings)
    result = {"out": str(out)} if out else {"features": np.concatenate(list(batches)), **facts}
    if out and out.suffix == ".npz":
        # The digests are whole by the time that they are written, after the features.
        write_features(out, batches, {**facts, "digests": digests})
    elif out:
        headings = [f"f{index}" for index in range(width)]
        write_csv(
            out, dataset.catalog.columns(), (headings, itertools.chain.from_iterable(batches))
        )
    if projector is not None:
        shown = dataset.sample(MOST_POINTS)
        values = _Encoder(model, out).batches(shown, np.zeros(len(shown), np.uint64))
        write_projector(Path(projector), np.concatenate(list(values)), shown)
    return {
        "images": len(dataset),
        "encoded": encoder.encoded,
        "dimensions": width,
        "fingerprint": model.manifest.fingerprint,
        "skipped": dataset.survey.unusable,
        **result,
    }


class _Encoder:
    """Encodes what an earlier file lacks. An image is known by its pixels, whatever its name."""

    def __init__(self, model: Model, earlier: Path | None) -> None:
        self.model, self.encoded = model, 0
        self._digests, self._values = np.zeros(0, np.uint64), np.zeros((0, 0), np.float32)
        if earlier:
            # A file that is absent, damaged, older or another's has nothing to offer.
            with suppress(OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile):
                self._open(earlier)
        self._order = np.argsort(self._digests)

    def _open(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            fingerprint, digests = (
                np.load(io.BytesIO(archive.read(f"{key}.npy")))
                for key in ("fingerprint", "digests")
            )
            if str(fingerprint) != self.model.manifest.fingerprint:
                return
            # A nameless copy, which is verified as it is made, and need not fit in memory.
            with archive.open("features.npy") as member, TemporaryFile(dir=path.parent) as copy:
                np.lib.format.read_magic(member)
                shape, by_column, dtype = np.lib.format.read_array_header_1_0(member)
                if (shape[:-1], by_column, dtype) == (digests.shape, False, np.float32):
                    shutil.copyfileobj(member, copy)
                    copy.flush()
                    self._values, self._digests = np.memmap(copy, dtype, "r", shape=shape), digests

    def batches(self, dataset: Dataset, digests: np.ndarray) -> Iterator[np.ndarray]:
        """Yields features [n, D] in order, and fills in the images' `digests` [N]."""
        size = dataset.format.batch_size
        with tqdm(desc="embedding", total=len(dataset), leave=False, disable=None) as bar:
            for number, images in enumerate(dataset.batches()):
                own = digests[number * size : (number + 1) * size]
                own[:] = [_digest(image) for image in images]
                yield self._encode(images, own)
                bar.update(len(images))

    def _encode(self, images: np.ndarray, digests: np.ndarray) -> np.ndarray:
        if not len(self._digests):
            self.encoded += len(images)
            return self.model.encode_prepared(images)
        places = np.searchsorted(self._digests, digests, sorter=self._order)
        rows = self._order.take(places, mode="clip")
        values, new = np.array(self._values[rows]), self._digests[rows] != digests
        if new.any():
            self.encoded += int(new.sum())
            values[new] = self.model.encode_prepared(images[new])
        return values


def _digest(image: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(image.tobytes(), digest_size=8).digest())
