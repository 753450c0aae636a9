"""`--metadata`: the user's own columns about images, such as a well, a date or a depth.

A row names an image, or the file that several images come from. Use `read_metadata`, and
`find_batches` for the clusters that such a column explains.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import PathLike
from tf_equivariant.data.label_tables import UNKNOWN_MARKS, ImageTable

logger = logging.getLogger(__name__)

# The most images times columns, since the page holds every value.
_MAX_CELLS = 10_000_000
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ].*)?)?", re.ASCII)
_DATE_FORMS = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y")
# A cluster is one batch if it has enough images, most of them share a value, and few others do.
_FEWEST_IN_BATCH = 10
_LEAST_SHARE_INSIDE = 0.8
_MOST_SHARE_OUTSIDE = 0.4


class Column(NamedTuple):
    name: str
    kind: Literal["number", "date", "text"]
    values: list[str]  # the distinct ones, in increasing order
    codes: np.ndarray  # int32 [N]: each image's index into `values`, or −1 if it has none

    @classmethod
    def of(cls, name: str, cells: Sequence[str], as_text: bool = False) -> Self:
        """Encodes each image's cell, which is "" if it has none. With `as_text`, no other is."""
        cells = cells if as_text else _with_iso_dates(name, cells)
        distinct = {*cells} - {""}
        kind: Any = "text"
        if not as_text and all(map(_NUMBER.fullmatch, distinct - UNKNOWN_MARKS)):
            kind, distinct = "number", {*filter(_NUMBER.fullmatch, distinct)}
        elif not as_text and all(map(_ISO_DATE.fullmatch, distinct - UNKNOWN_MARKS)):
            kind, distinct = "date", distinct - UNKNOWN_MARKS
        values = sorted(sorted(distinct), key=_as_number if kind == "number" else _natural_order)
        code_of = {value: code for code, value in enumerate(values)}
        return cls(name, kind, values, np.array([code_of.get(x, -1) for x in cells], np.int32))

    def cells(self) -> np.ndarray:
        """Returns each image's value [N], or ""."""
        return np.array([*self.values, ""], object)[self.codes]


def read_metadata(path: PathLike, ids: np.ndarray, root: PathLike | None) -> list[Column]:
    """Returns a table's columns for the images that have these ids, which lie below `root`."""
    source = _matched(Path(path), ids, root)
    table, columns = source.table, source.further_columns()
    if len(columns) * len(ids) > _MAX_CELLS:
        raise UserError(
            f"{path} has {len(columns)} columns, and the limit for {len(ids):,} images is "
            f"{_MAX_CELLS // len(ids)}; keep those that you need"
        )
    # Rows that repeat each other are one row, so only those that differ count as a conflict.
    rows = [*zip(*map(table.cells, columns), strict=True)]
    if not rows:
        raise UserError(f"{path} has no column beside the images' names")
    row_of = {", ".join(map(ascii, row)): row for row in rows}
    found, _ = source.by_image([", ".join(map(ascii, row)) for row in rows], "has the rows")
    if lacking := len(ids) - len(found):
        first = next(name for row, name in enumerate(ids) if row not in found)
        logger.warning("%s has no row for %s, such as %r", path, counted(lacking, "image"), first)
    matched = [row_of[found[row]] if row in found else None for row in range(len(ids))]
    return [
        Column.of(
            table.headings[at] or f"column {at + 1}", [x[place] if x else "" for x in matched]
        )
        for place, at in enumerate(columns)
    ]


def unmatched_names(path: Path, ids: np.ndarray) -> list[str]:
    """Returns the names in a table of metadata that are of none of these images."""
    source = _matched(path, ids, None)
    pairs = zip(source.table.cells(source.id), source.matches, strict=True)
    return list(dict.fromkeys(name for name, (rows, _) in pairs if name and not rows))


def find_batches(columns: Sequence[Column], clusters: np.ndarray) -> list[dict[str, Any]]:
    """Returns the clusters [N] that are nearly all of one value, which other images seldom have.

    Each has its "cluster", the "column" and "value", and that value's "share" of the cluster and
    its share "elsewhere". Such a cluster may reflect how its images were taken, not what they show.
    """
    found: dict[int, Mapping[str, Any]] = {}
    order = np.argsort(clusters, kind="stable")
    numbers, starts = np.unique(clusters[order], return_index=True)
    for column in columns:
        totals = np.bincount(column.codes + 1)
        for number, codes in zip(numbers, np.split(column.codes[order], starts[1:]), strict=True):
            if len(known := codes[codes >= 0]) < _FEWEST_IN_BATCH:
                continue
            present, counts = np.unique(known, return_counts=True)
            code, inside = present[counts.argmax()], counts.max()
            others = totals[1:].sum() - len(known)
            share, elsewhere = inside / len(codes), (totals[code + 1] - inside) / max(others, 1)
            is_batch = others and share >= _LEAST_SHARE_INSIDE and elsewhere <= _MOST_SHARE_OUTSIDE
            best = found.get(number)
            if is_batch and not (best and best["share"] - best["elsewhere"] >= share - elsewhere):
                named = {"column": column.name, "value": column.values[code]}
                shares = {"share": round(float(share), 3), "elsewhere": round(float(elsewhere), 3)}
                found[number] = {"cluster": int(number), **named, **shares}
    return [dict(found[number]) for number in sorted(found)]


def _matched(path: Path, ids: np.ndarray, root: PathLike | None) -> ImageTable:
    source = ImageTable(path, ids)
    source.id = _naming_column(source)
    source.match(root)
    return source


def _naming_column(source: ImageTable) -> int:
    table = source.table
    # A column of numbers names images only if its heading says so.
    counts = [source.names.count_matches(column) for column in table.columns]
    if headed := source.headed_ids():
        best = max(headed, key=counts.__getitem__)
        if counts[best] or not any(counts):
            return best
    if not any(counts):
        raise UserError(
            f"{table.path}: no column names the images, whose ids are like "
            f"{source.names.ids[0]!r}; head one 'id' or 'file'"
        )
    return int(np.argmax(counts))


def _with_iso_dates(name: str, cells: Sequence[str]) -> Sequence[str]:
    """Rewrites the dates that a spreadsheet saves, if they can be read in only one way."""
    distinct, readings = {*cells} - UNKNOWN_MARKS - {""}, []
    for form in _DATE_FORMS:
        with suppress(ValueError):
            readings.append({x: datetime.strptime(x, form).date().isoformat() for x in distinct})
    if any(each != readings[0] for each in readings):
        logger.warning(
            "%r may have its days or its months first, so it is text; write 2026-05-04", name
        )
        return cells
    return [readings[0].get(cell, cell) for cell in cells] if readings else cells


def _as_number(cell: str) -> float:
    return float(cell.replace(",", "."))


def _natural_order(cell: str) -> list[Any]:
    """Returns a key by which the well A2 comes before A10."""
    parts = re.split(r"([0-9]{1,18})", cell.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
