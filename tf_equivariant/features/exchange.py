"""Features as tables for other programs: CSV, and Parquet for pandas and Embedding Atlas.

Use `write_feature_table` and `read_feature_table`. PyArrow is imported inside the functions, so
that other commands do not wait for it.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.description import PATCH_NOVELTY
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import staged
from tf_equivariant.data.csv_files import as_written, unescaped, write_csv
from tf_equivariant.data.dataset import UNLABELLED, Catalog
from tf_equivariant.data.regions.boxes import REGION_HEADINGS
from tf_equivariant.data.regions.tables import numbers_in, regions_in, write_frame_list

TABLE_SUFFIXES = (".csv", ".parquet")
# The `.npz` key for each column of text.
_KEYS = {"id": "ids", "label": "labels", "split": "splits"}
_HEADINGS = (*_KEYS, *REGION_HEADINGS, PATCH_NOVELTY)
# The bytes of features in a row group. Larger groups are quicker to read, and take more memory.
_GROUP_BYTES = 2**25

# The features [N, D], and the cells of the other known columns by heading.
_Contents = tuple[np.ndarray, dict[str, list[str]]]


def write_feature_table(
    path: Path, catalog: Catalog, batches: Iterable[np.ndarray], further: Mapping[str, np.ndarray]
) -> None:
    """Streams batches of features [n, D] to a table, after the catalog's and `further` columns."""
    write = _write_csv if path.suffix == ".csv" else _write_parquet
    write(path, {**catalog.columns(), **further}, batches)
    write_frame_list(path, catalog)


def read_feature_table(path: Path) -> dict[str, np.ndarray]:
    """Reads a table as a feature file's arrays. Only the features' own columns are required."""
    read = _read_csv if path.suffix.lower() == ".csv" else _read_parquet
    features, cells = read(path)
    arrays = {key: np.array(cells[name], str) for name, key in _KEYS.items() if name in cells}
    labels = cells.get("label", [])
    # Numbered classes stay numbers, as in an .npz file, where 2 comes before 10.
    if labels and all(re.fullmatch(r"|0|[1-9][0-9]{0,8}", label) for label in labels):
        arrays["labels"] = np.array([int(label or UNLABELLED) for label in labels])
    if (regions := regions_in(cells, path)) and PATCH_NOVELTY in cells:
        arrays[PATCH_NOVELTY] = numbers_in(cells, [PATCH_NOVELTY], path)[:, 0].astype(np.float32)
    return {"features": features, **arrays, **(regions.arrays() if regions else {})}


def _write_csv(path: Path, columns: Mapping[str, Any], batches: Iterable[np.ndarray]) -> None:
    first = next(batches := iter(batches))
    headings = [f"f{index}" for index in range(first.shape[1])]
    write_csv(
        path, columns, (headings, itertools.chain(first, itertools.chain.from_iterable(batches)))
    )


def _read_csv(path: Path) -> _Contents:
    """The features are the columns `f0`, `f1` and so on."""
    vectors = []
    # A row at a time, since the text of all the numbers is many times the size of the array.
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, strict=True)
        try:
            headings = next(reader, [])
            numeric = [at for at, name in enumerate(headings) if re.fullmatch(r"f\d+", name)]
            if not numeric:
                raise ValueError("there are no columns headed f0, f1 and so on")
            numeric.sort(key=lambda at: int(headings[at][1:]))
            texts: dict[int, list[str]] = {
                headings.index(h): [] for h in _HEADINGS if h in headings
            }
            for row in filter(any, reader):
                if len(row) != len(headings):
                    raise ValueError(f"it has {len(row)} cells under {len(headings)} headings")
                vectors.append(np.array([row[at] for at in numeric], np.float32))
                for at, cells in texts.items():
                    cells.append(unescaped(row[at]))
        except (csv.Error, ValueError) as error:
            where = f"{path}, line {reader.line_num}"
            raise UserError(f"{where}: {error}; make the file with `embed`") from error
    return np.array(vectors), {headings[at]: cells for at, cells in texts.items()}


def _write_parquet(path: Path, columns: Mapping[str, Any], batches: Iterable[np.ndarray]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def array(column: Any) -> Any:
        is_text = isinstance(column[0], str)
        return pa.array([as_written(x) or None for x in column], pa.string()) if is_text else column

    table, start = pa.table({name: array(column) for name, column in columns.items()}), 0
    schema = table.schema.append(pa.field("embedding", pa.list_(pa.float32())))
    with staged(path) as partial, parquet.ParquetWriter(partial, schema) as writer:
        for group in _groups(batches):
            offsets = np.arange(0, group.size + 1, group.shape[1], dtype=np.int32)
            vectors = pa.ListArray.from_arrays(offsets, group.ravel())
            writer.write_table(table.slice(start, len(group)).append_column("embedding", vectors))
            start += len(group)


def _read_parquet(path: Path) -> _Contents:
    """The features are the lists in the column `embedding`."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        table = parquet.read_table(path)
        features = np.stack(table["embedding"].to_numpy())
        texts = (name for name in _HEADINGS if name in table.column_names)
        cells = {x: table[x].cast(pa.string()).fill_null("").to_pylist() for x in texts}
    except (pa.ArrowException, KeyError, ValueError) as error:
        raise UserError(
            f"{path} needs a column `embedding`, of lists of one length ({error}); "
            "make the file with `embed`"
        ) from error
    return features, cells


def _groups(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    waiting: list[np.ndarray] = []
    for batch in batches:
        waiting.append(batch)
        if len(waiting) * batch.nbytes >= _GROUP_BYTES:
            yield np.concatenate(waiting, dtype=np.float32)
            waiting.clear()
    if waiting:
        yield np.concatenate(waiting, dtype=np.float32)
