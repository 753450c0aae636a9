"""Reading labels and splits from a table, whose headings say which column is which.

`with_label_file` puts a table's labels in a catalog. `ImageTable` matches any table's rows to
images, and `LabelTable` reads its labels too. The labelling page follows `class_key` and
`clean_label`, so that it saves nothing that the verbs would refuse or read otherwise.
"""

import dataclasses
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import PathLike
from tf_equivariant.data.csv_files import Table, as_written, read_table, read_text
from tf_equivariant.data.dataset import SPLIT_NAMES, Catalog
from tf_equivariant.data.id_matching import IdIndex, file_and_frame, has_image_ending, is_number
from tf_equivariant.data.regions.boxes import BOX_HEADINGS, SAME_OBJECT, frames_of, overlaps

logger = logging.getLogger(__name__)

# What R, pandas, Excel and databases write for no value. Not "none", which is a usual class.
UNKNOWN_MARKS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "-1"}
# The `source` of a label that the labelling application gave to several images at once.
BULK_SOURCES = ("selection", "cluster", "accepted")
# The last heading of that application's table. R turns any other separator into a dot.
CHANGE_HEADING = r"change_([0-9a-f]{8,})"
# Patterns of headings. Label Studio writes "choice", and EcoTaxa "object_annotation_...".
_ID = r"(?=[a-z])(image|img|photo)?[ _.-]?(file)?[ _.-]?(id|name|path|url)?"
_LABEL = "labels?|class|category|choice|object_annotation_category"
_SOURCE = "source|object_annotation_status"
_SPLIT = "split|set|subset|partition"
_ROW_NUMBER = r"|unnamed: \d+|index|x|\.\.\.1|row|#|no\.?"
# These mark this package's tables of results, in which no other column stands in for the labels.
_RESULTS = ({"confidence"}, {"against"}, {"group", "keep"})
# Headings may follow titles, so they are sought in the longer of these two openings.
_OPENING_LINES = 10
_OPENING_CHARACTERS = 2_000


class ImageTable:
    """A table whose rows are matched to images, once its column `id` is set and `match` is called.

    `asked` are headings that the user named, which help to find the row of headings.
    """

    id: int

    def __init__(self, path: Path, ids: np.ndarray, asked: Iterable[str | None] = ()) -> None:
        self.names = names = IdIndex(ids)
        headings = [re.escape(str(each)) for each in asked if each and not str(each).isdecimal()]
        known = re.compile("|".join([_ID, _LABEL, *headings]), re.I)

        def is_heading(row: list[str]) -> bool:
            return any(known.fullmatch(cell.strip()) for cell in row)

        def is_data(row: list[str]) -> bool:
            if any(map(has_image_ending, row)) or (len(row) > 1 and is_number(row[0])):
                return True
            if names.is_id(row[0]) and not is_heading(row[:1]):
                return True
            # The heading "image" would also match a file called image.png.
            return not is_heading(row) and names.count_matches(row) > 0

        self.table = read_table(path, is_heading, is_data)

    def headed_ids(self) -> list[int]:
        """Returns the columns whose headings are usual for images' names."""
        return self.table.headed("id") + self.table.headed(_ID)

    def match(self, root: PathLike | None) -> None:
        """Matches the rows. `root` is the folder that the ids are relative to, if it is known."""
        table = self.table
        self.matches = self.names.match_all(table.columns[self.id], table.path.parent, root)
        if not any(rows for rows, _ in self.matches):
            example = self.names.ids[0]
            raise self._refusal(f"no row of column {self.id + 1} names an image, like {example!r}")

    def further_columns(self) -> list[int]:
        """Returns the columns that have content, and are not the names or row numbers."""
        return self._filled_columns({self.id})

    def by_image(
        self, values: list[str], verb: str = "is labelled"
    ) -> tuple[dict[int, str], dict[str, str]]:
        """Returns the non-empty values by index into `ids`; and by name, those of no image."""
        table, outer_folders = self.table, set()
        found: dict[int, str] = {}
        unmatched: dict[str, str] = {}
        rows = zip(table.lines, table.cells(self.id), self.matches, values, strict=True)
        for line, name, (images, outer_folder), value in rows:
            where = f"{table.path}, line {line}"
            if not value or not images:
                unmatched |= {name: value} if value else {}
                continue
            if len(images) > 1:
                both = " or ".join(self.names.ids[image] for image in images[:2])
                raise UserError(f"{where}: {name!r} could be {both}; give its folder too")
            outer_folders |= {outer_folder} - {""}
            if len(outer_folders) > 1:
                raise UserError(
                    f"{where}: rows name files in both {' and '.join(sorted(outer_folders))}; "
                    "keep only this folder's rows, or give the folder that holds both as --data"
                )
            for image in self.names.frames.get(images[0], images):
                if found.setdefault(image, value) != value:
                    both = f"{found[image]!r} and {value!r}"
                    raise UserError(f"{where}: {name!r} {verb} {both}; keep only one")
        return found, unmatched

    def _filled_columns(self, skipped: set[int | None]) -> list[int]:
        table = self.table
        if len(table.columns) > 2:
            # A column with no heading counts the rows only if it comes first.
            counters = [at for at in table.headed(_ROW_NUMBER) if table.headings[at] or at == 0]
            skipped = skipped | {at for at in counters if _is_key(table.cells(at))}
        others = (at for at in range(len(table.columns)) if at not in skipped)
        return [at for at in others if any(table.cells(at))]

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"{self.table.path}: {problem}")


