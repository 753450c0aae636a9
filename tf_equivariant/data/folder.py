"""Folders of image files: flat, nested, by class or by split."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from tf_equivariant.data.cache import ImageCache, Record
from tf_equivariant.data.dataset import Catalog, Dataset, ImageFormat
from tf_equivariant.data.images import UnreadableImage, decode, is_image, load_image
from tf_equivariant.data.labels import SPLIT_NAMES, encode_labels
from tf_equivariant.data.source import Source
from tf_equivariant.errors import UserError
from tf_equivariant.paths import real
from tf_equivariant.settings import DataSettings

_HIDDEN = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db"}
_MOST_THREADS = 8
# Files are handed out in groups, so that small images share one call of the resizer.
_GROUP = 32
_SMALL = 128 * 128


class ImageFolder(Source):
    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        self.root = real(settings.data)
        ids = list(_walk(self.root, "", frozenset()))
        if not ids:
            raise UserError(f"there are no images in {settings.data}, or in any folder below it")
        self.catalog = _catalog(ids)

    @staticmethod
    def matches(data: str) -> bool:
        return Path(data).is_dir()

    def specimens(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for name in self.catalog.ids[rows[:: max(len(rows) // 32, 1)]]:
            with suppress(UnreadableImage):
                yield load_image(self.root / name, self.settings.intensity_range)

    def load(self, rows: np.ndarray, image_format: ImageFormat) -> Dataset:
        catalog = self.catalog.take(rows)
        ids = catalog.ids

        def key(index: int) -> str:
            try:
                stat = (self.root / ids[index]).stat()
            except OSError:
                return ""  # Decoding will say why.
            return f"{ids[index]} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"

        def records(indices: np.ndarray) -> Iterator[Record]:
            threads = min(os.cpu_count() or 1, _MOST_THREADS)
            stride = _GROUP * threads
            with ThreadPoolExecutor(threads) as pool:
                for start in range(0, len(indices), stride):
                    groups = np.array_split(ids[indices[start : start + stride]], threads)
                    for group in pool.map(lambda names: self._decode(names, image_format), groups):
                        yield from group

        return ImageCache(self.root, image_format).dataset(catalog, key, records)[0]

    def _decode(self, names: np.ndarray, image_format: ImageFormat) -> list[Record]:
        records: list[Record] = []
        waiting: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
        for name in names:
            try:
                pixels, mode, peak = decode(self.root / name, image_format.intensity_range)
            except UnreadableImage as error:
                records.append(Record(fault=error.reason))
                continue
            records.append(Record(pixels.shape[0], pixels.shape[1], mode, peak))
            if pixels.shape[0] * pixels.shape[1] > _SMALL:
                pixels = image_format.conform(pixels[None])[0]
            waiting.setdefault(pixels.shape, {})[len(records) - 1] = pixels
        for alike in waiting.values():
            conformed = image_format.conform(np.stack(list(alike.values())))
            for index, pixels in zip(alike, conformed, strict=True):
                records[index] = records[index]._replace(pixels=pixels.tobytes())
        return records


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yields images' relative paths, in order. It follows links, but not round in circles."""
    if (place := real(folder)) in ancestors:
        return
    with os.scandir(folder) as entries:
        found = sorted(filter(None, map(_listed, entries)))
    for name, is_folder in found:
        if name.startswith(".") or name in _HIDDEN:
            continue
        if is_folder:
            try:
                yield from _walk(folder / name, f"{prefix}{name}/", ancestors | {place})
            except PermissionError:
                yield prefix + name  # To be named among the unusable, as a file would be.
        elif is_image(f"{folder}/{name}"):
            yield prefix + name


def _listed(entry: os.DirEntry[str]) -> tuple[str, bool] | None:
    """Returns its name and whether it is a folder; or None for a pipe or device, which blocks."""
    if entry.is_symlink() and not Path(entry).exists():
        return entry.name, False  # It dangles or loops, and will be reported.
    return (entry.name, entry.is_dir()) if entry.is_file() or entry.is_dir() else None


def _catalog(ids: list[str]) -> Catalog:
    """Takes splits from the top folders if they are named so, and classes from the next level."""
    shared: dict[str, str] = {}

    def folder(name: str, depth: int) -> str:
        parts = name.split("/")[:-1]
        return shared.setdefault(parts[depth], parts[depth]) if depth < len(parts) else ""

    tops = [folder(name, 0) for name in ids]
    split_of = {top: SPLIT_NAMES.get(top.lower(), top or "other") for top in set(tops)}
    named = [top for top in split_of if top.lower() in SPLIT_NAMES]
    nested = {top for top, name in zip(tops, ids, strict=True) if folder(name, 1)}
    # One such name among folders like it is a class: trains, beside cars and buses.
    by_split = len(named) > 1 or (bool(named) and {*named} in (set(tops) - {""}, nested))
    classes = [folder(name, 1) for name in ids] if by_split else tops
    several = len(set(classes) - {""}) > 1
    labels = encode_labels([name or None for name in classes] if several else [])
    splits = np.array([split_of[top] for top in tops], object) if by_split else None
    return Catalog(np.array(ids, object), *labels, splits)
