"""What every kind of data states."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from tf_equivariant.data.dataset import Catalog, Dataset, ImageFormat
from tf_equivariant.settings import DataSettings


class Source(ABC):
    """The data that `settings.data` names. `catalog` lists every image of every split."""

    catalog: Catalog

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings

    @staticmethod
    @abstractmethod
    def matches(data: str) -> bool:
        """Whether `--data` names this kind of source."""

    @abstractmethod
    def specimens(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields some of these rows' images at their own size, uint8 [H, W, 1 or 3]."""

    @abstractmethod
    def load(self, rows: np.ndarray, image_format: ImageFormat) -> Dataset:
        """Returns those of the rows, which rise, that are usable."""
