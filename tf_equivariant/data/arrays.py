"""Sources that are held in memory: scikit-learn's digits, `.npz` files and IDX files.

An array has no header to give its units, so each image's white is inferred from its type and its
own peak. The whole array is consulted only to choose a new format, or to warn or refuse.
"""

import dataclasses
import gzip
import logging
import math
import re
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_arrays
from tf_equivariant.data.dataset import (
    Catalog,
    Dataset,
    Label,
    Source,
    Survey,
    encode_labels,
    evenly_spaced,
    label_column,
)
from tf_equivariant.data.format import OVERSHOOT, ImageFormat, to_8_bits
from tf_equivariant.data.frames import Frame, array_frame
from tf_equivariant.data.images import conform
from tf_equivariant.data.io.stack import has_channels_last

logger = logging.getLogger(__name__)

# Images and labels by split. Data that has no splits goes under "".
Parts = dict[str, tuple[np.ndarray, np.ndarray | None]]

# Enlarged images, as for a pretrained encoder, are prepared on demand beyond this many values.
_MOST_HELD_VALUES = 2**28
# The number of values that are prepared at once, which bounds the temporary memory.
_CHUNK_VALUES = 2**21
# Values up to 16 or so could be in any units. A peak of this or more can be an 8-bit intensity.
_LEAST_8_BIT_PEAK = 32
# Floats up to this are taken to run from 0 to 1.
_LARGEST_UNIT_FLOAT = (255 + OVERSHOOT) / 255
# This many images show whether an array's values are whole intensities.
_SAMPLED_IMAGES = 256
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")


