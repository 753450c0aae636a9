"""A set of images, ready for a model."""

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from tf_equivariant.data.images import IntensityRange
from tf_equivariant.errors import UserError

UNLABELLED = -1


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """What a model takes, and how files are read for it."""

    height: int
    width: int
    channels: int
    intensity_range: IntensityRange = None
    centre_crop: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def batch_size(self) -> int:
        """Images to encode at once, so that memory does not depend on their size."""
        return int(np.clip(2**17 // (self.height * self.width), 8, 512))

    def conform(self, images: np.ndarray) -> np.ndarray:
        """Brings uint8 [N, H, W, 1 or 3] to this shape, as the export does."""
        if images.shape[1:] == self.shape:
            return images
        return _conformer(self, images.shape[-1])(images).numpy()


@functools.cache
def _conformer(image: ImageFormat, given_channels: int) -> Callable[[np.ndarray], Any]:
    # Imported here, so that work on feature files does not wait for TensorFlow.
    import tensorflow as tf

    from tf_equivariant.geometry.warping import conform

    @tf.function(input_signature=[tf.TensorSpec([None, None, None, given_channels], tf.uint8)])
    def on_cpu(images: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            return conform(images, image.shape[:2], image.channels, image.centre_crop)

    return on_cpu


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

    sizes: Counter[tuple[int, int]] = dataclasses.field(default_factory=Counter)  # (H, W)
    modes: Counter[str] = dataclasses.field(default_factory=Counter)
    unusable: dict[str, str] = dataclasses.field(default_factory=dict)  # id: reason
    peak: float | None = None  # the brightest level, 0–255, among images that were scaled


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
        """Returns uint8 [n, H, W, C]."""
        return self.store(self.rows[indices])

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
            digest.update(batch.tobytes())
        return digest.hexdigest()[:16]
