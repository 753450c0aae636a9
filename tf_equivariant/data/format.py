"""What a model takes, and how files are read for it."""

import dataclasses
from typing import Any

import numpy as np

from tf_equivariant.data.intensity import Intensity, IntensityRange
from tf_equivariant.settings import Frames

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
        from tf_equivariant.data.fitting import traced_fit

        return traced_fit(self, images.shape[-1], images.dtype.name)(images).numpy()

    def pack(self, prepared: np.ndarray) -> np.ndarray:
        """Returns prepared images in the integers that they are stored as."""
        if self.intensity:
            return (prepared * np.float32(STEPS)).round().astype(np.uint16)
        return prepared

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        return stored / np.float32(STEPS) if self.intensity else stored
