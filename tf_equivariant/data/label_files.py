"""Labels and splits, from a table of file name and label."""

import dataclasses
import logging
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.labels import SPLIT_NAMES, Label, encode_labels
from tf_equivariant.data.names import Names, file_and_frame
from tf_equivariant.data.tables import LABEL_HEADINGS, Table, read_table, read_text
from tf_equivariant.errors import UserError

logger = logging.getLogger(__name__)

_SPLIT_HEADINGS = ("split", "set", "subset", "partition")
# What R, pandas, Excel and databases write for no value. Not "none", which is a usual class.
UNKNOWN_MARKS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "-1"}


def may_have_splits(path: Path) -> bool:
    words = set(re.findall(r"\w+", read_text(path)[:2_000].casefold()))
    return not words.isdisjoint(_SPLIT_HEADINGS) and not words.isdisjoint(SPLIT_NAMES)


def with_label_file(
    catalog: Catalog,
    path: Path,
    id_column: str | None = None,
    label_column: str | None = None,
    *,
    splits: bool = True,
) -> Catalog:
    """Returns the catalog with the file's labels in place of its own, and any `splits` too."""
    stacks = defaultdict(list)
    for row, (file, number) in enumerate(map(file_and_frame, catalog.ids)):
        if number is not None:
            stacks[file].append(row)
    # A stack's own name stands for all its frames.
    names = Names(np.array([*catalog.ids, *stacks], object))
    members = dict(enumerate(stacks.values(), len(catalog)))
    table = read_table(path, names, id_column)
    split_column = _split_column(table)
    given = _labels(table, split_column, path, label_column)
    named = _images(table, names, given, path)
    found = [(line, row) for line, name in named.items() for row in members.get(name, [name])]

    values: list[Label] = [None] * len(catalog)
    spellings: dict[str, str] = {}
    for line, row in found:
        if not (label := given[line]):
            continue
        if values[row] not in (None, label):
            name = table.body[line][table.names]
            raise UserError(
                f"{path}, line {line}: {name!r} is labelled {values[row]!r} and {label!r}"
            )
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")
        if (usual := spellings.setdefault(plain, label)) != label:
            raise UserError(
                f"{path}, line {line}: {label!r} is {usual!r} elsewhere; spell a class one way"
            )
        values[row] = label
    labels, class_names = encode_labels(values)
    catalog = dataclasses.replace(catalog, labels=labels, class_names=class_names)
    if split_column is None or not splits:
        return catalog

    parts = np.full(len(catalog), "train", object) if catalog.splits is None else catalog.splits
    parts = parts.copy()
    for line, row in found:
        parts[row] = SPLIT_NAMES.get(table.body[line][split_column].casefold(), parts[row])
    return dataclasses.replace(catalog, splits=parts)


def _images(table: Table, names: Names, labels: dict[int, str], path: Path) -> dict[int, int]:
    """Returns the image that each line names."""
    found, outers, strangers = {}, set(), []
    for line, cells in table.body.items():
        name = cells[table.names]
        if len(rows := names.find(name)) > 1 and labels[line]:
            both = " or ".join(names.ids[rows[:2]])
            raise UserError(f"{path}, line {line}: {name!r} could be {both}; give its folder too")
        if len(rows) != 1:
            strangers += [name] if labels[line] else []
            continue
        found[line] = rows[0]
        outers |= {names.outer_folder(name, rows[0])} - {""} if labels[line] else set()
        if len(outers) > 1:
            raise UserError(
                f"{path}, line {line}: rows name files in both {' and '.join(sorted(outers))}; "
                "keep only this folder's rows, or give the folder that holds both as --data"
            )
    if strangers:
        count, example = len(strangers), strangers[0]
        logger.warning("%s: %d rows name no image here, such as %r", path, count, example)
    return found


def _split_column(table: Table) -> int | None:
    for column in range(table.width if table.width > 2 else 0):
        cells = {cell.casefold() for cell in table.cells(column)} - {""}
        if table.heading(column).casefold() in _SPLIT_HEADINGS and cells & SPLIT_NAMES.keys():
            return column
    return None


def _labels(
    table: Table, split_column: int | None, path: Path, heading: str | None
) -> dict[int, str]:
    """Returns each line's label, or "" if it is unknown."""
    columns = [
        column
        for column in range(table.width)
        if column not in (table.names, split_column) and any(table.cells(column))
    ]
    headed = [c for c in columns if any(row[c].casefold() in LABEL_HEADINGS for row in table.above)]
    if heading and not (headed := [c for c in columns if table.heading(c) == heading]):
        raise UserError(f"{path} has no labels in a column headed {heading!r}")
    columns = headed or [c for c in columns if not table.numbers_rows(c)] or columns
    if len(columns) != 1:
        return _one_hot(table, columns, path)
    cells = [_plain(cell) for cell in table.cells(columns[0])]
    # −1 beside 1 alone is the other of two classes.
    unknown = UNKNOWN_MARKS - ({"-1"} if set(cells) - UNKNOWN_MARKS - {""} == {"1"} else set())
    if marks := [cell for cell in cells if cell in unknown]:
        logger.info("%s: %d rows marked %s are taken as unlabelled.", path, len(marks), marks[0])
    for line, cell in zip(table.body, cells, strict=True):
        if "\n" in cell:
            raise UserError(f"{path}, line {line}: a quote is opened and not closed")
    return {line: "" if c in unknown else c for line, c in zip(table.body, cells, strict=True)}


def _one_hot(table: Table, columns: list[int], path: Path) -> dict[int, str]:
    marks = {"1": True, "true": True, "0": False, "false": False, "": False}
    rows = {line: [_plain(row[c]).casefold() for c in columns] for line, row in table.body.items()}
    used = {cell for cells in rows.values() for cell in cells}
    if not columns or not all(map(table.heading, columns)) or used - marks.keys():
        raise UserError(f"{path} needs one column of labels; if it has more, head that one 'label'")
    labels = {}
    for line, cells in rows.items():
        marked = [table.heading(c) for c, cell in zip(columns, cells, strict=True) if marks[cell]]
        if len(marked) > 1:
            raise UserError(
                f"{path}, line {line}: both {marked[0]!r} and {marked[1]!r} are marked; "
                "an image has one class"
            )
        labels[line] = "".join(marked)
    return labels


def _plain(cell: str) -> str:
    # Our own tables put a quote before what a spreadsheet would run.
    cell = re.sub(r"^'(?=[=+\-@'])", "", cell)
    # pandas writes whole numbers as 1.0 once a column has a gap.
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", cell))
