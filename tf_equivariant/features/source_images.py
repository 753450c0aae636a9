"""Goes back from a feature file to the images that were embedded.

`Pixels` reads them at their original size, `thumbnails` and `write_contact_sheet` show them, and
`warn_of_changed_images` notices those that have changed since their features were computed.
"""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.hardware import THREADS
from tf_equivariant.core.paths import Guard, PathLike, as_path, check_picture_name
from tf_equivariant.core.pictures import composite, grid
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.dataset import Source
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Frame, array_frame
from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.data.images import read_intensities
from tf_equivariant.data.io.writing import write_picture
from tf_equivariant.data.loading import load_dataset, open_embedded, source_kind
from tf_equivariant.data.regions.boxes import frames_of
from tf_equivariant.data.tfds import Tfds
from tf_equivariant.features import provenance
from tf_equivariant.features.files import Features

logger = logging.getLogger(__name__)

T = TypeVar("T")
Reader = Callable[[str], np.ndarray | None]

THUMBNAIL_SIDE = 96  # pixels
# How images are read for features from another program, which do not say.
ANY_PICTURE = ImageFormat(0, 0, 3, frames="first")
_BLANK = np.full((THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), 255, np.uint8)
_LINE_HEIGHT = 12  # pixels of a caption
# Images that are handed to the threads at a time, which bounds the results that wait in memory.
_CHUNK = 256
# Each pass of the check for changes stops after this long, so that a huge set is only sampled.
_SECONDS_PER_PASS = 3.0
# No more files than this are decoded, since one changed image is reason enough to embed again.
_MAX_DECODED = 256


class Pixels:
    """Reads a feature file's images by row. `data` is where they are, if they have moved."""

    def __init__(self, features: Features, data: PathLike | None = None) -> None:
        self.ids, self._catalog = features.catalog.ids, features.catalog
        self.format = features.image or ANY_PICTURE
        if not features.image and features.catalog.regions:
            # A table does not say how stacks were read, but its regions' ids do.
            numbers = (file_and_frame(name)[1] for name in frames_of(self.ids))
            if any(number is not None for number in numbers):
                self.format = dataclasses.replace(ANY_PICTURE, frames="each")
        self.folder: Path | None = None
        self.source: Source | None = None  # None for TFDS, which is read through the cache
        self._reader: Reader | None = None
        self._rows: dict[str, np.ndarray] = {}
        settings = features.data
        if data is not None:
            settings = DataSettings(str(as_path(data, "data")), split="all")
            source_kind(settings.data)
        if settings:
            with suppress(UserError):
                self._reader = self._open(settings, features.image)

    def _open(self, settings: DataSettings, recorded: ImageFormat | None) -> Reader:
        kind, image = source_kind(settings.data), self.format
        if kind is Tfds:  # TFDS has no quick random access, but the cache has.
            dataset = load_dataset(settings, recorded)
            rows = _rows_by_id(dataset.catalog.ids)
            return lambda name: dataset.read(rows[name])[0]
        reading = {key: getattr(image, key) for key in ("intensity_range", "frames", "no_data")}
        source = open_embedded(dataclasses.replace(settings, **reading), image, self._catalog)
        self.source = source
        self.folder = source.root if isinstance(source, ImageFolder) else None
        rows = self._rows = _rows_by_id(source.catalog.ids)
        return lambda name: next(
            (frame.intensities(image) for frame in source.specimens(rows[name], 1)), None
        )

    def intensities(self, row: int) -> np.ndarray | None:
        """Returns an image's intensities [H, W, C], in 0–255, or None if it is not found."""
        with suppress(UserError, KeyError):
            return self._reader(self.ids[row]) if self._reader else None
        return None

    def source_row(self, row: int) -> int | None:
        """Returns an image's row in `source`, or None if it is not there."""
        found = self._rows.get(self.ids[row])
        return None if found is None else int(found[0])

    def frame(self, row: int) -> Frame | None:
        """Returns an image as it is stored, or None if it is not found."""
        if not self.source:
            return (
                None if (image := self.intensities(row)) is None else array_frame(composite(image))
            )
        with suppress(UserError, KeyError):
            return next(self.source.specimens(self._rows[self.ids[row]], 1), None)
        return None

    def each(
        self, function: Callable[[np.ndarray], T], rows: Sequence[int] | np.ndarray
    ) -> Iterator[T | None]:
        """Yields `function` of each row's image, or None if it is missing, and warns of those."""

        def apply(row: int) -> T | None:
            return None if (image := self.intensities(row)) is None else function(image)

        missing = 0
        with ThreadPoolExecutor(THREADS) as pool, progress.bar("reading", total=len(rows)) as bar:
            mapper = pool.map if self.folder and THREADS > 1 else map
            for start in range(0, len(rows), _CHUNK):
                for found in mapper(apply, rows[start : start + _CHUNK]):
                    missing += found is None
                    bar.update()
                    yield found
        if missing:
            lost = counted(missing, "image was", "images were")
            logger.warning("%s not found; give --data to say where the images are", lost)