class LabelTable(ImageTable):
    """A table of labels.

    `id_column` and `label_column` are headings, or positions from 1. `root` is the folder that the
    ids are relative to, if it is known.
    """

    def __init__(
        self,
        path: Path,
        ids: np.ndarray,
        id_column: str | None = None,
        label_column: str | None = None,
        root: PathLike | None = None,
    ) -> None:
        super().__init__(path, ids, (id_column, label_column))
        table = self.table
        self.label = _chosen(table, label_column) if label_column else _headed_labels(table)
        splits = [at for at in table.headed(_SPLIT) if at != self.label and any(self.splits(at))]
        self.split = splits[0] if splits and len(table.columns) > 2 else None
        self.id = _chosen(table, id_column) if id_column else self._id_column()
        self.match(root)
        self._match_own_rows_exactly()

    def further_columns(self) -> list[int]:
        return self._filled_columns({self.id, self.label})

    def follow_boxes(self, catalog: Catalog) -> None:
        """Matches rows to the catalog's regions by their boxes, if both have boxes.

        A region's number changes when a box before it is deleted, or a frame is segmented again.
        """
        if not catalog.regions or (boxes := boxes_in(self.table)) is None:
            return
        known, members = catalog.regions.boxes, defaultdict(list)
        for row, frame in enumerate(frames_of(catalog.ids)):
            members[as_written(frame)].append(row)
        rows_of = {frame: np.array(rows) for frame, rows in members.items()}
        for at, name in enumerate(self.table.cells(self.id)):
            rows, outer = self.matches[at]
            is_unmoved = (
                len(rows) == 1 and rows[0] < len(known) and (known[rows[0]] == boxes[at]).all()
            )
            if is_unmoved or len(rows) > 1 or not boxes[at, 2:].all():
                continue
            name = as_written(self.names.ids[rows[0]]) if rows else name
            near = rows_of.get(
                name if name in rows_of else file_and_frame(name)[0], np.zeros(0, int)
            )
            shares = overlaps(known[near], boxes[at])
            best = [int(near[shares.argmax()])] if shares.max(initial=0) >= SAME_OBJECT else []
            self.matches[at] = best, outer

    def sources(self) -> list[str]:
        """Returns how each row says that its label was given, or "" if it does not."""
        columns = self.table.headed("source")
        return self.table.cells(columns[0]) if columns else [""] * len(self.table.lines)

    def rows_in_bulk(self) -> list[int]:
        """Returns the images that the labelling application's table says were labelled in bulk."""
        if not self.table.headed(CHANGE_HEADING):
            return []
        pairs = zip(self.matches, self.sources(), strict=True)
        return [row for (rows, _), source in pairs if source in BULK_SOURCES for row in rows]

    def splits(self, column: int) -> list[str]:
        return [SPLIT_NAMES.get(cell.casefold(), "") for cell in self.table.cells(column)]

    def labels(self) -> list[str]:
        """Returns each row's label, or "" if it is unknown."""
        table = self.table
        columns = [self.label] if self.label is not None else self._unassigned(self.id)
        is_result = any(each.issubset(table.headings) for each in _RESULTS)
        if self.label is None and (is_result or not columns):
            raise table.refusal("no column is headed 'label'", "--label-column")
        if len(columns) > 1:
            return _one_hot(table, columns)
        cells = [*map(_normalised, table.cells(columns[0]))]
        # −1 beside 1 alone is the other of two classes.
        unknown = UNKNOWN_MARKS - ({"-1"} if set(cells) - UNKNOWN_MARKS - {""} == {"1"} else set())
        if marks := [cell for cell in cells if cell in unknown]:
            rows = counted(len(marks), "row")
            logger.info("%s: taking %s marked %s as unlabelled.", table.path, rows, marks[0])
        return ["" if cell in unknown else cell for cell in cells]

    def given_labels(self) -> tuple[dict[int, str], dict[str, str]]:
        """Returns the labels that are not marked as predicted, in the form of `by_image`."""
        path, given = self.table.path, self._without_predictions(self.labels())
        spellings: dict[str, str] = {}
        for line, label in zip(self.table.lines, given, strict=True):
            if label and (usual := spellings.setdefault(class_key(label), label)) != label:
                raise UserError(
                    f"{path}, line {line}: {label!r} is {usual!r} elsewhere; spell a class one way"
                )
        found, unmatched = self.by_image(given)
        if unmatched:
            rows = counted(len(unmatched), "row names", "rows name")
            logger.warning("%s: %s no image here, such as %r", path, rows, next(iter(unmatched)))
        return found, unmatched

    def _match_own_rows_exactly(self) -> None:
        """`label` keeps the labels of absent images, which must not pass to those of like names."""
        names = self.table.columns[self.id]
        for column in self.table.headed(CHANGE_HEADING):
            own = [at for at, cell in enumerate(self.table.cells(column)) if cell]
            absent = [at for at in own if not self.names.is_id(names[at])]
            # If none is an id, the table is of the same images below another folder.
            for at in absent if len(absent) < len(own) else ():
                self.matches[at] = [], ""

    def _without_predictions(self, labels: list[str]) -> list[str]:
        """Blanks a model's predictions, so that they are not fitted or scored as ground truth."""
        table, path = self.table, self.table.path
        if self.label not in table.headed("label|object_annotation_category"):
            return labels
        for column in table.headed(_SOURCE):
            predicted = [cell == "predicted" for cell in table.cells(column)]
            if any(predicted):
                count = counted(sum(predicted), "predicted label")
                advice = f"to use one, change its {table.headings[column]!r} to 'given'"
                logger.warning("%s: ignoring %s; %s", path, count, advice)
                return ["" if skip else y for y, skip in zip(labels, predicted, strict=True)]
        if table.headed("confidence") and not table.headed(_SOURCE) and any(labels):
            logger.warning("%s has a 'confidence', but all its labels are taken as given", path)
        return labels

    def _refusal(self, problem: str) -> UserError:
        return self.table.refusal(problem)

    def _unassigned(self, *taken: int) -> list[int]:
        """Returns the columns that have content, and are not labels, splits or row numbers."""
        return self._filled_columns({*taken, self.label, self.split, *self.table.headed(_LABEL)})

    def _id_column(self) -> int:
        """Returns the column of image names. A number that matches a file is never evidence."""
        table, columns = self.table, self._unassigned()
        headed = [at for at in self.headed_ids() if at in columns]
        if any(counts := [self.names.count_matches(table.columns[at]) for at in headed]):
            return headed[counts.index(max(counts))]
        # File names that match nothing are still the names, whatever numbers stand beside them.
        files = [at for at in columns if any(map(has_image_ending, table.columns[at]))]
        named = {at: self.names.count_matches(table.columns[at]) for at in files or columns}
        # A class may share its name with a file, so a column with far fewer matches is ruled out.
        best = {at for at, count in named.items() if 2 * count > max(named.values())}
        candidates = {*files} & {*headed} or best or {*files, *headed}
        if not candidates and len(columns) == (2 if self.label is None else 1):
            # Of a pair the names come first. Numbers are names only if they alone never repeat.
            keys = [at for at in columns if _is_key(table.cells(at))]
            if keys == columns[:1] or not all(map(is_number, table.columns[columns[0]])):
                candidates = {columns[0]}
        if len(candidates) != 1:
            raise table.refusal("its headings do not say which column names the images")
        return candidates.pop()


