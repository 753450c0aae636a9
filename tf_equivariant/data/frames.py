"""One image out of a file or an array, and its levels.

Tells a real alpha channel from a stain or a band that was saved in its place.

From the values of an array, which has no header to give their units, to levels in 0–255.

An image's levels depend only on its own values and on the model's format, never on the images
beside it. The whole array is consulted only to choose a new format, or to warn or refuse.
"""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.settings import Frames
from tf_equivariant.data.format import ImageFormat, eight_bits
from tf_equivariant.data.io.stack import Refusal, Stack

# A cut-out is flat inside, but for its antialiased edges; a stain saturates in few of its pixels.
_LEAST_FLAT_SHARE = 0.1
# Noise makes over half of all pixels a peak or a trough of their row. Opacity is smooth.
_LARGEST_EXTREMA_SHARE = 0.1
# The median of a gradient that reaches opaque is about 0.5; a stain is mostly dark background.
_LEAST_GRADIENT_MEDIAN = 0.4
# A picture that is nowhere as opaque as this could hardly be seen.
_LEAST_PEAK = 0.5


def is_opacity(channel: np.ndarray, white: float, tagged_by_default: bool) -> bool:
    """Returns whether a channel that its file calls alpha is opacity.

    Args:
        channel: The values, [H, W].
        white: The value of an opaque pixel.
        tagged_by_default: Whether the file's writer calls any fourth channel alpha. Then the
            values must look like opacity. Otherwise they need only be possible as opacity.
    """
    peak = np.fmax.reduce(channel, None)
    if peak > 0 and (channel == peak).all():
        return True
    is_flat = np.count_nonzero(channel == peak) >= _LEAST_FLAT_SHARE * np.count_nonzero(channel > 0)
    if not tagged_by_default:
        return bool(is_flat or peak >= _LEAST_PEAK * white)
    if peak != white or _is_noisy(channel, white):
        return False
    return bool(is_flat or np.median(channel) >= _LEAST_GRADIENT_MEDIAN * white)


def _is_noisy(channel: np.ndarray, white: float) -> bool:
    left, middle, right = channel[:, :-2], channel[:, 1:-1], channel[:, 2:]
    extrema = (middle > np.maximum(left, right)) | (middle < np.minimum(left, right))
    translucent = (middle > 0) & (middle < white)
    return bool(np.count_nonzero(extrema & translucent) > _LARGEST_EXTREMA_SHARE * channel.size)


# Grey pictures that are saved as colour JPEG stray by this many levels.
_GREY_TOLERANCE = 2


class Form(NamedTuple):
    """How an image is stored."""

    height: int
    width: int
    channels: int
    dtype: str
    mode: str
    axes: str
    frames: int  # in its file
    note: str  # what was left out of it


