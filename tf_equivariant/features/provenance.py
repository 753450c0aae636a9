"""What a feature file records of its images, and how they are found again after a move.

A *digest* is a hash of the pixels as the model saw them. Computing it means decoding and resizing,
which loads TensorFlow. A *file state* is the size, times and checksum of the file that holds the
image, and is far cheaper to check. `Relocation` uses both to recognise a copied or moved project.
"""

import dataclasses
import functools
import hashlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.dataset import Catalog, Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import Selection, open_embedded
from tf_equivariant.exports.manifest import read_manifest

# Size in bytes, and the times of the last write and of the last change of any kind, in ns.
Stamp = tuple[int, int, int]
NO_STAMP: Stamp = (-1, -1, -1)

# A checksum reads this many bytes at a time.
_BLOCK_BYTES = 2**18
# It reads this many blocks at most (16 MB), evenly spaced, so that a huge stack costs little.
_MAX_BLOCKS = 64
_FRAME_NUMBER = re.compile(r"(#\d+){1,2}\Z")
_IDX_ID = re.compile(r"(train|test)/\d+")

# This many images, spread over the set, are enough to recognise a folder.
_SAMPLE_SIZE = 32
# A copy is still the project's own when only this fraction of its images is unchanged.
_MIN_UNCHANGED = 0.25
# Unlike `Path.exists`, this does not raise at a folder that may not be entered.
_exists = os.path.exists


def pixel_digests(images: np.ndarray) -> np.ndarray:
    """Returns a uint64 digest [N] of each prepared image [N, H, W, C]."""
    hashes = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images)
    return np.array([int.from_bytes(each) for each in hashes], np.uint64)


def digests_by_id(dataset: Dataset) -> dict[str, int]:
    """Returns the digest of every image of a data set."""
    digests = (digest for batch in dataset.batches() for digest in pixel_digests(batch).tolist())
    return dict(zip(dataset.catalog.ids, digests, strict=True))


def open_images(data: DataSettings, image: ImageFormat, catalog: Catalog) -> Selection:
    """Lists at least the images of this catalog, to be read in the format `image`."""
    settings = DataSettings(data.data, "all", data.data_dir, frames=image.frames)
    settings = dataclasses.replace(settings, intensity_range=image.intensity_range)
    # Regions that a catalog records are read with their neighbours, and must be cached as such.
    image = dataclasses.replace(image, hide_neighbours=False)
    source = open_embedded(settings, image, catalog)
    return Selection(source, np.arange(len(source.catalog)), image, None)


def current_digests(images: Selection, ids: Iterable[str]) -> dict[str, int]:
    """Decodes the images that have these ids. Absent and unreadable ones are left out."""
    wanted = set(ids)
    rows = np.flatnonzero([name in wanted for name in images.source.catalog.ids])
    return digests_by_id(images.source.load(rows, images.format)) if len(rows) else {}


def image_paths(data: str, ids: np.ndarray) -> list[str]:
    """Returns the path of the file that holds each image. The files need not exist."""
    if Path(data).is_file():
        return [data] * len(ids)
    if _IDX_ID.fullmatch(ids[0]) and (idx := sorted(Path(data).glob("*-images*-ubyte*"))):
        # The test split's file, t10k or test, sorts before the training split's.
        return [str(idx[-1 if name.startswith("train") else 0]) for name in ids]
    return [f"{data}/{_FRAME_NUMBER.sub('', name)}" for name in ids]


def file_stamp(path: str) -> Stamp:
    """Returns what changes whenever the file is written or replaced, or `NO_STAMP` if absent."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (a Path would double the time on a large folder)
    except (OSError, ValueError):
        return NO_STAMP
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def file_checksum(path: str) -> int:
    """Returns a CRC-32 of the file's size and bytes, or -1 if it cannot be read."""
    with suppress(OSError), Path(path).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        checksum = zlib.crc32(str(size).encode())
        for offset in range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCKS)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
        return checksum
    return -1