def thumbnail(image: np.ndarray, side: int = THUMBNAIL_SIDE) -> np.ndarray:
    """Fits an image [H, W, C], in 0–255, in a white square, and returns uint8 [side, side, 3]."""
    picture = Image.fromarray(composite(image))
    # Averaging blocks is several times faster than the filter, which then has little to do.
    picture = picture.reduce(max(max(picture.size) // (3 * side // 2), 1))
    # A very thin image would otherwise shrink to no pixels at all.
    min_side = max(picture.size) // side + 1
    picture = picture.resize((max(picture.width, min_side), max(picture.height, min_side)))
    return np.asarray(ImageOps.pad(picture, (side, side), color="white"))


def thumbnails(pixels: Pixels, rows: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Returns these rows' thumbnails, with a white square for an image that is not found."""
    return [_BLANK if each is None else each for each in pixels.each(thumbnail, rows)]


def captioned(tile: np.ndarray, lines: Sequence[str]) -> np.ndarray:
    """Writes texts below a thumbnail, in two lines each. A longer text loses its middle."""
    below = 2 * _LINE_HEIGHT * len(lines)
    picture = ImageOps.expand(Image.fromarray(tile), (0, 0, 0, below), "white")
    pen = ImageDraw.Draw(picture)
    for number, text in enumerate(lines):
        text = text if len(text) <= 36 else f"{text[:17]}…{text[-18:]}"
        for half, part in enumerate((text[:18], text[18:])):
            colour = "firebrick" if number == 0 else "black"
            pen.text((0, THUMBNAIL_SIDE + _LINE_HEIGHT * (2 * number + half)), part, colour)
    return np.asarray(picture)


def check_contact_sheet(path: Path, features: Features, *inputs: PathLike | None) -> None:
    check_picture_name(path)
    Guard(features.data_path, *inputs).named(path)


def draw_neighbours(
    path: Path,
    features: Features,
    queries: Sequence[PathLike],
    groups: Sequence[Sequence[int]],
    data: PathLike | None,
) -> None:
    """Draws a contact sheet with a line for each query: the query, a gap, and its group of rows."""
    pixels = Pixels(features, data)
    found = iter(thumbnails(pixels, [row for rows in groups for row in rows]))
    known = features.region_rows(queries)
    own = dict(zip(known, thumbnails(pixels, [*known.values()]), strict=True))
    lines = []
    for at, (query, rows) in enumerate(zip(queries, groups, strict=True)):
        shown = own[at] if at in own else thumbnail(read_intensities(query, pixels.format))
        lines.append([shown, _BLANK, *(next(found) for _ in rows)])
    write_contact_sheet(path, lines)


def write_contact_sheet(path: Path, lines: Sequence[Sequence[np.ndarray]]) -> None:
    """Draws lines of tiles. The tiles have one size, and the lines may differ in length."""
    longest, white = max(map(len, lines)), np.full_like(lines[0][0], 255)
    write_picture(path, grid([[*line, *[white] * (longest - len(line))] for line in lines]))


def warn_of_changed_images(features: Features, data: PathLike | None = None) -> list[str]:
    """Logs a warning if any image differs from the one that was embedded, and returns their ids.

    Only files whose stamp has changed are read, and only those whose checksum has changed too are
    decoded. Absent images are not reported. `data` is where the images are, if they have moved.
    """
    settings = features.data if data is None else DataSettings(str(as_path(data, "data")))
    if not (settings and features.image) or features.digests is None:
        return []
    if not os.path.exists(settings.data):  # noqa: PTH110 (`Path.exists` can raise)
        return []
    suspects = _suspect_rows(features, settings.data)
    # One file that holds a whole set is opened once, so all of its images are compared.
    rows = suspects if Path(settings.data).is_file() else suspects[:_MAX_DECODED]
    if not rows:
        return []
    ids, digests = features.catalog.ids[rows], dict[str, int]()
    with suppress(UserError, OSError):
        images = provenance.open_images(
            settings, features.image, features.catalog.take(np.array(rows))
        )
        digests = provenance.current_digests(images, ids)
    pairs = zip(ids, features.digests[rows].tolist(), strict=True)
    changed = sorted(name for name, digest in pairs if digests.get(name, digest) != digest)
    if changed:
        logger.warning(
            "%s%s changed since the features were computed (%s); run `embed` or `explore` again",
            "at least " * (len(rows) < len(suspects)),
            counted(len(changed), "image has", "images have"),
            ", ".join(changed[:3]) + ", …" * (len(changed) > 3),
        )
    return changed


def _rows_by_id(ids: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(ids, np.arange(len(ids))[:, None], strict=True))


def _suspect_rows(features: Features, data: str) -> list[int]:
    """Returns the rows whose files may have changed, the most recently touched first."""
    paths, states = provenance.image_paths(data, features.catalog.ids), features.file_states
    touched: dict[int, int] = {}
    for row in _until_deadline(np.random.default_rng(0).permutation(len(paths)).tolist()):
        if (stamp := provenance.file_stamp(paths[row])) == provenance.NO_STAMP:
            continue
        if states is None:
            is_touched = max(stamp[1:]) >= features.saved_ns
        else:
            is_touched = stamp != tuple(states[row, :3].tolist())
        if is_touched:
            touched[row] = stamp[2]
    rows = sorted(touched, key=touched.__getitem__, reverse=True)
    if states is None:
        return rows
    checksum = functools.cache(provenance.file_checksum)
    return [row for row in _until_deadline(rows) if checksum(paths[row]) != states[row, -1]]


def _until_deadline(rows: Iterable[int]) -> Iterator[int]:
    deadline = time.monotonic() + _SECONDS_PER_PASS
    for row in rows:
        yield row
        if time.monotonic() > deadline:
            return
