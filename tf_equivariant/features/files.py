"""Feature files: plain `.npz` archives that NumPy opens with no pickles.

Several feature files as one: the shards of a set, or sets that were embedded apart.

Reads features from the CSV that `embed` writes: `id`, any `label` and `split`, `f0`, `f1`...
"""

import csv
import dataclasses
import itertools
import json
import logging
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, real
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import FORMAT_VERSIONS, check_version, parsed, read_arrays, staged
from tf_equivariant.data.csv_parsing import unescaped
from tf_equivariant.data.dataset import (
    UNLABELLED,
    Catalog,
    Dataset,
    as_text,
    encode_labels,
    label_column,
)
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.exports.model import Model
from tf_equivariant.features.provenance import file_states, relocated

logger = logging.getLogger(__name__)

Parts = Sequence[tuple[Path, "Features"]]


def merge(parts: Parts) -> "Features":
    """Joins the files' rows. Shards go in their own order, and so give what one `embed` does."""
    name, first = parts[0]
    for path, each in parts[1:]:
        if (each.fingerprint, each.values.shape[1]) != (first.fingerprint, first.values.shape[1]):
            raise UserError(f"{path} is not from the same model as {name}; embed them with one")
    if is_sharded := _are_shards(parts):
        parts = sorted(parts, key=lambda part: part[1].shard or ())
    catalogs, data = [each.catalog for _, each in parts], first.data
    # The machines that made the shards may each have had the images in another place.
    if not is_sharded and any(_place(each) != _place(first) for _, each in parts):
        catalogs, data = _under_one_folder(parts)
    if first.fingerprint is None and all(map(_is_counted, catalogs)):
        ids = np.arange(sum(map(len, catalogs))).astype(str).astype(object)
    else:
        ids = _distinct_ids([path for path, _ in parts], catalogs)
    splits = None
    if any(each.splits is not None for each in catalogs):
        splits = np.concatenate(
            [np.full(len(c), "train", object) if c.splits is None else c.splits for c in catalogs]
        )
    values = np.concatenate([each.values for _, each in parts])
    catalog = Catalog(ids, *_labels(catalogs), splits)
    return dataclasses.replace(
        first,
        values=values,
        catalog=catalog,
        data=data,
        shard=None,
        digests=_joined([each.digests for _, each in parts]),
        file_states=_joined([each.file_states for _, each in parts]),
        saved_ns=min(each.saved_ns for _, each in parts),
    )


