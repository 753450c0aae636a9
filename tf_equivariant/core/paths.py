"""Checking the paths that users give, and protecting the files that hold a person's work.

Every output passes a `Guard` before the work begins, and `storage.staged` then records it through
`prepare_replacement`. The record is a hidden file of the outputs' names and SHA-256 digests, which
travels with its folder when that is copied or moved. A picture names its software in its own
header instead, so that a folder of pictures holds nothing else. `origin_of` reads both.
"""

import csv
import enum
import functools
import hashlib
import itertools
import logging
import os
import re
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

SOFTWARE = "tf-equivariant"
RECORD = ".tf-equivariant-outputs"
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")

_DELIMITERS = ",;\t|"
# A larger table is assumed to hold labels, which spares reading all of it into memory.
_MOST_READ_BYTES = 2**24
# Tables that are not text, and so are not looked into.
_BINARY_TABLES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")
# The ending of a file's name, as in "a.png".
_FILE_ENDING = r"\w\.[A-Za-z]\w{1,4}"
# What programs call the labels in an array file.
_LABEL_ARRAY = re.compile(r"(?i)label|class|target|^y")

# The outputs that a guard has allowed in this process. Other writes, such as those of
# checkpoints, are not recorded.
_claimed: set[Path] = set()


class Origin(enum.Enum):
    """Who last wrote a file."""

    OURS = enum.auto()  # This package wrote exactly these bytes.
    EDITED = enum.auto()  # This package wrote a file of this name, with other bytes.
    UNRECORDED = enum.auto()  # It has the form of an earlier release's output.
    FOREIGN = enum.auto()


