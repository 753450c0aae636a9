"""Reads all that an image holds: every frame and channel, at its stored bit depth.

A model may see only the first frame, some of the channels, or a clipped range of intensities.
Whether a file can be deleted depends on the rest too.
"""

import dataclasses
from collections.abc import Generator, Iterable
from pathlib import Path

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.data.frames import Frame, array_frame, frame_of
from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.data.io import open_stack, reading
from tf_equivariant.features.source_images import Pixels

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # the weights of red, green and blue in JPEG
_LOSSY_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".gif"}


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
        if (folder / self.name).exists():
            return folder / self.name, None
        file, number = file_and_frame(self.name)
        return folder / file, number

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
        if source or (levels := self.pixels.intensities(self.row)) is None:
            raise UserError(f"the data has no image {self.name}")
        return array_frame(levels)


def originals(pixels: Pixels) -> list[Original]:
    """Returns the images of a feature file, in its order."""
    ids: Iterable[str] = pixels.source.catalog.ids if pixels.source else []
    source_rows = {name: row for row, name in enumerate(ids)}
    return [Original(pixels, row, source_rows.get(name)) for row, name in enumerate(pixels.ids)]


def intensities(frame: Frame) -> np.ndarray:
    """Returns float32 [H, W, C] in the file's units. A missing value takes its channel's least.

    A picture with transparency is laid on white, since editors do not preserve the colour of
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
