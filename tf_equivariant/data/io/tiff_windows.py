"""Reading windows of a TIFF that is too large to hold, from the tiles or strips they touch."""

import dataclasses
import functools
import itertools
import math
from pathlib import Path
from typing import Any, Self

import numpy as np

from tf_equivariant.data.io import READERS, reader_of, reading
from tf_equivariant.data.io.stack import Refusal, Stack, array_stack
from tf_equivariant.data.io.tiff import interpretation, is_plain

# A smaller image is read whole, which is quicker.
_LEAST_PIXELS = 16_000_000
# The decoded tiles that are kept, in bytes. A row of regions then decodes each of its tiles once.
_CACHED_BYTES = 2**27


class TiffWindows:
    """The full-resolution image of a file. Its channels are samples, planes or OME's pages."""

    def __init__(self, path: Path, pages: list[Any]) -> None:
        self._path, self._page = path, (page := pages[0].keyframe)
        self._places = [(each.dataoffsets, each.databytecounts) for each in pages]
        self._planes, _, height, width, self._samples = page.shaped
        self.size = int(width), int(height)
        self._tile = (
            (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        )
        self._grid = math.ceil(height / self._tile[0]), math.ceil(width / self._tile[1])
        self.tile_bytes = math.prod(self._tile) * self._samples * page.dtype.itemsize
        self._decode, self._axes = page.decode, "YXC" if len(pages) > 1 else "YXS"
        # The tags are read now, while the file is open.
        self._facts = interpretation(
            page, self._stack(np.zeros((1, 1, self._channels), page.dtype))
        )
        self._decoded = functools.lru_cache(_CACHED_BYTES // self.tile_bytes)(self._read_tile)

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """Returns None unless the file is a large, plain TIFF image in small enough pieces."""
        import tifffile

        with reading(path):
            if reader_of(path) is not READERS["TIFF"]:
                return None
            with tifffile.TiffFile(path) as file:
                if not file.series or (series := file.series[0]).axes not in (
                    "YX",
                    "YXS",
                    "SYX",
                    "CYX",
                ):
                    return None
                # Pages that were written one by one are the frames or channels of one stack.
                if any(each.shape == series.shape for each in file.series[1:]):
                    return None
                page, pages = series.keyframe, list(series.pages)
                is_upright = page.tags.valueof("Orientation", 1) == 1
                is_here = all(each is not None and each.parent is file for each in pages)
                if page.imagelength * page.imagewidth < _LEAST_PIXELS or page.dtype is None:
                    return None
                if not (is_plain(page) and is_upright and is_here):
                    return None
                windows = cls(path, pages)
        return windows if windows.tile_bytes <= _CACHED_BYTES // 4 else None

    def window(self, x: int, y: int, width: int, height: int) -> Stack:
        """Decodes a box that lies within the image."""
        values = np.empty((height, width, self._channels), self._page.dtype)
        tall, wide = self._tile
        planes = itertools.product(range(len(self._places)), range(self._planes))
        rows = range(y // tall, (y + height - 1) // tall + 1)
        columns = range(x // wide, (x + width - 1) // wide + 1)
        with reading(self._path):
            for (at, (page, plane)), row, column in itertools.product(
                enumerate(planes), rows, columns
            ):
                tile = self._decoded(page, (plane * self._grid[0] + row) * self._grid[1] + column)
                top, left = row * tall - y, column * wide - x
                part = tile[max(-top, 0) : height - top, max(-left, 0) : width - left]
                corner = values[max(top, 0) :, max(left, 0) :, at * self._samples :]
                corner[: part.shape[0], : part.shape[1], : self._samples] = part
        return dataclasses.replace(self._stack(values), **self._facts)

    @property
    def _channels(self) -> int:
        return len(self._places) * self._planes * self._samples

    def _stack(self, values: np.ndarray) -> Stack:
        return array_stack(values.shape, values.dtype, self._axes, values.__getitem__, None)

    def _read_tile(self, page: int, index: int) -> np.ndarray:
        """Returns [h, w, samples]."""
        offset, count = (each[index] for each in self._places[page])
        if not count:  # A sparse file leaves out the tiles that hold nothing.
            return np.full((*self._tile, self._samples), self._page.nodata, self._page.dtype)
        with self._path.open("rb") as file:
            file.seek(offset)
            if len(content := file.read(count)) < count:
                raise Refusal("the file is truncated")
        return self._decode(content, index, jpegtables=self._page.jpegtables)[0][0]
