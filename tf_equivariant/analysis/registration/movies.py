"""What is registered: a file of many frames, a folder, a video or an array."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tf_equivariant.analysis.registration import video
from tf_equivariant.data.layout import image_files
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
            yield Movie(stack, _numbered(path, stack), path)


@contextmanager
def open_still(path: Path) -> Iterator[Stack]:
    """Opens a file that must hold one picture."""
    with open_stack(path) as stack:
        if stack.count > 1:
            reason = f"it is a stack of {stack.count:,} frames, not one picture"
            raise UnreadableImage(path, f"{reason}; to align those, give it alone to `register`")
        yield stack


def frame_names(folder: Path) -> list[str]:
    """Returns the images below a folder, with frame2 before frame10."""
    if not (names := image_files(folder)):
        raise UserError(f"there are no images in {folder}, or in any folder below it")
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(30), name))


def _numbered(path: Path, stack: Stack) -> list[str]:
    return [f"{path.name}#{number}" for number in range(stack.count)]


def _folder(folder: Path) -> Movie:
    names, faults = frame_names(folder), []

    def frame(number: int) -> np.ndarray:
        with open_still(folder / names[number]) as own:
            if (own.shape[2], own.dtype) != (first.shape[2], first.dtype):
                found, wanted = (f"{x.shape[2]} × {x.dtype}" for x in (own, first))
                reason = f"its pixels are {found}, and the first frame's are {wanted}"
                raise UnreadableImage(folder / names[number], reason)
            return own.frame(0)

    for name in names:
        try:
            with open_still(folder / name) as first:
                stack = dataclasses.replace(
                    first, count=len(names), frame=frame, sides=(), roles=""
                )
                return Movie(stack, names, folder / name)
        except UnreadableImage as error:
            faults.append(error)
    raise faults[0]
