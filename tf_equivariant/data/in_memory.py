"""Images that a Python caller gives: arrays, lists of images or of paths, and `tf.data` datasets.

`as_settings` stores them in a form that `--data` takes, named for their content. So a run on them
resumes, and a report finds them. `sample_images` takes just a few, for a layer to be fitted to.
"""

import hashlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.core.storage import staged, write_arrays, write_json
from tf_equivariant.data.arrays import as_8_bit_pictures
from tf_equivariant.data.cache import cache_folder
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.images import conform, read_intensities
from tf_equivariant.data.tf_data import examples, is_tf_dataset, read_whole

if TYPE_CHECKING:
    import tensorflow as tf

Images: TypeAlias = Union[np.ndarray, Sequence[np.ndarray | PathLike], "tf.data.Dataset"]
Data: TypeAlias = Union[PathLike, Images]  # noqa: UP007 (a forward reference has no `|`)

_HIGH_BIT_DEPTH_SETTINGS = ("intensity_range", "intensity_curve", "no_data")


def as_settings(data: Data, folder: Path | None = None, **settings: Any) -> dict[str, Any]:
    """Returns `data` and other settings as flags would give them.

    What is in memory is written to `folder`, or else to the cache. `labels` may be in memory too.
    """
    if not isinstance(data, str | os.PathLike):
        labels = None
        if is_tf_dataset(data):
            data, labels = read_whole(data)
        if not isinstance(settings.get("labels"), str | os.PathLike | None):
            labels = settings.pop("labels")
        stored = _store(data, _as_labels(labels), folder or cache_folder())
        # Whatever folders they are in, all the files of a list are meant.
        settings = {"split": "all"} | settings if "files" in stored else settings
        data, settings = stored.pop("data"), settings | stored
    if settings.get("labels") is not None:
        as_path(settings["labels"], "labels")
    # Not through `Path`, which would spoil gs://bucket.
    given = {"data": data, **settings}
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}


def training_settings(data: Data, folder: Path | None, **settings: Any) -> dict[str, Any]:
    """Does what `as_settings` does, for images from which a new model's format is chosen.

    A `tf.data` pipeline that resizes pictures leaves fractions, which in an array would mean
    high-bit-depth data. Such pictures are rounded to 8 bits, unless a setting says otherwise.
    """
    if is_tf_dataset(data):
        data, labels = read_whole(data)
        if all(settings.get(name) is None for name in _HIGH_BIT_DEPTH_SETTINGS):
            data = data if listed_paths(data) else as_8_bit_pictures(data)
        if settings.get("labels") is None:
            settings["labels"] = labels
    return as_settings(data, folder, **settings)


def listed_paths(data: Any) -> list[str]:
    """Returns the items of a list, array or column of paths; and none for anything else."""
    if not isinstance(data, Collection) or isinstance(data, Mapping) or is_tf_dataset(data):
        return []
    if not isinstance(next(iter(data), None), str | bytes | os.PathLike):
        return []
    if not all(isinstance(each, str | bytes | os.PathLike) for each in data):
        raise UserError("a list must hold only paths, or only images")
    return [os.fsdecode(each) for each in data]


def sample_images(images: Images, image: ImageFormat, count: int) -> np.ndarray:
    """Returns up to `count` prepared images. A dataset gives its first, so it may be endless.

    Images in memory are intensities, as a Keras model takes them. Those of the model's shape count
    as prepared.
    """
    if is_tf_dataset(images):
        items = [each for each, _ in itertools.islice(examples(images), count)]
    else:
        rows = np.sort(np.random.default_rng(0).permutation(len(images))[:count])
        items = listed_paths(images) or images  # type: ignore[assignment]
        items = [items[row] for row in rows]
    if not items:
        raise UserError("give at least one image")

    def prepared(item: Any) -> np.ndarray:
        values = read_intensities(item, image) if isinstance(item, str) else np.atleast_3d(item)
        if values.shape == image.shape and not isinstance(item, str):
            return values[None]
        return conform(
            (values if values.dtype == np.uint8 else values.astype(np.float32))[None], image
        )

    return np.concatenate(list(map(prepared, items)))


def _as_labels(labels: Any) -> np.ndarray | None:
    array = None if labels is None else np.array(np.asarray(labels).tolist())
    if array is not None and array.dtype == object:
        raise UserError('labels must be all names, with "" for none, or numbers, with -1')
    return array


def _store(data: Any, labels: np.ndarray | None, folder: Path) -> dict[str, Any]:
    """Returns the settings that read the images again: "data", and for separate files "files"."""
    if isinstance(data, list | tuple) and not data:
        raise UserError("the list is empty; give at least one image")
    if paths := listed_paths(data):
        return _store_list(paths, labels, folder)
    if isinstance(data, list | tuple) and len({np.shape(image) for image in data}) > 1:
        return _store_list(_save_separately(data, folder), labels, folder)
    batch = np.asarray(data)
    if batch.ndim not in (3, 4) or batch.dtype.kind not in "biuf":
        raise UserError(
            "data must be a path, a list of paths, a tf.data.Dataset, or images [N, H, W] or "
            f"[N, H, W, C]; not {type(data).__name__} of {batch.dtype} {list(batch.shape)}"
        )
    arrays = {"images": batch} if labels is None else {"images": batch, "labels": labels}
    if not (path := folder / f"array-{_digest(arrays.values())}.npz").is_file():
        write_arrays(path, arrays)
    return {"data": path}


def _store_list(paths: list[str], labels: np.ndarray | None, folder: Path) -> dict[str, Any]:
    # A row that is left out would put the others out of step with the caller's list.
    if absent := next((path for path in paths if not Path(path).is_file()), None):
        raise UserError(f"{absent} is not a file; a list must name image files, one by one")
    paths = [os.path.normpath(Path(path).absolute()) for path in paths]
    repeated, times = Counter(paths).most_common(1)[0]
    if times > 1:
        raise UserError(f"the list names {repeated} {times} times; give each image once")
    root = Path(os.path.commonpath([Path(path).parent for path in paths]))
    listing: dict[str, Any] = {"files": [Path(p).relative_to(root).as_posix() for p in paths]}
    if labels is not None:
        listing["labels"] = (labels.astype(str) if labels.dtype.kind == "S" else labels).tolist()
    path = folder / f"files-{_digest([np.array(json.dumps(listing))])}.json"
    if not path.is_file():
        write_json(path, listing)
    return {"data": root, "files": path}


def _save_separately(images: Sequence[Any], folder: Path) -> list[str]:
    """Writes images of several sizes as a `.npy` file each, and returns their paths."""
    arrays = [np.asarray(image) for image in images]
    if odd := [x for x in arrays if x.ndim not in (2, 3) or x.dtype.kind not in "biuf"]:
        found = f"{odd[0].dtype} {list(odd[0].shape)}"
        raise UserError(f"each image must be numbers [H, W] or [H, W, C], not {found}")
    names = [f"{row}.npy" for row in range(len(arrays))]
    if not (path := folder / f"arrays-{_digest(arrays)}").is_dir():
        with staged(path) as partial:
            partial.mkdir()
            for name, array in zip(names, arrays, strict=True):
                np.save(partial / name, array)
    return [str(path / name) for name in names]


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr((array.shape, array.dtype)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:12]
