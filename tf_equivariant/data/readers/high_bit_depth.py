"""Pictures of more than 8 bits whose values Pillow would rescale or cut: Netpbm and JPEG 2000."""

import mmap
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.data.readers.stack import Refusal

# A magic number, the width, the height and the largest value, between white space and comments.
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d+)" * 3 + rb"\s")
# A JPEG 2000 codestream opens with these two markers.
_CODESTREAM = b"\xff\x4f\xff\x51"
# Bytes from there to the first component's sign and bit depth (Ssiz).
_DEPTH_OFFSET = 42


class StoredValues(NamedTuple):
    """How to get the values that a file stores."""

    dtype: np.dtype
    white: int  # the largest value that its header allows
    decode: Callable[[], np.ndarray]  # returns [H, W] or [H, W, C]


def stored_values(path: Path, pillow_format: str | None) -> StoredValues | None:
    """Reads a file's header; returns None if Pillow gives its values as they are."""
    parse = {"PPM": _netpbm, "JPEG2000": _jpeg_2000}.get(pillow_format or "")
    if not parse:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return parse(path, content)


def _netpbm(path: Path, content: mmap.mmap) -> StoredValues | None:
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

    return StoredValues(np.dtype(np.uint16), white, decode)


def _jpeg_2000(path: Path, content: mmap.mmap) -> StoredValues | None:
    import imagecodecs

    if (start := content.find(_CODESTREAM)) < 0:
        raise Refusal("the file is truncated")
    signed, bits_less_one = divmod(content[start + _DEPTH_OFFSET], 128)
    if (bits := bits_less_one + 1) <= 8:
        return None
    dtype = np.dtype(f"{'i' if signed else 'u'}{2 if bits <= 16 else 4}")
    white = 2 ** (bits - signed) - 1
    return StoredValues(dtype, white, lambda: imagecodecs.jpeg2k_decode(path.read_bytes()))