def boxes_in(table: Table) -> np.ndarray | None:
    """Returns each row's box [N, 4], with zeros for a blank one; or None if the table has none."""
    if not all(map(table.headed, BOX_HEADINGS)):
        return None
    columns = [table.cells(table.headed(heading)[0]) for heading in BOX_HEADINGS]
    for line, *cells in zip(table.lines, *columns, strict=True):
        if any(cells) and not all(map(is_number, cells)):
            raise UserError(f"{table.path}, line {line}: {', '.join(cells)} is not a box in pixels")
    numbers = [[float(cell.replace(",", ".") or 0) for cell in column] for column in columns]
    return np.array(numbers).T.round().astype(int)


def class_key(label: str) -> str:
    """Returns the same text for all spellings of a class. A table may hold only one of them."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")


def clean_label(typed: str) -> str:
    """Returns a typed label as a table gives it back, or "" if it would be read as no label."""
    label = _normalised(" ".join(typed.replace("\0", "").splitlines()).strip())
    return "" if label in UNKNOWN_MARKS else as_written(label)


def is_resaved(written: str, found: str) -> bool:
    """Returns whether a cell is unedited, though a spreadsheet makes 007 7.0, and true TRUE."""

    def form(cell: str) -> str:
        cell = re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", cell.strip())
        return cell.lower() if cell.lower() in ("true", "false") else cell

    return written == found or form(written) == form(found)


def may_have_splits(path: Path) -> bool:
    """Returns whether a table could have a split column, without matching it to any images."""
    text = read_text(path).casefold()
    first_lines = "\n".join(text.split("\n", _OPENING_LINES)[:_OPENING_LINES])
    opening = max(text[:_OPENING_CHARACTERS], first_lines, key=len)
    is_headed = re.search(rf"\b({_SPLIT})\b", opening)
    return bool(is_headed and re.search(rf"\b({'|'.join(SPLIT_NAMES)})\b", text))


def with_label_file(
    catalog: Catalog,
    path: Path,
    id_column: str | None = None,
    label_column: str | None = None,
    *,
    splits: bool = True,
    root: PathLike | None = None,
) -> Catalog:
    """Returns the catalog with the table's labels and, if `splits`, those of its split column."""
    source = LabelTable(path, catalog.ids, id_column, label_column, root)
    source.follow_boxes(catalog)
    found, _ = source.given_labels()
    catalog = catalog.with_labels([found.get(row) for row in range(len(catalog))])
    if in_bulk := source.rows_in_bulk():
        catalog = dataclasses.replace(catalog, in_bulk=np.isin(np.arange(len(catalog)), in_bulk))
    if source.split is None or not splits:
        return catalog
    found, _ = source.by_image(source.splits(source.split))
    own = ["train"] * len(catalog) if catalog.splits is None else catalog.splits
    parts = np.array([found.get(row, split) for row, split in enumerate(own)], object)
    return dataclasses.replace(catalog, splits=parts)