def as_path(value: Any, name: str) -> Path:
    """Returns the argument called `name` as a path."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a path, not {type(value).__name__}; save it to a file")
    return Path(value)


def real(path: PathLike) -> Path:
    """Returns the absolute path with no links. `Path.resolve` raises at a link to itself."""
    return Path(os.path.realpath(path))


def check_picture_name(path: Path) -> None:
    if not _is_picture(path):
        raise UserError(
            f"a picture's name must end in .png, .jpg, .webp or .tif, and {path} does not"
        )


class Guard:
    """Refuses an output that would cost the user something. Ask it before the work, not after.

    An existing file is replaced if this package wrote it and nobody has changed it since. Any
    other file is replaced only if the user named it, and it cannot hold labels.

    `inputs` are the files and the folders of images that are read. Other values are ignored.
    """

    def __init__(self, *inputs: Any) -> None:
        paths = [Path(each) for each in inputs if isinstance(each, str | os.PathLike)]
        self._folders = [path for path in paths if path.is_dir()]
        self._files = {_identity(path) for path in paths if path.is_file()}
        self._outputs: set[Path] = set()

    def named(self, path: Path) -> Path:
        """Checks and returns an output that the user named."""
        self.merged(path)
        if path.is_file() and not _is_picture(path) and may_hold_labels(path):
            _require_unchanged_output(path, "and may hold labels, so")
        return path

    def chosen(self, path: Path) -> Path:
        """Checks and returns an output whose name the command chose."""
        self.merged(path)
        if path.is_file():
            _require_unchanged_output(path, "so")
        return path

    def merged(self, path: Path) -> Path:
        """Checks and returns an output whose labels the caller carries over to the new file."""
        place = real(path)
        if path.is_file() and _identity(path) in self._files:
            raise UserError(f"{path} is one of the inputs; give the output another name")
        if place in self._outputs:
            raise UserError(f"{path} is given for two outputs; give each a name of its own")
        folder = next(each for each in path.absolute().parents if each.exists())
        if folder.is_dir() and not os.access(folder, os.W_OK):
            raise UserError(
                f"{path} cannot be written, since {folder} is read-only; write elsewhere"
            )
        if _is_picture(path):
            places = {place, *place.parents, *_entry(path).parents}
            if places & self._image_places:
                raise UserError(f"{path} would be among the images that are read; write elsewhere")
        else:
            _claimed.add(_entry(path))
        self._outputs.add(place)
        return path

    @functools.cached_property
    def _image_places(self) -> set[Path]:
        """The folders that are read, and all that links in them lead to."""
        places, waiting = set(), [real(folder) for folder in self._folders]
        while waiting:
            if (place := waiting.pop()) not in places:
                places.add(place)
                for root, folders, files in os.walk(place):
                    entries = (Path(root, name) for name in folders + files if name[0] != ".")
                    waiting += [real(entry) for entry in entries if entry.is_symlink()]
        return places


def origin_of(path: Path) -> Origin:
    """Returns who last wrote an existing file."""
    if digests := _recorded_digests(path):
        return Origin.OURS if _digest(path) in digests else Origin.EDITED
    if _software_of(path) == SOFTWARE:
        return Origin.OURS
    return Origin.UNRECORDED if migrations.is_unrecorded_output(path) else Origin.FOREIGN


def may_hold_labels(path: Path) -> bool:
    """Returns whether a file could be a label table, or an array file with labels.

    Any column can be given as `--label-column`, so headings are no guide: a table may hold labels
    if one of its rows has anything beside a name.
    """
    if path.suffix.lower() in _BINARY_TABLES:
        return True
    if path.suffix.lower() == ".npz":
        try:
            with zipfile.ZipFile(path) as archive:
                arrays = {name.removesuffix(".npy") for name in archive.namelist()}
        except zipfile.BadZipFile:
            return False
        return "features" not in arrays or any(map(_LABEL_ARRAY.search, arrays))
    return path.stat().st_size > _MOST_READ_BYTES or _pairs_names_with_values(path)


def prepare_replacement(path: Path, replacement: Path) -> None:
    """Records a finished file that is about to become `path`, if a guard has allowed that.

    The record keeps earlier digests too, so it is right whether or not the rename follows.
    """
    if _entry(path) not in _claimed:
        return
    if path.is_file() and _may_lose_labels(path):
        backup = back_up(path)
        logger.info("Kept the earlier %s as %s, since it may hold your edits.", path, backup.name)
    if (digest := _digest(replacement)) not in _recorded_digests(path):
        # One short append needs no lock. In a shared folder the record may be another user's,
        # and a file that goes unrecorded is only treated with more care.
        with suppress(PermissionError), path.with_name(RECORD).open("a", encoding="ascii") as file:
            file.write(f"{digest}  {_recorded_name(path)}\n")


def back_up(path: Path) -> Path:
    """Copies a file to the first free name like `NAME.backup-1.csv`, and returns that."""
    names = (path.with_stem(f"{path.stem}.backup-{number}") for number in itertools.count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    shutil.copy2(path, backup)
    return backup


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES


def _require_unchanged_output(path: Path, because: str) -> None:
    fault = {
        Origin.EDITED: "has been changed since tf-equivariant wrote it",
        Origin.FOREIGN: "does not look like tf-equivariant's own",
    }.get(origin_of(path))
    if fault:
        raise UserError(
            f"{path} {fault}, {because} it is not replaced; move it, or write elsewhere"
        )


def _identity(path: Path) -> tuple[int, int]:
    """Returns the same for any spelling of one file, also where names ignore case."""
    stat = path.stat()
    return stat.st_dev, stat.st_ino


def _may_lose_labels(path: Path) -> bool:
    """Catches what a guard cannot refuse: unrecorded tables, and edits made during the work."""
    if not may_hold_labels(path):
        return False
    origin = origin_of(path)
    if origin is Origin.UNRECORDED:
        return migrations.has_label_column(path)
    return origin is not Origin.OURS


def _pairs_names_with_values(path: Path) -> bool:
    # Latin-1 without NUL bytes keeps the delimiters of every encoding that a spreadsheet saves.
    text = path.read_text("latin-1").replace("\0", "").lstrip("\xef\xbb\xbf\xfe\xff \n")
    if text.startswith(("{", "[")):
        return True
    lines = text.split("\n")
    delimiters = [each for each in _DELIMITERS if each in lines[0]]
    # Without a delimiter, names and labels may be set apart by spaces.
    if not delimiters and re.search(rf"{_FILE_ENDING}\"? +\S|\A\S+ +\S+\n\S+ +\S", text):
        return True
    # The first line is taken for headings unless it names a file.
    body = lines if re.search(_FILE_ENDING, lines[0]) else lines[1:]
    rows = (row for each in delimiters or _DELIMITERS for row in csv.reader(body, delimiter=each))
    try:
        return any(sum(bool(cell.strip()) for cell in row) > 1 for row in rows)
    except csv.Error:
        return True


def _software_of(path: Path) -> str | None:
    """Returns the program that a PNG or TIFF file names in its header."""
    with suppress(OSError, ValueError, IndexError):
        if path.suffix.lower() == ".png":
            from PIL import Image

            with Image.open(path) as picture:
                return picture.info.get("Software")
        if path.suffix.lower() in (".tif", ".tiff"):
            import tifffile

            with tifffile.TiffFile(path) as file:
                return file.pages.first.software
    return None


def _recorded_digests(path: Path) -> set[str]:
    with suppress(FileNotFoundError, PermissionError):
        lines = path.with_name(RECORD).read_text("ascii", "replace").splitlines()
        ending = f"  {_recorded_name(path)}"
        return {line.removesuffix(ending) for line in lines if line.endswith(ending)}
    return set()


def _recorded_name(path: Path) -> str:
    return quote(os.fsencode(path.name))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _entry(path: Path) -> Path:
    """Returns one spelling of a folder's entry. A link is replaced itself, so is not followed."""
    return real(path.parent) / path.name
