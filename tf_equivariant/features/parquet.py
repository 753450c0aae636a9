"""Features as a Parquet table, with a list column `embedding`, for pandas and Embedding Atlas.

PyArrow is imported inside the functions, so that other commands do not wait for it.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import staged
from tf_equivariant.data.csv_files import as_written

# The bytes of features in a row group. Larger groups are quicker to read, and take more memory.
_GROUP_BYTES = 2**25


def write_parquet(path: Path, columns: Mapping[str, Any], batches: Iterable[np.ndarray]) -> None:
    """Streams batches of features [n, D] to a file, after these other columns."""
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


def read_parquet(path: Path) -> dict[str, np.ndarray]:
    """Returns the column `embedding` as "features" [N, D], and any `id`, `label` and `split`."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        table = parquet.read_table(path)
        features = np.stack(table["embedding"].to_numpy())
        texts = (name for name in ("id", "label", "split") if name in table.column_names)
        columns = {name: table[name].cast(pa.string()).fill_null("").to_pylist() for name in texts}
    except (pa.ArrowException, KeyError, ValueError) as error:
        raise UserError(
            f"{path} needs a column `embedding`, of lists of one length ({error}); "
            "make the file with `embed`"
        ) from error
    return {"features": features, **{name: np.array(cells, str) for name, cells in columns.items()}}


def _groups(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    waiting: list[np.ndarray] = []
    for batch in batches:
        waiting.append(batch)
        if len(waiting) * batch.nbytes >= _GROUP_BYTES:
            yield np.concatenate(waiting, dtype=np.float32)
            waiting.clear()
    if waiting:
        yield np.concatenate(waiting, dtype=np.float32)