def _chosen(table: Table, wanted: str) -> int:
    positions = [at for at in range(len(table.columns)) if str(at + 1) == str(wanted)]
    if len(columns := table.headed(re.escape(str(wanted))) or positions) != 1:
        raise table.refusal(f"{len(columns)} columns are headed {wanted!r}")
    return columns[0]


def _headed_labels(table: Table) -> int | None:
    filled = [at for at in table.headed(_LABEL) if any(table.cells(at))]
    # An empty column of labels is still the labels, unless another such column is filled.
    columns = [at for at in table.headed("label") if at in filled] or filled
    if len(columns) > 1:
        raise table.refusal("several columns could hold the labels", "--label-column")
    return next(iter(columns or table.headed(_LABEL)), None)


def _one_hot(table: Table, columns: list[int]) -> list[str]:
    """Returns, for each row, the heading of the column that is marked."""
    marks = {"1": True, "true": True, "0": False, "false": False, "": False}
    labels = [""] * len(table.lines)
    cells = {at: [_normalised(cell).casefold() for cell in table.cells(at)] for at in columns}
    if any(not table.headings[at] or set(cells[at]) - marks.keys() for at in columns):
        raise table.refusal("it needs one column of labels, headed 'label'", "--label-column")
    for column in columns:
        for row in np.flatnonzero([marks[cell] for cell in cells[column]]):
            if labels[row]:
                raise UserError(
                    f"{table.path}, line {table.lines[row]}: both {labels[row]!r} and "
                    f"{table.headings[column]!r} are marked; an image has one class"
                )
            labels[row] = table.headings[column]
    return labels


def _is_key(cells: list[str]) -> bool:
    """Returns whether the cells are whole numbers, all different."""
    return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _normalised(cell: str) -> str:
    # pandas writes whole numbers as 1.0 once a column has a gap.
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", cell))