def _joined(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Concatenates an optional array of the files, unless one of them lacks it."""
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if len(present) == len(arrays) else None


def _place(features: "Features") -> str | None:
    return features.data and features.data.data  # type: ignore[return-value]


def _are_shards(parts: Parts) -> bool:
    """Whether all are different shards of one division. It warns of any that are missing."""
    shards = {each.shard for _, each in parts if each.shard}
    if len(shards) < len(parts) or len({count for _, count in shards}) > 1:
        return False
    count = min(shards)[1]
    if missing := sorted({*range(1, count + 1)} - {number for number, _ in shards}):
        logger.warning("%d of %d shards are not given, such as %d", len(missing), count, missing[0])
    return True


def _under_one_folder(parts: Parts) -> tuple[list[Catalog], DataSettings | None]:
    """Gives ids from the folder that holds them all, if each set is a folder that is here."""
    catalogs, places = [each.catalog for _, each in parts], [_place(each) for _, each in parts]
    folders = [Path(place) for place in places if place and Path(place).is_dir()]
    if len(folders) < len(parts) or len({folder.anchor for folder in folders}) > 1:
        return catalogs, None
    root = Path(os.path.commonpath(folders))
    starts = ["".join(f"{step}/" for step in each.relative_to(root).parts) for each in folders]
    moved = [dataclasses.replace(c, ids=s + c.ids) for s, c in zip(starts, catalogs, strict=True)]
    return moved, DataSettings(str(root), "all")


def _is_counted(catalog: Catalog) -> bool:
    """Whether its file had no ids."""
    return bool((catalog.ids == np.arange(len(catalog)).astype(str)).all())


def _distinct_ids(paths: Sequence[Path], catalogs: Sequence[Catalog]) -> np.ndarray:
    homes: dict[str, Path] = {}
    for path, catalog in zip(paths, catalogs, strict=True):
        if twice := next((name for name in catalog.ids if name in homes), None):
            raise UserError(f"both {homes[twice]} and {path} have {twice!r}; give each image once")
        homes |= dict.fromkeys(catalog.ids, path)
    return np.concatenate([each.ids for each in catalogs])


def _labels(catalogs: Sequence[Catalog]) -> tuple[np.ndarray | None, tuple[str, ...]]:
    labelled = [each for each in catalogs if each.labels is not None]
    if not labelled:
        return None, ()
    columns = [np.full(len(c), UNLABELLED) if c.labels is None else c.labels for c in catalogs]
    if len({each.class_names for each in labelled}) == 1:
        return np.concatenate(columns), labelled[0].class_names
    pairs = zip(catalogs, columns, strict=True)
    return encode_labels([c.class_name(label) or None for c, column in pairs for label in column])


# The feature file's key for each column of text.
_KEYS = {"id": "ids", "label": "labels", "split": "splits"}


def read_feature_table(path: Path) -> dict[str, np.ndarray]:
    """Returns a feature file's arrays: "features" [N, D]; and any "ids", "labels" and "splits"."""
    vectors = []
    # A row at a time, since the text of all the numbers is many times the size of the array.
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, strict=True)
        try:
            headings = next(reader, [])
            numeric = [at for at, name in enumerate(headings) if re.fullmatch(r"f\d+", name)]
            if not numeric:
                raise ValueError("there are no columns headed f0, f1 and so on")
            texts: dict[int, list[str]] = {headings.index(h): [] for h in _KEYS if h in headings}
            for row in filter(any, reader):
                if len(row) != len(headings):
                    raise ValueError(f"it has {len(row)} cells under {len(headings)} headings")
                vectors.append(np.array([row[at] for at in numeric], np.float32))
                for at, cells in texts.items():
                    cells.append(unescaped(row[at]))
        except (csv.Error, ValueError) as error:
            where = f"{path}, line {reader.line_num}"
            raise UserError(f"{where}: {error}; make the file with `embed`") from error
    arrays = {_KEYS[headings[at]]: np.array(cells, str) for at, cells in texts.items()}
    labels = arrays.get("labels", [])
    # Numbered classes stay numbers, as in an .npz file, where 2 comes before 10.
    if len(labels) and all(re.fullmatch(r"|0|[1-9][0-9]{0,8}", label) for label in labels):
        arrays["labels"] = np.array([int(label or UNLABELLED) for label in labels])
    return {"features": np.array(vectors), **arrays}


_CHUNK = 10_000


@dataclasses.dataclass(frozen=True)
class Features:
    """A feature file's content. Files that other programs made have only the first two."""

    values: np.ndarray  # float32 [N, D]
    catalog: Catalog
    fingerprint: str | None = None
    data: DataSettings | None = None  # where the images are
    image: ImageFormat | None = None
    model: Path | None = None  # where the export is, unless it was served
    shard: tuple[int, int] | None = None  # which of how many
    digests: np.ndarray | None = None  # uint64 [N], of each image as the model saw it
    file_states: np.ndarray | None = None  # int64 [N, 4], as `image_files.file_states` gives them
    saved_ns: int = 0  # the feature file's modification time

    def require_fingerprint(self, fingerprint: str | None, other: str) -> None:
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


def feature_facts(
    dataset: Dataset,
    model: Model,
    data: DataSettings,
    shard: tuple[int, int] | None,
    out: Path | None,
) -> dict[str, Any]:
    """Returns all that the feature file `out` holds beside the features and their digests."""
    catalog = dataset.catalog
    # Absolute, so that reports find the pictures from any working folder.
    places = {"data": data.data, "data_dir": data.data_dir}
    places = {k: str(real(v)) if v and Path(v).exists() else v for k, v in places.items()}
    # A label file may have defined the split, and is not kept.
    places["split"] = "all" if data.labels else data.split
    source = {
        "data": places,
        "image": dataclasses.asdict(dataset.format),
        "model": model.location and str(real(model.location)),
        "shard": shard,
        # Tells a reader whether the file has moved since, and so where to look for the others.
        "file": out and str(real(out.parent) / out.name),
    }
    states = file_states(data.data, catalog.ids, out) if Path(data.data).exists() else None
    facts = {
        "ids": catalog.ids,
        "labels": catalog.labels,
        "splits": catalog.splits,
        "class_names": np.array(catalog.class_names, object) if catalog.class_names else None,
        "format_version": FORMAT_VERSIONS["feature file"],
        "fingerprint": model.manifest.fingerprint,
        "source": json.dumps(source),
        "file_states": states,
    }
    return {name: fact for name, fact in facts.items() if fact is not None}


