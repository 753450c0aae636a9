"""What every kind of data states."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from tf_equivariant.data.dataset import Catalog, Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Frame
from tf_equivariant.settings import DataSettings


class Source(ABC):
    """The data that `settings.data` names. `catalog` lists every image of every split.

    `channels` is how many its images are expected to have, which decides what unnamed axes are.
    """

    catalog: Catalog

    def __init__(self, settings: DataSettings, channels: int | None = None) -> None:
        self.settings, self.channels = settings, channels
        # A source whose decoding is slow hands this each prepared image [H, W, C] on the way.
        self.on_decoded: Callable[[np.ndarray], None] = lambda image: None

    @staticmethod
    @abstractmethod
    def matches(data: str) -> bool:
        """Whether `--data` names this kind of source."""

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
        """Returns those of the rows, which rise, that are usable."""


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Returns about `count` of the rows, from first to last."""
    return rows[:: max(len(rows) // count, 1)]
