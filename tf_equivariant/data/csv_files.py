"""Reading and writing tables about images.

`read_table` parses delimited text or JSON Lines as spreadsheets, pandas, R and annotation tools
save them. `write_csv` writes what a spreadsheet shows as it is, and `read_table` reads back.
"""

import csv
import dataclasses
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import staged

Rows = dict[int, list[str]]  # Each row's cells, by the line that the row starts on.
RowTest = Callable[[list[str]], bool]

# The delimiter is chosen from this many lines, so that rows outnumber any titles.
_SAMPLED_LINES = 100


@dataclasses.dataclass(frozen=True)
class Table:
    """The cells of a file below its headings."""

    path: Path
    lines: list[int]  # The line that each row starts on.
    headings: list[str]  # A column that has no heading has "".
    columns: list[list[str]]  # Spaces around a cell are kept, since an id may have them.

    def headed(self, pattern: str) -> list[int]:
        """Returns the columns whose whole heading matches the pattern, in any case."""
        return [at for at, name in enumerate(self.headings) if re.fullmatch(pattern, name, re.I)]

    def cells(self, column: int) -> list[str]:
        return [cell.strip() for cell in self.columns[column]]

    def refusal(self, problem: str, flags: str = "--id-column and --label-column") -> UserError:
        """Returns an error that lists the headings, and the flags that choose among them."""
        listed = ", ".join(repr(name or at) for at, name in enumerate(self.headings, 1))
        return UserError(f"{self.path}: {problem}; choose with {flags} among {listed:.600}")


def read_table(path: Path, is_heading: RowTest, is_data: RowTest) -> Table:
    """Reads JSON Lines, or delimited text whose headings `is_heading` and `is_data` locate."""
    text = read_text(path)
    if text.lstrip().startswith("{"):
        headings, rows = _json_lines(text, path)
    else:
        headings, rows = _delimited(text, path, is_heading, is_data)
    # Joined files repeat their headings, and EcoTaxa gives the columns' types in a second row.
    rows = {n: row for n, row in rows.items() if row != headings and {*row} - {"[t]", "[f]"}}
    if not rows:
        raise UserError(f"{path} has no rows; it needs a column of image names and one of labels")
    padded = itertools.zip_longest(headings, *rows.values(), fillvalue="")
    named = [(name.strip(), [*map(unescaped, cells)]) for name, *cells in padded]
    return Table(path, list(rows), [name for name, _ in named], [cells for _, cells in named])


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error


def write_csv(
    path: Path,
    columns: Mapping[str, Sequence[Any] | np.ndarray],
    wide: tuple[Sequence[str], Iterable[Iterable[Any]]] | None = None,
) -> None:
    """Writes values by heading, atomically; and then `wide`: more headings, and rows of numbers."""
    # Without a byte-order mark Excel garbles other scripts; ASCII needs none.
    headings, rest = wide or ((), itertools.repeat(()))
    texts = itertools.chain(columns, headings, *columns.values())
    encoding = "utf-8" if all(str(cell).isascii() for cell in texts) else "utf-8-sig"
    with (
        staged(path) as partial,
        partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escaped, [*columns, *headings]))
        for row, more in zip(zip(*columns.values(), strict=True), rest, strict=False):
            writer.writerow([*map(_escaped, row), *more])


def csv_line(cells: Iterable[Any]) -> bytes:
    """Returns one row as `write_csv` writes it."""
    csv.writer(line := io.StringIO()).writerow(map(_escaped, cells))
    return line.getvalue().encode(errors="backslashreplace")


def as_written(name: str) -> str:
    """Returns an id as a CSV file holds it, with escapes for any bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def unescaped(cell: str) -> str:
    """Removes the apostrophe that `write_csv` puts before text that looks like a formula."""
    return re.sub(r"^'(?=\s*[=+\-@'])", "", cell)


def _escaped(cell: Any) -> Any:
    """Prevents CSV injection, with an apostrophe before text that would run as a formula."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@", "'"))
    return f"'{cell}" if risky else cell


def _json_lines(text: str, path: Path) -> tuple[list[str], Rows]:
    records: dict[int, dict[str, object]] = {}
    for line, content in enumerate(text.split("\n"), 1):
        try:
            records |= {line: dict(json.loads(content))} if content.strip() else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path}, line {line}: each line must be one JSON object") from error
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    return keys, {
        line: ["" if record.get(key) is None else str(record[key]) for key in keys]
        for line, record in records.items()
    }


def _delimited(
    text: str, path: Path, is_heading: RowTest, is_data: RowTest
) -> tuple[list[str], Rows]:
    def support(delimiter: str) -> tuple[float, int]:
        """Counts the lines that split into headings or data, and those that split at all."""
        rows = [line.replace('"', "").split(delimiter) for line in sample if delimiter in line]
        known = sum(is_heading(row) or is_data(row) for row in rows)
        # Spaces also occur in the titles and cells of other tables, so they count for less.
        return (known / 2, 0) if delimiter == " " else (known, len(rows))

    sample = text.split("\n", _SAMPLED_LINES)[:_SAMPLED_LINES]
    delimiter = max("\t;|, ", key=support)
    # An id may begin with a space, so spaces are skipped only where they evidently pad the cells.
    padded = delimiter == " " or f'{delimiter} "' in re.sub(r'"[^"]*"', '""', text)
    rows = _rows(text, delimiter, padded, path, is_data)

    # The headings are the last above the data. Titles come before them, and unknown names after.
    first = next((line for line, row in rows.items() if row[1:] and is_data(row)), math.inf)
    above = [line for line, row in rows.items() if line < first and len(row) > 1]
    known = [line for line in above if is_heading(rows[line])]
    top = (min if first == math.inf else max)(known or above, default=0)
    headings, rows = rows.get(top, []), {line: row for line, row in rows.items() if line > top}
    if headings and all(len(r) == len(headings) + 1 and r[0].isdecimal() for r in rows.values()):
        return ["", *headings], rows  # R's write.table leaves out the row numbers' heading.
    if delimiter == " " and len(headings) <= 2 and '"' not in text:
        # Unquoted names and labels may hold spaces, so cut after the ending or at the last space.
        for line, row in rows.items():
            pair = re.fullmatch(r"(.*?\.\w+) (.*)|(.*) (.*)", " ".join(row))
            rows[line] = [*filter(None, pair.groups())] if pair else row
    return headings, rows


def _rows(text: str, delimiter: str, padded: bool, path: Path, is_data: RowTest) -> Rows:
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=delimiter, skipinitialspace=padded)
    lines, rows, line = text.split("\n"), {}, 1
    try:
        for row in reader:
            # A quote left open swallows whole rows, or the empty line that was added above.
            spanned = [each.split(delimiter) for each in lines[line - 1 : reader.line_num]]
            whole = [cells for cells in spanned if len(cells) == len(row)]
            if row and (reader.line_num > len(lines) or (whole[1:] and all(map(is_data, whole)))):
                raise csv.Error("a quote is opened and not closed")
            while row and not row[-1].strip():
                row.pop()
            rows[line], line = row, reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}; check its quotes") from error
    return {line: row for line, row in rows.items() if row}
