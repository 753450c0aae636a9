"""What a feature file records of each image, so that the image can be recognised later.

A *digest* is of the pixels as the model saw them. Finding it means decoding and resizing, which
loads TensorFlow. A *file state* is of the file that holds the image, and is far cheaper to check.

Finds a feature file's images and model after its project has been copied or moved.

A feature file records absolute paths. If the file has moved, then whatever moved with it lies
below one of its present ancestors, at the end of the recorded path: `/old/project/images` becomes
`/new/copy/images`. Such a place is preferred to the recorded one, provided that it holds the same
images or the same model. Otherwise the file has moved alone, and the recorded path stands.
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
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import Selection, select
from tf_equivariant.exports.manifest import read_manifest

if TYPE_CHECKING:
    from tf_equivariant.features.files import Features

# Size in bytes, and the times of the last write and of the last change of any kind, in ns.
Stamp = tuple[int, int, int]
NO_STAMP: Stamp = (-1, -1, -1)

# A checksum reads this many bytes at a time.
_BLOCK_BYTES = 2**18
# It reads this many blocks at most (16 MB), evenly spaced, so that a huge stack costs little.
_MOST_BLOCKS = 64
_FRAME_NUMBER = re.compile(r"#\d+\Z")
_IDX_ID = re.compile(r"(train|test)/\d+")


def pixel_digests(images: np.ndarray) -> np.ndarray:
    """Returns a uint64 digest [N] of each prepared image [N, H, W, C]."""
    hashes = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images)
    return np.array([int.from_bytes(each) for each in hashes], np.uint64)


def digests_by_id(dataset: Dataset) -> dict[str, int]:
    """Returns the digest of every image of a data set."""
    digests = (digest for batch in dataset.batches() for digest in pixel_digests(batch).tolist())
    return dict(zip(dataset.catalog.ids, digests, strict=True))


def open_images(data: DataSettings, image: ImageFormat) -> Selection:
    """Lists every image that a feature file could name, to be read in the format `image`."""
    return select(DataSettings(data.data, "all", data.data_dir, keep_masks=True), image)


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
        for offset in range(0, size, max(_BLOCK_BYTES, size // _MOST_BLOCKS)):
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
        # A file that is absent, damaged or from another program has nothing to offer.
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
