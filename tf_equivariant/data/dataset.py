"""The types that every kind of data shares.

A `Source` lists its images in a `Catalog` of ids, labels and splits, and loads some of them as a
`Dataset` of prepared images. To add a kind of data, subclass `Source` and name the subclass in
`loading.SOURCES`.
"""

import dataclasses
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Form, Frame
from tf_equivariant.data.regions.boxes import Regions, frames_of

Label = int | str | None

UNLABELLED = -1
# The split that each usual name of a folder, or cell of a table, stands for.
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
}
# The number of images whose pixels are hashed. Stored runs depend on it.
_FINGERPRINTED_IMAGES = 1_000


@dataclasses.dataclass(frozen=True)
class Catalog:
    """The ids, labels and splits of N images."""

    ids: np.ndarray  # str [N]
    labels: np.ndarray | None = None  # int64 [N]; UNLABELLED where unknown
    class_names: tuple[str, ...] = ()  # empty if the labels are plain numbers
    splits: np.ndarray | None = None  # str [N]
    regions: Regions | None = None  # if the images are parts of larger ones
    in_bulk: np.ndarray | None = None  # bool [N]: whether a label was given to many images at once

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, indices: np.ndarray) -> Self:
        return dataclasses.replace(
            self,
            ids=self.ids[indices],
            labels=None if self.labels is None else self.labels[indices],
            splits=None if self.splits is None else self.splits[indices],
            regions=self.regions and self.regions.take(indices),
            in_bulk=None if self.in_bulk is None else self.in_bulk[indices],
        )

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns the rows [n] that have these ids."""
        row_of = {name: row for row, name in enumerate(self.ids)}
        return np.array([row_of[name] for name in ids], int)

    def with_labels(self, values: Sequence[Label]) -> Self:
        """Returns it with these labels in place of its own. None is no label."""
        labels, names = encode_labels(values)
        return dataclasses.replace(self, labels=labels, class_names=names, in_bulk=None)

    def region_columns(self) -> dict[str, np.ndarray]:
        """Returns the further columns of a table about these images, if they are regions."""
        return self.regions.columns(self.ids) if self.regions else {}

    def region_counts(self) -> dict[str, int] | None:
        """Returns how many frames there are, how many hold nothing, and the most regions in one."""
        if not self.regions:
            return None
        counts, empty = Counter(frames_of(self.ids)), len(self.regions.empty)
        most = max(counts.values(), default=0)
        return {"frames": len(counts) + empty, "empty": empty, "most": most}

    def labelled(self) -> np.ndarray:
        """Returns the indices of the rows that have a label."""
        return np.flatnonzero([] if self.labels is None else self.labels != UNLABELLED)

    def class_name(self, label: int) -> str:
        if label == UNLABELLED:
            return ""
        return self.class_names[label] if self.class_names else str(label)

    def columns(self) -> dict[str, Any]:
        """Returns the columns of a table of these images."""
        columns: dict[str, Any] = {"id": self.ids}
        if self.labels is not None:
            columns["label"] = [self.class_name(label) for label in self.labels]
        if self.splits is not None:
            columns["split"] = self.splits
        return columns | self.region_columns()

    def in_split(self, split: str) -> np.ndarray:
        """Returns the indices of a split's rows. Data that has no splits is all "train"."""
        if split == "all" or (split == "train" and self.splits is None):
            return np.arange(len(self))
        present = [] if self.splits is None else sorted(set(self.splits))
        if split not in present:
            raise UserError(
                f"the data has no {split!r} split; give --split {' or '.join([*present, 'all'])}"
            )
        return np.flatnonzero(self.splits == split)


