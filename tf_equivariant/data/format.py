"""`ImageFormat`: the shape of a model's input, and how a file's values are mapped to it.

Two terms run through this package. *Values* are what a file stores, in its own type and units.
*Intensities* are what a model takes, from 0 to 255: uint8 for 8-bit data, and float32 for
high-bit-depth data. An image is *prepared* once it has intensities at the model's shape.
"""

import dataclasses
from types import ModuleType
from typing import Any, Literal, Self

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Frames

# The values of black and white, in a file's own units.
IntensityRange = tuple[float, float] | None

# High-bit-depth intensities are stored as uint16, with this many steps to one: 255 × 257 = 65,535.
STEPS = 257
# Resampled floats overshoot black and white. This many intensities are clipped without complaint.
OVERSHOOT = 8
# The fields of an `ImageFormat` that say how regions are cut.
REGION_FIELDS = ("regions", "tiles", "box_margin", "hide_neighbours")
# The pixels in a batch for inference. More is faster, and takes more memory.
_BATCH_PIXELS = 2**17


@dataclasses.dataclass(frozen=True)
class Intensity:
    """A contrast stretch from high-bit-depth values to intensities.

    It is linear, or the asinh stretch of astronomy (Lupton et al., 2004). Each tuple has an entry
    for each channel, or one for all.
    """

    black: tuple[float, ...]
    white: tuple[float, ...]
    bend: tuple[float, ...] = ()  # k, where x in 0–1 becomes asinh(k x) / asinh(k). Empty: linear.
    no_data: float | None = None  # The value that marks a missing pixel.

    def apply(self, values: Any, missing: Any, ops: ModuleType = np) -> Any:
        """Maps float32 values [..., C] to intensities; NaN, infinity and no-data to `missing`.

        `ops` is NumPy or TensorFlow, so that the cache and the export share one formula.
        """
        black, white = np.array([self.black, self.white], np.float32)
        known = abs(values) < np.inf
        if self.no_data is not None:
            known &= values != np.float32(self.no_data)
        fraction = (ops.minimum(ops.maximum(values, black), white) - black) / (white - black)
        if self.bend:
            bend = np.array(self.bend, np.float32)
            fraction = ops.asinh(fraction * bend) / np.asinh(bend)
        return ops.where(known, fraction * np.float32(255), np.array(missing, np.float32))

    def between(self, black: float, white: float) -> Self:
        return dataclasses.replace(self, black=(black,), white=(white,))


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """The shape of a model's input, and all that decides how an image is brought to it.

    Runs, exports and feature files store these fields, and the repr is a key of the image cache.
    """

    height: int
    width: int
    channels: int
    intensity_range: IntensityRange = None  # As the user gave it.
    centre_crop: bool = False
    pad: bool = False
    zoom: float = 1.0
    scale: float | None = None  # The model's pixels to one of a file's, with --keep-size.
    bands: int | None = None  # The channels of every file; None if any grey or RGB picture fits.
    picked: tuple[int, ...] = ()  # The bands that the model takes, if not all.
    colour: bool = True  # Whether three channels are red, green and blue.
    frames: Frames | None = None  # What stands for a file of several frames.
    intensity: Intensity | None = None  # Without one, all values are rounded to 8 bits.
    background: tuple[float, ...] = ()  # Each channel's intensity; black if empty.
    no_data_8bit: int | None = None  # The value of a missing pixel in 8-bit data, as given.
    # The rest say which regions of a file the model takes, if not the whole of it.
    regions: Literal["given", "auto", "tiles"] | None = None
    tiles: int | None = None  # Their side, in the file's pixels.
    box_margin: float = 0.0  # Around an object's box, as a share of its longer side.
    hide_neighbours: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def dtype(self) -> np.dtype:
        """The type of prepared images."""
        return np.dtype(np.float32 if self.intensity else np.uint8)

    @property
    def batch_size(self) -> int:
        """The number of images to encode at once, so that memory does not depend on their size."""
        pixels = self.height * self.width * -(-self.channels // 16)
        return int(np.clip(_BATCH_PIXELS // pixels, 8, 512))

    @property
    def is_rgb(self) -> bool:
        return self.colour and self.channels == 3

    @property
    def no_data(self) -> float | None:
        return self.intensity.no_data if self.intensity else self.no_data_8bit

    @property
    def rescales(self) -> bool:
        """Whether even an image of this shape is resized, so that none may be prepared twice."""
        return self.zoom != 1 or self.scale is not None

    def at_size(self, height: int, width: int) -> Self:
        """Returns the format that shows the same part of an image at another size."""
        scale = self.scale and self.scale * min(height / self.height, width / self.width)
        return dataclasses.replace(self, height=height, width=width, scale=scale)

    def without_fitting(self) -> Self:
        """Returns the format for images that are already cropped, padded and zoomed."""
        return dataclasses.replace(self, centre_crop=False, pad=False, zoom=1.0, scale=None)

    def fill(self, channels: int | None = None) -> np.ndarray:
        """Returns the background intensity, float32 [C]; or its mean, for other `channels`."""
        fill = np.array(self.background or [0] * self.channels, np.float32)
        return fill if channels in (None, self.channels) else fill.mean(keepdims=True)

    def non_defaults(self) -> dict[str, Any]:
        """Returns the fields, beside the shape, that are not at their defaults."""
        defaults = dataclasses.asdict(ImageFormat(*self.shape))
        return {k: v for k, v in dataclasses.asdict(self).items() if v != defaults[k]}

    def pack(self, prepared: np.ndarray) -> np.ndarray:
        """Returns prepared images as the integers that are stored: uint8 or uint16."""
        if self.intensity:
            return (prepared * np.float32(STEPS)).round().astype(np.uint16)
        return prepared

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        return stored / np.float32(STEPS) if self.intensity else stored


def type_white(dtype: np.dtype) -> int:
    """Returns the value that is white by convention: 255, 65,535, or 1 for floats."""
    return 255 if dtype == np.uint8 else 1 if dtype.kind == "f" else 65_535


def to_8_bits(values: np.ndarray, limits: IntensityRange, white: int) -> np.ndarray:
    """Scales values linearly to uint8: from 0 to `white`, or between `limits`, which clip."""
    black, top = limits or (0, white)
    scaled = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (top - black))
    scaled[~np.isfinite(scaled)] = 0
    if limits is None and (scaled.min() < -OVERSHOOT or scaled.max() > 255 + OVERSHOOT):
        raise UserError(
            f"values run from {np.nanmin(values):g} to {np.nanmax(values):g}, "
            f"not from 0 to {white}; give --intensity-range BLACK WHITE"
        )
    return scaled.clip(0, 255).round().astype(np.uint8)
