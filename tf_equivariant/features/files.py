"""Reads and writes feature files: plain `.npz` archives, which NumPy opens with no pickles.

Use `read_features`. It also takes arrays, the tables that `embed` writes, and several files as
one: the shards of a set, or sets that were embedded separately.
"""

import dataclasses
import itertools
import json
import logging
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.description import PATCH_NOVELTY
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, real
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import FORMAT_VERSIONS, check_version, parsed, read_arrays, staged
from tf_equivariant.data.dataset import (
    UNLABELLED,
    Catalog,
    Dataset,
    as_text,
    encode_labels,
    label_column,
)
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.data.regions.boxes import Regions, frames_of
from tf_equivariant.exports.model import Model
from tf_equivariant.features.exchange import TABLE_SUFFIXES, read_feature_table
from tf_equivariant.features.provenance import Relocation, file_states
from tf_equivariant.features.rows import Rows, StoredRows, chunks, concatenated

logger = logging.getLogger(__name__)

# The features of files that are larger than this in all, in bytes, stay on disk.
_LARGEST_HELD = 2**30


@dataclasses.dataclass(frozen=True)
class Features:
    """A feature file's content. Files from other programs may have only `values` and `catalog`."""

    values: Rows  # float32 [N, D]
    catalog: Catalog
    fingerprint: str | None = None  # of the model's weights
    data: DataSettings | None = None  # where the images are
    image: ImageFormat | None = None  # how the model read them
    model: Path | None = None  # where the export is, unless it was served
    shard: tuple[int, int] | None = None  # (K, N) for the Kth of N shards
    digests: np.ndarray | None = None  # uint64 [N], of each image as the model saw it
    file_states: np.ndarray | None = None  # int64 [N, 4], as `provenance.file_states` gives them
    saved_ns: int = 0  # the feature file's modification time
    patch_novelty: np.ndarray | None = None  # float32 [N], of each tile's most novel patch

    @property
    def data_path(self) -> str | None:
        """The `--data` that was embedded: a path, or the name of a data set."""
        return self.data.data if self.data else None

    def region_rows(self, queries: object) -> dict[int, int]:
        """Returns the row of each query that is the id of one of its regions, by its position."""
        if not self.catalog.regions:
            return {}
        ids, found = self.catalog.ids, {}
        for at, name in enumerate(queries if isinstance(queries, list | tuple) else [queries]):
            if not isinstance(name, str):
                continue
            if len(rows := np.flatnonzero(ids == name)):
                found[at] = int(rows[0])
            elif (frame := file_and_frame(name)[0]) != name and frame in frames_of(ids):
                raise UserError(f"there is no region {name}; give an id from a table of these")
        return found

    def require_fingerprint(self, fingerprint: str | None, other: str) -> None:
        if fingerprint and not self.fingerprint:
            raise UserError(
                f"these features do not say whether they are from the same model as {other}; "
                "of the files that `embed` writes, only NAME.npz does"
            )
        if self.fingerprint != fingerprint:
            raise UserError(
                f"these features (fingerprint {self.fingerprint}) are not from the same model as "
                f"{other} (fingerprint {fingerprint}); embed the images again with that model"
            )

    def require_width(self, width: int, other: str) -> None:
        if (own := self.values.shape[1]) != width:
            raise UserError(
                f"the features have {own} dimensions, and {other} {width}; embed the images again"
            )


# A file, or a list of them; or what `embed` returned, a file's arrays by key, or features [N, D].
FeatureSource = Features | PathLike | Sequence[PathLike] | Mapping[str, Any] | np.ndarray
_Parts = Sequence[tuple[Path, Features]]