def file_states(data: str, ids: np.ndarray, earlier: Path | None) -> np.ndarray:
    """Returns int64 [N, 4]: the stamp and then the checksum of each image's file.

    Files that are untouched since the `earlier` feature file was written are not read again.
    """
    states = np.full((len(ids), 4), -1, np.int64)
    if earlier:
        # A file that is absent, damaged or from another program is ignored.
        with (
            suppress(OSError, KeyError, IndexError, ValueError, EOFError, zipfile.BadZipFile),
            earlier.open("rb") as file,
            np.lib.npyio.NpzFile(file) as archive,
        ):
            row_of = {name: row for row, name in enumerate(archive["ids"].tolist())}
            rows = np.array([row_of.get(name, -1) for name in ids])
            states[rows >= 0] = archive["file_states"][rows[rows >= 0]]
    # The frames of a stack are neighbours, and share one file.
    checksum = functools.lru_cache(maxsize=1)(file_checksum)
    for state, path in zip(states, image_paths(data, ids), strict=True):
        if (stamp := file_stamp(path)) != tuple(state[:3].tolist()):
            state[:] = *stamp, checksum(path)
    return states


class Relocation(NamedTuple):
    """Maps the absolute paths that one feature file records to where those things are now.

    If the file has moved, then whatever moved with it lies below one of its present ancestors, at
    the end of the recorded path: `/old/project/images` becomes `/new/copy/images`. Such a path is
    preferred to the recorded one, provided that it holds the same images or the same model.
    """

    file: Path  # the feature file's real path
    origin: Path | None  # the path that it was written to, if it records one
    # The rest is what it records of its images, as in `Features`.
    catalog: Catalog
    file_states: np.ndarray | None
    digests: np.ndarray | None
    image: ImageFormat

    def model(self, recorded: Path, fingerprint: str | None) -> Path:
        for path, _ in self._candidates(recorded):
            with suppress(UserError, OSError):
                if read_manifest(path).fingerprint == fingerprint:
                    return path
        return recorded

    def data(self, data: DataSettings) -> DataSettings:
        if found := self._images(Path(data.data)):
            data = dataclasses.replace(data, data=str(found))
        if data.data_dir:
            for path, _ in self._candidates(Path(data.data_dir)):
                if path.name == Path(data.data_dir).name:
                    return dataclasses.replace(data, data_dir=str(path))
        return data

    def _images(self, recorded: Path) -> Path | None:
        sample = np.unique(np.linspace(0, len(self.catalog) - 1, _SAMPLE_SIZE).astype(int))

        def present(path: Path) -> np.ndarray:
            return sample[
                list(map(os.path.isfile, image_paths(str(path), self.catalog.ids[sample])))
            ]

        for path, has_moved in self._candidates(recorded):
            here, there = present(path), present(recorded)
            if not len(there) and len(here) >= _MIN_UNCHANGED * len(sample):
                return path
            # With no sign of a move, a folder nearby must be as complete as the original.
            needed = len(there) * (_MIN_UNCHANGED if has_moved else 1)
            if len(here) >= max(needed, 1) and self._has_same_images(here, path, recorded):
                return path
        return None

    def _candidates(self, recorded: Path) -> Iterator[tuple[Path, bool]]:
        """Yields the existing paths that may stand for `recorded`, the likeliest first.

        With each comes whether the feature file is known to have come from elsewhere.
        """
        file, origin = self.file, self.origin
        if not recorded.is_absolute() or (origin == file and _exists(recorded)):
            return
        old_roots = [recorded, *recorded.parents][::-1]
        roots = [(new, old) for new in file.parents for old in old_roots]
        if origin:
            # The path that lies relative to the file as the recorded one did comes first.
            roots.sort(key=lambda pair: pair[1] / file.parent.relative_to(pair[0]) != origin.parent)
        for new, old in roots:
            path = new / recorded.relative_to(old)
            if path != file and _exists(path):
                if path == recorded:
                    return
                yield path, origin is not None or _exists(old / file.relative_to(new))

    def _has_same_images(self, rows: np.ndarray, path: Path, recorded: Path) -> bool:
        """Returns whether enough of these rows' images at `path` are those that were embedded."""
        ids, checksum = self.catalog.ids[rows], functools.cache(file_checksum)
        if self.file_states is None:
            expected = [checksum(file) for file in image_paths(str(recorded), ids)]
        else:
            expected = self.file_states[rows, -1].tolist()
        found = [checksum(file) for file in image_paths(str(path), ids)]
        if np.equal(found, expected).mean() >= _MIN_UNCHANGED:
            return True
        if self.digests is None:
            return False
        # The bytes can differ where the pixels do not, and the original may itself have changed.
        with suppress(UserError, OSError):
            images = open_images(DataSettings(str(path)), self.image, self.catalog.take(rows))
            digests = current_digests(images, ids)
            pairs = zip(ids, self.digests[rows].tolist(), strict=True)
            unchanged = sum(digests.get(name) == digest for name, digest in pairs)
            return unchanged >= _MIN_UNCHANGED * len(ids)
        return False
