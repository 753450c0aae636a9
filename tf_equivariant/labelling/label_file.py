"""`labels.csv`: the labels of a `History` as a table, and the reading of edits made to it.

A spreadsheet saves the whole table as it was when it was opened, however many labels were given in
the meantime. The last heading therefore names the change that the table was written after, and
`read_edits` makes a three-way merge against that version.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.data.csv_files import csv_line, read_text
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.label_tables import BULK_SOURCES, CHANGE_HEADING, LabelTable, is_resaved
from tf_equivariant.labelling.history import LABEL, NO_ENTRY, Edit, History, grouped

# The sources of labels that were given to one image, and of those that came from a table.
SINGLE, CHECKED, FROM_FILE = "single", "checked", "file"
SOURCES = (SINGLE, CHECKED, FROM_FILE, *BULK_SOURCES)
# The field of a column that the user added is this, and then its heading.
_COLUMN = "column "
_CHANGE_HEADING = re.compile(CHANGE_HEADING)


class LabelFile:
    """The bytes of the table. Each row's are kept, so that one more label costs only a join."""

    def __init__(self, history: History, images: Catalog) -> None:
        self._history, self._regions = history, images.region_columns()
        self._row_of = {name: row for row, name in enumerate(images.ids) if self._regions}
        self._start()

    def _start(self) -> None:
        self._log, self._seen, self.version = self._history.changes, 0, self._history.key
        self._lines: dict[str, bytes] = {}
        self._columns: list[str] = []

    def update(self) -> None:
        """Follows the history. `version` becomes the key of its last change to the table."""
        history = self._history
        if self._log is not history.changes:
            self._start()
        names: dict[str, None] = {}
        for change in history.changes[self._seen :]:
            for edit in change.edits:
                if edit.field == LABEL or edit.field.startswith(_COLUMN):
                    names.update(dict.fromkeys(edit.ids))
                    self.version = change.key
        self._seen = len(history.changes)
        columns = [field for field in _column_fields(history) if _has_values(history, field)]
        if columns != self._columns:
            self._columns, names = columns, dict.fromkeys([*self._lines, *names])
        for name in names:
            label, source, number, _ = history.entry(LABEL, name)
            others = [history.entry(field, name).value for field in columns]
            if label or any(others):
                ends = (source, number) if label else ("", "")
                row = self._row_of.get(name)
                box = ["" if row is None else column[row] for column in self._regions.values()]
                self._lines[name] = csv_line([name, label, ends[0], *box, *others, ends[1]])
            else:
                self._lines[name] = b""  # Its place is kept, so every process has one order.

    def content(self) -> bytes:
        own = [field.removeprefix(_COLUMN) for field in self._columns]
        heading = csv_line(
            ["id", "label", "source", *self._regions, *own, f"change_{self.version}"]
        )
        text = heading + b"".join(self._lines.values())
        return text if text.isascii() else b"\xef\xbb\xbf" + text


class FileEdits(NamedTuple):
    edits: list[Edit]
    base: str  # the version that was edited, or "" if the table does not descend from one
    is_plain: bool  # whether the table can be rewritten without losing any of its form
    remarks: list[str]  # sentences about rows that were not applied as they stand


def read_edits(
    path: Path, history: History, images: Catalog, root: str | None, is_own: bool = True
) -> FileEdits:
    """Reads a table by the verbs' rules, and returns how it differs from what the history knows.

    The set's `images` lie below the folder `root`. Unless the table `is_own`, that is, the
    folder's `labels.csv`, it only adds labels and corrects them.
    """
    ids = images.ids
    first_line, _, body = read_text(path).partition("\n")
    found = _CHANGE_HEADING.search(first_line) if is_own else None
    base = found[1] if found and found[1] in history.numbers else ""
    cells: dict[str, dict[str, str]] = {LABEL: {}}
    sources: dict[str, str] = {}
    is_plain, remarks = True, []
    is_empty = not body.strip(" \n,;\t") and re.match(r'\s*$|"?id\b', first_line)
    if not (is_own and is_empty):
        # Labels of absent images are matched too, or they might be taken for a present image's.
        absent = np.array(sorted(history.fields[LABEL].keys() - set(ids)), object)
        table = LabelTable(path, np.concatenate([ids, absent]), root=root)
        table.follow_boxes(images)
        present, others = table.given_labels()
        # A region that is gone must not leave its label to the one that now has its number.
        cells[LABEL] = _by_id(table, (present, {x: others[x] for x in others.keys() - set(ids)}))
        sources = _by_id(table, table.by_image(table.sources()))
        if is_own:
            cells |= {
                _COLUMN + heading: column for heading, column in _other_columns(table, images)
            }
        is_plain = bool(base) or table.table.headings == ["id", "label"]
        remarks += _remarks(cells[LABEL], sources, ids)

    labels = dict(_differences(history, LABEL, cells[LABEL], base))
    stale = {name for name in labels if not base and _is_stale(history, name, labels[name], is_own)}
    if stale:
        remarks.append(f"Its labels that have since been changed here are skipped: {len(stale):,}.")
        labels = {name: label for name, label in labels.items() if name not in stale}
    renamed = _renamed_classes(history, labels)

    def changed() -> Iterator[tuple[str, str, str, str]]:
        for name, label in labels.items():
            # A label that is new here keeps the source that another folder's table gives it.
            entry, source = history.entry(LABEL, name), "" if base else sources.get(name)
            source = entry.source if entry.value in renamed else source
            yield LABEL, label, source if source in SOURCES else FROM_FILE, name
        for field in [*dict.fromkeys([*cells, *_column_fields(history)])][1:]:
            for name, value in _differences(history, field, cells.get(field, {}), base):
                yield field, value, "", name

    if is_own and not base and (kept := len(history.values(LABEL).keys() - cells[LABEL].keys())):
        remarks.append(f"Labels that it lacks are kept: {kept:,}.")
    return FileEdits(grouped(changed()), base, is_plain, remarks)


