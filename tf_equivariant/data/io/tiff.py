"""The reader for TIFF in all its kinds (BigTIFF, OME, ImageJ, GeoTIFF), through tifffile.

Colour spaces that tifffile does not convert, such as CMYK, are left to Pillow.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.data.io.pillow import open_picture
from tf_equivariant.data.io.scientific import mapped
from tf_equivariant.data.io.stack import Refusal, Stack, array_stack

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Values of the tags PhotometricInterpretation, Compression and ExtraSamples, in that order.
_WHITE_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 2, 3, 6
_CAMERA_RAW = (32803, 34892)
_OLD_JPEG, _JPEG = 6, 7
_PREMULTIPLIED, _ALPHA = 1, 2
# The codes of the tags Orientation and GDAL_NODATA.
_ORIENTATION_TAG, NO_DATA_TAG = 274, 42113

# tifffile logs damage and reads on, so its log is where a lost page shows.
_logged_errors: ContextVar[list[str] | None] = ContextVar("logged_errors", default=None)


def _collect(record: logging.LogRecord) -> bool:
    if (found := _logged_errors.get()) is not None and record.levelno >= logging.ERROR:
        reason = record.getMessage().split("> ")[-1]
        found[:] = [f"it is damaged, and pages may be missing ({reason})"]
    return found is None


logging.getLogger("tifffile").addFilter(_collect)


@contextmanager
def open_tiff(path: Path, channels: int | None) -> Iterator[Stack]:
    import tifffile

    notes: list[str] = []
    with ExitStack() as files:
        files.callback(_logged_errors.reset, _logged_errors.set(notes))
        file = files.enter_context(tifffile.TiffFile(path))
        series = own_series(file) if file.is_ome or file.is_mmstack else file.series
        if not series and (file.is_ome or file.is_mmstack):
            # The metadata describes a series that spans files, so this one is read as plain pages.
            notes.clear()
            file = files.enter_context(tifffile.TiffFile(path, is_ome=False, is_mmstack=False))
            series = file.series
        if not series:
            raise Refusal("it is damaged: no page can be found")
        if file.is_dng or any(each.keyframe.photometric in _CAMERA_RAW for each in series):
            raise Refusal("it is a camera's raw file; develop it to TIFF or JPEG first")
        whole = [each for each in series if not each.keyframe.is_reduced] or series
        page = whole[0].keyframe
        if is_plain(page):
            yield _stack(path, file, whole, channels, notes)
            return
        try:
            stack = files.enter_context(open_picture(path))
        except Refusal as error:
            if "limit" in str(error):
                raise
            kind = getattr(page.photometric, "name", page.photometric)
            raise Refusal(f"its {page.bitspersample}-bit {kind} colours cannot be read") from error
        yield stack


def is_plain(page: Any) -> bool:
    """Returns whether tifffile gives a page as grey, RGB or indices into a palette."""
    is_colour_jpeg = page.photometric == _YCBCR and page.compression == _JPEG
    return (page.photometric <= _PALETTE or is_colour_jpeg) and page.compression != _OLD_JPEG


def own_series(file: Any) -> list[Any]:
    """Returns the series of an open OME or Micro-Manager file whose pages are all in that file.

    In a set of files, each one's metadata describes the whole set, and tifffile follows it into
    the others. The result is empty if the file holds only a part of some series.
    """
    own = []
    for series in file.series:
        is_here = [page is not None and page.parent is file for page in series]
        if all(is_here):
            own.append(series)
        elif any(is_here):
            return []
    return own


def _stack(
    path: Path, file: Any, whole: list[Any], channels: int | None, notes: list[str]
) -> Stack:
    first, page = whole[0], whole[0].keyframe
    if page.dtype is None:
        raise Refusal(f"its samples of {page.bitspersample} bits cannot be read")
    # Writing page by page makes a series of each.
    alike = [each for each in whole if _form(each) == _form(first)]
    if len(alike) < len(whole):
        notes.append(f"{len(whole) - len(alike)} further images, of other kinds, are not read")
    reader = functools.lru_cache(1)(lambda number: _reader(path, file, alike[number]))
    several = len(alike) > 1

    def read(index: tuple[Any, ...]) -> np.ndarray:
        if not several:
            return reader(0)(index)
        if isinstance(index[0], slice):
            return np.stack([reader(number)(index[1:]) for number in range(len(alike))])
        return reader(index[0])(index[1:])

    shape = (len(alike),) * several + first.shape
    axes = ("R" if file.is_ome else "I") * several + first.axes
    if "Y" not in axes or "X" not in axes:
        raise Refusal(f"an array of shape {list(shape)} is not an image")
    orientation = int(page.tags.valueof(_ORIENTATION_TAG) or 1)
    orientation = orientation if orientation < 9 else 1
    stack = array_stack(shape, first.dtype, axes, read, channels, orientation)
    return dataclasses.replace(stack, notes=notes, **interpretation(page, stack))


def _form(series: Any) -> tuple[Any, ...]:
    return series.shape, series.axes, series.dtype, series.keyframe.photometric


def _reader(path: Path, file: Any, series: Any) -> Callable[[tuple[Any, ...]], np.ndarray]:
    if series.dataoffset is not None:
        dtype = series.dtype.newbyteorder(file.byteorder)
        return mapped(path, dtype, series.dataoffset, series.shape)
    size = series.keyframe.size
    outer = next(n for n in range(series.ndim + 1) if math.prod(series.shape[n:]) <= size)
    pages = np.arange(math.prod(series.shape[:outer])).reshape(series.shape[:outer])

    def read(index: tuple[Any, ...]) -> np.ndarray:
        wanted = pages[index[:outer]]
        values = _decode_pages(file, series, np.ravel(wanted).tolist())
        return values.reshape(np.shape(wanted) + series.shape[outer:])[..., *index[outer:]]

    return read


def _decode_pages(file: Any, series: Any, numbers: list[int]) -> np.ndarray:
    """Decodes pages of a series, and refuses those whose strips or tiles are cut short.

    libjpeg and some versions of tifffile would fill in what is missing.
    """
    segments = math.prod(series.keyframe.chunked)
    for page in filter(None, map(series.__getitem__, numbers)):
        ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)))
        if len(ends) < segments or max(ends) > file.filehandle.size:
            raise Refusal("the file is truncated")
    token = _logged_errors.set(errors := list[str]())
    try:
        values = file.asarray(numbers, series=series, maxworkers=1)
    finally:
        _logged_errors.reset(token)
    if errors:
        raise Refusal(errors[0])
    return values


def interpretation(page: Any, stack: Stack) -> dict[str, Any]:
    """Returns the fields of a stack that say what its values mean, from the tags."""
    samples, depth, kind = page.samplesperpixel, stack.shape[2], page.photometric
    last = page.extrasamples[-1] if page.extrasamples and samples == depth else None
    alpha, rgb = last in (_PREMULTIPLIED, _ALPHA), kind in (_RGB, _YCBCR)
    colours = 3 if rgb else samples - alpha if samples - alpha in (1, 3) else 0
    if depth > samples and "C" not in stack.axes and page.shape[:2] != stack.shape[:2]:
        colours = stack.colours  # The channels are an array's last axis, not pages.
    palette = kind == _PALETTE and depth - alpha == 1 and page.colormap is not None
    bits = max(np.atleast_1d(page.bitspersample).tolist())
    white = 1 if stack.dtype.kind == "f" else 2**bits - 1

    def shown(values: np.ndarray, number: int) -> np.ndarray:
        # Adding 0 makes numbers of the booleans of a 1-bit file.
        if palette:
            table = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
            colour = table.astype(np.uint8)[values[..., 0] + 0]
            return np.dstack([colour, values[..., 1:]]).astype(np.uint8)
        colour, opacity = np.split(values + np.uint8(0), [depth - alpha], 2)
        if kind == _WHITE_IS_ZERO:
            colour = ~colour if stack.dtype.kind == "i" else white - colour
        if last == _PREMULTIPLIED:
            colour = np.minimum(colour * (white / np.where(opacity, opacity, white)), white)
        values = np.dstack([colour.astype(opacity.dtype), opacity])
        return values * np.uint8(255 // white) if bits < 8 else values

    unusual = palette or kind == _WHITE_IS_ZERO or last == _PREMULTIPLIED or bits < 8
    no_data = page.tags.valueof(NO_DATA_TAG)
    return {
        "shown": shown if unusual else None,
        "colours": 3 if palette else colours,
        "rgb": rgb or palette,
        "alpha": alpha,
        "alpha_by_default": last == _ALPHA and depth == 4 and page.software == "tifffile.py",
        "mode": "P" if palette else "",
        "no_data": float(str(no_data).replace(",", ".")) if no_data else None,
    }
