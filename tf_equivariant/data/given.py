"""What a Python caller gives as data: a path, or the images themselves."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.data.cache import cache_folder
from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike, as_path
from tf_equivariant.settings import DataSettings, checked
from tf_equivariant.storage import write_arrays

Data = PathLike | np.ndarray | Sequence[np.ndarray]


def as_settings(data: Data, folder: Path | None = None, **settings: Any) -> dict[str, Any]:
    """Returns `data` and other settings as flags would give them.

    Images in memory become a file, named for its content, in `folder` or the cache. So a run on
    them resumes, and a report finds them. Their `labels` may be in memory too.
    """
    if not isinstance(data, str | os.PathLike):
        arrays = {"images": _batch(data)}
        if not isinstance(settings.get("labels"), str | os.PathLike | None):
            arrays["labels"] = np.array(np.asarray(settings.pop("labels")).tolist())
        data = _stored(arrays, folder or cache_folder())
    if settings.get("labels") is not None:
        as_path(settings["labels"], "labels")
    # Not through `Path`, which would spoil gs://bucket.
    given = {"data": data, **settings}
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}


def data_settings(data: Data, folder: Path | None = None, **settings: Any) -> DataSettings:
    """Returns those of a job that reads every split, unless it is told otherwise."""
    return checked(DataSettings, as_settings(data, folder, **{"split": "all", **settings}))


def _batch(images: Any) -> np.ndarray:
    if isinstance(images, list | tuple) and len({np.shape(image) for image in images}) > 1:
        raise UserError("images in memory must have one size; save others as files in a folder")
    batch = np.asarray(images)
    if batch.ndim not in (3, 4) or batch.dtype.kind not in "biuf":
        found = f"{type(images).__name__} of {batch.dtype} {list(batch.shape)}"
        raise UserError(f"data must be a path, or images [N, H, W] or [N, H, W, C]; not {found}")
    return batch


def _stored(arrays: dict[str, np.ndarray], folder: Path) -> Path:
    digest = hashlib.sha256()
    for array in arrays.values():
        if array.dtype == object:
            raise UserError('labels must be all names, with "" for none, or numbers, with -1')
        digest.update(repr((array.shape, array.dtype)).encode())
        digest.update(np.ascontiguousarray(array).data)
    if not (path := folder / f"array-{digest.hexdigest()[:12]}.npz").is_file():
        write_arrays(path, arrays)
    return path
