"""`RegionFolder`: the source whose items are the objects or the tiles of a folder's images."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import THREADS
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.cache import ImageCache, Record, as_images
from tf_equivariant.data.dataset import Catalog, Dataset, Source, encode_labels, evenly_spaced
from tf_equivariant.data.folder import ImageFolder, prepare
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Frame
from tf_equivariant.data.io import UnreadableImage
from tf_equivariant.data.regions.boxes import Regions, Size, frames_of, with_margin
from tf_equivariant.data.regions.canvas import Canvas, canvas_size, open_canvas, window_of
from tf_equivariant.data.regions.finding import Listing, find_regions

# A thread prepares at most this many regions of a frame at a time.
_GROUP_SIZE = 64
# The decoded frames that are kept. Regions are read in order, so a few suffice.
_OPEN_FRAMES = 4
# The regions that show whether the set has colour.
_CHECKED_FOR_COLOUR = 256
# A neighbour's blurred edge is hidden too, to this many pixels.
_HALO = 2


class NothingFound(UserError):
    """Every frame was read, and none holds a region. For `predict`, that is a result."""

    def __init__(self, settings: DataSettings, catalog: Catalog) -> None:
        what = "every tile is empty" if settings.tiles else "no object was found"
        super().__init__(f"{what} in {settings.data}; `inspect` shows how the frames are read")
        self.catalog = catalog


class _Opened(NamedTuple):
    canvas: Canvas
    labels: np.ndarray | None  # [H, W], if neighbours are hidden


class RegionFolder(Source):
    """A row is a region. Use `find`, or `known` for regions that a feature file records."""

    def __init__(self, folder: ImageFolder, catalog: Catalog, listing: Listing) -> None:
        super().__init__(folder.settings, folder.channels)
        self.folder, self.catalog, self._listing = folder, catalog, listing
        assert catalog.regions is not None
        self.regions = catalog.regions
        self.frame_rows = folder.catalog.rows_of(frames_of(catalog.ids))
        self._lock, self._opener = threading.Lock(), functools.lru_cache(_OPEN_FRAMES)(self._once)
        self._size_of = functools.lru_cache(_OPEN_FRAMES)(canvas_size)

    @classmethod
    def find(cls, settings: DataSettings, channels: int | None) -> Self:
        listing = find_regions(folder := ImageFolder(settings, channels))
        if settings.hide_neighbours and not listing.labels_of:
            raise UserError(
                "--hide-neighbours needs masks, or --objects auto; boxes have no outline"
            )
        source = cls(folder, _catalog(folder, listing), listing)
        if not len(source.catalog):
            for name, fault in itertools.islice(listing.faults.items(), 1):
                raise UserError(f"no region can be used in {settings.data}; {name}: {fault}")
            raise NothingFound(settings, source.catalog)
        return source

    @classmethod
    def known(cls, settings: DataSettings, channels: int | None, catalog: Catalog) -> Self:
        """Regions whose frames are absent are left out."""
        frames = frames_of(catalog.ids)
        folder = ImageFolder(settings, channels, dict.fromkeys(frames))
        present = set(folder.catalog.ids)
        return cls(folder, catalog.take(np.flatnonzero([x in present for x in frames])), Listing())

    @staticmethod
    def matches(data: str) -> bool:
        return ImageFolder.matches(data)

    def canvas(self, row: int) -> Canvas:
        """Returns the frame of a region."""
        return self._opened(self.frame_rows[row]).canvas

    def frame_size(self, frame: int) -> Size:
        """Returns the size that a frame had when its regions were listed, or else has now."""
        listed = self.regions.sizes.get(self.folder.catalog.ids[frame])
        return listed or self._size_of(self.folder.place(frame)[0])

    def crop_box(self, row: int) -> np.ndarray:
        """Returns the part of its frame that a region's crop shows: its box, and any margin."""
        size = self.frame_size(self.frame_rows[row])
        return with_margin(self.regions.boxes[row], self.settings.box_margin or 0, size)

    def specimens(self, rows: np.ndarray, count: int) -> Iterator[Frame]:
        for row in evenly_spaced(rows, count):
            with suppress(UnreadableImage):
                yield self._crop(row, self._opened(self.frame_rows[row]))

    def has_colour(self, rows: np.ndarray) -> bool:
        return super().has_colour(evenly_spaced(rows, _CHECKED_FOR_COLOUR))

    def load(self, rows: np.ndarray, image_format: ImageFormat) -> Dataset:
        catalog, frames, listing = self.catalog.take(rows), self.frame_rows[rows], self._listing

        @functools.lru_cache(1)
        def version(frame: int) -> str:
            mask = listing.version_of(frame) if self.settings.hide_neighbours else ""
            return f"{self.folder.version(frame)} {mask} {image_format.background}"

        def key(index: int) -> str:
            return f"{version(frames[index])} {self.regions.boxes[rows[index]].tolist()}"

        def decode(some: np.ndarray) -> list[Record]:
            try:
                opened = self._opened(frames[some[0]])
            except UnreadableImage as error:
                return [Record(fault=error.reason)] * len(some)
            return prepare(
                (functools.partial(self._crop, x, opened) for x in rows[some]), image_format
            )

        def records(indices: np.ndarray) -> Iterator[Record]:
            # A group lies in one frame, so that no frame is decoded by two threads.
            runs = np.split(indices, np.flatnonzero(np.diff(frames[indices])) + 1)
            groups = (
                x[at : at + _GROUP_SIZE] for x in runs for at in range(0, len(x), _GROUP_SIZE)
            )
            with ThreadPoolExecutor(THREADS) as pool:
                while some := list(itertools.islice(groups, min(THREADS, _OPEN_FRAMES))):
                    for record in itertools.chain.from_iterable(pool.map(decode, some)):
                        if record.pixels:
                            self.on_decoded(
                                image_format.unpack(as_images(record.pixels, image_format)[0])
                            )
                        yield record

        dataset = ImageCache(f"regions of {self.folder.root}", image_format).dataset(
            catalog, key, records
        )[0]
        dataset.survey.unusable = listing.faults | dataset.survey.unusable
        dataset.survey.notes = list(listing.notes)
        if clipped := listing.clipped:
            cut = f"cut {len(clipped):,} of the boxes to their frames, such as {min(clipped)}"
            dataset.survey.notes.append(cut)
        return dataset

    def _opened(self, frame: int) -> _Opened:
        with self._lock:
            read = self._opener(int(frame), self.channels)
        return read()

    def _once(self, frame: int, channels: int | None) -> Callable[[], _Opened]:
        """Returns a function that decodes a frame the first time, while other threads wait."""
        lock, settings, labels_of = threading.Lock(), self.settings, self._listing.labels_of

        @functools.cache
        def decode() -> _Opened:
            place = self.folder.place(frame)
            canvas = open_canvas(*place, channels, self.folder.frames, settings.no_data)
            if canvas.size != self.frame_size(frame):
                raise UnreadableImage(place[0], "its size is not the one that its regions are for")
            return _Opened(
                canvas, labels_of(frame) if settings.hide_neighbours and labels_of else None
            )

        def read() -> _Opened:
            with lock:
                return decode()

        return read

    def _crop(self, row: int, opened: _Opened) -> Frame:
        box = self.crop_box(row)
        crop = opened.canvas.crop(box)
        if opened.labels is None:
            return crop
        number = int(self.catalog.ids[row].rpartition("#")[2])
        return _without_neighbours(crop, opened, box, number + 1)


