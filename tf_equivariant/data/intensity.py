"""From a file's values to levels, which run from 0 to 255."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np

from tf_equivariant.errors import UserError

IntensityRange = tuple[float, float] | None

# The share of all pixels that may be darker than black, and brighter than white.
_CLIPPED = 0.001
_PIXELS_AN_IMAGE = 4_096
_LARGEST_BEND = 1_000


@dataclasses.dataclass(frozen=True)
class Intensity:
    """How deep values become levels. A field has an entry for each channel, or one for all."""

    black: tuple[float, ...]
    white: tuple[float, ...]
    bend: tuple[float, ...] = ()  # k, where x in 0–1 becomes asinh(k x) / asinh(k); or no curve
    no_data: float | None = None

    def levels(self, values: Any, missing: Any, ops: ModuleType = np) -> Any:
        """Maps float32 [..., C] to float32 levels. NaN, infinity and no-data become `missing`.

        `ops` is NumPy or TensorFlow, so that the cache and the export share one formula.
        """
        black, white = np.array([self.black, self.white], np.float32)
        known = abs(values) < np.inf
        if self.no_data is not None:
            known &= values != np.float32(self.no_data)
        share = (ops.minimum(ops.maximum(values, black), white) - black) / (white - black)
        if self.bend:
            bend = np.array(self.bend, np.float32)
            share = ops.asinh(share * bend) / np.asinh(bend)
        return ops.where(known, share * np.float32(255), np.array(missing, np.float32))

    def between(self, black: float, white: float) -> Self:
        return dataclasses.replace(self, black=(black,), white=(white,))


class IntensityFit:
    """Finds each channel's range over many images, and keeps only a little of each."""

    def __init__(self, no_data: float | None) -> None:
        self.no_data = no_data
        self.pixels: list[np.ndarray] = []
        self.peaks: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        """Takes one image [H, W, C]."""
        values = values.astype(np.float32)
        values[~np.isfinite(values) | (values == np.float32(self.no_data))] = np.nan
        flat = values.reshape(-1, values.shape[2])
        chosen = np.random.RandomState(len(self.pixels)).randint(len(flat), size=_PIXELS_AN_IMAGE)
        self.pixels.append(flat[chosen])
        # The least of each 2×2, so that a hot pixel is no peak but a small source is.
        for axis in (0, 1):
            if values.shape[axis] > 1:
                values = np.fmin(np.delete(values, 0, axis), np.delete(values, -1, axis))
        self.peaks.append(np.fmax.reduce(values, (0, 1)))

    def intensity(self, limits: IntensityRange, curve: bool) -> Intensity:
        """Black and white are the given `limits`, or else fitted."""
        found = []
        for pixels, peaks in zip(np.vstack(self.pixels).T, np.vstack(self.peaks).T, strict=True):
            pixels, peaks = (x[~np.isnan(x)].astype(float) for x in (pixels, peaks))
            if not len(pixels):
                pixels = peaks = np.zeros(1)
            black, middle, white = np.quantile(pixels, [_CLIPPED, 0.5, 1 - _CLIPPED])
            # A few bright pixels may be all that an image has to show.
            white = max(white, np.median(peaks))
            if white <= black:
                white = max(*peaks, pixels.max())
            black, white = limits or (black, white if white > black else black + max(abs(black), 1))
            # The curve is straight up to about the usual level, which is the sky's.
            bend = (white - black) / max(middle - black, (white - black) / _LARGEST_BEND)
            found.append([black, white, max(bend, 1)])
        black, white, bend = map(_stored, np.transpose(found))
        return Intensity(black, white, bend if curve else (), self.no_data)


def _stored(values: Sequence[float]) -> tuple[float, ...]:
    """Rounds to float32, in the fewest digits."""
    return tuple(float(str(np.float32(value))) for value in values)


def is_mask(values: np.ndarray, intensity_range: IntensityRange) -> bool:
    """Whether a data set's 8-bit values are counts that the range is meant for, such as 0 and 1."""
    return intensity_range is not None and values.max() <= intensity_range[1] < 255


def type_white(dtype: np.dtype) -> int:
    return 255 if dtype == np.uint8 else 1 if dtype.kind == "f" else 65_535


def eight_bits(values: np.ndarray, limits: IntensityRange, white: int) -> np.ndarray:
    """Scales to uint8 with no fitting: from 0 to `white`, or between `limits`, which clip."""
    black, top = limits or (0, white)
    levels = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (top - black))
    levels[~np.isfinite(levels)] = 0
    # Resampled floats overshoot a little.
    if limits is None and (levels.min() < -8 or levels.max() > 263):
        raise UserError(
            f"values run from {np.nanmin(values):g} to {np.nanmax(values):g}, "
            f"not from 0 to {white}; give --intensity-range BLACK WHITE"
        )
    return levels.clip(0, 255).round().astype(np.uint8)
