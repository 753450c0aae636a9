"""Finds a feature file's images and model after its project has been copied or moved.

A feature file records absolute paths. If the file has moved, then whatever moved with it lies
below one of its present ancestors, at the end of the recorded path: `/old/project/images` becomes
`/new/copy/images`. Such a place is preferred to the recorded one, provided that it holds the same
images or the same model. Otherwise the file has moved alone, and the recorded path stands.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tf_equivariant.artifacts.image_files import (
    current_digests,
    file_checksum,
    image_paths,
    open_images,
)
from tf_equivariant.artifacts.manifest import read_manifest
from tf_equivariant.errors import UserError
from tf_equivariant.settings import DataSettings

if TYPE_CHECKING:
    from tf_equivariant.artifacts.features import Features

# This many images, spread over the set, are enough to recognise a folder.
_SAMPLE = 32
# A copy is still the project's own when only this share of its images is left as it was.
_LEAST_SHARE = 0.25
# Unlike `Path.exists`, this does not raise at a folder that may not be entered.
_exists = os.path.exists


class _Candidate(NamedTuple):
    path: Path
    is_copy: bool  # whether the feature file is known to have come from elsewhere


def relocated(features: "Features", file: Path, origin: Path | None) -> "Features":
    """Returns the features with `data` and `model` pointing to where those are now.

    Args:
        features: As they are stored.
        file: The feature file's real path.
        origin: The path that it was written to, if it records one.
    """
    data, model = features.data, features.model
    if data and Path(data.data).is_absolute():
        found = _find_images(features, Path(data.data), file, origin)
        data = dataclasses.replace(data, data=str(found))
    if data and data.data_dir and Path(data.data_dir).is_absolute():
        recorded = Path(data.data_dir)
        places = (each.path for each in _candidates(recorded, file, origin))
        found = next((path for path in places if path.name == recorded.name), recorded)
        data = dataclasses.replace(data, data_dir=str(found))
    if model and model.is_absolute():
        places = (each.path for each in _candidates(model, file, origin))
        model = next((path for path in places if _is_model(path, features.fingerprint)), model)
    return dataclasses.replace(features, data=data, model=model)


def _candidates(recorded: Path, file: Path, origin: Path | None) -> Iterator[_Candidate]:
    """Yields the existing paths that may stand for `recorded`, the likeliest first."""
    if origin == file and _exists(recorded):
        return
    roots = [(new, old) for new in file.parents for old in reversed([recorded, *recorded.parents])]
    if origin:
        # The place that lies to the file as the recorded one did comes first.
        roots.sort(key=lambda pair: pair[1] / file.parent.relative_to(pair[0]) != origin.parent)
    for new, old in roots:
        path = new / recorded.relative_to(old)
        if path != file and _exists(path):
            if path == recorded:
                return
            has_twin = _exists(old / file.relative_to(new))
            yield _Candidate(path, origin is not None or has_twin)


def _is_model(path: Path, fingerprint: str | None) -> bool:
    with suppress(UserError, OSError):
        return read_manifest(path).fingerprint == fingerprint
    return False


def _find_images(features: "Features", recorded: Path, file: Path, origin: Path | None) -> Path:
    ids = features.catalog.ids
    sample = np.unique(np.linspace(0, len(ids) - 1, _SAMPLE).astype(int))

    def present(place: Path) -> np.ndarray:
        return sample[list(map(os.path.isfile, image_paths(str(place), ids[sample])))]

    for place, is_copy in _candidates(recorded, file, origin):
        here, there = present(place), present(recorded)
        if not len(there) and len(here) >= _LEAST_SHARE * len(sample):
            return place
        # With no sign that the file has moved, a folder nearby must be as complete as the original.
        needed = len(there) * (_LEAST_SHARE if is_copy else 1)
        if len(here) >= max(needed, 1) and _has_same_contents(features, here, place, recorded):
            return place
    return recorded


def _has_same_contents(features: "Features", rows: np.ndarray, place: Path, recorded: Path) -> bool:
    """Whether enough of these rows' images at `place` are those that were embedded."""
    ids, checksum = features.catalog.ids[rows], functools.cache(file_checksum)
    if features.file_states is None:
        expected = [checksum(path) for path in image_paths(str(recorded), ids)]
    else:
        expected = features.file_states[rows, -1].tolist()
    found = [checksum(path) for path in image_paths(str(place), ids)]
    if np.equal(found, expected).mean() >= _LEAST_SHARE:
        return True
    if features.digests is None or features.image is None:
        return False
    # The bytes can differ where the pixels do not, and the original may itself have changed.
    with suppress(UserError, OSError):
        digests = current_digests(open_images(DataSettings(str(place)), features.image), ids)
        pairs = zip(ids, features.digests[rows].tolist(), strict=True)
        return sum(digests.get(name) == digest for name, digest in pairs) >= _LEAST_SHARE * len(ids)
    return False
