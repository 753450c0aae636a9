"""Image file formats. `open_stack` reads any of them, and `writing` and `tiff_writing` write.

A file is recognised by its magic bytes, or by its name if its format can lack them. Pillow gets
whatever no reader claims.

To add a reader:

1. Write a context manager `open_NAME(path, channels)` that yields a `stack.Stack`, and decodes
   nothing until a frame is asked for. `stack.array_stack` makes one from an array's shape and
   axes; `scientific.open_mrc` is a short example. Raise `stack.Refusal` with the reason for a bad
   file, and import an optional library with `stack.from_extra`.
2. Name it in `READERS`, with its file endings and magic bytes, or `unmarked` if it has none.
3. Give it a writer in `tests/data/test_readers.py`, whose contract test runs over that table.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.data.io import pillow, scientific, tiff
from tf_equivariant.data.io.stack import Stack


class UnreadableImage(UserError):
    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}")
        self.reason = reason


class Reader(NamedTuple):
    open: Callable[[Path, int | None], AbstractContextManager[Stack]]
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]  # The magic bytes, in each of their variants.
    offset: int = 0  # Their place in the file.
    unmarked: tuple[str, ...] = ()  # The suffixes of files that may lack them.


READERS = {
    "TIFF": Reader(tiff.open_tiff, (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk"), tiff.MAGIC),
    "NumPy": Reader(scientific.open_npy, (".npy",), (b"\x93NUMPY",)),
    # Gzip hides FITS's magic bytes, and old programs did not write MRC's.
    "FITS": Reader(
        scientific.open_fits,
        (".fits", ".fit", ".fts", ".fits.gz"),
        (b"SIMPLE  =",),
        unmarked=(".fits.gz",),
    ),
    "MRC": Reader(
        scientific.open_mrc, (".mrc", ".mrcs"), (b"MAP ", b"MAP\0"), 208, unmarked=(".mrc", ".mrcs")
    ),
    "DICOM": Reader(scientific.open_dicom, (".dcm", ".dicom"), (b"DICM",), 128),
}
_HEAD_BYTES = max(each.offset + len(magic) for each in READERS.values() for magic in each.magic)


@contextmanager
def open_stack(path: Path, channels: int | None = None) -> Iterator[Stack]:
    """Opens an image file of any kind. It, and each `frame`, may raise `UnreadableImage`.

    Unnamed pages are channels if they are as many as `channels`, and otherwise frames.
    """
    with ExitStack() as files:
        with reading(path):
            reader = reader_of(path)
            opened = reader.open(path, channels) if reader else pillow.open_picture(path)
            stack = files.enter_context(opened)

        def frame(number: int) -> np.ndarray:
            with reading(path):
                return stack.frame(number)

        yield dataclasses.replace(stack, frame=frame)


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turns any error in decoding into an `UnreadableImage` that names the file."""
    try:
        yield
    except (MemoryError, UnreadableImage):
        raise
    except Exception as error:  # Decoders raise many types on damaged files.
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UnreadableImage(path, reason or f"it is damaged ({type(error).__name__})") from error


def is_image(path: str) -> bool:
    """Returns whether a file is meant as an image, by its name or else by its content."""
    name = path.lower()
    if name.endswith(pillow.suffixes()) or any(name.endswith(r.suffixes) for r in READERS.values()):
        return True
    try:
        return bool(reader_of(Path(path))) or pillow.recognises(Path(path))
    except OSError:
        return False


def may_have_colour(path: Path) -> bool:
    """Returns False for a picture whose header says that it is grey. It decodes nothing."""
    with reading(path):
        return bool(reader_of(path)) or not pillow.is_grey(path)


def reader_of(path: Path) -> Reader | None:
    """Returns the reader that claims a file, or None if it is left to Pillow."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    # From the last, since a DICOM file may begin as a TIFF file does.
    for reader in reversed(READERS.values()):
        if head.startswith(reader.magic, reader.offset):
            return reader
    named = [each for each in READERS.values() if path.name.lower().endswith(each.unmarked)]
    return named[0] if named and head else None
