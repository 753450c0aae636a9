"""The on-disk cache of prepared images, so that each file is decoded once.

A source that reads files gives `ImageCache.dataset` a key for each image and a function to decode
it, and gets a `Dataset` that reads from the cache.
"""

import dataclasses
import functools
import hashlib
import logging
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError
from tf_equivariant.data.dataset import UNLABELLED, Catalog, Dataset, Survey
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Form

logger = logging.getLogger(__name__)

# Raise this when a reader's results change, so that every image is decoded anew.
_VERSION = 4
# The bytes in a transaction. More is faster, and a kill loses more.
_COMMIT_BYTES = 4_000_000
# This many of a file's pixels count as a byte, so that large files are committed sooner.
_PIXELS_PER_BYTE = 50
_MISSING = -1
_FORM = ", ".join(Form._fields)


class Record(NamedTuple):
    """One prepared image, or the reason why there is none."""

    form: Form | None = None
    label: int = UNLABELLED
    fault: str | None = None
    pixels: bytes = b""


class ImageCache:
    """One source's images in one format, in an SQLite file.

    A row never changes: a changed image has a new key. So a kill loses only the last
    transaction, and a run can go on reading while another command adds rows.
    """

    def __init__(self, source: Path | str, image_format: ImageFormat) -> None:
        self.format = image_format
        # The background may change as files are added, so it is a key only where it is visible.
        if not (image_format.pad or image_format.intensity or image_format.no_data is not None):
            image_format = dataclasses.replace(image_format, background=())
        digest = hashlib.sha256(ascii((_VERSION, str(source), image_format)).encode()).hexdigest()
        cache_folder().mkdir(parents=True, exist_ok=True)
        path = cache_folder() / f"images-{digest[:16]}.sqlite"
        self.lock = threading.Lock()
        self.db = sqlite3.connect(path, timeout=600, check_same_thread=False)
        # The pixels come last, so that reading the rest does not walk over them.
        self.db.execute(
            f"CREATE TABLE IF NOT EXISTS images (key UNIQUE, checksum, {_FORM}, label, pixels)"
        )

    def dataset(
        self,
        catalog: Catalog,
        key: Callable[[int], str],
        decode: Callable[[np.ndarray], Iterable[Record]],
    ) -> tuple[Dataset, np.ndarray]:
        """Returns the usable images, and the labels that their records hold.

        `key` maps an index in the catalog to text that changes whenever that image does. `decode`
        maps increasing indices to their records, and is asked only for what is missing.
        """
        rows, labels = np.full((2, len(catalog)), _MISSING)
        survey = Survey()

        def look_up(index: int, digest: bytes) -> None:
            query = f"SELECT rowid, label, {_FORM} FROM images WHERE key = ?"
            if found := self.db.execute(query, [digest]).fetchone():
                rows[index], labels[index] = found[:2]
                survey.count(catalog.ids[index], Form(*found[2:]))

        digests = np.empty(len(catalog), "V16")
        for index in range(len(catalog)):
            digests[index] = hashlib.blake2b(ascii(key(index)).encode(), digest_size=16).digest()
            look_up(index, digests[index].tobytes())

        missing = np.flatnonzero(rows == _MISSING)
        records = progress.bar("decoding", decode(missing), len(missing))
        insert = f"INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?{', ?' * len(Form._fields)})"
        for chunk in self._chunks(zip(missing, records, strict=True)):
            # Faults are not stored: a permission or an extra can mend one with no change of file.
            survey.unusable |= {catalog.ids[i]: record.fault for i, record in chunk if record.fault}
            good = [(i, digests[i].tobytes(), record) for i, record in chunk if not record.fault]
            with self.db:
                for _, digest, (form, label, _fault, pixels) in good:
                    values = digest, zlib.crc32(pixels), *(form or ()), label, pixels
                    self.db.execute(insert, values)
            for index, digest, _ in good:
                look_up(index, digest)

        def mended(row: int, checksum: int) -> bytes:
            indices = np.flatnonzero(rows == row)[:1]
            logger.warning("%s was damaged in the cache, and is read anew", catalog.ids[indices[0]])
            if zlib.crc32(pixels := next(iter(decode(indices))).pixels) != checksum:
                raise UserError(f"the image cache is damaged; delete {cache_folder()}")
            with self.lock, self.db:
                self.db.execute("UPDATE images SET pixels = ? WHERE rowid = ?", [pixels, row])
            return pixels

        usable, read = np.flatnonzero(rows != _MISSING), functools.partial(self._read, mended)
        dataset = Dataset(catalog.take(usable), self.format, read, rows[usable], survey)
        return dataset, labels[usable]

    def _read(self, mended: Callable[[int, int], bytes], rows: np.ndarray) -> np.ndarray:
        """Returns packed images [n, H, W, C]. A row that fails its checksum is `mended`."""
        query = "SELECT rowid, checksum, CAST(pixels AS BLOB) FROM images WHERE rowid = ?"
        with self.lock, self.db:
            # In one transaction, since locking the file costs more than reading a small image.
            self.db.execute("BEGIN")
            found = [self.db.execute(query, [row]).fetchone() for row in rows.tolist()]
        blobs = [
            pixels if zlib.crc32(pixels) == checksum else mended(row, checksum)
            for row, checksum, pixels in found
        ]
        return as_images(b"".join(blobs), self.format)

    @staticmethod
    def _chunks(records: Iterable[tuple[int, Record]]) -> Iterator[list[tuple[int, Record]]]:
        """Groups records into transactions, by the work that they took to decode and to hold."""
        chunk, size = [], 0
        for index, record in records:
            chunk.append((index, record))
            decoded = record.form.height * record.form.width if record.form else 0
            size += len(record.pixels) + decoded // _PIXELS_PER_BYTE
            if size > _COMMIT_BYTES:
                yield chunk
                chunk, size = [], 0
        yield chunk


def cache_folder() -> Path:
    chosen = os.environ.get("TF_EQUIVARIANT_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("tf-equivariant"))


def as_images(pixels: bytes, image: ImageFormat) -> np.ndarray:
    """Returns records' pixels as packed images [n, H, W, C]."""
    dtype = np.uint16 if image.intensity else np.uint8
    return np.frombuffer(pixels, dtype).reshape(-1, *image.shape)
