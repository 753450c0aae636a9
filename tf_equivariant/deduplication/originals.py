"""Reading all that an image holds, and summarising it for the search.

A model may see only the first frame, some of the channels, or a clipped range of intensities.
Whether a file can be deleted depends on the rest too, so an `Original` gives every frame and
channel at its stored bit depth. `summarise` makes each one's preview and a hash of its values.
"""

import dataclasses
import hashlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image
from scipy import ndimage

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import THREADS
from tf_equivariant.core.pictures import border_pixels
from tf_equivariant.data.frames import Frame, array_frame, frame_of
from tf_equivariant.data.id_matching import locate_image
from tf_equivariant.data.io import open_stack, reading
from tf_equivariant.data.regions.boxes import overlaps
from tf_equivariant.data.regions.source import RegionFolder
from tf_equivariant.deduplication.candidates import SIDE, blur
from tf_equivariant.features.source_images import Pixels

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # the weights of red, green and blue in JPEG
_LOSSY_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".gif"}
# A frame whose range is under this many 8-bit steps, and that has no speck, is blank.
_BLANK_RANGE = 8
# A speck stands out by this many median deviations, which noise alone never reaches.
_SPECK_DEVIATIONS = 15
# Corners within this many 8-bit steps of one another are taken to show the background.
_CORNER_RANGE = 24
_READ_AT_ONCE = 256  # images; it bounds the queue of the reading threads


@dataclasses.dataclass(frozen=True)
class Original:
    """One image of a feature file: a whole file, one frame of a stack, or a row of an array."""

    pixels: Pixels
    row: int  # in the feature file
    source_row: int | None = None  # in the data, if it is there

    @property
    def name(self) -> str:
        return str(self.pixels.ids[self.row])

    @property
    def is_lossy(self) -> bool:
        """Whether its file's format usually loses detail."""
        path = self.location()[0]
        return path is not None and path.suffix.lower() in _LOSSY_SUFFIXES

    def location(self) -> tuple[Path | None, int | None]:
        """Returns its file, if it has one, and its frame there, if it is not the whole file."""
        if (folder := self.pixels.folder) is None:
            return None, None
        return locate_image(folder / self.name)

    def overlaps_tile(self, other: Self) -> bool:
        """Returns whether both are tiles that share pixels, as a row's last two may."""
        source, rows = self.pixels.source, [self.source_row, other.source_row]
        if not (self.pixels.format.tiles and isinstance(source, RegionFolder)) or None in rows:
            return False
        frames, boxes = source.frame_rows[np.array(rows)], source.regions.boxes[np.array(rows)]
        return bool(frames[0] == frames[1] and overlaps(boxes[0], boxes[1]))

    def frames(self) -> Generator[Frame, None, None]:
        """Yields its frames, one at a time. Raises `UserError` if it is missing or unreadable."""
        path, number = self.location()
        if path is None:
            yield self._array_row()
            return
        with open_stack(path, self.pixels.format.bands) as stack, reading(path):
            for index in range(stack.count) if number is None else [number]:
                yield frame_of(stack, index)

    def mean_preview(self) -> np.ndarray:
        """Returns the mean `preview` of its frames, since any one of them may be blank."""
        total, count = np.zeros((), np.float32), 0
        for frame in self.frames():
            total, count = total + preview(frame), count + 1
        return total / count

    def _array_row(self) -> Frame:
        source = self.pixels.source
        if source and self.source_row is not None:
            return next(source.specimens(np.array([self.source_row]), 1))
        # TFDS is read through the cache, which holds only what the model reads.
        if source or (values := self.pixels.intensities(self.row)) is None:
            raise UserError(f"the data has no image {self.name}")
        return array_frame(values)


def originals(pixels: Pixels) -> list[Original]:
    """Returns the images of a feature file, in its order."""
    ids: Iterable[str] = pixels.source.catalog.ids if pixels.source else []
    source_rows = {name: row for row, name in enumerate(ids)}
    return [Original(pixels, row, source_rows.get(name)) for row, name in enumerate(pixels.ids)]


