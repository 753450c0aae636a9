"""The pictures that the application serves: thumbnails, and originals at any contrast."""

import functools
import io
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, FiniteFloat, NonNegativeInt

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import THREADS
from tf_equivariant.core.paths import PathLike
from tf_equivariant.core.pictures import composite
from tf_equivariant.data.frames import Frame
from tf_equivariant.data.regions.drawing import surroundings
from tf_equivariant.data.regions.source import RegionFolder
from tf_equivariant.features.files import Features
from tf_equivariant.features.source_images import Pixels, thumbnail
from tf_equivariant.report.images import LARGE_SIDE

logger = logging.getLogger(__name__)

# Thumbnails that are kept in memory, at about 5 KB each.
_CACHED_THUMBNAILS = 10_000
# The percentiles of a channel that automatic contrast makes black and white.
_PERCENTILES = (0.1, 99.9)
# They are taken from about this many pixels.
_SAMPLED_PIXELS = 1_000_000


class Contrast(BaseModel):
    """How to show an original. By default it has the intensities that the model saw."""

    channel: NonNegativeInt | None = None  # from 0; None is a composite of them all
    black: FiniteFloat | None = None  # in the file's units
    white: FiniteFloat | None = None
    auto: bool = False  # stretches each channel between its own percentiles


class Pictures:
    """Each method returns None for an image that is not found. `data` is as for `Pixels`."""

    def __init__(self, images: Features, row_of: Mapping[str, int], data: PathLike | None) -> None:
        self._row_of = row_of
        self._opened = Future[Pixels]()
        # Only files can be read side by side, and each one takes the memory of a whole image.
        self._readers = threading.Semaphore(1)
        self.thumbnail = functools.lru_cache(_CACHED_THUMBNAILS)(self._thumbnail)
        self._frame = functools.lru_cache(1)(self._read)
        # Listing a large folder takes seconds, which the page need not wait for.
        threading.Thread(target=self._open, args=[images, data], daemon=True).start()

    def facts(self, row: int) -> dict[str, Any] | None:
        """Returns `Facts` of `page/served/originals.js`."""
        if not (frame := self._frame(row)):
            return None
        values = _channels(frame)
        least, greatest = _percentiles(values, (0, 100)) if frame.is_deep else ([0], [255])
        height, width, channels = values.shape
        size = {"width": width, "height": height, "channels": channels}
        ends = {"least": float(min(least)), "greatest": float(max(greatest))}
        return {**size, **ends, "type": frame.stack.dtype.name}

    def original(self, row: int, contrast: Contrast) -> bytes | None:
        """Returns a PNG file of every pixel."""
        frame = self._frame(row)
        return self._shown(frame, contrast) if frame else None

    def frame(self, row: int, contrast: Contrast) -> bytes | None:
        """Returns a PNG file of a region's frame, or of the part of a large one around it."""
        if not (found := self._region(row)):
            return None
        with self._readers, suppress(UserError):
            return self._shown(
                found[0].canvas(found[1]).crop(surroundings(*found).window), contrast
            )
        return None

    def regions_around(self, row: int) -> dict[str, Any] | None:
        """Returns `Surroundings` of `page/served/frames.js`."""
        if not (found := self._region(row)):
            return None
        source, (window, shown) = found[0], surroundings(*found)
        # The large come first, so that the small lie on top and can be clicked.
        ordered = shown[np.argsort(-source.regions.boxes[shown, 2:].prod(1), kind="stable")]
        is_same = (surroundings(source, shown[0]).window == window).all()
        return {
            "size": window[2:].tolist(),
            "anchor": self._row_of[source.catalog.ids[shown[0]]] if is_same else row,
            "rows": [self._row_of[name] for name in source.catalog.ids[ordered]],
            "boxes": (source.regions.boxes[ordered] - [*window[:2], 0, 0]).tolist(),
        }

    def _region(self, row: int) -> tuple[RegionFolder, int] | None:
        """Returns the source, and the row there of an image that is a region."""
        pixels = self._opened.result()
        source, found = pixels.source, pixels.source_row(row)
        return (source, found) if isinstance(source, RegionFolder) and found is not None else None

    def _shown(self, frame: Frame, contrast: Contrast) -> bytes:
        if contrast == Contrast():
            shown = frame.intensities(self._opened.result().format)
        else:
            shown = _stretched(frame, contrast)
        return _encoded(composite(shown), "PNG", compress_level=1)

    def _open(self, images: Features, data: PathLike | None) -> None:
        try:
            pixels = Pixels(images, data)
        except Exception as error:  # Whatever the fault, requests are waiting for this thread.
            logger.warning("the images cannot be opened: %s", error)
            pixels = Pixels(Features(images.values, images.catalog))
        if pixels.folder and THREADS > 1:
            self._readers.release(THREADS - 1)
        self._opened.set_result(pixels)
        if all(self.thumbnail(row) is None for row in (0, len(pixels.ids) - 1)):
            logger.warning("the images were not found; give --data to say where they are")

    def _thumbnail(self, row: int) -> bytes | None:
        pixels = self._opened.result()
        with self._readers:
            if (image := pixels.intensities(row)) is None:
                return None
            return _encoded(thumbnail(image, LARGE_SIDE), "JPEG", quality=85)

    def _read(self, row: int) -> Frame | None:
        pixels = self._opened.result()
        with self._readers:
            return pixels.frame(row)


def _channels(frame: Frame) -> np.ndarray:
    return frame.values[..., : frame.values.shape[2] - frame.stack.alpha]


def _stretched(frame: Frame, contrast: Contrast) -> np.ndarray:
    """Returns intensities [H, W, C]. A limit that is not given is the channel's own."""
    values = _channels(frame)
    if contrast.channel is not None:
        values = values[..., [min(contrast.channel, values.shape[2] - 1)]]
    black, white = np.zeros(1), np.full(1, 255)
    if contrast.auto or frame.is_deep:
        black, white = _percentiles(values, _PERCENTILES)
    if contrast.black is not None and contrast.white is not None:
        black, white = np.array([[contrast.black], [contrast.white]])
    gain = 255 / np.where(white == black, np.inf, white - black)
    return np.nan_to_num((values - black.astype(np.float32)) * gain.astype(np.float32))


def _percentiles(values: np.ndarray, which: tuple[float, float]) -> np.ndarray:
    """Returns [2, C], of the finite values of each channel of [H, W, C]; zeros if it has none."""
    step = int((values.shape[0] * values.shape[1] / _SAMPLED_PIXELS) ** 0.5) + 1
    planes = (plane[np.isfinite(plane)] for plane in values[::step, ::step].transpose(2, 0, 1))
    return np.array([np.percentile(x, which) if x.size else (0, 0) for x in planes], float).T


def _encoded(picture: np.ndarray, kind: str, **options: Any) -> bytes:
    Image.fromarray(picture).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()
