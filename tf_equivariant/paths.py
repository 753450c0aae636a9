"""The paths that users give, and the one guard that every output passes."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from tf_equivariant.errors import UserError

PathLike = str | os.PathLike[str]

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")
# In the header of every PNG file that we write.
SOFTWARE = "tf-equivariant"
OUR_PICTURE = b"tEXtSoftware\0" + SOFTWARE.encode()
_HEAD_BYTES = 4_096


def as_path(value: Any, name: str) -> Path:
    """Returns the argument called `name` as a path."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a path, not {type(value).__name__}; save it to a file")
    return Path(value)


def real(path: PathLike) -> Path:
    """Returns the absolute path with no links. `Path.resolve` raises at a link to itself."""
    return Path(os.path.realpath(path))


class Guard:
    """Refuses an output that would cost the user something. Ask it before the work, not after.

    Args:
        inputs: The files and the folders of images that are read. Other values are passed over.
    """

    def __init__(self, *inputs: Any) -> None:
        paths = [Path(each) for each in inputs if isinstance(each, str | os.PathLike)]
        self._folders = [path for path in paths if path.is_dir()]
        self._files = {_identity(path) for path in paths if path.is_file()}
        self._outputs: set[Path] = set()

    def named(self, path: Path) -> Path:
        """Passes a file that the user named. It may replace anything but an input."""
        place = real(path)
        if path.is_file() and _identity(path) in self._files:
            raise UserError(f"{path} is one of the inputs; give the output another name")
        if place in self._outputs:
            raise UserError(f"{path} is given for two outputs; give each a name of its own")
        if path.suffix.lower() in PICTURE_SUFFIXES:
            places = {place, *place.parents, *real(path.parent).joinpath(path.name).parents}
            if places & self._image_places:
                raise UserError(f"{path} would be among the images that are read; write elsewhere")
        self._outputs.add(place)
        return path

    def chosen(self, path: Path, mark: bytes | None = None, witness: Path | None = None) -> Path:
        """Passes a file whose name we chose. It may replace only what this product wrote.

        Args:
            path: The file.
            mark: A pattern that is found near the start of such a file of ours.
            witness: For a file with no mark, one that has passed, and that we write after it.
        """
        self.named(path)
        if not path.is_file():
            return path
        with path.open("rb") as file:
            marked = mark and re.search(mark, file.read(_HEAD_BYTES), re.DOTALL)
        vouched = witness and witness.is_file() and path.stat().st_mtime <= witness.stat().st_mtime
        if not (marked or vouched):
            raise UserError(
                f"{path} does not look like tf-equivariant's own, so it is not replaced; "
                "move it, or write elsewhere"
            )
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


def _identity(path: Path) -> tuple[int, int]:
    """Is the same for any spelling of one file, also where names ignore case."""
    stat = path.stat()
    return stat.st_dev, stat.st_ino
