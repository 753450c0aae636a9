"""Runs a model over a data set.

Encodes each image once. An image is known by its pixels, whatever its name.
"""

import io
import itertools
import re
import shutil
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.hardware import processor_has_bfloat16
from tf_equivariant.core.paths import Guard, PathLike, as_path
from tf_equivariant.core.settings import Frames
from tf_equivariant.core.storage import write_csv
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import IntensityRange
from tf_equivariant.data.loading import Data, data_settings, select
from tf_equivariant.exports.model import LocalExport, Model, loaded
from tf_equivariant.features.files import feature_facts, write_features
from tf_equivariant.features.projector import MOST_POINTS, check_projector, write_projector
from tf_equivariant.features.provenance import pixel_digests


class Encoding:
    """Takes what it can from an `earlier` feature file, and from its own head start."""

    def __init__(self, model: Model, earlier: Path | None) -> None:
        self.model, self.encoded = model, 0
        # The features that are known, in a nameless file: they need not fit in memory.
        self._file: IO[bytes] = TemporaryFile(dir=_existing(earlier))  # noqa: SIM115
        self._digests = [np.zeros(0, np.uint64)]
        if earlier:
            # A file that is absent, damaged, older or another's has nothing to offer.
            with suppress(OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile):
                self._open(earlier)
            self._file.seek(self._file.truncate(self._file.tell() * (len(self._digests) > 1)))
        self._earlier = np.sort(self._digests[-1])

    def close(self) -> None:
        self._file.close()

    def _open(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            fingerprint, digests = (
                np.load(io.BytesIO(archive.read(f"{key}.npy")))
                for key in ("fingerprint", "digests")
            )
            if str(fingerprint) != self.model.manifest.fingerprint:
                return
            # The copy is verified as it is made.
            with archive.open("features.npy") as member:
                np.lib.format.read_magic(member)
                shape, by_column, dtype = np.lib.format.read_array_header_1_0(member)
                if (shape[:-1], by_column, dtype) == (digests.shape, False, np.float32):
                    shutil.copyfileobj(member, self._file)
                    self._digests.append(digests)

    @contextmanager
    def head_start(self) -> Iterator[Callable[[np.ndarray], None]]:
        """Yields a function that takes each prepared image [H, W, C] as it is decoded.

        Another thread encodes as many as it can keep up with. Decoding never waits for it, so a
        fault in the data shows no later than it would have.
        """
        size, waiting = self.model.manifest.image.batch_size, list[np.ndarray]()
        work: deque[Future] = deque()

        def offer(image: np.ndarray) -> None:
            while work and work[0].done():
                work.popleft().result()
            if len(waiting) < size:
                waiting.append(image)
            if len(waiting) == size and len(work) < 2:
                work.append(pool.submit(self._keep, np.stack(waiting)))
                waiting.clear()

        with ThreadPoolExecutor(1) as pool:
            yield offer
        for each in work:
            each.result()

    def _keep(self, images: np.ndarray) -> None:
        digests = pixel_digests(images)
        if (new := ~_find(self._earlier, digests)[1]).any():
            self._file.write(self._encode(images[new]).tobytes())
            self._digests.append(digests[new])

    def batches(self, dataset: Dataset, digests: np.ndarray) -> Iterator[np.ndarray]:
        """Yields features [n, D] in order, and fills in the images' `digests` [N]."""
        self._file.flush()
        order = np.argsort(known := np.concatenate(self._digests))
        stored = None
        if len(known := known[order]):
            stored = np.memmap(self._file, np.float32, "r").reshape(len(known), -1)
        size = dataset.format.batch_size
        with progress.bar("embedding", total=len(dataset)) as bar:
            for number, images in enumerate(dataset.batches()):
                own = digests[number * size : (number + 1) * size]
                own[:] = pixel_digests(images)
                if stored is None:
                    yield self._encode(images)
                else:
                    places, found = _find(known, own)
                    values = np.array(stored[order[places]])
                    if not found.all():
                        values[~found] = self._encode(images[~found])
                    yield values
                bar.update(len(images))

    def _encode(self, images: np.ndarray) -> np.ndarray:
        self.encoded += len(images)
        return self.model.encode_prepared(images)


def _existing(path: Path | None) -> Path | None:
    """Returns a folder on the disk that the file will be on."""
    return path and next(folder for folder in path.absolute().parents if folder.is_dir())


def _find(known: np.ndarray, digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each one's place among sorted digests, and whether it is there."""
    places = np.searchsorted(known, digests).clip(max=len(known) - 1)
    return places, known[places] == digests if len(known) else np.zeros(len(digests), bool)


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
