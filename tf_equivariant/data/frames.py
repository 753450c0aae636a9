"""`Frame`: one decoded image, and its conversion to intensities.

`frame_of` takes a frame from an open file, `whole_stack` projects all of them to one, and
`array_frame` wraps an array. An image's intensities depend only on its own values and on the
model's format, never on the images beside it.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_equivariant.core.errors import counted
from tf_equivariant.core.settings import Frames
from tf_equivariant.data.format import ImageFormat, to_8_bits
from tf_equivariant.data.io.stack import Refusal, Stack

# A grey picture that was saved as a colour JPEG has channels that differ by up to this much.
_GREY_TOLERANCE = 2

# These tell a real alpha channel from a stain or a band that was saved in its place.
# A cut-out is flat inside, but for its antialiased edges; a stain saturates in few of its pixels.
_LEAST_FLAT_FRACTION = 0.1
# Noise makes over half of all pixels a peak or a trough of their row. Opacity is smooth.
_LARGEST_EXTREMA_FRACTION = 0.1
# The median of a gradient that reaches opaque is about 0.5; a stain is mostly dark background.
_LEAST_GRADIENT_MEDIAN = 0.4
# A picture that is nowhere as opaque as this could hardly be seen.
_LEAST_PEAK_OPACITY = 0.5


class Form(NamedTuple):
    """How an image is stored. The fields are columns of the image cache."""

    height: int
    width: int
    channels: int
    dtype: str
    mode: str  # In Pillow's terms, or as in "5 channels".
    axes: str  # In tifffile's letters.
    frames: int  # The number in its file.
    note: str  # What reading it left out.


@dataclasses.dataclass(frozen=True)
class Frame:
    """One image as its file means it, at its own size and bit depth."""

    values: np.ndarray  # [H, W, C] in the file's units. Higher is brighter, and NaN is missing.
    stack: Stack  # The file that it came from.
    notes: tuple[str, ...] = ()
    missing: np.ndarray | None = None  # bool [H, W, 1], for 8-bit values, which have no NaN.

    @property
    def is_deep(self) -> bool:
        """Whether it has a high bit depth."""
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
        """Returns [H, W, C] in 0–255: float32 if it and the format are high-bit-depth, or uint8.

        A picture keeps its own 1 or 3 channels, and its transparency is composited on white.
        Missing pixels become the background.
        """
        pixels = self._composited(image)
        if (missing := self._missing_pixels(pixels, image)) is None:
            return pixels
        return np.where(missing, image.fill().round().astype(np.uint8), pixels)

    def intensities_with_nan(self, image: ImageFormat) -> np.ndarray:
        """Returns the intensities as float32, with NaN for missing pixels."""
        image = dataclasses.replace(image, background=(np.nan,) * image.channels)
        pixels = self._composited(image)
        missing = self._missing_pixels(pixels, image)
        return np.where(False if missing is None else missing, np.float32("nan"), pixels)

    def _missing_pixels(self, pixels: np.ndarray, image: ImageFormat) -> np.ndarray | None:
        if image.no_data_8bit is None or pixels.dtype != np.uint8:
            return self.missing
        marked = (pixels == image.no_data_8bit).all(2, keepdims=True)
        return marked if self.missing is None else marked | self.missing

    def _composited(self, image: ImageFormat) -> np.ndarray:
        values = self.chosen(image.bands, image.picked)
        if not self.is_deep:
            pixels = values
        elif image.intensity:
            pixels = image.intensity.apply(values.astype(np.float32), image.fill(values.shape[2]))
        else:
            pixels = to_8_bits(values, image.intensity_range, self.stack.white)
        if image.bands or not self.stack.alpha:
            return pixels
        opacity = self.values[..., -1:]
        if self.is_deep:
            opacity = to_8_bits(opacity, (0, self.stack.white), 0)
        if pixels.dtype != np.uint8:
            return 255 - (255 - pixels) * (opacity / np.float32(255))
        return 255 - (((255 - pixels).astype(np.uint16) * opacity + 127) // 255).astype(np.uint8)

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
    """Returns one frame, with palettes, rescaling and the no-data value applied."""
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
    # With only 256 values, one channel of a valid pixel often equals the mark, as in pure red.
    channels = missing.shape[2] - stack.alpha
    return Frame(values, stack, missing=missing[..., :channels].all(2, keepdims=True))


def whole_stack(stack: Stack, frames: Frames | None, no_data: float | None = None) -> Frame:
    """Returns the first frame, or the mean or maximum projection, read a frame at a time."""
    first = frame_of(stack)
    if stack.count == 1 or frames == "first":
        return first
    if frames not in ("mean", "max"):
        hint = ", or --channels if they are channels" if stack.frames_may_be_channels else ""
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
    pixels = np.nan_to_num(total).round().astype(np.uint8)
    return Frame(pixels, first.stack, missing=None if counts.all() else counts == 0)


def array_frame(values: np.ndarray) -> Frame:
    """Wraps an array [H, W, C]. Three channels are RGB only if they have 8 bits."""
    height, width, channels = values.shape
    colours, rgb = channels if channels in (1, 3) else 0, channels == 3 and values.dtype == np.uint8
    shape = height, width, channels
    stack = Stack(1, shape, values.dtype, "YXC", lambda _: values, colours=colours, rgb=rgb)
    return frame_of(stack)


def is_opacity(channel: np.ndarray, white: float, tagged_by_default: bool) -> bool:
    """Returns whether a channel [H, W] that its file calls alpha is opacity, from 0 to `white`.

    If the file's writer calls any fourth channel alpha (`tagged_by_default`), the values must look
    like opacity. Otherwise they need only be possible as opacity.
    """
    peak = np.fmax.reduce(channel, None)
    if peak > 0 and (channel == peak).all():
        return True
    at_peak, visible = np.count_nonzero(channel == peak), np.count_nonzero(channel > 0)
    is_flat = at_peak >= _LEAST_FLAT_FRACTION * visible
    if not tagged_by_default:
        return bool(is_flat or peak >= _LEAST_PEAK_OPACITY * white)
    if peak != white or _is_noisy(channel, white):
        return False
    return bool(is_flat or np.median(channel) >= _LEAST_GRADIENT_MEDIAN * white)


def _is_noisy(channel: np.ndarray, white: float) -> bool:
    left, middle, right = channel[:, :-2], channel[:, 1:-1], channel[:, 2:]
    extrema = (middle > np.maximum(left, right)) | (middle < np.minimum(left, right))
    translucent = (middle > 0) & (middle < white)
    return bool(np.count_nonzero(extrema & translucent) > _LARGEST_EXTREMA_FRACTION * channel.size)