def _differences(
    history: History, field: str, cells: Mapping[str, str], base: str
) -> Iterator[tuple[str, str]]:
    """Yields the id and new value of each cell that was edited since the version `base`."""
    number = history.numbers[base] if base else 0
    for name, value in cells.items():
        entry = history.entry(field, name)
        if is_resaved(entry.value, value):
            continue
        later = [each for each in entry.lineage() if each.change > number] if base else []
        # A spreadsheet that stays open saves the same version again, with its earlier edits.
        merged = [each for each in later if history.changes[each.change - 1].base == base]
        if later and not (merged and merged[0] is entry):
            last_saved = merged[0] if merged else later[-1].previous
            if last_saved and is_resaved(last_saved.value, value):
                continue
        yield name, value
    if base:
        for name, entry in history.fields[field].items():
            if not entry.value or name in cells:
                continue
            # The table had the row, and nothing else has set it since.
            seen = next((x for x in entry.lineage() if x.change <= number), NO_ENTRY)
            if seen is entry or (seen.value and history.changes[entry.change - 1].base == base):
                yield name, ""


def _is_stale(history: History, name: str, label: str, is_own: bool) -> bool:
    """Returns whether a table with no base repeats a label that the page has since replaced.

    A table that is loaded may be a report's, with every label that the folder once had. Writing
    over `labels.csv` is more deliberate, so there only what a file said before is stale.
    """
    latest = history.entry(LABEL, name)
    earlier = (x for x in latest.lineage() if x.source == FROM_FILE or not is_own)
    return latest.source != FROM_FILE and any(x.value == label for x in earlier)


def _renamed_classes(history: History, labels: Mapping[str, str]) -> set[str]:
    """Returns the classes that get one new label throughout, which says nothing of their images."""
    moves = Counter((history.entry(LABEL, name).value, label) for name, label in labels.items())
    return {old for (old, new), n in moves.items() if old and new and 1 < n == history.counts[old]}


def _by_id(table: LabelTable, values: tuple[dict[int, str], dict[str, str]]) -> dict[str, str]:
    matched, unmatched = values
    return {table.names.ids[row]: value for row, value in matched.items()} | unmatched


def _other_columns(table: LabelTable, images: Catalog) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the heading and the cells by id of each column that the user added."""
    if table.label is None:  # The other columns are then the labels themselves.
        return
    ours = ["source", *images.take(np.arange(0)).region_columns()]
    for column in table.further_columns():
        heading = table.table.headings[column] or f"column {column + 1}"
        if not _CHANGE_HEADING.fullmatch(heading) and heading.lower() not in ours:
            yield heading, _by_id(table, table.by_image(table.table.cells(column)))


def _remarks(labels: Mapping[str, str], sources: Mapping[str, str], ids: np.ndarray) -> list[str]:
    remarks = []
    if predicted := sum(source == "predicted" for source in sources.values()):
        remarks.append(f"Rows whose source is “predicted” are skipped: {predicted:,}.")
    if absent := labels.keys() - set(ids):
        remarks.append(f"Labels of absent images are kept: {len(absent):,}, such as {min(absent)}.")
    return remarks


def _column_fields(history: History) -> list[str]:
    return [field for field in history.fields if field.startswith(_COLUMN)]


def _has_values(history: History, field: str) -> bool:
    return any(entry.value for entry in history.fields[field].values())
