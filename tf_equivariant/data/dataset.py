"""A set of images, ready for a model."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Form
from tf_equivariant.errors import UserError

UNLABELLED = -1


@dataclasses.dataclass(frozen=True)
class Catalog:
    """What is known of N images, apart from their pixels."""

    ids: np.ndarray  # str [N]
    labels: np.ndarray | None = None  # int64 [N]; UNLABELLED where unknown
    class_names: tuple[str, ...] = ()  # empty if the labels are plain numbers
    splits: np.ndarray | None = None  # str [N]

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, indices: np.ndarray) -> Self:
        return dataclasses.replace(
            self,
            ids=self.ids[indices],
            labels=None if self.labels is None else self.labels[indices],
            splits=None if self.splits is None else self.splits[indices],
        )

    def labelled(self) -> np.ndarray:
        """Returns the indices of the rows that have a label."""
        return np.flatnonzero([] if self.labels is None else self.labels != UNLABELLED)

    def class_name(self, label: int) -> str:
        if label == UNLABELLED:
            return ""
        return self.class_names[label] if self.class_names else str(label)

    def columns(self) -> dict[str, Any]:
        """Returns the text columns of a table of these images."""
        columns: dict[str, Any] = {"id": self.ids}
        if self.labels is not None:
            columns["label"] = [self.class_name(label) for label in self.labels]
        if self.splits is not None:
            columns["split"] = self.splits
        return columns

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
    """What reading the images found."""

    forms: Counter[Form] = dataclasses.field(default_factory=Counter)
    unusable: dict[str, str] = dataclasses.field(default_factory=dict)  # id: reason
    examples: dict[str, str] = dataclasses.field(default_factory=dict)  # note: an id that has it
    masks: dict[str, str] = dataclasses.field(default_factory=dict)  # one left out: its image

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
    """Images in one format. They stay in their store, in memory or on disk, until read."""

    catalog: Catalog
    format: ImageFormat
    store: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray  # each image's place in the store
    survey: Survey

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: np.ndarray | slice) -> np.ndarray:
        """Returns prepared images [n, H, W, C]: levels in 0–255, uint8 or, if deep, float32."""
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
        """Digests the ids, and the pixels of 1,000 images: it survives a move to another disk."""
        digest = hashlib.sha256(repr(self.format.shape).encode())
        for name in self.catalog.ids:
            digest.update(ascii(name).encode())
        for batch in self.sample(1_000).batches():
            digest.update(self.format.pack(batch).tobytes())
        return digest.hexdigest()[:16]
