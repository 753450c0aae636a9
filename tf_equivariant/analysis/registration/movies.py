"""What is registered: a file of many frames, a folder, a video or an array."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tf_equivariant.analysis.registration import video
from tf_equivariant.analysis.registration.frame_files import by_time, frame_names
from tf_equivariant.analysis.registration.tiff_metadata import stored_form
from tf_equivariant.data.frames import frame_of
from tf_equivariant.data.readers import UnreadableImage, open_stack
from tf_equivariant.data.readers.stack import Stack, array_stack
from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike, as_path

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Movie:
    stack: Stack  # any of whose frames may raise `UnreadableImage`
    ids: list[str]
    header: Path | None = None  # the file that may say how large a pixel is
    interval: float | None = None  # seconds between frames

    def times(self) -> np.ndarray:
        """Returns the frames' numbers [series, time, depth].

        The slices of one time move together. Series, such as stage positions, are unrelated.
        """
        stack = self.stack
        kept = [axis for axis, role in enumerate(stack.roles) if role == "T"]
        letters = "".join(stack.axes[axis] for axis in kept)
        numbers = np.arange(stack.count).reshape([stack.sides[axis] for axis in kept] or -1)
        if "T" in letters and "Z" in letters:
            numbers = np.moveaxis(numbers, [letters.index("T"), letters.index("Z")], [-2, -1])
        else:
            numbers = np.moveaxis(numbers, max(letters.find("T"), letters.find("Z")), -1)[..., None]
        return numbers.reshape(-1, *numbers.shape[-2:])


@contextmanager
def open_movie(source: np.ndarray | PathLike) -> Iterator[Movie]:
    if isinstance(source, np.ndarray):
        if source.ndim not in (3, 4):
            raise UserError(f"frames must be [T, H, W] or [T, H, W, C], not {list(source.shape)}")
        axes = "TYXS"[: source.ndim]
        stack = array_stack(source.shape, source.dtype, axes, source.__getitem__, None)
        yield Movie(stack, [str(number) for number in range(stack.count)])
    elif (path := as_path(source, "the stack")).is_dir():
        yield _folder(path)
    elif path.suffix.lower() in video.SUFFIXES:
        with video.open_video(path) as (stack, interval):
            yield Movie(stack, _numbered(path, stack), interval=interval)
    else:
        with open_stack(path) as stack:
            for note in stack.notes:
                logger.warning("%s: %s", path, note)
            yield Movie(movable(stack, path), _numbered(path, stack), path)


@contextmanager
def open_still(path: Path) -> Iterator[Stack]:
    """Opens a file that must hold one picture."""
    with open_stack(path) as stack:
        if stack.count > 1:
            reason = f"it is a stack of {stack.count:,} frames, not one picture"
            raise UnreadableImage(path, f"{reason}; to align those, give it alone to `register`")
        yield stack


def movable(stack: Stack, path: Path) -> Stack:
    """Returns a file's stack with values that can be interpolated, and written as TIFF."""
    return stack if not stack.shown or stored_form(path) else _converted(stack)


def _converted(stack: Stack) -> Stack:
    """Returns a stack of the values that the stored ones stand for: colours, or rescaled units."""
    if not stack.shown:
        return stack
    pixel = stack.shown(np.zeros((1, 1, stack.shape[2]), stack.dtype), 0)
    # pydicom rescales in float64, which ImageJ cannot read and 16 stored bits do not need.
    rescaled = pixel.dtype.kind == "f" and stack.dtype.itemsize <= 2
    dtype, channels = np.dtype(np.float32) if rescaled else pixel.dtype, pixel.shape[2]
    sides, axes, roles = stack.sides, stack.axes, stack.roles
    if channels != stack.shape[2]:
        kept = [axis for axis, role in enumerate(roles) if role != "C"]
        sides = (*(sides[axis] for axis in kept), channels)
        axes, roles = "".join(axes[axis] for axis in kept) + "S", roles.replace("C", "") + "C"
    unmarked = dataclasses.replace(stack, no_data=None)
    return dataclasses.replace(
        unmarked,
        shape=(*stack.shape[:2], channels),
        dtype=dtype,
        frame=lambda number: frame_of(unmarked, number).values.astype(dtype),
        shown=None,
        sides=sides,
        axes=axes,
        roles=roles,
    )


def _numbered(path: Path, stack: Stack) -> list[str]:
    return [f"{path.name}#{number}" for number in range(stack.count)]


def _folder(folder: Path) -> Movie:
    names = frame_names(folder)
    header, first = _first_readable([folder / name for name in names])
    # Each file may have a palette or a rescale slope of its own.
    as_stored = bool(first.shown) and _share_stored_form([folder / name for name in names], header)
    if first.shown and not as_stored:
        types = [_converted(stack).dtype for _, stack in _readable(folder / x for x in names)]
        first = _converted(first)
        if np.float32 in types:
            first = dataclasses.replace(first, dtype=np.dtype(np.float32))
    times = by_time(names, single_channel=first.shape[2] == 1 and not first.rgb)

    def pixels(path: Path) -> np.ndarray:
        with open_still(path) as stored:
            own = stored if as_stored else _converted(stored)
            # Where some DICOM files are rescaled, the integers of the others are the same units.
            widened = bool(stored.shown) and first.dtype == np.float32
            if own.shape[2] != first.shape[2] or (own.dtype != first.dtype and not widened):
                found, wanted = (f"{x.shape[2]} × {x.dtype}" for x in (own, first))
                reason = f"its pixels are {found}, and the first frame's are {wanted}"
                raise UnreadableImage(path, reason)
            return own.frame(0).astype(first.dtype, copy=False)

    def frame(number: int) -> np.ndarray:
        channels = [pixels(folder / name) for name in times[number]]
        if len({each.shape for each in channels}) > 1:
            raise UnreadableImage(folder / times[number][0], "its channels' files differ in size")
        return np.dstack(channels)

    stack = dataclasses.replace(first, count=len(times), frame=frame, sides=(), roles="")
    if len(times[0]) > 1:
        stack = dataclasses.replace(stack, shape=(*first.shape[:2], len(times[0])), colours=0)
    return Movie(stack, [files[0] for files in times], header)


def _readable(paths: Iterable[Path]) -> Iterator[tuple[Path, Stack]]:
    """Yields each file that holds one picture, with its description. Its pixels are not read."""
    for path in paths:
        with suppress(UnreadableImage), open_still(path) as stack:
            yield path, stack


def _first_readable(paths: list[Path]) -> tuple[Path, Stack]:
    for found in _readable(paths):
        return found
    # None can be read, so this raises the first one's error.
    with open_still(paths[0]) as stack:
        return paths[0], stack


def _share_stored_form(paths: list[Path], header: Path) -> bool:
    form = stored_form(header)
    return form is not None and all(stored_form(path) == form for path, _ in _readable(paths))
