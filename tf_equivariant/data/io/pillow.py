"""The reader for everyday pictures, such as PNG and JPEG, through Pillow.

Pillow rescales or truncates high-bit-depth PNG, Netpbm and JPEG 2000 files, so it reads only their
headers, and they are decoded here or by imagecodecs.
"""

import dataclasses
import functools
import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from tf_equivariant.data.io.stack import (
    PIXEL_LIMIT,
    TOO_MANY_PIXELS,
    Refusal,
    Stack,
    needs_extra,
    upright,
)

_HEIC_SUFFIXES = (".heic", ".heif", ".hif")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")
# Pillow recognises these, but they are video or data, and it cannot decode them.
_NOT_STILL = {"BUFR", "GRIB", "HDF5", "MPEG"}
# Pillow hands PostScript, which is a program, to Ghostscript.
_NOT_SAFE = {"EPS"}
# Their further images are previews, depth maps and layers.
_NOT_STACKS = {"MPO", "PSD", "HEIF"}
_32_BIT_MODES = {"I": np.int32, "F": np.float32}
# The place of the bit depth in a PNG file's header.
_PNG_DEPTH_OFFSET = 24
# A magic number, the width, the height and the largest value, between white space and comments.
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d+)" * 3 + rb"\s")
# A JPEG 2000 codestream opens with these two markers.
_CODESTREAM = b"\xff\x4f\xff\x51"
# Bytes from there to the first component's sign and bit depth (Ssiz).
_JPEG_2000_DEPTH_OFFSET = 42


class _StoredValues(NamedTuple):
    """How to get the values that a file stores."""

    dtype: np.dtype
    white: int  # The largest value that its header allows.
    decode: Callable[[], np.ndarray]  # Returns [H, W] or [H, W, C].


@contextmanager
def open_picture(path: Path) -> Iterator[Stack]:
    # Not by its path: Pillow would map the file, and scramble a rotated TIFF.
    with path.open("rb") as file, _open(file) as image:
        if image.width * image.height > PIXEL_LIMIT:
            raise Refusal(TOO_MANY_PIXELS)
        yield _stack(path, image)


def is_grey(path: Path) -> bool:
    """Returns whether a picture's header says that it is grey."""
    with path.open("rb") as file, _open(file) as image:
        return _is_grey_mode(image.mode)


def recognises(path: Path) -> bool:
    try:
        with Image.open(path, formats=_formats()):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


@functools.cache
def suffixes() -> tuple[str, ...]:
    formats, known = _formats(), Image.registered_extensions()
    return *(suffix for suffix, name in known.items() if name in formats), *_HEIC_SUFFIXES


def _stack(path: Path, image: ImageFile.ImageFile) -> Stack:
    mode, alpha = image.mode, image.has_transparency_data
    grey = _is_grey_mode(mode)
    dtype = np.dtype(np.uint16 if mode.startswith("I;16") else _32_BIT_MODES.get(mode, np.uint8))
    # Pillow has no 16-bit colour, and ignores a grey PNG's transparent level.
    depth = _png_depth(path) if image.format == "PNG" else 0
    by_libpng = bool(depth) and (depth == 16 or (alpha and mode in ("1", "L")))
    if depth == 16:
        dtype, grey = np.dtype(np.uint16), grey or image.tile[0].args == "LA;16B"
    if stored := None if mode in ("P", "PA", "CMYK") else _stored_values(path, image.format):
        dtype, depth = stored.dtype, 16
    count = 1 if image.format in _NOT_STACKS else getattr(image, "n_frames", 1)
    # Pillow rotates a TIFF itself. `exif_transpose` would write the tags back, and fail on some.
    orientation = 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)

    def frame(number: int) -> np.ndarray:
        if stored:
            values = stored.decode()
        elif by_libpng and not number:
            import imagecodecs

            values = imagecodecs.png_decode(path.read_bytes())
        else:
            if count > 1:
                image.seek(number)
            wanted = ("L" if grey else "RGB") + "A" * alpha
            values = np.asarray(image if dtype != np.uint8 else image.convert(wanted))
        return np.array(upright(np.atleast_3d(values), orientation), dtype, order="C")

    width, height = image.size[::-1] if orientation in (5, 6, 7, 8) else image.size
    colours = 1 if grey else 3
    axes = "T" * (count > 1) + "YX" + "S" * (colours + alpha > 1)
    mode += ";16" if depth == 16 and ";" not in mode else ""
    stack = Stack(count, (height, width, colours + alpha), dtype, axes, frame, colours=colours)
    white = stored.white if stored else None
    return dataclasses.replace(stack, rgb=not grey, alpha=alpha, mode=mode, declared_white=white)


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=_formats())
    except Image.DecompressionBombError as error:
        raise Refusal(TOO_MANY_PIXELS) from error
    except UnidentifiedImageError as error:
        file.seek(0)
        if not (head := file.read(12)):
            raise Refusal("the file is empty") from error
        if head[4:] in _HEIC_BRANDS and "HEIF" not in _formats():
            raise needs_extra("HEIC", "heic") from error
        raise Refusal("the content is not an image in any known format") from error


@functools.cache
def _formats() -> tuple[str, ...]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.preinit()
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_STILL | _NOT_SAFE)


def _is_grey_mode(mode: str) -> bool:
    return Image.getmodebase(mode) == "L" and mode not in ("P", "PA")


def _png_depth(path: Path) -> int:
    with path.open("rb") as file:
        return file.read(_PNG_DEPTH_OFFSET + 1)[-1]


def _stored_values(path: Path, pillow_format: str | None) -> _StoredValues | None:
    """Reads a file's header; returns None if Pillow gives its values as they are."""
    parse = {"PPM": _netpbm, "JPEG2000": _jpeg_2000}.get(pillow_format or "")
    if not parse:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return parse(path, content)


def _netpbm(path: Path, content: mmap.mmap) -> _StoredValues | None:
    if not (header := _NETPBM_HEADER.match(content)):
        return None
    kind, width, height, white = map(int, header.groups())
    if white <= 255:
        return None
    start, channels = header.end(), 3 if kind in (3, 6) else 1
    count = height * width * channels

    def decode() -> np.ndarray:
        if kind in (2, 3):
            numbers = re.sub(rb"#[^\r\n]*", b"", path.read_bytes()[start:]).split()
            values = np.array(numbers[:count], np.uint16)
        else:
            values = np.fromfile(path, ">u2", count, offset=start)
        if len(values) < count:
            raise Refusal("the file is truncated")
        return values.reshape(height, width, channels)

    return _StoredValues(np.dtype(np.uint16), white, decode)


def _jpeg_2000(path: Path, content: mmap.mmap) -> _StoredValues | None:
    import imagecodecs

    if (start := content.find(_CODESTREAM)) < 0:
        raise Refusal("the file is truncated")
    signed, bits_less_one = divmod(content[start + _JPEG_2000_DEPTH_OFFSET], 128)
    if (bits := bits_less_one + 1) <= 8:
        return None
    dtype = np.dtype(f"{'i' if signed else 'u'}{2 if bits <= 16 else 4}")
    white = 2 ** (bits - signed) - 1
    return _StoredValues(dtype, white, lambda: imagecodecs.jpeg2k_decode(path.read_bytes()))
