"""A TFDS builder for the USPS digits. Importing this module registers the name `usps`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

_FILES = {"train": "zip.train.gz", "test": "zip.test.gz"}


class Usps(tfds.core.GeneratorBasedBuilder):
    """7,291 + 2,007 digits of 16×16 pixels (US Postal Service and AT&T; Le Cun et al., 1990).

    The files are those of *The Elements of Statistical Learning*. Copies in
    `DATA_DIR/downloads/manual/` are used in place of a download.
    """

    VERSION = tfds.core.Version("1.0.0")
    HOME = "https://hastie.su.domains/ElemStatLearn/datasets/"

    def missing_urls(self, manual: Path) -> list[str]:
        return [self.HOME + name for name in _FILES.values() if not (manual / name).exists()]

    def _info(self) -> Any:
        features = {
            "image": tfds.features.Image(shape=(16, 16, 1)),
            "label": tfds.features.ClassLabel(num_classes=10),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Handwritten digits scanned from envelopes by the US Postal Service.",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage=self.HOME,
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        def fetch(name: str) -> Path:
            copy = Path(dl_manager.download_dir) / "manual" / name
            return copy if copy.exists() else Path(dl_manager.download(self.HOME + name))

        return {split: self._generate_examples(fetch(name)) for split, name in _FILES.items()}

    def _generate_examples(self, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        # A line is a label, then 256 values in [-1, 1].
        for index, row in enumerate(np.loadtxt(path, ndmin=2)):
            image = ((row[1:] + 1) * 127.5).round().astype(np.uint8).reshape(16, 16, 1)
            yield index, {"image": image, "label": int(row[0])}
