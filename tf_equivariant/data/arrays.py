"""Data that is held in memory: the embedded digits, `.npz` files and IDX files."""

import gzip
import logging
import re
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tf_equivariant.data.dataset import Catalog, Dataset, ImageFormat, Survey
from tf_equivariant.data.images import is_mask, to_levels
from tf_equivariant.data.labels import Label, encode_labels, label_column
from tf_equivariant.data.source import Source
from tf_equivariant.errors import UserError
from tf_equivariant.settings import DataSettings
from tf_equivariant.storage import read_arrays

logger = logging.getLogger(__name__)

# Images and labels by split; data that has no splits goes under "".
Parts = dict[str, tuple[np.ndarray, np.ndarray | None]]


class ArraySource(Source):
    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        try:
            self.images, self.catalog, self.survey = self._join(self.parts())
        except UserError as error:
            prefix = "" if Path(settings.data).name in str(error) else f"{settings.data}: "
            raise UserError(f"{prefix}{error}") from error

    @abstractmethod
    def parts(self) -> Parts: ...

    def specimens(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (self.images[row] for row in rows[:: max(len(rows) // 32, 1)])

    def load(self, rows: np.ndarray, image_format: ImageFormat) -> Dataset:
        chunks = np.array_split(rows, -(-len(rows) // 256))
        images = np.concatenate([image_format.conform(self.images[chunk]) for chunk in chunks])
        self.survey.sizes = Counter({self.images.shape[1:3]: len(images)})
        self.survey.modes = Counter({"L" if self.images.shape[-1] == 1 else "RGB": len(images)})
        catalog, places = self.catalog.take(rows), np.arange(len(images))
        return Dataset(catalog, image_format, images.__getitem__, places, self.survey)

    def _join(self, parts: Parts) -> tuple[np.ndarray, Catalog, Survey]:
        parts = {split: part for split, part in parts.items() if part[0].size}
        if not parts:
            raise UserError("it holds no images")
        images = [_channels_last(x) for x, _ in parts.values()]
        if len({(x.shape[1:], x.dtype.kind == "f") for x in images}) > 1:
            found = " and ".join(f"{x.dtype} {list(x.shape[1:])}" for x in images)
            raise UserError(f"its splits must have images of one shape and type, not {found}")
        pixels, peak = self._to_uint8(np.concatenate(images))

        ids, splits = [], []
        values: list[Label] = []
        for split, (x, y) in parts.items():
            ids += [f"{split}/{row}".lstrip("/") for row in range(len(x))]
            splits += [split] * len(x)
            values += [None] * len(x) if y is None else label_column(y, len(x))
        named = None if "" in parts else np.array(splits, object)
        catalog = Catalog(np.array(ids, object), *encode_labels(values), named)
        return pixels, catalog, Survey(peak=peak)

    def _to_uint8(self, values: np.ndarray) -> tuple[np.ndarray, float | None]:
        limits = self.settings.intensity_range
        if values.dtype == np.uint8 and not is_mask(values, limits):
            return values, float(values.max())
        if values.dtype.kind not in "biuf":
            raise UserError(f"images must be numbers, not {values.dtype}")
        if values.dtype == bool:
            limits = limits or (0, 1)
        # Floats up to 16 or so could be anything. Above that, they are 8-bit levels.
        least_white = 32 if values.dtype.kind == "f" else 0
        if values.dtype != np.uint16 and values.min() >= 0 and least_white <= values.max() <= 255:
            limits = limits or (0, 255)
        levels = to_levels(values, limits)
        return levels.round().astype(np.uint8), float(levels.max())


def _channels_last(images: np.ndarray) -> np.ndarray:
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or min(images.shape[1:3]) < 4:
        raise UserError(
            f"an array of shape {list(shape)} is not a set of images; save [N, H, W], "
            "[N, H, W, C] or [N, C, H, W], with C of 1 or 3 and sides of at least 4"
        )
    return images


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
    """Keras's keys (`x_train`, `y_train`, `x_test`, `y_test`), or `images` and `labels`."""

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
        if path.suffix.lower() != ".npz":
            raise UserError(f"{path} is not an .npz file; for image files, give their folder")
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
    """MNIST's own format, gzipped or not."""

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
        raise UserError(f"{path.name} is damaged: {error}") from error
