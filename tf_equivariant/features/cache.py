"""Spares `embed` from encoding an image twice, even across runs. Use `open_cache`.

Features are keyed by a digest of each image's pixels. They come from the output file of an earlier
run, or from a journal of what has been encoded since. The journal lies beside the output until that
is complete, so a run that was stopped resumes.
"""

import itertools
import logging
import os
import shutil
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from filelock import FileLock, Timeout

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.storage import read_arrays
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.exports.model import Model
from tf_equivariant.features.provenance import pixel_digests
from tf_equivariant.features.rows import Rows, StoredRows

logger = logging.getLogger(__name__)

# A record's number of rows, their width, and the checksum of the digests and features that follow.
_HEADER = struct.Struct("<III")
_DIGEST = np.dtype("<u8")
_VALUE = np.dtype("<f4")


class Journal:
    """An append-only file of features, with one record for each batch.

    Opening it cuts it off at the first record whose checksum is wrong, as after a kill or a power
    cut. The checksums are seeded with the model's fingerprint, so another model's are all wrong.
    """

    def __init__(self, file: IO[bytes], fingerprint: str) -> None:
        self._file, self._seed = file, zlib.crc32(fingerprint.encode())
        self._offsets: dict[int, int] = {}  # of each row, by its digest
        self._row_bytes = 0
        size, end = file.seek(0, os.SEEK_END), file.seek(0)
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            count, width, checksum = _HEADER.unpack(header)
            length = count * (_DIGEST.itemsize + width * _VALUE.itemsize)
            if not 0 < length <= size - file.tell():
                break
            if zlib.crc32(body := file.read(length), self._seed) != checksum:
                break
            self._index(np.frombuffer(body, _DIGEST, count), width, end := file.tell())
        file.truncate(end)

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, digest: int) -> bool:
        return digest in self._offsets

    def __getitem__(self, digest: int) -> np.ndarray:
        self._file.seek(self._offsets[digest])
        return np.frombuffer(self._file.read(self._row_bytes), _VALUE)

    def append(self, digests: np.ndarray, values: np.ndarray) -> None:
        """Adds features [n, D], which a kill can no longer lose once this has returned."""
        body = digests.astype(_DIGEST).tobytes() + values.astype(_VALUE).tobytes()
        self._file.seek(0, os.SEEK_END)
        self._file.write(_HEADER.pack(*values.shape, zlib.crc32(body, self._seed)) + body)
        self._file.flush()
        self._index(digests, values.shape[1], self._file.tell())

    def _index(self, digests: np.ndarray, width: int, end: int) -> None:
        """Notes where the rows are, in a record that ends at the byte `end`."""
        self._row_bytes = width * _VALUE.itemsize
        starts = range(end - len(digests) * self._row_bytes, end, self._row_bytes)
        self._offsets.update(zip(digests.tolist(), starts, strict=True))


class FeatureCache:
    """Gives images' features, and encodes only those that are not in `earlier` or the `journal`."""

    def __init__(self, model: Model, journal: Journal, earlier: Path | None) -> None:
        self.model, self.encoded, self._journal = model, 0, journal
        self._earlier, self._earlier_rows = _reusable(earlier, model.manifest.fingerprint)

    @contextmanager
    def encoding_ahead(self) -> Iterator[Callable[[np.ndarray], None]]:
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
                work.append(pool.submit(self._add, np.stack(waiting)))
                waiting.clear()

        with ThreadPoolExecutor(1) as pool:
            yield offer
        for each in work:
            each.result()

    def batches(self, dataset: Dataset, digests: np.ndarray) -> Iterator[np.ndarray]:
        """Yields features [n, D] in order, and fills in the images' `digests` [N]."""
        starts = itertools.count(0, dataset.format.batch_size)
        with progress.bar("embedding", total=len(dataset)) as bar:
            for start, images in zip(starts, dataset.batches(), strict=False):
                digests[start : start + len(images)] = own = self._add(images)
                yield self._features(own.tolist())
                bar.update(len(images))

    def _add(self, images: np.ndarray) -> np.ndarray:
        """Encodes those of the images [n, H, W, C] that are new; returns all their digests [n]."""
        digests = pixel_digests(images)
        known = [each in self._earlier_rows or each in self._journal for each in digests.tolist()]
        if len(new := np.flatnonzero(np.logical_not(known))):
            self._journal.append(digests[new], self.model.encode_prepared(images[new]))
            self.encoded += len(new)
        return digests

    def _features(self, digests: list[int]) -> np.ndarray:
        rows = self._earlier_rows
        earlier = iter(self._earlier[np.array([rows[x] for x in digests if x in rows], int)])
        return np.stack([next(earlier) if x in rows else self._journal[x] for x in digests])


@contextmanager
def open_cache(model: Model, out: Path | None) -> Iterator[FeatureCache]:
    """Yields the cache for a run that writes `out`. Its journal stays if the block fails."""
    fingerprint = model.manifest.fingerprint
    if out is None:
        with TemporaryFile() as temporary:
            yield FeatureCache(model, Journal(temporary, fingerprint), None)
        return
    folder = out.with_name(f".{out.name}.unfinished")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout as error:
        raise UserError(
            f"another `embed` is writing {out}; wait for it, or give another --out"
        ) from error
    path = folder / "journal"
    with lock:
        try:
            with path.open("a+b") as file:
                if journal := Journal(file, fingerprint):
                    logger.info("Resuming, with %s encoded.", counted(len(journal), "image"))
                yield FeatureCache(model, journal, out)
                file.truncate(0)
        finally:
            if not (path.exists() and path.stat().st_size):
                shutil.rmtree(folder, ignore_errors=True)


def _reusable(path: Path | None, fingerprint: str) -> tuple[Rows, dict[int, int]]:
    """Returns a file's features, and their rows by digest; or none, if they cannot be trusted."""
    # A file that is absent, damaged or without digests is ignored.
    with suppress(OSError, KeyError, UserError):
        arrays = read_arrays(path, without=["features"]) if path else {}
        digests, is_same_model = arrays["digests"], str(arrays["fingerprint"]) == fingerprint
        stored = StoredRows.open(path) if path and is_same_model else None
        if stored and stored.is_float32 and digests.shape == (len(stored),):
            return stored, {digest: row for row, digest in enumerate(digests.tolist())}
    return np.zeros((0, 0), np.float32), {}
