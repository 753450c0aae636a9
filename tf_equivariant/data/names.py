"""Finds images by what people type for them."""

import posixpath
import re
import unicodedata
from collections import defaultdict

import numpy as np


class Names:
    """Takes any tail of an id's path, or a longer path, in any case, with or without its ending."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids
        self._exact = {name: row for row, name in enumerate(ids)}
        self._whole: dict[str, list[int]] = defaultdict(list)
        self._parts: dict[str, list[int]] = defaultdict(list)
        self._stems: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(ids):
            whole, *tails = _tails(name)
            self._whole[whole].append(row)
            self._stems[_stem(whole)].append(row)
            for tail in {*tails, *map(_stem, tails)}:
                self._parts[tail].append(row)

    def find(self, name: str) -> list[int]:
        """Returns the rows that the name could mean."""
        if name in self._exact:
            return [self._exact[name]]
        # The quote is what guards a name like a formula in our own CSV files.
        tails = _tails(name) + _tails(name.removeprefix("'"))
        if found := self._whole.get(tails[0]) or self._parts.get(tails[0]):
            return found
        for table in self._whole, self._stems:
            if found := next(filter(None, map(table.get, tails)), None):
                return found
        return []

    def outer_folder(self, name: str, row: int) -> str:
        """Returns the folder that `name` has just above the image's own path, if any."""
        parts, depth = _tails(name)[0].split("/"), len(_tails(self.ids[row]))
        return parts[-depth - 1].strip(".") if len(parts) > depth else ""


def file_and_frame(name: str) -> tuple[str, int | None]:
    """Splits an id of the form FILE#INDEX. Any other is all file."""
    found = re.fullmatch(r"(?s)(.+)#([0-9]+)", name)
    return (found[1], int(found[2])) if found else (name, None)


def _tails(name: str) -> list[str]:
    parts = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _stem(name: str) -> str:
    file, number = file_and_frame(name)
    return posixpath.splitext(file)[0] + ("" if number is None else f"#{number}")
