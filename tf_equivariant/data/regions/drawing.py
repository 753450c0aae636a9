"""Pictures of frames with their regions, for `inspect` and for the labelling page."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.pictures import composite
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.regions.boxes import overlaps
from tf_equivariant.data.regions.source import RegionFolder

# Of a larger frame, only a window of this many pixels a side is shown.
_LONGEST_SIDE = 4_096
# `inspect` draws this many frames, in this many columns.
_FRAMES_DRAWN = 4
_COLUMNS = 2
_OUTLINE = (255, 0, 110)


class Surroundings(NamedTuple):
    window: np.ndarray  # a box in the frame
    rows: np.ndarray  # the regions that it shows


def surroundings(source: RegionFolder, row: int) -> Surroundings:
    """Returns a region's frame, or the part of a large one around it. It decodes nothing."""
    boxes = source.regions.boxes
    size = np.array(source.frame_size(source.frame_rows[row]))
    sides = np.minimum(size, np.maximum(boxes[row, 2:], _LONGEST_SIDE))
    start = (boxes[row, :2] + boxes[row, 2:] // 2 - sides // 2).clip(0, size - sides)
    window, rows = (
        np.append(start, sides),
        np.flatnonzero(source.frame_rows == source.frame_rows[row]),
    )
    return Surroundings(window, rows[overlaps(boxes[rows], window) > 0])


def draw_frames(
    source: RegionFolder, rows: np.ndarray, image: ImageFormat, width: int
) -> np.ndarray:
    """Returns uint8 [H, `width`, 3]: some of these regions' frames, with every box outlined."""
    first = rows[np.unique(source.frame_rows[rows], return_index=True)[1]]
    cell, pictures = width // _COLUMNS, []
    for row in first[np.unique(np.linspace(0, len(first) - 1, _FRAMES_DRAWN).astype(int))]:
        window, shown = surroundings(source, row)
        with suppress(UserError):
            picture = Image.fromarray(composite(source.canvas(row).crop(window).intensities(image)))
            scale = (cell - 4) / max(picture.size)
            picture = picture.resize([max(round(scale * side), 1) for side in picture.size])
            pen = ImageDraw.Draw(picture)
            for x, y, wide, tall in scale * (source.regions.boxes[shown] - [*window[:2], 0, 0]):
                pen.rectangle((x, y, x + max(wide - 1, 0), y + max(tall - 1, 0)), outline=_OUTLINE)
            pictures.append(ImageOps.expand(picture, 2, "white"))
    height = max((picture.height for picture in pictures), default=0)
    sheet = Image.new("RGB", (width, height * -(-len(pictures) // _COLUMNS)), "white")
    for at, picture in enumerate(pictures):
        sheet.paste(picture, (at % _COLUMNS * cell, at // _COLUMNS * height))
    return np.asarray(sheet)
