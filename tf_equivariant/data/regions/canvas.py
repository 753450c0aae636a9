"""A frame to cut regions from: a decoded image, or a large TIFF that is read window by window."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.core.settings import Frames
from tf_equivariant.data.frames import Frame, frame_of, whole_stack
from tf_equivariant.data.io import open_stack, reading
from tf_equivariant.data.io.stack import USUAL_CHANNELS
from tf_equivariant.data.io.tiff_windows import TiffWindows
from tf_equivariant.data.regions.boxes import Size


class Canvas(NamedTuple):
    size: Size
    crop: Callable[[np.ndarray], Frame]  # from a box that lies within it

    def whole(self) -> Frame:
        return self.crop(np.array([0, 0, *self.size]))


def open_canvas(
    path: Path,
    number: int | None = None,
    channels: int | None = None,
    frames: Frames | None = None,
    no_data: float | None = None,
) -> Canvas:
    """Opens the frame `number` of a file; or with None, the whole of it as `frames` says."""
    if number is None and (windows := TiffWindows.open(path)):
        return Canvas(windows.size, lambda box: frame_of(windows.window(*map(int, box))))
    with open_stack(path, channels) as stack, reading(path):
        frame = whole_stack(stack, frames, no_data) if number is None else frame_of(stack, number)

    def crop(box: np.ndarray) -> Frame:
        missing = None if frame.missing is None else frame.missing[window_of(box)]
        return dataclasses.replace(frame, values=frame.values[window_of(box)], missing=missing)

    return Canvas((frame.values.shape[1], frame.values.shape[0]), crop)


def open_unassisted(
    path: Path, number: int | None, frames: Frames | None = None, no_data: float | None = None
) -> Canvas:
    """Opens a frame with no model to say what its channels are, and marks its missing pixels.

    A few unnamed pages are then channels, as a new run takes them.
    """
    channels = None
    if number is None and not frames and not TiffWindows.open(path):
        with open_stack(path) as stack:
            if stack.frames_may_be_channels and stack.count <= USUAL_CHANNELS:
                channels = stack.count
    canvas = open_canvas(path, number, channels, frames, no_data)

    def crop(box: np.ndarray) -> Frame:
        part = canvas.crop(box)
        is_marked = part.values == (
            np.float32(no_data) if part.values.dtype == np.float32 else no_data
        )
        marked = is_marked.any(2) if part.is_deep else is_marked.all(2)
        missing = marked[..., None] | (False if part.missing is None else part.missing)
        return dataclasses.replace(part, missing=missing)

    return canvas if no_data is None else Canvas(canvas.size, crop)


def canvas_size(path: Path) -> Size:
    """Reads only the file's header."""
    if windows := TiffWindows.open(path):
        return windows.size
    with open_stack(path) as stack:
        return stack.shape[1], stack.shape[0]


def window_of(box: np.ndarray) -> tuple[slice, slice]:
    """Returns the index of a box in an array [H, W, ...]."""
    x, y, width, height = box
    return slice(y, y + height), slice(x, x + width)
