"""An export's layers, as the input of probes: from shifted images, or stored once."""

import itertools
import tempfile
from collections.abc import Sequence

import numpy as np

from tf_equivariant import progress
from tf_equivariant.artifacts.model import Arrays, Model
from tf_equivariant.data.cache import cache_folder
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.errors import choose
from tf_equivariant.evaluation.probe_heads import pooled_side
from tf_equivariant.layers.pooling import pool_to_grid


class FrozenLayers:
    """Gives some of a model's layers for images of its own size.

    A crop is made by shifting the image. A model with a margin then sees another window of it, as
    in a 224 px crop of 256; one without sees a black border, as in a crop of a padded image.

    Args:
        model: The export.
        layers: The names of those wanted.
        pooled: Whether each convolutional map is averaged down to about 9,000 values.
    """

    def __init__(self, model: Model, layers: Sequence[str], pooled: bool) -> None:
        self.model, self.layers, self.pooled = model, layers, pooled
        traits, image = model.manifest.description, model.manifest.image
        self.reach = traits.margin or min(image.height, image.width) // 8
        # What was not trained on mirrored images, such as digits, is not probed on them.
        self.flip = traits.mirrored
        blank = self.plain(np.zeros((1, *image.shape), np.uint8))
        self.shapes = {name: maps.shape[1:] for name, maps in blank.items()}

    def plain(self, images: np.ndarray) -> Arrays:
        """Returns each layer, float32 [N, ...], for prepared images [N, H, W, C]."""
        parts = []
        size = self.model.manifest.image.batch_size
        for start in range(0, len(images), size):
            maps = self.model.run_prepared("feature_maps", images[start : start + size])
            parts.append([self._pool(choose(maps, name, "layer")) for name in self.layers])
        return dict(zip(self.layers, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def augmented(self, images: np.ndarray, random: np.random.Generator) -> Arrays:
        """Returns each layer for one random crop of each image."""
        shifts = random.integers(-self.reach, self.reach + 1, (len(images), 2))
        return self.plain(self.crops(images, shifts, random.random(len(images)) < self.flip / 2))

    def ten_crops(self, images: np.ndarray) -> list[np.ndarray]:
        """Returns the centre and the four corners, and the mirror image of each."""
        places = [(0, 0), *itertools.product((-self.reach, self.reach), repeat=2)]
        return [
            self.crops(images, np.tile(place, (len(images), 1)), np.full(len(images), mirrored))
            for mirrored in (False, self.flip)
            for place in places
        ]

    def crops(self, images: np.ndarray, shifts: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
        """Moves the view of each image by (down, right) pixels [N, 2], and mirrors some [N]."""
        _, height, width, _ = images.shape
        padded = np.pad(images, [(0, 0), *[(self.reach, self.reach)] * 2, (0, 0)])
        return np.stack(
            [
                image[top : top + height, left : left + width][:, :: -1 if mirror else 1]
                for image, (top, left), mirror in zip(
                    padded, shifts + self.reach, mirrored, strict=True
                )
            ]
        )

    def store(self, dataset: Dataset) -> Arrays:
        """Returns each layer of every image, mapped from a file that goes when the array does."""
        record = np.dtype([(name, np.float32, shape) for name, shape in self.shapes.items()])
        # Not in the system's temporary folder, which may be in memory.
        cache_folder().mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryFile(dir=cache_folder()) as file,
            progress.bar("encoding", total=len(dataset)) as bar,
        ):
            for batch in dataset.batches():
                maps = self.plain(batch).values()
                file.write(np.hstack([each.reshape(len(batch), -1) for each in maps]).data)
                bar.update(len(batch))
            file.flush()
            rows = np.memmap(file, record, "r")
        return {name: rows[name] for name in self.layers}

    def _pool(self, maps: np.ndarray) -> np.ndarray:
        if not self.pooled or maps.ndim != 4:
            return maps
        return pool_to_grid(maps, pooled_side(maps.shape[1:])).numpy()
