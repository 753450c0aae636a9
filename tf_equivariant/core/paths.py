"""Checking the paths that users give. Every output passes a `Guard` before the work begins."""

import functools
import os
from pathlib import Path
from typing import Any

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.ownership import Origin, claim, may_hold_labels, origin_of

PathLike = str | os.PathLike[str]

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")


def as_path(value: Any, name: str) -> Path:
    """Returns the argument called `name` as a path."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a path, not {type(value).__name__}; save it to a file")
    return Path(value)


def real(path: PathLike) -> Path:
    """Returns the absolute path with no links. `Path.resolve` raises at a link to itself."""
    return Path(os.path.realpath(path))


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise UserError(
            f"a picture's name must end in .png, .jpg, .webp or .tif, and {path} does not"
        )


class Guard:
    """Refuses an output that would cost the user something. Ask it before the work, not after.

    An existing file is replaced if this package wrote it and nobody has changed it since. Any
    other file is replaced only if the user named it, and it cannot hold labels.

    Args:
        inputs: The files and the folders of images that are read. Other values are passed over.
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
            places = {place, *place.parents, *real(path.parent).joinpath(path.name).parents}
            if places & self._image_places:
                raise UserError(f"{path} would be among the images that are read; write elsewhere")
        else:
            claim(path)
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