def read_features(features: FeatureSource, labelled: bool = True) -> Features:
    """Opens features. Of a file's keys, only `features` is required.

    If the file's project has been copied or moved, `data` and `model` point to the new place.
    Unless `labelled`, labels are not read, so that faulty ones cannot stop work that needs none.
    """
    if isinstance(features, Features):
        return features
    if files := [Path(file) for file in feature_files(features)]:
        is_large = sum(file.stat().st_size for file in files) > _LARGEST_HELD
        parts = [(file, _parse(_read_file(file, is_large), file, labelled)) for file in files]
        return _merge(parts) if len(parts) > 1 else parts[0][1]
    given, arrays = features if isinstance(features, Mapping) else {"features": features}, {}
    with suppress(ValueError):  # Rows of unequal lengths are refused as missing features.
        arrays = {name: np.asarray(each) for name, each in given.items()}
    return _parse(arrays, None, labelled)


def _read_file(file: Path, leave_features: bool) -> dict[str, Any]:
    if file.suffix.lower() in TABLE_SUFFIXES:
        return read_feature_table(file)
    if leave_features and (stored := StoredRows.open(file)):
        return {"features": stored, **read_arrays(file, without=["features"])}
    return read_arrays(file)


def _parse(arrays: dict[str, Any], file: Path | None, labelled: bool) -> Features:
    path = str(file or "the input")
    check_version("feature file", arrays.get("format_version", 1), path)
    values = _checked_values(arrays.get("features", np.zeros(0)), path)
    count = len(values)
    for name in {"ids", "splits"} & arrays.keys():
        if arrays[name].shape != (count,):
            raise UserError(f"{path} has {count} rows, but {name} of shape {arrays[name].shape}")

    catalog = Catalog(
        as_text(arrays.get("ids", np.arange(count))),
        *(_stored_labels(arrays, count, path) if labelled else (None, ())),
        as_text(arrays["splits"]) if "splits" in arrays else None,
        Regions.from_arrays(arrays, count),
    )
    fingerprint = as_text(arrays["fingerprint"]).flat[0] if "fingerprint" in arrays else None
    patch_novelty = _if_shaped(arrays.get(PATCH_NOVELTY), (count,))
    try:
        source = parsed(_Source, json.loads(str(arrays["source"])), path)
    except (KeyError, ValueError):  # Another program has none, or means something else by it.
        return Features(values, catalog, fingerprint, patch_novelty=patch_novelty)
    digests = _if_shaped(arrays.get("digests"), (count,))
    states = _if_shaped(arrays.get("file_states"), (count, 4))
    data, model = source.data, source.model
    if file:
        relocation = Relocation(real(path), source.file, catalog, states, digests, source.image)
        data, model = relocation.data(data), model and relocation.model(model, fingerprint)
    return Features(
        values,
        catalog,
        fingerprint,
        data=data,
        image=source.image,
        model=model,
        shard=source.shard,
        digests=digests,
        file_states=states,
        saved_ns=file.stat().st_mtime_ns if file else 0,
        patch_novelty=patch_novelty,
    )


def feature_files(features: FeatureSource | None) -> list[PathLike]:
    """Returns the files that the features are in, if they are in any."""
    given: Any = features
    if isinstance(given, Mapping) and "features" not in given:
        given = given.get("out")
    given = given if isinstance(given, list | tuple) else [given]
    return list(given) if all(isinstance(each, str | os.PathLike) for each in given) else []


def feature_metadata(
    dataset: Dataset,
    model: Model,
    data: DataSettings,
    shard: tuple[int, int] | None,
    out: Path | None,
) -> dict[str, Any]:
    """Returns all that the feature file `out` holds beside the features and their digests."""
    catalog = dataset.catalog
    states = file_states(data.data, catalog.ids, out) if Path(data.data).exists() else None
    metadata = {
        "ids": catalog.ids,
        "labels": catalog.labels,
        "splits": catalog.splits,
        "class_names": np.array(catalog.class_names, object) if catalog.class_names else None,
        "format_version": FORMAT_VERSIONS["feature file"],
        "fingerprint": model.manifest.fingerprint,
        "source": source_json(data, dataset.format, out, model.location, shard),
        "file_states": states,
        **(catalog.regions.arrays() if catalog.regions else {}),
    }
    return {key: value for key, value in metadata.items() if value is not None}


