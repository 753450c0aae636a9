"""Several feature files as one: the shards of a set, or sets that were embedded apart."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tf_equivariant.data.dataset import UNLABELLED, Catalog
from tf_equivariant.data.labels import encode_labels
from tf_equivariant.errors import UserError
from tf_equivariant.settings import DataSettings

if TYPE_CHECKING:
    from tf_equivariant.artifacts.features import Features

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
