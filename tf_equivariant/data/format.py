"""What a model takes, and how files are read for it.

From a file's values to levels, which run from 0 to 255.
"""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Frames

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

    def apply(self, values: Any, missing: Any, ops: ModuleType = np) -> Any:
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

    levels = apply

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


# Deep levels are kept as uint16, in steps of this share of a level.
STEPS = 257


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """Runs, exports and features store it, so a new field's default is the old behaviour."""

    height: int
    width: int
    channels: int
    intensity_range: IntensityRange = None  # as the user gave it
    centre_crop: bool = False
    pad: bool = False
    zoom: float = 1.0
    scale: float | None = None  # the model's pixels to one of a file's, if sizes are kept
    bands: int | None = None  # the channels of every file; None if any grey or RGB picture will do
    picked: tuple[int, ...] = ()  # those of the bands that the model takes, if not all
    colour: bool = True  # whether three channels are red, green and blue
    frames: Frames | None = None
    intensity: Intensity | None = None  # without one, deep values are rounded to 8 bits
    background: tuple[float, ...] = ()  # each channel's level; black if unknown
    no_data_8bit: int | None = None  # the level of a missing pixel in 8-bit data, as it was given

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def dtype(self) -> np.dtype:
        """That of prepared images, which have this shape and hold levels from 0 to 255."""
        return np.dtype(np.float32 if self.intensity else np.uint8)

    @property
    def batch_size(self) -> int:
        """Images to encode at once, so that memory does not depend on their size."""
        pixels = self.height * self.width * -(-self.channels // 16)
        return int(np.clip(2**17 // pixels, 8, 512))

    @property
    def is_rgb(self) -> bool:
        return self.colour and self.channels == 3

    @property
    def no_data(self) -> float | None:
        return self.intensity.no_data if self.intensity else self.no_data_8bit

    @property
    def rescales(self) -> bool:
        """Whether even an image of this shape is changed, so that none may be fitted twice."""
        return self.zoom != 1 or self.scale is not None

    def without_fitting(self) -> "ImageFormat":
        """Returns the format for images that are cut, padded and zoomed already."""
        return dataclasses.replace(self, centre_crop=False, pad=False, zoom=1.0, scale=None)

    def fill(self, channels: int | None = None) -> np.ndarray:
        """Returns the background's levels, float32 [C]; or for a picture of other `channels`."""
        levels = np.array(self.background or [0] * self.channels, np.float32)
        return levels if channels in (None, self.channels) else levels.mean(keepdims=True)

    def particulars(self) -> dict[str, Any]:
        """Returns the fields, beside the shape, that are not at their defaults."""
        usual = dataclasses.asdict(ImageFormat(*self.shape))
        return {k: v for k, v in dataclasses.asdict(self).items() if v != usual[k]}

    def conform(self, images: np.ndarray) -> np.ndarray:
        """Prepares levels [N, H, W, C] of any size, uint8 or float32, as the export does."""
        if images.shape[1:] == self.shape and not self.rescales:
            return self.unpack(self.pack(images))
        # Imported here, so that work on feature files does not wait for TensorFlow.
        from tf_equivariant.data.resizing import traced_fit

        return traced_fit(self, images.shape[-1], images.dtype.name)(images).numpy()

    def pack(self, prepared: np.ndarray) -> np.ndarray:
        """Returns prepared images in the integers that they are stored as."""
        if self.intensity:
            return (prepared * np.float32(STEPS)).round().astype(np.uint16)
        return prepared

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        return stored / np.float32(STEPS) if self.intensity else stored
