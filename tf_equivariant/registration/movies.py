"""Reading what is registered: a file of many frames, a folder, a video or an array.

`open_movie` presents any of them as a `Movie`, with its stored values. In a folder, the file names
give the order of the frames, and say which files are channels. A `FrameReader` converts the frames
to the floats on which their motion is estimated.
"""

import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.data.frames import Frame, frame_of
from tf_equivariant.data.io import UnreadableImage, open_stack, video
from tf_equivariant.data.io.stack import Stack, array_stack
from tf_equivariant.data.io.tiff_metadata import stored_form
from tf_equivariant.data.layout import image_files
from tf_equivariant.registration.motions import Size

logger = logging.getLogger(__name__)

# A hyphen is a minus sign only where it cannot be the separator, as in `tilt_-10`.
_NUMBER = re.compile(r"(?P<minus>(?<![^_ =/])-)?(?P<digits>\d+(?:\.\d+)*)")
# Numbers are padded to this many digits on each side of the point, to be compared as text.
_DIGITS = 30
_STAINS = (
    "dapi|hoechst|fitc|tritc|e?[bcgry]fp|mcherry|tdtomato|txred|cy[357]|"
    "red|green|blue|bf|brightfield|dic|phase"
)
# How acquisition programs name a channel, the least ambiguous first: `Ch1`, `channel000`,
# MetaMorph's `w1DAPI`, a stain, and `c1`.
_CHANNEL_MARKS = [
    re.compile(rf"(?<![a-z]){mark}", re.IGNORECASE)
    for mark in (
        r"ch(?:an(?:nel)?)?[ _-]?\d+",
        r"w\d(?:[a-z][^_./]*)?(?=[_./])",
        rf"(?:{_STAINS})(?![a-z])",
        r"c[=_]?\d+",
    )
]


def frame_names(folder: Path) -> list[str]:
    """Returns the images below a folder, in natural order: t2 before t10, and t0.25 before t0.5."""
    if not (names := image_files(folder)):
        raise UserError(f"there are no images in {folder}, or in any folder below it")
    runs = [number["digits"].split(".") for name in names for number in _NUMBER.finditer(name)]
    fractions = {run[1] for run in runs if len(run) == 2}
    # Nobody writes both 1.9 and 1.10 as decimals, so in such a folder the point joins two counters.
    padded = any(len(each) > 1 and each.endswith("0") for each in fractions)
    decimals = not padded or len(set(map(len, fractions))) == 1

    def sortable(number: re.Match[str]) -> str:
        parts = number["digits"].split(".")
        whole, fraction = parts if decimals and len(parts) == 2 else (parts.pop(0), "")
        value = int(whole + fraction[:_DIGITS].ljust(_DIGITS, "0"))
        text = str(10 ** (2 * _DIGITS) + (-value if number["minus"] else value))
        counters = [] if fraction else parts
        return "".join([text.zfill(2 * _DIGITS + 1), *(f".{x.zfill(_DIGITS)}" for x in counters)])

    return sorted(names, key=lambda name: _NUMBER.sub(sortable, name))


def by_time(names: list[str], single_channel: bool) -> list[list[str]]:
    """Groups ordered names by time, with a file for each channel if the names show channels.

    The files can be stacked only if each has a `single_channel`.
    """
    for mark in _CHANNEL_MARKS:
        times: dict[str, dict[str, str]] = {}
        for name in names:
            channel = "".join(mark.findall(name))
            times.setdefault(mark.sub("", name), {})[channel] = name
        channels = list(dict.fromkeys(channel for time in times.values() for channel in time))
        # With one time, the mark counts the frames; with a file for each, it is only their label.
        if "" in channels or not 1 < len(times) < len(names):
            continue
        if single_channel and len(times) * len(channels) == len(names):
            logger.info("reading %s as the channels of each time", ", ".join(channels))
            return [[time[channel] for channel in channels] for time in times.values()]
        logger.warning(
            "the names show the channels %s, but %s, so each file is taken for a time of its own; "
            "give each channel a folder of its own",
            ", ".join(channels),
            "some times lack one" if single_channel else "each file has several channels",
        )
        break
    return [[name] for name in names]


@dataclasses.dataclass(frozen=True)
class Movie:
    """A stack of frames, with their ids and the calibration that the output keeps."""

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
    """Opens a file of many frames, a folder, a video, or an array [T, H, W] or [T, H, W, C]."""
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


class FrameReader:
    """Reads a movie's frames as floats: one `channel`, or all but opacity, with NaN if missing.

    With a `reference`, `picture` is the reference in the same form. If its channels are not the
    movie's, the sums of each one's channels are compared.
    """

    def __init__(
        self, movie: Movie, channel: int | None, reference: np.ndarray | PathLike | None
    ) -> None:
        stack = movie.stack
        if channel is not None and not 0 <= channel < stack.shape[2]:
            raise UserError(f"--channel must be from 0 to {stack.shape[2] - 1}, not {channel}")
        self._movie, self._channel = movie, channel
        self._warned: set[int] = set()
        self.sizes: dict[int, Size] = {}  # of the frames that have been read
        # Red, green and blue are so correlated that their sum is as precise, and quicker.
        self._summed = stack.rgb
        self.picture = None
        if reference is not None:
            values = _reference(reference)
            alike = values.shape[2] in (stack.shape[2], stack.shape[2] - stack.alpha)
            self._summed |= not alike
            self.picture = self._chosen(values) if alike else values.mean(2, keepdims=True)

    def frames(self, series: np.ndarray, quiet: bool = False) -> Iterator[np.ndarray | None]:
        """Yields the sum of each time's slices, given their numbers [time, depth]."""
        times = series.tolist()
        for slices in times if quiet else progress.bar("reading frames", times):
            try:
                yield sum(map(self._frame, slices[1:]), self._frame(slices[0]))
            except UnreadableImage as error:
                if slices[0] not in self._warned:
                    logger.warning("%s is left black: %s", self._movie.ids[slices[0]], error.reason)
                self._warned.add(slices[0])
                yield None

    def _frame(self, number: int) -> np.ndarray:
        values = _known_values(frame_of(self._movie.stack, number))
        self.sizes[number] = values.shape[:2]
        return self._chosen(values)

    def _chosen(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.result_type(values.dtype, np.float32))
        if self._channel is not None:
            return values[..., self._channel, None]
        stack = self._movie.stack
        values = values[..., : stack.shape[2] - 1] if stack.alpha else values
        return values @ np.ones((values.shape[2], 1), values.dtype) if self._summed else values


def _known_values(frame: Frame) -> np.ndarray:
    """Returns [H, W, C], with NaN for no-data pixels at any depth."""
    if frame.missing is None:
        return frame.values
    return np.where(frame.missing, np.float32("nan"), frame.values)


def _reference(reference: np.ndarray | PathLike) -> np.ndarray:
    if isinstance(reference, np.ndarray):
        if reference.ndim not in (2, 3) or not reference.size:
            raise UserError(f"the reference must be [H, W, C], not {list(reference.shape)}")
        return np.atleast_3d(reference)
    if not (path := as_path(reference, "the reference")).is_file():
        raise UserError(f"--reference must be first, previous, mean or a file, not {path}")
    with open_still(path) as still:
        values = _known_values(frame_of(still))
    return values[..., : values.shape[2] - still.alpha]
