"""An image at ever coarser scales."""

import math

import numpy as np

from tf_equivariant.analysis.registration.motions import similarity
from tf_equivariant.analysis.registration.resampling import fill_missing

LEAST_SIDE = 8
_COARSEST_SIDE = 24


class Pyramid:
    """Level k is float32 [C, H / 2ᵏ, W / 2ᵏ]. Each channel has a mean of 0 and a deviation of 1.

    Args:
        image: [H, W] or [H, W, C], of any type and in any units.
    """

    def __init__(self, image: np.ndarray) -> None:
        self.size = image.shape[:2]
        planes = np.moveaxis(np.atleast_3d(image), -1, 0)
        planes = planes.astype(np.result_type(image.dtype, np.float32), order="C")
        if image.dtype.kind == "f":
            fill_missing(planes)
        # First, since a flat channel's mean is not exact, and the rest would be scaled up.
        planes -= planes[:, :1, :1].copy()
        planes /= np.abs(planes).max((1, 2), keepdims=True) + np.finfo(planes.dtype).tiny
        planes -= planes.mean((1, 2), keepdims=True)
        planes /= np.sqrt(np.square(planes).mean((1, 2), keepdims=True)) + 1e-12
        self.levels = levels_of(planes.astype(np.float32, copy=False))

    def side(self, level: int) -> float:
        """Returns the side of a square of that level's area."""
        return math.sqrt(self.levels[level][0].size)

    def level_within(self, side: float) -> int:
        """Returns the finest level with at most that side, or else the coarsest."""
        last = len(self.levels) - 1
        return next((level for level in range(last) if self.side(level) <= side), last)

    def nearest(self, step: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the level for samples `step` pixels apart, and the matrix from pixels to it."""
        level = min(round(math.log2(max(step, 1))), len(self.levels) - 1)
        return self.levels[level], to_level(level)


def levels_of(planes: np.ndarray) -> list[np.ndarray]:
    """Returns [C, H, W] as it is, and then halved again and again."""
    levels = [planes]
    while planes[0].size >= (2 * _COARSEST_SIDE) ** 2 and min(planes.shape[1:]) >= 2 * LEAST_SIDE:
        planes = np.ascontiguousarray(_halved(_halved(planes).swapaxes(1, 2)).swapaxes(1, 2))
        levels.append(planes)
    return levels


def to_level(level: int) -> np.ndarray:
    """Returns the matrix from an image's pixels to those of a level."""
    return similarity(np.full(2, (0.5**level - 1) / 2), zoom=0.5**level)


def _halved(planes: np.ndarray) -> np.ndarray:
    """Halves the second axis with the filter [1, 3, 3, 1] / 8."""
    even, odd = planes[:, :-1:2], planes[:, 1::2]
    total = 3 * (even + odd)
    total[:, 1:] += odd[:, :-1]
    total[:, :-1] += even[:, 1:]
    total[:, 0] += even[:, 0]
    total[:, -1] += odd[:, -1]
    total /= 8
    return total
