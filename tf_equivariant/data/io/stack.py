"""`Stack`: the frames of an open file, which is what every reader yields.

`array_stack` makes one from an N-dimensional array. Axes have tifffile's letters: T is time, Z
depth, R position, Y rows, X columns, C, S and E channels, and Q and I are unnamed.
"""

import dataclasses
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.data.format import type_white

# These limits stop a damaged or hostile header from exhausting the memory.
PIXEL_LIMIT = 80_000_000  # In a frame.
_VALUE_LIMIT = 4 * PIXEL_LIMIT  # In a frame, over all its channels.
_FRAME_LIMIT = 5_000_000  # In a file.
TOO_MANY_PIXELS = (
    f"it has more than the limit of {PIXEL_LIMIT:,} pixels; shrink it, or give --tiles a tiled TIFF"
)
# An axis with no name is taken for channels up to this length, or more if the shape says so.
USUAL_CHANNELS = 16
# [S, S, N] is as likely to be S frames as one square image, once N is above both S and this.
_MOST_CHANNELS_OF_A_SMALL_SQUARE = 64


class Refusal(UserError):
    """Why a file cannot be read. Whoever catches it names the file."""


@dataclasses.dataclass(frozen=True)
class Stack:
    """An open file. Making one decodes nothing, and refuses what is past a limit."""

    count: int  # The number of frames.
    shape: tuple[int, int, int]  # A frame's (H, W, C), after its EXIF orientation.
    dtype: np.dtype
    axes: str  # As stored.
    frame: Callable[[int], np.ndarray]  # Decodes one frame's stored values.
    # Maps a frame's stored values and its number to values where higher is brighter. It is needed
    # for palettes, inverted grey, premultiplied alpha and DICOM's rescaling.
    shown: Callable[[np.ndarray, int], np.ndarray] | None = None
    colours: int = 0  # How many of the first channels could be read as a picture: 0, 1 or 3.
    rgb: bool = False  # Whether the file says that three channels are red, green and blue.
    alpha: bool = False  # Whether it says that the last channel is opacity.
    mode: str = ""  # Pillow's mode, if it has one.
    no_data: float | None = None  # The value that marks a missing pixel.
    frames_may_be_channels: bool = False
    notes: Sequence[str] = ()  # Warnings of what else the file holds, or of damage.
    sides: tuple[int, ...] = ()  # For an array, each stored axis's length.
    roles: str = ""  # For an array, whether each stored axis is read as T, Y, X or C.
    alpha_by_default: bool = False  # Whether its writer calls any fourth channel opacity.
    declared_white: int | None = None  # The value of white, if the file says.

    @property
    def white(self) -> int:
        """The value that is white unless a range is given or fitted."""
        return self.declared_white or type_white(self.dtype)

    def __post_init__(self) -> None:
        height, width, channels = self.shape
        if self.dtype.kind not in "biuf":
            raise Refusal(f"its values are {self.dtype}, not real numbers")
        if not self.count * height * width * channels:
            raise Refusal("it holds no pixels")
        if height * width > PIXEL_LIMIT:
            raise Refusal(TOO_MANY_PIXELS)
        if height * width * channels > _VALUE_LIMIT:
            raise Refusal(f"a frame has more than the limit of {_VALUE_LIMIT:,} values; tile it")
        if self.count > _FRAME_LIMIT:
            raise Refusal(f"it has more than the limit of {_FRAME_LIMIT:,} frames; split it")


def array_stack(
    shape: Sequence[int],
    dtype: Any,
    axes: str,
    read: Callable[[tuple[Any, ...]], np.ndarray],
    channels: int | None,
    orientation: int = 1,
    **facts: Any,
) -> Stack:
    """Sorts an array's axes into frames, rows, columns and channels.

    `read` maps an index, of integers and whole slices, to that part of the array. The expected
    number of `channels` decides what the unnamed axes are. `orientation` is EXIF's, from 1 to 8,
    and `facts` are further fields of the stack.
    """
    if len(shape) < 2:
        raise Refusal(f"an array of shape {list(shape)} is not an image")
    roles, ambiguous = _roles(shape, axes, channels)
    frames = [side for side, role in zip(shape, roles, strict=True) if role == "T"]
    kept = roles.replace("T", "")
    order = sorted(range(len(kept)), key=lambda axis: "YXC".index(kept[axis]))
    sides = shape[roles.index("Y")], shape[roles.index("X")]
    depth = math.prod(side for side, role in zip(shape, roles, strict=True) if role == "C")
    native = np.dtype(dtype).newbyteorder("=")

    def frame(number: int) -> np.ndarray:
        place = iter(np.unravel_index(number, frames) if frames else ())
        values = read(tuple(int(next(place)) if role == "T" else slice(None) for role in roles))
        values = np.asarray(values).transpose(order).reshape(*sides, depth)
        return np.array(upright(values, orientation), native, order="C")

    height, width = sides[::-1] if orientation > 4 else sides
    facts = {"colours": depth if depth in (1, 3) else 0, **facts}
    facts |= {"sides": tuple(map(int, shape)), "roles": roles, "frames_may_be_channels": ambiguous}
    size = int(height), int(width), int(depth)
    return Stack(int(math.prod(frames)), size, native, axes, frame, **facts)


def has_channels_last(shape: Sequence[int], channels: int | None) -> bool:
    """Returns whether an array's last three axes are [H, W, C], and not [C, H, W] or [T, H, W]."""
    first, middle, last = shape[-3:]
    if channels in (first, last) and first != last and channels != 1:
        return channels == last
    is_square, is_shortest = first == middle != last, last < min(first, middle)
    if len(shape) > 3 and channels != 1:
        # An earlier axis counts the images, so one of these three holds channels.
        return is_square or is_shortest
    if is_square:
        return last <= _MOST_CHANNELS_OF_A_SMALL_SQUARE or (is_shortest and channels != 1)
    return is_shortest and last <= USUAL_CHANNELS


def upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Rotates and flips [H, W, C] as an EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def needs_extra(kind: str, extra: str) -> Refusal:
    return Refusal(
        f"{kind} needs the '{extra}' extra: pip install '.[{extra}]' in the project's folder"
    )


def from_extra(module: str, kind: str) -> ModuleType:
    """Imports an optional library, or refuses with the extra to install: `kind` in lower case."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise needs_extra(kind, kind.lower()) from error


def _roles(shape: Sequence[int], axes: str, channels: int | None) -> tuple[str, bool]:
    """Returns T, Y, X or C for each axis; and whether the frames could as well be channels."""
    roles = ["C" if axis in "CSE" else axis if axis in "YX" else "T" for axis in axes]
    unnamed = [place for place, axis in enumerate(axes) if axis in "QI"]
    if "C" in roles or not unnamed:
        return "".join(roles), False
    last = unnamed[-1]
    # A saved array's last two axes are called rows and columns, whatever they are.
    if axes.endswith("QYX") and has_channels_last(shape, channels):
        return "".join(roles[:-3]) + "YXC", False
    others = math.prod(shape[:-2]) // max(shape[last], 1)
    if shape[last] == channels or (not channels and others > 1 and shape[last] <= USUAL_CHANNELS):
        roles[last] = "C"
        return "".join(roles), False
    return "".join(roles), others == 1 and shape[last] > 1
