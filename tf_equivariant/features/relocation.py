"""Finds a feature file's images and model after its project has been copied or moved.

A feature file records absolute paths. If the file has moved, then whatever moved with it lies
below one of its present ancestors, at the end of the recorded path: `/old/project/images` becomes
`/new/copy/images`. Such a path is preferred to the recorded one, provided that it holds the same
images or the same model. Otherwise the file has moved alone, and the recorded path stands.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.exports.manifest import read_manifest
from tf_equivariant.features.provenance import (
    current_digests,
    file_checksum,
    image_paths,
    open_images,
)

# This many images, spread over the set, are enough to recognise a folder.
_SAMPLE_SIZE = 32
# A copy is still the project's own when only this fraction of its images is unchanged.
_MIN_UNCHANGED = 0.25
# Unlike `Path.exists`, this does not raise at a folder that may not be entered.
_exists = os.path.exists


class ImageRecords(NamedTuple):
    """What a feature file records of its images. The fields are those of `Features`."""

    ids: np.ndarray
    file_states: np.ndarray | None
    digests: np.ndarray | None
    image: ImageFormat


class Relocation(NamedTuple):
    """Maps the paths that one feature file records to where those things are now."""

    file: Path  # the feature file's real path
    origin: Path | None  # the path that it was written to, if it records one

    def model(self, recorded: Path, fingerprint: str | None) -> Path:
        for path, _ in self._candidates(recorded):
            with suppress(UserError, OSError):
                if read_manifest(path).fingerprint == fingerprint:
                    return path
        return recorded

    def data(self, data: DataSettings, records: ImageRecords) -> DataSettings:
        if found := self._images(Path(data.data), records):
            data = dataclasses.replace(data, data=str(found))
        if data.data_dir:
            for path, _ in self._candidates(Path(data.data_dir)):
                if path.name == Path(data.data_dir).name:
                    return dataclasses.replace(data, data_dir=str(path))
        return data

    def _images(self, recorded: Path, records: ImageRecords) -> Path | None:
        sample = np.unique(np.linspace(0, len(records.ids) - 1, _SAMPLE_SIZE).astype(int))

        def present(path: Path) -> np.ndarray:
            return sample[list(map(os.path.isfile, image_paths(str(path), records.ids[sample])))]

        for path, has_moved in self._candidates(recorded):
            here, there = present(path), present(recorded)
            if not len(there) and len(here) >= _MIN_UNCHANGED * len(sample):
                return path
            # With no sign of a move, a folder nearby must be as complete as the original.
            needed = len(there) * (_MIN_UNCHANGED if has_moved else 1)
            if len(here) >= max(needed, 1) and _has_same_images(records, here, path, recorded):
                return path
        return None

    def _candidates(self, recorded: Path) -> Iterator[tuple[Path, bool]]:
        """Yields the existing paths that may stand for `recorded`, the likeliest first.

        With each comes whether the feature file is known to have come from elsewhere.
        """
        file, origin = self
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


def _has_same_images(records: ImageRecords, rows: np.ndarray, path: Path, recorded: Path) -> bool:
    """Returns whether enough of these rows' images at `path` are those that were embedded."""
    ids, checksum = records.ids[rows], functools.cache(file_checksum)
    if records.file_states is None:
        expected = [checksum(file) for file in image_paths(str(recorded), ids)]
    else:
        expected = records.file_states[rows, -1].tolist()
    found = [checksum(file) for file in image_paths(str(path), ids)]
    if np.equal(found, expected).mean() >= _MIN_UNCHANGED:
        return True
    if records.digests is None:
        return False
    # The bytes can differ where the pixels do not, and the original may itself have changed.
    with suppress(UserError, OSError):
        digests = current_digests(open_images(DataSettings(str(path)), records.image), ids)
        pairs = zip(ids, records.digests[rows].tolist(), strict=True)
        unchanged = sum(digests.get(name) == digest for name, digest in pairs)
        return unchanged >= _MIN_UNCHANGED * len(ids)
    return False
