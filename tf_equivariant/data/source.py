"""What every kind of data states."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from tf_equivariant.data.dataset import Dataset, ImageFormat
from tf_equivariant.settings import DataSettings


class Source(ABC):
    """The split `settings.split` of the data that `settings.data` names."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings

    @staticmethod
    @abstractmethod
    def matches(data: str) -> bool:
        """Whether `--data` names this kind of source."""

    @abstractmethod
    def specimens(self) -> Iterator[np.ndarray]:
        """Yields some images at their own size, uint8 [H, W, 1 or 3], to choose a format by."""

    @abstractmethod
    def load(self, image_format: ImageFormat) -> Dataset:
        """Returns every usable image."""