def source_json(
    data: DataSettings,
    image: ImageFormat,
    out: Path | None,
    model: Path | None = None,
    shard: tuple[int, int] | None = None,
) -> str:
    """Returns the `source` of the feature file `out`, which says where its images and model are."""
    # The paths are absolute, so that reports find the images from any working folder.
    paths = {"data": data.data, "data_dir": data.data_dir}
    paths = {k: str(real(v)) if v and Path(v).exists() else v for k, v in paths.items()}
    source = {
        # A label file may have defined the split, and is not kept.
        "data": {**paths, "split": "all" if data.labels else data.split},
        "image": dataclasses.asdict(image),
        "model": model and str(real(model)),
        "shard": shard,
        # Tells a reader whether the file has moved since, and so where to look for the others.
        "file": out and str(real(out.parent) / out.name),
    }
    return json.dumps(source)


def write_features(path: Path, batches: Iterable[np.ndarray], metadata: Mapping[str, Any]) -> None:
    """Streams batches of features [n, D] to a file, and then writes the metadata."""
    with staged(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        _write_array(archive, "features", len(metadata["ids"]), batches)
        for key, value in metadata.items():
            if isinstance(value, np.ndarray) and len(value):
                _write_array(archive, key, len(value), _column_chunks(value))
            else:
                with archive.open(f"{key}.npy", "w") as file:
                    np.save(file, np.array(value))


@dataclasses.dataclass(frozen=True)
class _Source:
    """The JSON under a feature file's key `source`."""

    data: DataSettings
    image: ImageFormat
    model: Path | None = None
    shard: tuple[int, int] | None = None
    file: Path | None = None


def _checked_values(values: Rows, path: str) -> Rows:
    if isinstance(values, np.ndarray):
        if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
            raise UserError(f"{path} has no 'features' of shape [N, D]; make it with `embed`")
        values = values.astype(np.float32, copy=False)
    is_finite = np.concatenate([np.isfinite(chunk).all(1) for chunk in chunks(values)])
    if len(rows := np.flatnonzero(~is_finite)):
        raise UserError(
            f"{path} has NaN or infinite features in {len(rows)} rows, from row {rows[0]}; "
            "drop those rows or embed again"
        )
    return values


def _stored_labels(
    arrays: dict[str, np.ndarray], count: int, path: object
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    try:
        column = label_column(arrays["labels"], count) if "labels" in arrays else []
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    labels, names = encode_labels(column)
    names = names or tuple(as_text(arrays.get("class_names", np.zeros(0))).ravel())
    if names and labels is not None and labels.max() >= len(names):
        raise UserError(
            f"{path} has a label of {labels.max()}, but only {len(names)} class_names; "
            "labels count from 0"
        )
    return labels, names


def _if_shaped(array: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Drops an optional array whose rows do not match the features', as after a user's slicing."""
    return array if array is not None and array.shape == shape else None


def _merge(parts: _Parts) -> Features:
    """Concatenates feature files. Shards are sorted, and so give what a single `embed` does."""
    name, first = parts[0]
    for path, each in parts[1:]:
        if (each.fingerprint, each.values.shape[1]) != (first.fingerprint, first.values.shape[1]):
            raise UserError(f"{path} is not from the same model as {name}; use one for both")
    if is_sharded := _are_shards(parts):
        parts = sorted(parts, key=lambda part: part[1].shard or ())
    catalogs, data = [each.catalog for _, each in parts], first.data
    # The machines that made the shards may each have had the images in another place.
    if not is_sharded and any(each.data_path != first.data_path for _, each in parts):
        catalogs, data = _under_one_folder(parts)
    if first.fingerprint is None and all(map(_has_default_ids, catalogs)):
        ids = np.arange(sum(map(len, catalogs))).astype(str).astype(object)
    else:
        ids = _distinct_ids([path for path, _ in parts], catalogs)
    splits = None
    if any(each.splits is not None for each in catalogs):
        splits = np.concatenate(
            [np.full(len(c), "train", object) if c.splits is None else c.splits for c in catalogs]
        )
    values = concatenated([each.values for _, each in parts])
    regions = [each.regions for each in catalogs if each.regions]
    if 0 < len(regions) < len(catalogs):
        raise UserError("some of the feature files are of regions, and others of whole images")
    catalog = Catalog(
        ids, *_merged_labels(catalogs), splits, Regions.joined(regions) if regions else None
    )
    return dataclasses.replace(
        first,
        values=values,
        catalog=catalog,
        data=data,
        shard=None,
        digests=_concatenated([each.digests for _, each in parts]),
        file_states=_concatenated([each.file_states for _, each in parts]),
        patch_novelty=_concatenated([each.patch_novelty for _, each in parts]),
        saved_ns=min(each.saved_ns for _, each in parts),
    )


def _concatenated(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Concatenates an optional array of the files, unless one of them lacks it."""
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if len(present) == len(arrays) else None


def _are_shards(parts: _Parts) -> bool:
    """Returns whether the files are distinct shards of one set, and warns of any missing."""
    shards = {each.shard for _, each in parts if each.shard}
    if len(shards) < len(parts) or len({count for _, count in shards}) > 1:
        return False
    count = min(shards)[1]
    if missing := sorted({*range(1, count + 1)} - {number for number, _ in shards}):
        logger.warning("%d of %d shards are not given, such as %d", len(missing), count, missing[0])
    return True


def _under_one_folder(parts: _Parts) -> tuple[list[Catalog], DataSettings | None]:
    """Makes ids relative to the sets' common parent, if every set is an existing folder."""
    catalogs, paths = [each.catalog for _, each in parts], [each.data_path for _, each in parts]
    folders = [Path(path) for path in paths if path and Path(path).is_dir()]
    if len(folders) < len(parts) or len({folder.anchor for folder in folders}) > 1:
        return catalogs, None
    root = Path(os.path.commonpath(folders))
    starts = ["".join(f"{step}/" for step in each.relative_to(root).parts) for each in folders]
    moved = [
        dataclasses.replace(c, ids=s + c.ids, regions=c.regions and c.regions.below(s))
        for s, c in zip(starts, catalogs, strict=True)
    ]
    return moved, DataSettings(str(root), "all")


def _has_default_ids(catalog: Catalog) -> bool:
    """Returns whether the ids are row numbers, as they are for a file that has none."""
    return bool((catalog.ids == np.arange(len(catalog)).astype(str)).all())


def _distinct_ids(paths: Sequence[Path], catalogs: Sequence[Catalog]) -> np.ndarray:
    file_of: dict[str, Path] = {}
    for path, catalog in zip(paths, catalogs, strict=True):
        if twice := next((name for name in catalog.ids if name in file_of), None):
            raise UserError(
                f"both {file_of[twice]} and {path} have {twice!r}; give each image once"
            )
        file_of |= dict.fromkeys(catalog.ids, path)
    return np.concatenate([each.ids for each in catalogs])


def _merged_labels(catalogs: Sequence[Catalog]) -> tuple[np.ndarray | None, tuple[str, ...]]:
    labelled = [each for each in catalogs if each.labels is not None]
    if not labelled:
        return None, ()
    columns = [np.full(len(c), UNLABELLED) if c.labels is None else c.labels for c in catalogs]
    if len({each.class_names for each in labelled}) == 1:
        return np.concatenate(columns), labelled[0].class_names
    pairs = zip(catalogs, columns, strict=True)
    return encode_labels([c.class_name(label) or None for c, column in pairs for label in column])


def _column_chunks(column: np.ndarray) -> Iterator[np.ndarray]:
    dtype = f"U{max(map(len, column))}" if column.dtype == object else column.dtype
    return (chunk.astype(dtype) for chunk in chunks(column))


def _write_array(
    archive: zipfile.ZipFile, name: str, count: int, pieces: Iterable[np.ndarray]
) -> None:
    first = next(pieces := iter(pieces))
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for piece in itertools.chain([first], pieces):
            file.write(piece.tobytes())
