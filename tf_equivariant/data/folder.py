"""`ImageFolder`: the source for a folder of image files, or for the frames of one stack.

`layout` lists the files, `io` decodes them in threads, and `cache` keeps the prepared images.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import THREADS
from tf_equivariant.core.paths import real
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.cache import ImageCache, Record, as_images
from tf_equivariant.data.dataset import Dataset, Source, encode_labels, evenly_spaced, label_column
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Form, Frame, frame_of, whole_stack
from tf_equivariant.data.images import as_rgb, conform
from tf_equivariant.data.io import UnreadableImage, is_image, may_have_colour, open_stack, reading
from tf_equivariant.data.layout import catalog_of, images_and_masks, present_files, read_file_list

# Images are decoded in groups of this many, so that small ones share one call of the resizer.
_GROUP_SIZE = 32
# An image of more pixels than this is resized at once, and does not wait for its group.
_MOST_WAITING_PIXELS = 128 * 128
# The frame number of a row that is a whole file.
_WHOLE = -1
_NO_FORM = Form(0, 0, 0, "", "", "", 0, "")
# These formats have no tag for a no-data value.
_WITHOUT_NO_DATA = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".npy")


class ImageFolder(Source):
    """Image files. A row is a file, or one of its several frames if `frames` is "each".

    If `ids` are given, only their files are listed, which spares a walk through the folder.
    """

    def __init__(
        self, settings: DataSettings, channels: int | None = None, ids: Iterable[str] | None = None
    ) -> None:
        super().__init__(settings, channels)
        path, self.frames = Path(settings.data), settings.frames
        self.root = real(path if path.is_dir() else path.parent)  # Ids are relative to it.
        self.masks: dict[str, str] = {}
        labels = None
        if settings.files:
            files, labels = read_file_list(Path(settings.files))
        elif path.is_dir() and ids is not None:
            files = present_files(self.root, ids)
        elif path.is_dir():
            files, self.masks = images_and_masks(self.root, settings.keep_masks)
        else:
            files, self.frames = [path.name], self.frames or "each"
        if not files:
            raise UserError(f"there are no images in {settings.data} or below it; check the path")
        self.catalog = catalog_of(files)
        if labels is not None:
            numbers, names = encode_labels(label_column(labels, len(files)))
            self.catalog = dataclasses.replace(self.catalog, labels=numbers, class_names=names)
        self.files, self.numbers = self.catalog.ids, np.full(len(files), _WHOLE)
        if self.frames == "each":
            self._list_frames()

    @staticmethod
    def matches(data: str) -> bool:
        return Path(data).is_dir() or (Path(data).is_file() and is_image(data))

    def _list_frames(self) -> None:
        counts = np.ones(len(self.files), int)
        for row, name in enumerate(self.files):
            with suppress(UnreadableImage), open_stack(self.root / name, self.channels) as stack:
                counts[row] = stack.count
        rows = np.repeat(np.arange(len(counts)), counts)
        self.files = self.files[rows]
        self.numbers = np.concatenate([np.arange(n) if n > 1 else [_WHOLE] for n in counts])
        pairs = zip(self.files, self.numbers, strict=True)
        ids = np.array([name if n == _WHOLE else f"{name}#{n}" for name, n in pairs], object)
        self.catalog = dataclasses.replace(self.catalog.take(rows), ids=ids)

    def specimens(self, rows: np.ndarray, count: int) -> Iterator[Frame]:
        sample = evenly_spaced(rows, count)
        for name, same in itertools.groupby(sample, lambda row: str(self.files[row])):
            with suppress(UnreadableImage):
                if (numbers := self.numbers[list(same)])[0] == _WHOLE:
                    yield self._whole(name, self.settings.no_data)
                    continue
                with open_stack(self.root / name, self.channels) as stack, reading(name):
                    yield from (frame_of(stack, number) for number in numbers)

    def load(self, rows: np.ndarray, image_format: ImageFormat) -> Dataset:
        catalog, files, numbers = self.catalog.take(rows), self.files[rows], self.numbers[rows]

        def key(index: int) -> str:
            # A TIFF file can mark pixels as missing, and they are stored as the background.
            may_be_filled = not files[index].lower().endswith(_WITHOUT_NO_DATA)
            return f"{self.version(rows[index])} {image_format.background * may_be_filled}"

        def records(indices: np.ndarray) -> Iterator[Record]:
            stacks = np.where(numbers[indices] == _WHOLE, None, files[indices])
            for name, places in itertools.groupby(range(len(indices)), stacks.__getitem__):
                run = indices[list(places)]
                if name is None:
                    decoded = self._of_files(files[run], image_format)
                else:
                    decoded = self._of_stack(str(name), numbers[run], image_format)
                for record in decoded:
                    if record.pixels:
                        packed = as_images(record.pixels, image_format)[0]
                        self.on_decoded(image_format.unpack(packed))
                    yield record

        dataset = ImageCache(self.root, image_format).dataset(catalog, key, records)[0]
        dataset.survey.masks = self.masks
        return dataset

    def has_colour(self, rows: np.ndarray) -> bool:
        """Looks at every file, once: each answer is cached, as the label of a record."""

        def look(some: np.ndarray) -> list[Record]:
            return [self._colour_record(self.root / name) for name in self.files[rows[some]]]

        rows = rows[np.unique(self.files[rows], return_index=True)[1]]
        cache = ImageCache(f"colour in {self.root}", ImageFormat(0, 0, 3, frames=self.frames))
        catalog, records = self.catalog.take(rows), functools.partial(_in_threads, look)
        _, answers = cache.dataset(catalog, lambda index: self.version(rows[index]), records)
        return bool(answers.any())

    def _colour_record(self, path: Path) -> Record:
        try:
            if not may_have_colour(path):
                return Record(_NO_FORM, label=0)
            with open_stack(path, self.channels) as stack, reading(path):
                count = stack.count if self.frames in ("each", "mean", "max") else 1
                in_colour = (frame_of(stack, number).has_colour for number in range(count))
                return Record(_NO_FORM, label=int(stack.colours == 3 and any(in_colour)))
        except UnreadableImage as error:
            return Record(fault=error.reason)

    def place(self, row: int) -> tuple[Path, int | None]:
        """Returns a row's file, and its frame there if it is not the whole file."""
        number = int(self.numbers[row])
        return self.root / self.files[row], None if number == _WHOLE else number

    def version(self, row: int) -> str:
        """Returns text that changes whenever the row's file does."""
        try:
            stat = (self.root / self.files[row]).stat()
        except OSError:
            return ""  # Decoding will say why.
        times = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        return f"{self.files[row]} {self.numbers[row]} {times}"

    def _whole(self, name: str, no_data: float | None) -> Frame:
        with open_stack(self.root / name, self.channels) as stack, reading(name):
            return whole_stack(stack, self.frames, no_data)

    def _of_files(self, names: np.ndarray, image: ImageFormat) -> Iterator[Record]:
        def decode(some: np.ndarray) -> list[Record]:
            readers = (functools.partial(self._whole, name, image.no_data) for name in some)
            return prepare(readers, image)

        return _in_threads(decode, names)

    def _of_stack(self, name: str, numbers: np.ndarray, image: ImageFormat) -> Iterator[Record]:
        with open_stack(self.root / name, self.channels) as stack:
            for start in range(0, len(numbers), _GROUP_SIZE):
                some = numbers[start : start + _GROUP_SIZE]
                yield from prepare((functools.partial(frame_of, stack, n) for n in some), image)


