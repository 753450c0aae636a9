"""`--tiles`: square tiles that cover a frame, numbered by rows, less those that are empty."""

import math

import numpy as np

from tf_equivariant.data.frames import Frame
from tf_equivariant.data.regions.boxes import Found, Size
from tf_equivariant.data.regions.canvas import Canvas

# A tile is empty if its variation is at most this share of the full scale, as on bare glass.
_FLAT = 8 / 255
# Variation is the range of the means of blocks of this side, in which noise cancels and a speck
# does not; or this many standard deviations of the pixels, so that a fine texture counts too.
_BLOCK = 4
_DEVIATIONS = 2
# High-bit-depth data has no full scale, so the variation of its busier tiles stands for it.
_BUSY_QUANTILE = 0.9


def tile_count(size: Size, side: int) -> int:
    return math.ceil(size[0] / side) * math.ceil(size[1] / side)


def find_tiles(canvas: Canvas, side: int) -> Found:
    """The last tile of a row or a column is moved inwards, so that it is whole too."""
    xs, ys = (np.arange(0, length, side).clip(0, max(length - side, 0)) for length in canvas.size)
    sides = np.minimum(canvas.size, side)
    boxes = np.array([(x, y, *sides) for y in ys for x in xs])
    variation = np.array([_variation(canvas.crop(box)) for box in boxes])
    is_deep = canvas.crop(boxes[0]).is_deep
    scale = np.quantile(variation, _BUSY_QUANTILE) if is_deep else 255
    kept = np.flatnonzero(variation > _FLAT * scale)
    return Found(canvas.size, kept, boxes[kept])


def _variation(tile: Frame) -> float:
    values = np.ascontiguousarray(tile.values.transpose(2, 0, 1), np.float32)
    known = np.isfinite(values).all(0) & (True if tile.missing is None else ~tile.missing[..., 0])
    if not known.any():
        return 0
    if not known.all():
        values[:, ~known] = np.median(values[:, known], 1, keepdims=True)
    means: np.ndarray = values
    for axis in 1, 2:
        starts = np.arange(0, means.shape[axis], _BLOCK)
        lengths = np.diff(starts, append=means.shape[axis]).astype(np.float32)
        means = np.add.reduceat(means, starts, axis) / (lengths[:, None] if axis == 1 else lengths)
    return float(max(np.ptp(means, (1, 2)).max(), _DEVIATIONS * values.std((1, 2)).max()))
