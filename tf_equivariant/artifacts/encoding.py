"""Encodes each image once. An image is known by its pixels, whatever its name."""

import io
import shutil
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from tf_equivariant import progress
from tf_equivariant.artifacts.image_files import pixel_digests
from tf_equivariant.artifacts.model import Model
from tf_equivariant.data.dataset import Dataset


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
