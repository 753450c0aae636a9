"""Labels, from arrays and from the CSV files that spreadsheets save."""

import csv
import dataclasses
import io
import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tf_equivariant.data.dataset import UNLABELLED, Catalog
from tf_equivariant.errors import UserError

logger = logging.getLogger(__name__)

Label = int | str | None
_LABEL_HEADINGS = {"label", "labels", "class", "category"}


def label_column(array: np.ndarray, count: int) -> list[Label]:
    """Reads `count` labels from a vector, a column or one-hot rows. NaN, "" and -1 are unknown."""
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        array = array.argmax(1) if (array.sum(1) == 1).all() else array
    if array.size != count or count not in array.shape:
        raise UserError(
            f"{count} rows need one label each, not labels of shape {list(array.shape)}"
        )
    array = array.ravel()
    if array.dtype.kind in "SU":
        names = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
        return [name.strip() or None for name in names.tolist()]
    numbers = np.nan_to_num(array.astype(float), nan=UNLABELLED)
    if (numbers != numbers.round()).any() or (numbers < UNLABELLED).any():
        raise UserError("labels must be names or whole numbers from 0, with -1 for unknown")
    return [None if number == UNLABELLED else int(number) for number in numbers]


def encode_labels(values: Sequence[Label]) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Returns a `Catalog`'s labels and class names. Numbers stay as they are."""
    known = set(values) - {None}
    if not known:
        return None, ()
    if all(isinstance(value, int) for value in known):
        return np.array([UNLABELLED if value is None else value for value in values], np.int64), ()
    names = tuple(sorted(set(map(str, known))))
    index = {name: number for number, name in enumerate(names)}
    numbers = [UNLABELLED if value is None else index[str(value)] for value in values]
    return np.array(numbers, np.int64), names


def with_csv_labels(catalog: Catalog, path: Path) -> Catalog:
    """Returns the catalog with the labels of a CSV of file name and label, in place of its own."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error
    names = _Names(catalog.ids)
    rows, name_column = _table(text, names, path)
    named = [line for line, row in rows.items() if names.find(row[name_column])]
    # The heading "image" would match a file called image.png.
    headed = len(named) > 1 and _LABEL_HEADINGS & {cell.casefold() for cell in rows[named[0]]}
    first = named[1 if headed and not Path(rows[named[0]][name_column]).suffix else 0]
    above = [row for line, row in rows.items() if line < first]
    body = {line: row for line, row in rows.items() if line >= first}
    column = _label_column(above, list(body.values()), name_column, path)

    values: list[Label] = [None] * len(catalog)
    spellings: dict[str, str] = {}
    outers: set[str] = set()
    strangers = [row[name_column] for row in above if row[column] and Path(row[name_column]).suffix]
    for line, row in body.items():
        name, label, where = row[name_column], row[column], f"{path}, line {line}"
        label = unicodedata.normalize("NFC", label)
        found = names.find(name)
        if not label or any(row == heading for heading in above):
            continue
        if not found:
            strangers.append(name)
            continue
        if len(found) > 1:
            both = " or ".join(catalog.ids[found[:2]])
            raise UserError(f"{where}: {name!r} could be {both}; give its folder too")
        if outer := names.outer_folder(name, catalog.ids[found[0]]):
            outers.add(outer)
        if len(outers) > 1:
            raise UserError(
                f"{where}: rows name files in both {' and '.join(sorted(outers))}; keep only "
                "this folder's rows, or give the folder that holds both as --data"
            )
        if values[found[0]] not in (None, label):
            raise UserError(f"{where}: {name!r} is labelled {values[found[0]]!r} and {label!r}")
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")
        if (usual := spellings.setdefault(plain, label)) != label:
            raise UserError(f"{where}: {label!r} is {usual!r} elsewhere; spell a class one way")
        values[found[0]] = label
    if strangers:
        count, example = len(strangers), strangers[0]
        logger.warning("%s: %d rows name no image here, such as %r", path, count, example)
    labels, class_names = encode_labels(values)
    return dataclasses.replace(catalog, labels=labels, class_names=class_names)


class _Names:
    """Finds images by what people type: any tail of the path, or a longer path, in any case."""

    def __init__(self, ids: np.ndarray) -> None:
        self.exact = {name: row for row, name in enumerate(ids)}
        self.whole: dict[str, list[int]] = defaultdict(list)
        self.tails: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(ids):
            whole, *tails = self._tails(name)
            self.whole[whole].append(row)
            for tail in {*tails, Path(whole).stem}:
                self.tails[tail].append(row)

    def find(self, name: str) -> list[int]:
        if name in self.exact:
            return [self.exact[name]]
        # The quote is what guards a name like a formula in our own CSV files.
        tails = self._tails(name) + self._tails(name.removeprefix("'"))
        for tail in tails:
            if found := self.whole.get(tail) or (tail == tails[0] and self.tails.get(tail)):
                return found
        return []

    def outer_folder(self, name: str, image: str) -> str:
        """Returns the folder that `name` has just above the image's own path, if any."""
        parts, depth = self._tails(name)[0].split("/"), len(self._tails(image))
        return parts[-depth - 1].strip(".") if len(parts) > depth else ""

    @staticmethod
    def _tails(name: str) -> list[str]:
        parts = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]


def _table(text: str, names: _Names, path: Path) -> tuple[dict[int, list[str]], int]:
    """Returns the rows by line, and the column of names: the reading that names most images."""
    best: tuple[int, dict[int, list[str]], int] = 0, {}, 0
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}") from error
        width = max((len(row) for _, row in lines), default=0)
        rows = {line: row + [""] * (width - len(row)) for line, row in lines if any(row)}
        for column in range(width if width > 1 else 0):
            cells = {row[column] for row in rows.values()}
            # A column of row numbers can match files called 1.png, 2.png; real names count more.
            score = sum(1 + (not cell.isdigit()) for cell in cells if names.find(cell))
            best = max(best, (score, rows, column), key=lambda reading: reading[0])
    if not best[0]:
        raise UserError(
            f"no row of {path} names one of the images; it needs a column of names such as "
            f"{next(iter(names.exact))!r}, and a column of labels"
        )
    return best[1:]


def _label_column(above: list[list[str]], body: list[list[str]], taken: int, path: Path) -> int:
    filled = Counter(c for row in body for c, cell in enumerate(row) if cell and c != taken)
    headed = {c for row in above for c in filled if row[c].casefold() in _LABEL_HEADINGS}
    if len(headed or filled) != 1:
        raise UserError(f"{path} needs one column of labels; if it has more, head that one 'label'")
    return next(iter(headed or filled))