def intensities(frame: Frame) -> np.ndarray:
    """Returns float32 [H, W, C] in the file's units. A missing value is its channel's minimum.

    A picture with transparency is composited on white, since editors do not preserve the colour of
    invisible pixels, and its opacity stays as the last channel. Full opacity is dropped.
    """
    values = frame.values.astype(np.float32)
    if frame.is_deep and not (known := np.isfinite(values)).all():
        least = values.min((0, 1), where=known, initial=np.inf)
        values = np.where(known, values, np.nan_to_num(least, posinf=0))
    if frame.stack.alpha and not frame.is_deep:
        colours, opacity = values[..., :-1], values[..., -1:]
        if opacity.min() == 255:
            return colours
        colours[:] = 255 - (255 - colours) * (opacity / 255)
    return values


def preview(frame: Frame) -> np.ndarray:
    """Returns a frame as one grey plane, float32 [H, W] in 0–255, for searching and aligning."""
    values = intensities(frame)
    if frame.is_deep:
        values = values - values.min((0, 1))
        values *= 255 / np.maximum(values.max((0, 1)), np.finfo(np.float32).eps)
    if values.shape[2] == 3:
        return values @ LUMA
    return values.mean(2)


class Contents(NamedTuple):
    """The kinds of information that an image has. A file that is kept lacks none of its copy's."""

    high_bit_depth: bool
    colour: bool
    transparency: bool


class Summary(NamedTuple):
    """What the search needs of one image."""

    square: np.ndarray  # its preview, uint8 [SIDE, SIDE]
    size: tuple[int, int]  # width and height
    frames: int
    contents: Contents
    blank: bool
    digest: bytes  # equal for images that hold the very same values
    partly_read: bool  # whether its file holds more than the readers give, so only bytes can tell


def summarise(images: Sequence[Original]) -> Iterator[Summary | None]:
    """Yields each image's summary, or None if it is missing or unreadable."""
    with ThreadPoolExecutor(THREADS) as pool, progress.bar("reading", total=len(images)) as bar:
        for start in range(0, len(images), _READ_AT_ONCE):
            some = images[start : start + _READ_AT_ONCE]
            in_files = all(image.pixels.folder for image in some)
            yield from (pool.map if in_files else map)(_summary, some)
            bar.update(len(some))


def _summary(image: Original) -> Summary | None:
    digest, total = hashlib.blake2b(digest_size=16), np.zeros((), np.float32)
    count, blank, colour, transparency = 0, True, False, False
    try:
        for frame in image.frames():
            digest.update(f"{frame.values.shape} {frame.values.dtype}".encode())
            digest.update(frame.values.tobytes())
            grey = preview(frame)
            total, count = total + grey, count + 1
            blank = blank and _is_blank(grey)
            colour |= frame.has_colour
            transparency |= frame.stack.alpha and intensities(frame).shape == frame.values.shape
    except UserError:
        return None
    path, number = image.location()
    partly_read = bool(frame.stack.notes) and number is None
    if path and partly_read:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: digest)
    square, size = _square(total / count), (grey.shape[1], grey.shape[0])
    contents = Contents(frame.is_deep, colour, transparency)
    return Summary(square, size, count, contents, blank, digest.digest(), partly_read)


def _is_blank(grey: np.ndarray) -> bool:
    """Whether a preview [H, W] is flat, with not even a speck that stands out of its noise."""
    if np.ptp(blur(_square(grey).astype(np.float32), 1)) >= _BLANK_RANGE:
        return False
    smooth = ndimage.gaussian_filter(grey, 1)
    away = np.abs(smooth - np.median(smooth))
    return bool(away.max() <= max(_BLANK_RANGE / 2, _SPECK_DEVIATIONS * np.median(away)))


def _square(grey: np.ndarray) -> np.ndarray:
    """Pads a preview [H, W] to a square with its background, and resizes it to uint8 `SIDE`²."""
    pixels = grey.round().astype(np.uint8)
    picture, (height, width), longer = Image.fromarray(pixels), grey.shape, max(grey.shape)
    x = y = 0.0
    if width != height:
        # A crop of a round object fills the border with it, but leaves the corners.
        corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
        border = corners if np.ptp(corners) < _CORNER_RANGE else border_pixels(pixels)
        # The upper median is one of the pixels. The mean of a two-tone border's middle two is not.
        fill = int(np.quantile(border, 0.5, method="higher"))
        padded = Image.new("L", (longer + 2, longer + 2), fill)
        left, top = (longer - width) // 2 + 1, (longer - height) // 2 + 1
        padded.paste(picture, (left, top))
        picture, x, y = padded, left - (longer - width) / 2, top - (longer - height) / 2
    box = x, y, x + longer, y + longer
    return np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))