@dataclasses.dataclass(frozen=True)
class Frame:
    values: np.ndarray  # [H, W, C] in the file's units, where higher is brighter; NaN if missing
    stack: Stack  # what it came from
    notes: tuple[str, ...] = ()
    missing: np.ndarray | None = None  # bool [H, W, 1], for 8-bit values, which have no NaN

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    @property
    def is_picture(self) -> bool:
        """Whether all that it holds is grey or colour, and perhaps opacity."""
        stack = self.stack
        whole = stack.colours + stack.alpha == self.values.shape[2]
        return whole and (stack.colours == 1 or stack.rgb)

    @property
    def has_colour(self) -> bool:
        """Whether it is RGB, and not an 8-bit grey picture that was saved with three channels."""
        if self.stack.colours != 3 or self.is_deep:
            return self.stack.colours == 3
        red, green, blue = (self.values[..., channel] for channel in range(3))
        spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
        return bool(spread.max() > _GREY_TOLERANCE)

    def form(self, image: ImageFormat) -> Form:
        """Returns its form, with a note of what reading it as `image` leaves out."""
        stack, (height, width, channels) = self.stack, self.values.shape
        notes = [*stack.notes, *self.notes]
        if not image.bands and stack.colours + stack.alpha < channels:
            notes.append(f"only {stack.colours} of its {channels} channels are read, as a picture")
        mode = f"{channels} channels"
        if self.is_picture:
            mode = ("L" if stack.colours == 1 else "RGB") + "A" * stack.alpha
        facts = stack.dtype.name, stack.mode or mode, stack.axes, stack.count
        return Form(height, width, channels, *facts, "; ".join(notes))

    def intensities(self, image: ImageFormat) -> np.ndarray:
        """Returns [H, W, C] in 0–255: float32 for deep values and a deep format, or else uint8.

        A picture keeps its own 1 or 3 channels, and its transparency is laid on white. Missing
        pixels become the background.
        """
        levels = self._levels_on_white(image)
        if (missing := self._missing_pixels(levels, image)) is None:
            return levels
        return np.where(missing, image.fill().round().astype(np.uint8), levels)

    levels = intensities

    def known_levels(self, image: ImageFormat) -> np.ndarray:
        """Returns the same levels as float32, with NaN for missing pixels."""
        image = dataclasses.replace(image, background=(np.nan,) * image.channels)
        levels = self._levels_on_white(image)
        missing = self._missing_pixels(levels, image)
        return np.where(False if missing is None else missing, np.float32("nan"), levels)

    def _missing_pixels(self, levels: np.ndarray, image: ImageFormat) -> np.ndarray | None:
        if image.no_data_8bit is None or levels.dtype != np.uint8:
            return self.missing
        marked = (levels == image.no_data_8bit).all(2, keepdims=True)
        return marked if self.missing is None else marked | self.missing

    def _levels_on_white(self, image: ImageFormat) -> np.ndarray:
        values = self.chosen(image.bands, image.picked)
        if not self.is_deep:
            levels = values
        elif image.intensity:
            levels = image.intensity.levels(values.astype(np.float32), image.fill(values.shape[2]))
        else:
            levels = eight_bits(values, image.intensity_range, self.stack.white)
        if image.bands or not self.stack.alpha:
            return levels
        opacity = self.values[..., -1:]
        if self.is_deep:
            opacity = eight_bits(opacity, (0, self.stack.white), 0)
        if levels.dtype != np.uint8:
            return 255 - (255 - levels) * (opacity / np.float32(255))
        return 255 - (((255 - levels).astype(np.uint16) * opacity + 127) // 255).astype(np.uint8)

    def chosen(self, bands: int | None, picked: tuple[int, ...]) -> np.ndarray:
        """Returns the values of the channels that a model takes."""
        channels = self.values.shape[2]
        has = counted(channels, "channel")
        if bands and channels != bands:
            raise Refusal(f"it has {has}, and the model takes files of {bands}")
        if bands:
            return self.values[..., picked] if picked else self.values
        if not self.stack.colours:
            raise Refusal(f"it has {has}, which are not a grey or RGB picture")
        return self.values[..., : self.stack.colours]


def frame_of(stack: Stack, number: int = 0) -> Frame:
    """Returns one frame, with the values that the file means by those that it stores."""
    values = stack.frame(number)
    missing = None
    if stack.no_data is not None and values.dtype != bool:
        with np.errstate(over="ignore"):
            missing = values == (np.float32 if values.dtype == np.float32 else float)(stack.no_data)
    if values.dtype == bool and not stack.shown:
        values = values * np.uint8(255)
    values = stack.shown(values, number) if stack.shown else values
    if stack.alpha_by_default and not is_opacity(values[..., -1], stack.white, True):
        stack = dataclasses.replace(stack, alpha=False)
    if missing is None or not missing.any():
        return Frame(values, stack)
    if values.dtype != np.uint8:
        return Frame(np.where(missing, np.float32("nan"), values), stack)
    # With only 256 levels, one channel of a valid pixel often equals the mark, as in pure red.
    channels = missing.shape[2] - stack.alpha
    return Frame(values, stack, missing=missing[..., :channels].all(2, keepdims=True))


def whole_stack(stack: Stack, frames: Frames | None, no_data: float | None = None) -> Frame:
    """Returns the one image that stands for a stack. It is read a frame at a time."""
    first = frame_of(stack)
    if stack.count == 1 or frames == "first":
        return first
    if frames not in ("mean", "max"):
        hint = ", or --channels if they are channels" if stack.unsure else ""
        note = f"only the first of its frames is read; give --frames each, mean or max{hint}"
        return dataclasses.replace(first, notes=(note,))
    total, counts = np.full(stack.shape[:2] + first.values.shape[2:], np.nan), np.zeros(1)
    for number in range(stack.count):
        frame = frame_of(stack, number) if number else first
        values = frame.values
        if first.is_deep:
            known = np.isfinite(values) & (values != no_data)
        else:
            known = ~(values == no_data).all(2, keepdims=True)
            known = known if frame.missing is None else known & ~frame.missing
        counts = counts + known
        merged = np.fmax(total, values) if frames == "max" else np.nan_to_num(total) + values
        total = np.where(known, merged, total)
    total = total / counts.clip(1) if frames == "mean" else total
    if first.is_deep:
        return Frame(total.astype(np.float32), first.stack)
    levels = np.nan_to_num(total).round().astype(np.uint8)
    return Frame(levels, first.stack, missing=None if counts.all() else counts == 0)


def array_frame(values: np.ndarray) -> Frame:
    """Takes [H, W, C] with no file. Three channels are colours only if they have 8 bits."""
    height, width, channels = values.shape
    colours, rgb = channels if channels in (1, 3) else 0, channels == 3 and values.dtype == np.uint8
    shape = height, width, channels
    return frame_of(Stack(1, shape, values.dtype, "YXC", lambda _: values, None, colours, rgb))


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