def _without_neighbours(crop: Frame, opened: _Opened, box: np.ndarray, own: int) -> Frame:
    """Paints other objects with the median of the background in the crop, or else of the frame."""
    from scipy import ndimage

    assert opened.labels is not None
    labels = opened.labels[window_of(box)]
    hidden = ndimage.binary_dilation((labels != own) & (labels > 0), iterations=_HALO) & (
        labels != own
    )
    if not hidden.any():
        return crop
    background = crop.values[(labels == 0) & ~hidden]
    if not len(background):
        background = opened.canvas.whole().values[opened.labels == 0]
    fill = np.nanmedian(background, 0) if len(background) else crop.values.min((0, 1))
    return dataclasses.replace(
        crop, values=np.where(hidden[..., None], fill.astype(crop.values.dtype), crop.values)
    )


def _catalog(folder: ImageFolder, listing: Listing) -> Catalog:
    """A region has its frame's split, and its own class or else its frame's."""
    frames, found = folder.catalog, dict(sorted(listing.found.items()))
    held = [each for each in found.values() if len(each.boxes)]
    catalog = frames.take(np.array([row for row, each in found.items() for _ in each.numbers], int))
    ids = [f"{frames.ids[row]}#{n}" for row, each in found.items() for n in each.numbers.tolist()]
    classes = [name or None for each in held for name in each.classes or [""] * len(each.boxes)]
    # One class for all, such as "cell", is only what an annotation tool insists on.
    if len({*classes}) > 1:
        labels, names = encode_labels(classes)
        catalog = dataclasses.replace(catalog, labels=labels, class_names=names)
    areas = [each.areas for each in held if each.areas is not None]
    split = folder.settings.split
    is_read = (
        [True] * len(frames) if split == "all" or frames.splits is None else frames.splits == split
    )
    regions = Regions(
        np.concatenate([np.zeros((0, 4), np.int64), *(each.boxes for each in held)]),
        np.concatenate(areas) if held and len(areas) == len(held) else None,
        {frames.ids[row]: each.size for row, each in found.items()},
        tuple(frames.ids[row] for row, x in found.items() if is_read[row] and not len(x.boxes)),
    )
    return dataclasses.replace(catalog, ids=np.array(ids, object), regions=regions)
