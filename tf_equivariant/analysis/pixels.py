"""The images behind a feature file, at their own size."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from tf_equivariant import progress
from tf_equivariant.artifacts.features import Features
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import load_dataset, source_kind
from tf_equivariant.data.source import Source
from tf_equivariant.data.tfds import Tfds
from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike, as_path
from tf_equivariant.pictures import composite
from tf_equivariant.settings import DataSettings
from tf_equivariant.wording import counted

logger = logging.getLogger(__name__)

T = TypeVar("T")
Reader = Callable[[str], np.ndarray | None]
THREADS = min(os.cpu_count() or 1, 8)
_CHUNK = 256


class Pixels:
    """Reads them by row. `data` is where they are, if they have moved since `embed`."""

    def __init__(self, features: Features, data: PathLike | None = None) -> None:
        self.ids = features.catalog.ids
        self.format = features.image or ImageFormat(0, 0, 3, frames="first")
        self.folder: Path | None = None
        self.source: Source | None = None  # None for TFDS, which is read through the cache
        self._levels: Reader | None = None
        settings = features.data
        if data is not None:
            settings = DataSettings(str(as_path(data, "data")), split="all")
            source_kind(settings.data)
        if settings:
            with suppress(UserError):
                self._levels = self._open(settings, features.image)

    def _open(self, settings: DataSettings, own: ImageFormat | None) -> Reader:
        kind, image = source_kind(settings.data), self.format
        if kind is Tfds:  # It has no quick way to one example, but the cache has.
            dataset = load_dataset(settings, own)
            rows = _places(dataset.catalog.ids)
            return lambda name: dataset.read(rows[name])[0]
        reading = {key: getattr(image, key) for key in ("intensity_range", "frames", "no_data")}
        source = kind(dataclasses.replace(settings, keep_masks=True, **reading), image.bands)
        self.source = source
        self.folder = source.root if isinstance(source, ImageFolder) else None
        rows = _places(source.catalog.ids)
        return lambda name: next((x.levels(image) for x in source.specimens(rows[name], 1)), None)

    def levels(self, row: int) -> np.ndarray | None:
        """Returns [H, W, C] as the model reads it, or None if the image is not found."""
        with suppress(UserError, KeyError):
            return self._levels(self.ids[row]) if self._levels else None
        return None

    def each(
        self, function: Callable[[np.ndarray], T], rows: Sequence[int] | np.ndarray
    ) -> Iterator[T | None]:
        """Yields a function of each row's levels, or None; and then warns of any not found."""

        def apply(row: int) -> T | None:
            return None if (levels := self.levels(row)) is None else function(levels)

        missing, threads = 0, THREADS if self.folder else 1
        bar = progress.bar("reading", total=len(rows))
        with ThreadPoolExecutor(threads) as pool, bar:
            for start in range(0, len(rows), _CHUNK):
                for found in (pool.map if threads > 1 else map)(
                    apply, rows[start : start + _CHUNK]
                ):
                    missing += found is None
                    bar.update()
                    yield found
        if missing:
            lost = counted(missing, "image was", "images were")
            logger.warning("%s not found; give --data to say where the images are", lost)


def as_picture(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(composite(levels))


def _places(ids: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(ids, np.arange(len(ids))[:, None], strict=True))
