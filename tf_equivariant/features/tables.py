"""The input and output that the verbs on features share: labels in, and a CSV table out."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike, as_path
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.dataset import Catalog, count_classes, label_column
from tf_equivariant.data.label_tables import with_label_file
from tf_equivariant.data.regions.tables import write_frame_list
from tf_equivariant.features.files import Features, FeatureSource, read_features

Labels = PathLike | Mapping[str, Any] | Sequence[Any] | np.ndarray
Columns = dict[str, np.ndarray]


def with_labels(
    source: FeatureSource,
    labels: Labels | None,
    id_column: str | None = None,
    label_column: str | None = None,
) -> Features:
    """Opens features, with any `labels` in place of their own.

    `id_column` and `label_column` are headings in `labels`, which must then be a table's path.
    """
    is_table = isinstance(labels, str | os.PathLike)
    if (id_column or label_column) and not is_table:
        raise UserError("--id-column and --label-column name columns of a table; give --labels too")
    features = read_features(source, labelled=labels is None)
    if labels is None:
        return features
    if isinstance(labels, str | os.PathLike):
        catalog = with_label_file(
            features.catalog, Path(labels), id_column, label_column, root=features.data_path
        )
    else:
        catalog = _with_label_values(features.catalog, labels)
    return dataclasses.replace(features, catalog=catalog)


def known_labels(catalog: Catalog) -> tuple[np.ndarray, np.ndarray]:
    """Returns the labelled rows and their labels, which must be of two classes or more."""
    if catalog.labels is None or not len(rows := catalog.labelled()):
        raise UserError("no image has a label; give --labels FILE.csv")
    count_classes(catalog.labels[rows], "the labelled images")
    return rows, catalog.labels[rows]


def label_values(catalog: Catalog, labels: np.ndarray) -> np.ndarray:
    """Returns labels as they were given: their names, or else their numbers."""
    return np.array(catalog.class_names, object)[labels] if catalog.class_names else labels


def table_path(out: PathLike | None, guard: Guard) -> Path | None:
    """Checks that a CSV file may be written at `out`, if there is one."""
    if out is not None and guard.named(as_path(out, "out")).suffix != ".csv":
        raise UserError(f"--out must be a .csv file, and {out} is not")
    return None if out is None else Path(out)


def write_or_return(
    columns: Columns, out: Path | None, catalog: Catalog, rows: np.ndarray | None = None
) -> dict[str, Any]:
    """Writes the table and returns `{"out": path}`, or returns the columns if there is no `out`.

    The table is about these `rows` of the catalog, or all of them, and gains any boxes.
    """
    columns = columns | (catalog if rows is None else catalog.take(rows)).region_columns()
    if out is None:
        return columns
    write_csv(out, columns)
    if rows is None:
        write_frame_list(out, catalog)
    return {"out": str(out)}


def _with_label_values(
    catalog: Catalog, labels: Mapping[str, Any] | Sequence[Any] | np.ndarray
) -> Catalog:
    if isinstance(labels, Mapping):
        by_id = {str(name): label for name, label in labels.items()}
        if unknown := by_id.keys() - set(catalog.ids):
            raise UserError(
                f"no image has the id {min(unknown)!r}; give ids such as {catalog.ids[0]!r}"
            )
        labels = [by_id.get(name) for name in catalog.ids]
    column = np.asarray(labels, object)
    # None and pandas's NaN mean no label, whether the others are names or numbers.
    given = np.array([each is not None and each == each for each in column.flat], bool)
    known = np.array(column.ravel()[given].tolist())
    filled = np.full(column.size, "" if known.dtype.kind in "SU" else -1, object)
    filled[given] = known
    read = label_column(np.array(filled.tolist()).reshape(column.shape), len(catalog))
    return catalog.with_labels(read)
