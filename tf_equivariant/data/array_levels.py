"""From the values of an array, which has no header to give their units, to levels in 0–255.

An image's levels depend only on its own values and on the model's format, never on the images
beside it. The whole array is consulted only to choose a new format, or to warn or refuse.
"""

import logging

import numpy as np

from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Frame, array_frame
from tf_equivariant.data.intensity import eight_bits
from tf_equivariant.errors import UserError

logger = logging.getLogger(__name__)

# Values up to 16 or so could be in any units. Above that, they can be 8-bit levels.
_LEAST_PEAK_LEVEL = 32
# Resampled floats overshoot 1 by up to this much, as `eight_bits` allows.
_LARGEST_UNIT_FLOAT = 263 / 255
# This many images show whether an array's values are whole levels.
_SAMPLE = 256


class ArrayFrame(Frame):
    """One image of an array."""

    def _levels_on_white(self, image: ImageFormat) -> np.ndarray:
        values = _as_8_bits(self.values[None], image)[0]
        return array_frame(values)._levels_on_white(image)


def array_levels(images: np.ndarray, image: ImageFormat) -> np.ndarray:
    """Returns the levels [N, H, W, C'] of values [N, H, W, C] of any real type."""
    # One above another, since the rest does not depend on the image.
    stacked = _as_8_bits(images, image).reshape(-1, *images.shape[2:])
    return array_frame(stacked).levels(image).reshape(*images.shape[:3], -1)


def _as_8_bits(images: np.ndarray, image: ImageFormat) -> np.ndarray:
    """Returns uint8 for an 8-bit model. A high-bit-depth model takes the values as they are."""
    limits = image.intensity_range
    if image.intensity:
        return images
    if images.dtype == np.uint8:
        # A range that ends below 255 is meant for counts, such as a mask's 0 and 1.
        is_scaled = limits is not None and limits[1] < 255
        return eight_bits(images, limits, 255) if is_scaled else images
    if limits:
        return eight_bits(images, limits, 255)
    levels, whites = np.empty(images.shape, np.uint8), own_whites(images)
    for white in np.unique(whites).tolist():
        levels[whites == white] = eight_bits(images[whites == white], None, white)
    return levels


def own_whites(images: np.ndarray) -> np.ndarray:
    """Returns 1, 255 or 65,535 for each of [N, H, W, C]: the least white that its values fit."""
    peaks = np.fmax.reduce(images, (1, 2, 3))
    if images.dtype.kind == "f":
        return np.where(peaks > _LARGEST_UNIT_FLOAT, 255, 1)
    return np.where((peaks > 255) | (images.dtype == np.uint16), 65_535, 255)


def common_white(images: np.ndarray) -> int | None:
    """Returns the value of white if all of [N, H, W, C] are 8-bit levels in another type."""
    if images.dtype == np.uint8:
        return None
    white = int(own_whites(images).max())
    if not 0 <= images.min() <= images.max() <= white:
        return None
    levels = images[:: max(len(images) // _SAMPLE, 1)] * np.float32(255 / white)
    is_whole = np.abs(levels - levels.round()).max() < 1e-3
    return white if is_whole and levels.max() >= _LEAST_PEAK_LEVEL else None


def check_units(images: np.ndarray, image: ImageFormat) -> None:
    """Refuses floats in units that an 8-bit model cannot know, and warns if images disagree."""
    if image.intensity or image.intensity_range or images.dtype == np.uint8:
        return
    peak = np.fmax.reduce(images, None)
    if _LARGEST_UNIT_FLOAT < peak < _LEAST_PEAK_LEVEL and (images % 1 > 0).any():
        raise UserError(
            f"values run from {np.nanmin(images):g} to {peak:g}, not from 0 to 1 or to 255; "
            "give --intensity-range BLACK WHITE"
        )
    whites = own_whites(images)[images.any((1, 2, 3))]
    if len(np.unique(whites)) > 1:
        logger.warning(
            "white is read as %d in %d images, which have no higher value, and as %d in the rest; "
            "--intensity-range 0 %d reads all of them alike",
            *(whites.min(), np.count_nonzero(whites == whites.min()), whites.max(), whites.max()),
        )