def write_features(path: Path, batches: Iterable[np.ndarray], facts: Mapping[str, Any]) -> None:
    """Writes features, given as batches [n, D], without holding them all; and then the facts."""
    with staged(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        _write(archive, "features", len(facts["ids"]), batches)
        for name, fact in facts.items():
            if isinstance(fact, np.ndarray):
                _write(archive, name, len(fact), _chunks(fact))
            else:
                with archive.open(f"{name}.npy", "w") as file:
                    np.save(file, np.array(fact))


def feature_files(features: FeatureSource | None) -> list[PathLike]:
    """Returns the files that the features are in, if they are in any."""
    given: Any = features
    if isinstance(given, Mapping) and "features" not in given:
        given = given.get("out")
    given = given if isinstance(given, list | tuple) else [given]
    return list(given) if all(isinstance(each, str | os.PathLike) for each in given) else []


def read_features(features: FeatureSource, labelled: bool = True) -> Features:
    """Opens features. Of a file's keys, only `features` is required.

    If the file's project has been copied or moved, `data` and `model` name its own copies.
    Unless `labelled`, their labels are not read, so that they cannot stop work that needs none.
    """
    if isinstance(features, Features):
        return features
    if len(files := feature_files(features)) > 1:
        return merge([(Path(file), read_features(file, labelled)) for file in files])
    if files:
        file = Path(path := str(files[0]))
        arrays = read_feature_table(file) if file.suffix.lower() == ".csv" else read_arrays(file)
    else:
        given = features if isinstance(features, Mapping) else {"features": features}
        path, arrays = "the input", {}
        with suppress(ValueError):  # Rows of unequal lengths are refused below.
            arrays = {name: np.asarray(each) for name, each in given.items()}
    check_version("feature file", arrays.get("format_version", 1), path)
    values = arrays.get("features", np.zeros(0))
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise UserError(f"{path} has no 'features' of shape [N, D]; make it with `embed`")
    values = values.astype(np.float32, copy=False)
    # The extremes show any NaN or infinity, with no copy of a large file.
    if not np.isfinite([values.min(), values.max()]).all():
        rows = np.flatnonzero(~np.isfinite(values).all(1))
        raise UserError(
            f"{path} has NaN or infinite features in {len(rows)} rows, from row {rows[0]}; "
            "drop those rows or embed again"
        )
    count = len(values)
    for name in {"ids", "splits"} & arrays.keys():
        if arrays[name].shape != (count,):
            raise UserError(f"{path} has {count} rows, but {name} of shape {arrays[name].shape}")

    catalog = Catalog(
        as_text(arrays.get("ids", np.arange(count))),
        *(_features_labels(arrays, count, path) if labelled else (None, ())),
        as_text(arrays["splits"]) if "splits" in arrays else None,
    )
    fingerprint = as_text(arrays["fingerprint"]).flat[0] if "fingerprint" in arrays else None
    try:
        source = parsed(_Source, json.loads(str(arrays["source"])), path)
    except (KeyError, ValueError):  # Another program has none, or means something else by it.
        return Features(values, catalog, fingerprint)
    features = Features(
        values,
        catalog,
        fingerprint,
        data=source.data,
        image=source.image,
        model=source.model,
        shard=source.shard,
        digests=_if_shaped(arrays.get("digests"), (count,)),
        file_states=_if_shaped(arrays.get("file_states"), (count, 4)),
        saved_ns=Path(path).stat().st_mtime_ns if files else 0,
    )
    return relocated(features, real(path), source.file) if files else features


def _if_shaped(array: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Drops an optional array that has lost step with the features, as after a user's slicing."""
    return array if array is not None and array.shape == shape else None


@dataclasses.dataclass(frozen=True)
class _Source:
    data: DataSettings
    image: ImageFormat
    model: Path | None = None
    shard: tuple[int, int] | None = None
    file: Path | None = None


def _features_labels(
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


def _chunks(column: np.ndarray) -> Iterator[np.ndarray]:
    dtype = f"U{max(map(len, column))}" if column.dtype == object else column.dtype
    return (column[start : start + _CHUNK].astype(dtype) for start in range(0, len(column), _CHUNK))


def _write(archive: zipfile.ZipFile, name: str, count: int, chunks: Iterable[np.ndarray]) -> None:
    first = next(chunks := iter(chunks))
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in itertools.chain([first], chunks):
            file.write(chunk.tobytes())
