"""Reads a table about images, as spreadsheets, pandas and R save one, and finds their names."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from tf_equivariant.data.names import Names
from tf_equivariant.errors import UserError

Rows = dict[int, list[str]]  # by the line that each starts on

LABEL_HEADINGS = {"label", "labels", "class", "category"}
_NAME_HEADING = re.compile(r"(?i)(image|img|file)?[ _.]?(id|name|path)?")
_COUNTER_HEADING = re.compile(r"(?i)|unnamed: \d+|index|x|\.\.\.1|row|#|no\.?")
_END = "end of the table"


@dataclasses.dataclass(frozen=True)
class Table:
    """Every row has the same number of cells."""

    above: list[list[str]]  # titles, and last the headings
    body: Rows
    names: int  # the column that names the images

    def heading(self, column: int) -> str:
        return self.above[-1][column] if self.above else ""

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.body.values()]

    @property
    def width(self) -> int:
        return len(next(iter(self.body.values())))

    def numbers_rows(self, column: int) -> bool:
        """Whether it is a column of row numbers, as pandas and R put first."""
        cells = self.cells(column)
        if self.width < 3 or not all(map(str.isdecimal, cells)):
            return False
        if self.above:
            return bool(_COUNTER_HEADING.fullmatch(self.heading(column))) and _differ(cells)
        return not column and [int(c) - int(cells[0]) for c in cells] == [*range(len(cells))]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error


def read_table(path: Path, names: Names, id_column: str | None = None) -> Table:
    """Returns the reading of the file that names most images."""
    best: tuple[int, Rows, dict[int, int]] = 0, {}, {}
    for rows in map(_squared, _readings(read_text(path), path)):
        columns = list(zip(*rows.values(), strict=True))
        # A column of numbers can match files called 1.png, 2.png; real names count more.
        scores = {
            column: sum(1 + (not cell.isdigit()) for cell in set(cells) if names.find(cell))
            for column, cells in enumerate(columns if len(columns) > 1 else [])
        }
        best = max(best, (max(scores.values(), default=0), rows, scores), key=lambda x: x[0])
    _, rows, scores = best
    _check_quotes(rows, names, path)
    rows = {line: row for line, row in rows.items() if row[0] != _END}
    tables = [_split(rows, column, names) for column, score in scores.items() if score]
    tables = [table for table in tables if not _only_counts(table)]
    tables = [table for table in tables if id_column in (None, table.heading(table.names))]
    if not tables:
        raise UserError(
            f"no row of {path} names one of the images; it needs a column of names such as "
            f"{names.ids[0]!r}, and a column of labels"
        )
    return _likeliest(tables, scores, path)


def _readings(text: str, path: Path) -> Iterator[Rows]:
    if text.lstrip().startswith("{"):
        yield _json_lines(text, path)
        return
    for delimiter in ",;\t|":
        yield _delimited(text, delimiter, path)
    # Names and labels may hold spaces too, so a line is first cut after the name's ending.
    pairs = (
        re.fullmatch(r"(.*?\.\w+) +(.*)|(.*?) +(\S+)", line.strip()) for line in text.splitlines()
    )
    yield {line: [*filter(None, pair.groups())] for line, pair in enumerate(pairs, 1) if pair}
    yield _delimited(text, " ", path)


def _delimited(text: str, delimiter: str, path: Path) -> Rows:
    # An open quote swallows the line that is added here, and so shows itself.
    reader = csv.reader(io.StringIO(f"{text}\n{_END}"), delimiter=delimiter, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for row in reader:
            rows[line], line = [cell.strip() for cell in row], reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}; is a quote not closed?") from error
    return {line: row for line, row in rows.items() if any(row) and row != _END.split()}


def _json_lines(text: str, path: Path) -> Rows:
    records: dict[int, dict[str, object]] = {}
    for line, content in enumerate(text.split("\n"), 1):
        try:
            records |= {line: dict(json.loads(content))} if content.strip() else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path}, line {line}: each line must be one JSON object") from error
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    return {0: keys} | {
        line: ["" if record.get(key) is None else str(record[key]).strip() for key in keys]
        for line, record in records.items()
    }


def _squared(rows: Rows) -> Rows:
    width, (first, *rest) = max(map(len, rows.values()), default=0), [*rows.values()] or [[]]
    # R's write.table gives the row numbers no heading at all.
    numbered = [row for row in rest if row != [_END]]
    if len(first) == width - 1 > 1 and all(len(r) == width and r[0].isdecimal() for r in numbered):
        first.insert(0, "")
    return {line: row + [""] * (width - len(row)) for line, row in rows.items()}


def _check_quotes(rows: Rows, names: Names, path: Path) -> None:
    """Refuses a cell that runs on over rows of the table. A name or a note may have line breaks."""
    for line, row in rows.items():
        for cell in (cell for cell in row if "\n" in cell and not names.find(cell)):
            later = re.split(r"[\n,;\t|]", cell.partition("\n")[2])
            if cell.endswith(_END) or any(names.find(word.strip('" ')) for word in later):
                raise UserError(f"{path}, line {line}: a quote is opened and not closed")


def _split(rows: Rows, column: int, names: Names) -> Table:
    named = [line for line, row in rows.items() if names.find(row[column])]
    # The heading "image" would match a file called image.png.
    top = rows[named[0]]
    headed = len(named) > 1 and LABEL_HEADINGS & {cell.casefold() for cell in top}
    first = named[1 if headed and not Path(top[column]).suffix else 0]
    # Rows that name no image may come first, and are no headings.
    earlier = [line for line in rows if line < first]
    headings = [line for line in earlier if any(map(_is_heading, rows[line]))]
    titles = [line for line in earlier if not re.search(r"\.\w+$|^\d+$", rows[line][column])]
    first = max(headings or titles, default=-1) + 1
    above = [row for line, row in rows.items() if line < first]
    body = {line: row for line, row in rows.items() if line >= first and row not in above}
    return Table(above, body, column)


def _is_heading(cell: str) -> bool:
    return cell.casefold() in LABEL_HEADINGS or _heads_names(cell)


def _only_counts(table: Table) -> bool:
    """Whether its "names" are labels, or row numbers that stand beside the real names."""
    if table.heading(table.names).casefold() in LABEL_HEADINGS:
        return True
    others = [column for column in range(table.width) if column != table.names]
    return table.numbers_rows(table.names) and any(
        _heads_names(table.heading(column)) or _differ(table.cells(column))
        for column in others
        if table.heading(column).casefold() not in LABEL_HEADINGS
    )


def _likeliest(tables: list[Table], scores: dict[int, int], path: Path) -> Table:
    tables.sort(key=lambda table: -scores[table.names])
    if not all(cell.isdigit() for cell in tables[0].cells(tables[0].names) if cell):
        return tables[0]
    # Among columns of bare numbers, matching more images proves nothing.
    headed = [table for table in tables if _heads_names(table.heading(table.names))]
    rivals = (
        headed or [table for table in tables if _differ(table.cells(table.names))] or tables[:1]
    )
    if len({tuple(table.cells(table.names)) for table in rivals}) > 1:
        first, second = sorted(table.names + 1 for table in rivals[:2])
        raise UserError(
            f"in {path}, both column {first} and column {second} could name the images; "
            "remove one, or write the names with their endings"
        )
    return rivals[0]


def _heads_names(heading: str) -> bool:
    return bool(heading and _NAME_HEADING.fullmatch(heading))


def _differ(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells)
