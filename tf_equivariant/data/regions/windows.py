"""*Windows*: the blocks of neighbouring tiles in which a frame's patches are scored.

A frame of only a few tiles a side is one window. Use `windows_of`, and then each window's methods.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.images import with_channels
from tf_equivariant.data.regions.source import RegionFolder


class Window(NamedTuple):
    source: RegionFolder
    box: np.ndarray  # in its frame
    rows: np.ndarray  # of its tiles, in the source

    def read(self, image: ImageFormat) -> np.ndarray:
        """Returns its intensities, as float32 [H, W, C] with the format's channels."""
        pixels = self.source.canvas(self.rows[0]).crop(self.box).intensities(image)
        return with_channels(pixels, image.channels)

    def tile_by_tile(self) -> list["Window"]:
        boxes = self.source.regions.boxes
        return [Window(self.source, boxes[row], np.array([row])) for row in self.rows]

    def tile_maxima(self, scores: np.ndarray) -> np.ndarray:
        """Returns each tile's highest of the scores [rows, columns], which cover the window.

        A patch counts for the tiles that hold its centre. A tile that holds none takes the next.
        """
        boxes, grid = self.source.regions.boxes[self.rows], np.array(scores.shape[::-1])
        corners = np.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) - self.box[:2]
        starts, ends = np.ceil(corners * grid / self.box[2:] - 0.5).astype(int)
        starts = np.minimum(starts, grid - 1)
        spans = zip(starts, np.maximum(ends, starts + 1), strict=True)
        return np.array([scores[y:bottom, x:right].max() for (x, y), (right, bottom) in spans])


def windows_of(source: RegionFolder, rows: np.ndarray, across: int) -> list[Window]:
    """Returns the windows that hold these tiles, in the order of their frames.

    A frame is divided evenly into windows of up to `across` tiles a side, and in the same way
    whichever of its tiles are empty or asked for.
    """
    members: dict[tuple[int, ...], list[int]] = defaultdict(list)
    side = source.settings.tiles or 1
    for row in rows.tolist():
        frame, corner = int(source.frame_rows[row]), source.regions.boxes[row, :2].tolist()
        (x, width), (y, height) = (
            _span(*each, side, across)
            for each in zip(corner, source.frame_size(frame), strict=True)
        )
        members[frame, x, y, width, height].append(row)
    return [Window(source, np.array(key[1:]), np.array(own)) for key, own in members.items()]


def _span(start: int, length: int, side: int, across: int) -> tuple[int, int]:
    """Returns the start and the length of a tile's window, along an edge of this length."""
    # Rounding up numbers the last tile too, which was moved inwards.
    number, tiles = -(-start // side), -(-length // side)
    count = -(-tiles // across)
    window = number * count // tiles
    first, after = (-(-each * tiles // count) for each in (window, window + 1))
    begin = min(first * side, max(length - side, 0))
    return begin, min(after * side, length) - begin