@dataclasses.dataclass
class Survey:
    """What reading the images found: how they are stored, and which were left out."""

    forms: Counter[Form] = dataclasses.field(default_factory=Counter)
    unusable: dict[str, str] = dataclasses.field(default_factory=dict)  # For each id, the reason.
    examples: dict[str, str] = dataclasses.field(default_factory=dict)  # For each note, one id.
    masks: dict[str, str] = dataclasses.field(default_factory=dict)  # For each mask, its image.
    notes: list[str] = dataclasses.field(default_factory=list)  # On the set as a whole.

    def count(self, name: str, form: Form, times: int = 1) -> None:
        self.forms[form] += times
        if form.note:
            self.examples.setdefault(form.note, name)

    def tally(self, fact: Callable[[Form], Any]) -> dict[Any, int]:
        """Returns how many images have each value of a fact, the commonest first."""
        counts = Counter[Any]()
        for form, count in self.forms.items():
            counts[fact(form)] += count
        return dict(counts.most_common())


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Prepared images. They stay in their store, in memory or on disk, until they are read."""

    catalog: Catalog
    format: ImageFormat
    store: Callable[[np.ndarray], np.ndarray]  # Maps places to packed images.
    rows: np.ndarray  # Each image's place in the store.
    survey: Survey

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: np.ndarray | slice) -> np.ndarray:
        """Returns images [n, H, W, C] with intensities in 0–255, of the format's `dtype`."""
        return self.format.unpack(self.store(self.rows[indices]))

    def batches(self) -> Iterator[np.ndarray]:
        """Yields every image, in order."""
        size = self.format.batch_size
        return (self.read(slice(start, start + size)) for start in range(0, len(self), size))

    def take(self, indices: np.ndarray) -> Self:
        return dataclasses.replace(
            self, catalog=self.catalog.take(indices), rows=self.rows[indices]
        )

    def sample(self, count: int) -> Self:
        """Returns up to `count` images, the same ones each time."""
        return self.take(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def labelled_sample(self, count: int) -> Self:
        return self.take(self.catalog.labelled()).sample(count)

    def fingerprint(self) -> str:
        """Returns a hash of the ids and a sample of the pixels, wherever the files lie."""
        digest = hashlib.sha256(repr(self.format.shape).encode())
        for name in self.catalog.ids:
            digest.update(ascii(name).encode())
        for batch in self.sample(_FINGERPRINTED_IMAGES).batches():
            digest.update(self.format.pack(batch).tobytes())
        return digest.hexdigest()[:16]


class Source(ABC):
    """The data that `settings.data` names. `catalog` lists every image of every split.

    `channels` is how many its images are expected to have, which decides what unnamed axes are.
    """

    catalog: Catalog

    def __init__(self, settings: DataSettings, channels: int | None = None) -> None:
        self.settings, self.channels = settings, channels
        # A source whose decoding is slow calls this with each prepared image [H, W, C].
        self.on_decoded: Callable[[np.ndarray], None] = lambda image: None

    @staticmethod
    @abstractmethod
    def matches(data: str) -> bool:
        """Returns whether `--data` names this kind of source."""

    @abstractmethod
    def specimens(self, rows: np.ndarray, count: int) -> Iterator[Frame]:
        """Yields about `count` of these rows' images, as they are stored; the same each time."""

    def settle_bit_depth(self) -> None:  # noqa: B027
        """Decides from all of its images whether they are 8-bit data, before a format is chosen.

        Only arrays leave that open.
        """

    def has_colour(self, rows: np.ndarray) -> bool:
        """Returns whether any of these rows' images has colour."""
        frames = self.specimens(rows, len(rows))
        # The images of an array or a TFDS set all have the same channels.
        in_rgb = itertools.takewhile(lambda frame: frame.stack.colours == 3, frames)
        return any(frame.has_colour for frame in in_rgb)

    @abstractmethod
    def load(self, rows: np.ndarray, image_format: ImageFormat) -> Dataset:
        """Prepares the images of some rows, in increasing order, and leaves out unusable ones."""


def evenly_spaced(rows: np.ndarray, count: int) -> np.ndarray:
    """Returns about `count` of the rows, evenly spaced."""
    return rows[:: max(len(rows) // count, 1)]


def as_text(array: np.ndarray) -> np.ndarray:
    """Returns an array of Python strings. Bytes are taken for UTF-8, as file names are."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "surrogateescape")
    return np.asarray(array).astype(str).astype(object)


def label_column(array: np.ndarray, count: int) -> list[Label]:
    """Reads `count` labels from a vector, a column or one-hot rows. NaN, "" and -1 are unknown."""
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        array = array.argmax(1) if (array.sum(1) == 1).all() else array
    if array.size != count or count not in array.shape:
        raise UserError(
            f"{count} rows need one label each, not labels of shape {list(array.shape)}"
        )
    array = array.ravel()
    if array.dtype.kind in "SU":
        return [name.strip() or None for name in as_text(array)]
    numbers = np.nan_to_num(array.astype(float), nan=UNLABELLED)
    if (numbers != numbers.round()).any() or (numbers < UNLABELLED).any():
        raise UserError("labels must be names or whole numbers from 0, with -1 for unknown")
    return [None if number == UNLABELLED else int(number) for number in numbers]


def encode_labels(values: Sequence[Label]) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Returns a `Catalog`'s labels and class names. Numbers stay as they are."""
    known = set(values) - {None}
    if not known:
        return None, ()
    if all(isinstance(value, int) for value in known):
        return np.array([UNLABELLED if value is None else value for value in values], np.int64), ()
    names = tuple(sorted(set(map(str, known))))
    index = {name: number for number, name in enumerate(names)}
    numbers = [UNLABELLED if value is None else index[str(value)] for value in values]
    return np.array(numbers, np.int64), names


def count_classes(labels: np.ndarray, whose: str) -> int:
    """Returns the number of classes, which must be at least two."""
    if (classes := len(np.unique(labels))) < 2:
        raise UserError(f"{whose} have only one class; label images of at least two")
    return classes