class ArraySource(Source):
    """A source whose images are one array [N, H, W, C]. A subclass supplies `parts`."""

    def __init__(self, settings: DataSettings, channels: int | None = None) -> None:
        super().__init__(settings, channels)
        with self._naming_errors():
            self.images, self.catalog = self._join(self.parts())

    @abstractmethod
    def parts(self) -> Parts:
        """Reads the images and labels of each split."""

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            data = self.settings.data
            prefix = "" if Path(data).name in str(error) else f"{data}: "
            raise UserError(f"{prefix}{error}") from error

    def settle_bit_depth(self) -> None:
        if self.settings.intensity_range or not (white := _common_white(self.images)):
            return
        # An image that is nearly black may not show its units by itself, so the model keeps them.
        if (_own_whites(self.images) != white)[self.images.any((1, 2, 3))].any():
            self.settings = dataclasses.replace(self.settings, intensity_range=(0, white))
        self.images = to_8_bits(self.images, None, white)

    def specimens(self, rows: np.ndarray, count: int) -> Iterator[Frame]:
        for row in evenly_spaced(rows, count):
            yield _ArrayFrame(self.images[row], array_frame(self.images[row]).stack)

    def load(self, rows: np.ndarray, image_format: ImageFormat) -> Dataset:
        count, shape = len(rows), self.images.shape[1:]
        chunks = np.array_split(rows, min(-(-count * math.prod(shape) // _CHUNK_VALUES), count))

        def prepared(chunk: np.ndarray) -> np.ndarray:
            # Once the units are settled, all pixels are treated alike, so one tall image will do.
            tall = in_model_units(self.images[chunk], image_format).reshape(-1, *shape[1:])
            images = array_frame(tall).intensities(image_format).reshape(len(chunk), *shape[:2], -1)
            return image_format.pack(conform(images, image_format))

        lazy = count * math.prod(image_format.shape) > max(_MOST_HELD_VALUES, 4 * self.images.size)
        with self._naming_errors():
            _check_units(self.images, image_format)
            images = np.concatenate(list(map(prepared, [rows[:1]] if lazy else chunks)))
        survey = Survey()
        survey.count("", array_frame(self.images[0]).form(image_format), count)
        store, places = (prepared, rows) if lazy else (images.__getitem__, np.arange(count))
        return Dataset(self.catalog.take(rows), image_format, store, places, survey)

    def _join(self, parts: Parts) -> tuple[np.ndarray, Catalog]:
        parts = {split: part for split, part in parts.items() if part[0].size}
        if not parts:
            raise UserError("it holds no images; check how it was saved")
        images = [_channels_last(x, self.channels) for x, _ in parts.values()]
        if len({(x.shape[1:], x.dtype.kind == "f") for x in images}) > 1:
            found = " and ".join(f"{x.dtype} {list(x.shape[1:])}" for x in images)
            raise UserError(f"its splits must have images of one shape and type, not {found}")
        pixels = np.concatenate(images)
        if pixels.dtype.kind not in "biuf":
            raise UserError(f"images must be numbers, not {pixels.dtype}")
        pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels

        ids, splits = [], []
        values: list[Label] = []
        for split, (x, y) in parts.items():
            ids += [f"{split}/{row}".lstrip("/") for row in range(len(x))]
            splits += [split] * len(x)
            values += [None] * len(x) if y is None else label_column(y, len(x))
        named = None if "" in parts else np.array(splits, object)
        return pixels, Catalog(np.array(ids, object), *encode_labels(values), named)


class Digits(ArraySource):
    """scikit-learn's 1,797 digits of 8×8 pixels. Every fifth is a test image."""

    @staticmethod
    def matches(data: str) -> bool:
        return data == "digits"

    def parts(self) -> Parts:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = (digits.images * (255 / 16)).round().astype(np.uint8)
        test = np.arange(len(images)) % 5 == 4
        rows = {"train": ~test, "test": test}
        return {split: (images[mask], digits.target[mask]) for split, mask in rows.items()}


class NpzFile(ArraySource):
    """An `.npz` file with Keras's keys (`x_train`, `y_train`, ...), or `images` and `labels`."""

    _KEYS = (
        ("train", "x_train", "y_train"),
        ("validation", "x_val", "y_val"),
        ("validation", "x_valid", "y_valid"),
        ("test", "x_test", "y_test"),
        ("", "images", "labels"),
        ("", "x", "y"),
    )

    @staticmethod
    def matches(data: str) -> bool:
        return Path(data).is_file()

    def parts(self) -> Parts:
        path = Path(self.settings.data)
        if path.name.lower().endswith(_ARCHIVES):
            raise UserError(f"{path} is an archive; unpack it, and give the folder of images")
        if path.suffix.lower() != ".npz":
            raise UserError(f"{path} is not an .npz file, a stack or an image; give one of those")
        arrays = {key.lower(): array for key, array in read_arrays(path).items()}
        parts = {split: (arrays[x], arrays.get(y)) for split, x, y in self._KEYS if x in arrays}
        if not parts and len(arrays) == 1:
            return {"": (arrays.popitem()[1], None)}
        if not parts or ("" in parts and len(parts) > 1):
            raise UserError(
                f"its keys are {', '.join(arrays) or 'missing'}; save x_train (with y_train, "
                "x_test and y_test if you have them), or images (with labels)"
            )
        used = {key for _, x, y in self._KEYS if x in arrays for key in (x, y)}
        if unused := sorted(arrays.keys() - used):
            logger.warning("%s: these keys are not read: %s", path, ", ".join(unused))
        return parts


class IdxFolder(ArraySource):
    """A folder of files in MNIST's own format, gzipped or not."""

    _IMAGES = re.compile(r"(?:[^.].*-)?(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")

    @classmethod
    def matches(cls, data: str) -> bool:
        files = Path(data).glob("*-ubyte*") if Path(data).is_dir() else ()
        return any(cls._IMAGES.fullmatch(file.name) for file in files)

    def parts(self) -> Parts:
        folder, parts = Path(self.settings.data), {}
        files = {file.name.removesuffix(".gz"): file for file in folder.iterdir() if file.is_file()}
        for name in sorted(files):
            if not (found := self._IMAGES.fullmatch(name)):
                continue
            split = "train" if found[1] == "train" else "test"
            if split in parts:
                raise UserError(f"it has several {split} image files; give each set a folder")
            labels = files.get(re.sub(r"images(.)idx3", r"labels\1idx1", name))
            parts[split] = _read_idx(files[name]), _read_idx(labels) if labels else None
        return {split: parts[split] for split in ("train", "test") if split in parts}


def _read_idx(path: Path) -> np.ndarray:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if raw[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an IDX file of bytes does")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)
    except (ValueError, IndexError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path.name} is damaged: {error}; download it again") from error


def _channels_last(images: np.ndarray, channels: int | None) -> np.ndarray:
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and (shape[1] in (1, 3) or not has_channels_last(shape, channels)):
        # If all three sides are equal, the last is the channels.
        images = images if len(set(shape[1:])) == 1 else images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or min(images.shape[1:3]) < 4:
        raise UserError(
            f"an array of shape {list(shape)} is not a set of images; save [N, H, W], "
            "[N, H, W, C] or [N, C, H, W], with sides of at least 4"
        )
    return images


class _ArrayFrame(Frame):
    """One image of an array, whose units are inferred as `ArraySource.load` infers them."""

    def _composited(self, image: ImageFormat) -> np.ndarray:
        values = in_model_units(self.values[None], image)[0]
        return array_frame(values)._composited(image)


def in_model_units(images: np.ndarray, image: ImageFormat) -> np.ndarray:
    """Returns uint8 for an 8-bit model. A high-bit-depth model takes the values as they are."""
    limits = image.intensity_range
    if image.intensity:
        return images
    # For uint8, only a range that ends below 255 applies: it is meant for a mask's 0 and 1.
    if images.dtype == np.uint8 and not (limits and limits[1] < 255):
        return images
    if limits:
        return to_8_bits(images, limits, 255)
    scaled, whites = np.empty(images.shape, np.uint8), _own_whites(images)
    for white in np.unique(whites).tolist():
        scaled[whites == white] = to_8_bits(images[whites == white], None, white)
    return scaled


def as_8_bit_pictures(images: list[np.ndarray]) -> list[np.ndarray]:
    """Rounds float pictures [H, W, 1 or 3] in 0–1 or 0–255 to uint8; returns others as they are."""
    if not all(each.dtype.kind == "f" and each.shape[2] in (1, 3) for each in images):
        return images
    least, peak = np.min([x.min() for x in images]), np.max([x.max() for x in images])
    white = 255 if peak > _LARGEST_UNIT_FLOAT else 1
    least, peak = least * 255 / white, peak * 255 / white
    if least >= -OVERSHOOT and _LEAST_8_BIT_PEAK <= peak <= 255 + OVERSHOOT:
        return [to_8_bits(each, None, white) for each in images]
    return images


def _own_whites(images: np.ndarray) -> np.ndarray:
    """Returns 1, 255 or 65,535 for each of [N, H, W, C]: the least white that its values fit."""
    peaks = np.fmax.reduce(images, (1, 2, 3))
    if images.dtype.kind == "f":
        return np.where(peaks > _LARGEST_UNIT_FLOAT, 255, 1)
    return np.where((peaks > 255) | (images.dtype == np.uint16), 65_535, 255)


def _common_white(images: np.ndarray) -> int | None:
    """Returns the value of white if all of [N, H, W, C] are 8-bit data in another type."""
    if images.dtype == np.uint8:
        return None
    white = int(_own_whites(images).max())
    if not 0 <= images.min() <= images.max() <= white:
        return None
    scaled = images[:: max(len(images) // _SAMPLED_IMAGES, 1)] * np.float32(255 / white)
    is_whole = np.abs(scaled - scaled.round()).max() < 1e-3
    return white if is_whole and scaled.max() >= _LEAST_8_BIT_PEAK else None


def _check_units(images: np.ndarray, image: ImageFormat) -> None:
    """Refuses floats in units that an 8-bit model cannot know, and warns if images disagree."""
    if image.intensity or image.intensity_range or images.dtype == np.uint8:
        return
    peak = np.fmax.reduce(images, None)
    if _LARGEST_UNIT_FLOAT < peak < _LEAST_8_BIT_PEAK and (images % 1 > 0).any():
        raise UserError(
            f"values run from {np.nanmin(images):g} to {peak:g}, not from 0 to 1 or to 255; "
            "give --intensity-range BLACK WHITE"
        )
    whites = _own_whites(images)[images.any((1, 2, 3))]
    if len(np.unique(whites)) > 1:
        logger.warning(
            "white is read as %d in %d images, which have no higher value, and as %d in the rest; "
            "--intensity-range 0 %d reads all of them alike",
            *(whites.min(), np.count_nonzero(whites == whites.min()), whites.max(), whites.max()),
        )
