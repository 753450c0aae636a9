"""Matching the names that people and annotation tools write to the ids of images.

`IdIndex` does the matching. An id is a path below the data's folder, or `FILE#INDEX` for a frame.
"""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from urllib.parse import unquote

from tf_equivariant.core.paths import PathLike, real

# The rows that a name could mean, and the name's folder just above the id's own path, if any.
Match = tuple[list[int], str]

_IMAGE_ENDING = re.compile(
    r"(?i)\.(png|jpe?g|jp2|tiff?|bmp|gif|webp|avif|heic|p[bgp]m|dcm|fits|mrcs?|npy|mp4)([#?].*)?$"
)
# Label Studio stores an uploaded file as upload/PROJECT/XXXXXXXX-NAME.
_UPLOAD = re.compile(r"(?:^|/)upload/\d+/[0-9a-f]{8}-([^/]+)$")


class IdIndex:
    """Finds an id by any suffix of its path, or a longer path, ignoring case and file ending."""

    def __init__(self, ids: Collection[str]) -> None:
        stacks = defaultdict(list)
        for row, (file, frame) in enumerate(map(file_and_frame, ids)):
            # A region of a stack's frame belongs to both.
            while frame is not None:
                stacks[file].append(row)
                file, frame = file_and_frame(file)
        # A stack's own name gets a further row, which stands for the rows of all its frames.
        self.ids, self.frames = [*ids, *stacks], dict(enumerate(stacks.values(), len(ids)))
        # `write_csv` spells the bytes of a name that is not UTF-8 as backslash escapes.
        self._exact = {
            name.encode(errors="backslashreplace").decode(): row
            for row, name in enumerate(self.ids)
        }
        self._whole: dict[str, list[int]] = defaultdict(list)  # By the whole path.
        self._parts: dict[str, list[int]] = defaultdict(list)  # By a suffix, or its stem.
        self._stems: dict[str, list[int]] = defaultdict(list)  # By the path less its ending.
        self._uploads: dict[str, list[int]] = defaultdict(list)  # By Label Studio's name.
        for row, name in enumerate(self.ids):
            whole, *tails = _tails(name)
            self._whole[whole].append(row)
            self._stems[_stem(whole)].append(row)
            self._uploads[_as_uploaded(whole)].append(row)
            for tail in {*tails, *map(_stem, tails)}:
                self._parts[tail].append(row)

    def is_id(self, name: str) -> bool:
        return name in self._exact

    def match(self, name: str) -> Match:
        if name in self._exact:
            return [self._exact[name]], ""
        # pandas writes whole numbers as 1.0 once a column has a gap.
        whole_number = re.sub(r"^(\d+)\.0+$", r"\1", name)
        for tails in map(_tails, dict.fromkeys([path_in_url(name), name, whole_number])):
            if found := self._whole.get(tails[0]) or self._parts.get(tails[0]):
                return found, ""
            for index in self._whole, self._stems:
                for depth, tail in enumerate(tails):
                    if tail in index:
                        return index[tail], tails[depth - 1].split("/")[0].strip(".") * (depth > 0)
        upload = _UPLOAD.search(unquote(name).strip())
        return (self._uploads.get(_as_uploaded(upload[1]), []) if upload else []), ""

    def count_matches(self, cells: Iterable[str]) -> float:
        """Counts the names that match, but no bare numbers. One that fits two images is a half."""
        matches = (self.match(cell) for cell in set(cells) if not is_number(cell))
        return sum(1 / len(rows) for rows, _ in matches if rows)

    def match_all(self, cells: list[str], folder: Path, root: PathLike | None) -> list[Match]:
        """Matches all names as written, or all relative to their table's `folder` if more fit so.

        A tie goes to the second reading only if the folder lies in `root`, where the ids start.
        """
        as_written, folder = [*map(self.match, cells)], real(folder)
        top = None if root is None else real(root)
        inside = top in folder.parents
        if top == folder or (not inside and all(len(rows) == 1 for rows, _ in as_written)):
            return as_written
        start = (folder.relative_to(top) if top and inside else folder).as_posix()
        paths = (posixpath.join(start, cell.strip().replace("\\", "/")) for cell in cells)
        relative = [self.match(posixpath.normpath(path)) for path in paths]
        # A file beside the table is the one that is meant, even if it is not among these images.
        absent = {cell for cell, (rows, _) in zip(cells, relative, strict=True) if not rows}
        beside = sum(map(os.path.isfile, map(folder.joinpath, absent))) if inside else 0
        fitting, to_beat = _count_images(relative) + beside, _count_images(as_written)
        return relative if fitting > to_beat or (inside and fitting == to_beat > 0) else as_written


def file_and_frame(name: str) -> tuple[str, int | None]:
    """Splits an id of the form FILE#INDEX. For any other, the index is None."""
    found = re.fullmatch(r"(?s)(.+)#([0-9]+)", name)
    return (found[1], int(found[2])) if found else (name, None)


def locate_image(path: Path) -> tuple[Path, int | None]:
    """Returns the file and frame that FILE#INDEX names, unless a file has that very name."""
    if path.exists():
        return path, None
    file, number = file_and_frame(str(path))
    return Path(file), number


def has_image_ending(cell: str) -> bool:
    return bool(_IMAGE_ENDING.search(cell.strip()))


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell.strip()))


def _count_images(matches: list[Match]) -> int:
    return len({rows[0] for rows, _ in matches if len(rows) == 1})


def path_in_url(name: str) -> str:
    """Decodes percent escapes, and drops a URL's query and Label Studio's local-files prefix."""
    name = name.rpartition("/data/local-files/?d=")[2]
    return unquote(name.partition("?")[0] if "://" in name else name)


def _as_uploaded(name: str) -> str:
    """Returns the file's name as Label Studio stores it, with no spaces or punctuation."""
    return re.sub(r"[^-\w.]", "", _tails(name)[-1].replace(" ", "_"))


def _tails(name: str) -> list[str]:
    """Returns "a/b/c", "b/c" and "c" for "A/B/C"."""
    folded = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    parts = [part.strip() for part in folded.split("/")]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _stem(name: str) -> str:
    file, number = file_and_frame(name)
    return posixpath.splitext(file)[0] + ("" if number is None else f"#{number}")
