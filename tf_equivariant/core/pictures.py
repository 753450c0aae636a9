"""Operations on images in memory, in NumPy.

`composite` shows any number of channels as RGB, and `grid` tiles images as a montage. An image's
background is the `median_intensity` of its `border_pixels`: an object seldom reaches the border,
and the median ignores the pixels where it does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

_GAP = 2  # The white pixels between two cells of a montage.


def composite(images: np.ndarray) -> np.ndarray:
    """Returns a false-colour composite, uint8 RGB [..., 3], of intensities [..., C] in 0–255.

    One channel is grey, two are magenta and green, three are RGB, and more run from red to blue.
    """
    channels = images.shape[-1]
    if channels < 3:
        images = images[..., [0, channels - 1, 0]]
    elif channels > 3:
        weights = (1 - np.abs(np.linspace(0, 2, channels)[:, None] - np.arange(3))).clip(0)
        # The root of the mean square, so that a stain alone in its place stays bright.
        images = np.sqrt(np.square(images, dtype=np.float32) @ np.float32(weights / weights.sum(0)))
    images = images if images.dtype == np.uint8 else images.round().clip(0, 255)
    return np.ascontiguousarray(images, np.uint8)


def grid(rows: Sequence[Any], least_side: int = 0) -> np.ndarray:
    """Tiles rows of images, each [N, h, w, C] in 0–255, with white gaps; returns uint8 RGB.

    Smaller rows are centred in their cells, and small cells are enlarged to `least_side` or more.
    """
    rows = [composite(np.asarray(row)) for row in rows]
    height, width = np.max([row.shape[1:3] for row in rows], axis=0)
    zoom = max(-(-least_side // min(height, width)), 1)
    cell_height, cell_width = zoom * height + _GAP, zoom * width + _GAP
    cells = np.full((len(rows), cell_height, len(rows[0]), cell_width, 3), 255, np.uint8)
    for cell, row in zip(cells, rows, strict=True):
        tiles = row.repeat(zoom, 1).repeat(zoom, 2).swapaxes(0, 1)
        top, left = (cell.shape[0] - tiles.shape[0]) // 2, (cell.shape[2] - tiles.shape[2]) // 2
        cell[top : top + tiles.shape[0], :, left : left + tiles.shape[2]] = tiles
    return cells.reshape(cells.shape[0] * cells.shape[1], -1, 3)


def border_pixels(image: np.ndarray) -> np.ndarray:
    """Returns the top, bottom, left and right lines of [H, W, ...], joined as [2H + 2W, ...]."""
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def median_intensity(pixels: np.ndarray) -> np.ndarray:
    """Returns the median [..., C] of the finite values in pixels [..., P, C], or 0 if none is."""
    return np.ma.median(np.ma.masked_invalid(pixels), -2).filled(0)
