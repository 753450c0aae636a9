"""Notices images that have changed since their features were computed."""

import functools
import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from tf_equivariant.artifacts.features import Features
from tf_equivariant.artifacts.image_files import (
    NO_STAMP,
    current_digests,
    file_checksum,
    file_stamp,
    image_paths,
    open_images,
)
from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike, as_path
from tf_equivariant.settings import DataSettings
from tf_equivariant.wording import counted

logger = logging.getLogger(__name__)

# Each pass over the files stops after this long, so that a huge or remote set is only sampled.
_SECONDS_A_PASS = 3.0
# No more files than this are decoded, since one changed image is reason enough to embed again.
_MOST_DECODED = 256


def warn_of_changed_images(features: Features, data: PathLike | None = None) -> list[str]:
    """Logs a warning if any image differs from the one that was embedded, and returns their ids.

    Only files whose stamp has changed are read, and only those whose checksum has changed too are
    decoded. Images that are absent are not reported.

    Args:
        features: An opened feature file.
        data: Where the images are, if not where `features` says.
    """
    settings = features.data if data is None else DataSettings(str(as_path(data, "data")))
    if not (settings and features.image) or features.digests is None:
        return []
    if not os.path.exists(settings.data):  # noqa: PTH110 (`Path.exists` can raise)
        return []
    suspects = _suspect_rows(features, settings.data)
    # One file that holds a whole set is opened once, so all of its images are compared.
    rows = suspects if Path(settings.data).is_file() else suspects[:_MOST_DECODED]
    if not rows:
        return []
    ids, digests = features.catalog.ids[rows], dict[str, int]()
    with suppress(UserError, OSError):
        digests = current_digests(open_images(settings, features.image), ids)
    pairs = zip(ids, features.digests[rows].tolist(), strict=True)
    changed = sorted(name for name, digest in pairs if digests.get(name, digest) != digest)
    if changed:
        logger.warning(
            "%s%s changed since the features were computed (%s); run `embed` or `explore` again",
            "at least " * (len(rows) < len(suspects)),
            counted(len(changed), "image has", "images have"),
            ", ".join(changed[:3]) + ", …" * (len(changed) > 3),
        )
    return changed


def _suspect_rows(features: Features, data: str) -> list[int]:
    """Returns the rows whose files may have changed, the most recently touched first."""
    paths, states = image_paths(data, features.catalog.ids), features.file_states
    touched: dict[int, int] = {}
    for row in _while_quick(np.random.default_rng(0).permutation(len(paths)).tolist()):
        if (stamp := file_stamp(paths[row])) == NO_STAMP:
            continue
        if states is None:
            is_touched = max(stamp[1:]) >= features.saved_ns
        else:
            is_touched = stamp != tuple(states[row, :3].tolist())
        if is_touched:
            touched[row] = stamp[2]
    rows = sorted(touched, key=touched.__getitem__, reverse=True)
    if states is None:
        return rows
    checksum = functools.cache(file_checksum)
    return [row for row in _while_quick(rows) if checksum(paths[row]) != states[row, -1]]


def _while_quick(rows: Iterable[int]) -> Iterator[int]:
    deadline = time.monotonic() + _SECONDS_A_PASS
    for row in rows:
        yield row
        if time.monotonic() > deadline:
            return