def _in_threads(work: Callable[[np.ndarray], list[Record]], items: np.ndarray) -> Iterator[Record]:
    """Yields the items' records in order. Each thread works on one group, and none runs ahead."""
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), stride := _GROUP_SIZE * THREADS):
            for records in pool.map(work, np.array_split(items[start : start + stride], THREADS)):
                yield from records


def prepare(readers: Iterable[Callable[[], Frame]], image: ImageFormat) -> list[Record]:
    """Returns a record for each function that reads a frame, resizing like images together."""
    records: list[Record] = []
    waiting: dict[tuple[object, ...], dict[int, np.ndarray]] = {}

    def finish(alike: dict[int, np.ndarray]) -> None:
        prepared = image.pack(conform(np.stack(list(alike.values())), image))
        for index, pixels in zip(alike, prepared, strict=True):
            records[index] = records[index]._replace(pixels=pixels.tobytes())

    for index, read in enumerate(readers):
        try:
            with reading(index):
                frame = read()
                intensities = frame.intensities(image)
        except UnreadableImage as error:
            records.append(Record(fault=error.reason))
            continue
        records.append(Record(frame.form(image)))
        intensities = intensities if image.bands else as_rgb(intensities, image)
        if intensities.shape[0] * intensities.shape[1] > _MOST_WAITING_PIXELS:
            finish({index: intensities})
        else:
            waiting.setdefault((intensities.shape, intensities.dtype), {})[index] = intensities
    for alike in waiting.values():
        finish(alike)
    return records
