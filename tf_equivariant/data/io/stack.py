"""What every reader gives: a file's frames, and what it says of them."""

import dataclasses
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.data.format import type_white

PIXEL_LIMIT = 80_000_000
VALUE_LIMIT = 4 * PIXEL_LIMIT
FRAME_LIMIT = 5_000_000
TOO_MANY_PIXELS = f"it has more than the limit of {PIXEL_LIMIT:,} pixels; shrink or tile it"
# An axis that nothing names passes for channels up to this length, or more if the shape says so.
USUAL_CHANNELS = 16
# [S, S, N] is as likely to be S frames as one square image, once N is above both S and this.
_MOST_CHANNELS_OF_A_SMALL_SQUARE = 64


class Refusal(UserError):
    """Why a file cannot be read. Whoever catches it names the file."""


@dataclasses.dataclass(frozen=True)
class Stack:
    """An open file. Making one decodes nothing, and refuses what is past a limit."""

    count: int  # of frames
    shape: tuple[int, int, int]  # a frame's (H, W, C), upright
    dtype: np.dtype
    axes: str  # as stored, in tifffile's letters; Q or I where the file does not say
    frame: Callable[[int], np.ndarray]  # the stored values of one
    # Where a higher value is not a brighter one, as with a palette, this makes it so. It takes a
    # frame's stored values and its number.
    shown: Callable[[np.ndarray, int], np.ndarray] | None = None
    colours: int = 0  # how many of the first channels could pass for a picture: 0, 1 or 3
    rgb: bool = False  # whether the file says that three channels are red, green and blue
    alpha: bool = False  # whether it says that the last channel is opacity
    mode: str = ""  # Pillow's name for the form, if it has one
    no_data: float | None = None
    unsure: bool = False  # whether its frames could as well be channels
    notes: Sequence[str] = ()  # what else it holds, or what is amiss
    # For an array: each stored axis's length, and whether it is read as T, Y, X or C.
    sides: tuple[int, ...] = ()
    roles: str = ""
    alpha_by_default: bool = False  # whether its writer calls any fourth channel opacity
    declared_white: int | None = None  # the value of white, if the file says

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
        if height * width * channels > VALUE_LIMIT:
            raise Refusal(f"a frame has more than the limit of {VALUE_LIMIT:,} values; tile it")
        if self.count > FRAME_LIMIT:
            raise Refusal(f"it has more than the limit of {FRAME_LIMIT:,} frames; split it")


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

    Args:
        shape: The array's.
        dtype: Its type, in any byte order.
        axes: A letter for each axis.
        read: From an index, of integers and whole slices, to that part of the array.
        channels: How many are expected. It decides what the unnamed axes are.
        orientation: As in EXIF.
        facts: More fields of the stack.
    """
    if len(shape) < 2:
        raise Refusal(f"an array of shape {list(shape)} is not an image")
    roles, unsure = _roles(shape, axes, channels)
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
    facts |= {"sides": tuple(map(int, shape)), "roles": roles}
    size = int(height), int(width), int(depth)
    return Stack(int(math.prod(frames)), size, native, axes, frame, unsure=unsure, **facts)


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


def unnamed_axes(rank: int) -> str:
    return "Q" * (rank - 2) + "YX"


def upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Turns [H, W, C] as an EXIF orientation says."""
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
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise needs_extra(kind, kind.lower()) from error
