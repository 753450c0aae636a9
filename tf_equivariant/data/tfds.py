"""Data sets of TensorFlow Datasets, by name."""

import dataclasses
import re
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
import requests

from tf_equivariant.data.cache import ImageCache, Record
from tf_equivariant.data.dataset import UNLABELLED, Catalog, Dataset, ImageFormat
from tf_equivariant.data.images import to_levels
from tf_equivariant.data.source import Source
from tf_equivariant.errors import UserError
from tf_equivariant.settings import DataSettings

_NAME = re.compile(r"([a-z][a-z0-9_]*)(/[\w.\-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?")
_PROBE_SECONDS = 5


class Tfds(Source):
    """Imports of TFDS are inside the methods, since other data should not wait for them."""

    def __init__(self, settings: DataSettings) -> None:
        import tensorflow_datasets as tfds

        super().__init__(settings)
        self.builder = _prepared(settings)
        features = self.builder.info.features
        kinds = dict(features.items()) if isinstance(features, tfds.features.FeaturesDict) else {}

        def first(kind: type, usual: str) -> str | None:
            keys = [key for key, feature in kinds.items() if isinstance(feature, kind)]
            return usual if usual in keys else next(iter(keys), None)

        self.image_key = first(tfds.features.Image, "image")
        self.label_key = first(tfds.features.ClassLabel, "label")
        if self.image_key is None:
            raise UserError(f"the TFDS data set {settings.data!r} has no images")

        counts = {str(name): split.num_examples for name, split in self.builder.info.splits.items()}
        splits = np.repeat(np.array(list(counts), object), list(counts.values()))
        ids = np.array([f"{name}/{row}" for name in counts for row in range(counts[name])], object)
        names = tuple(kinds[self.label_key].names) if self.label_key else ()
        catalog = Catalog(ids, None, names, splits)
        self.catalog = catalog.take(catalog.in_split(settings.split))
        self.splits = [name for name in counts if settings.split in (name, "all")]

    @staticmethod
    def matches(data: str) -> bool:
        return bool(_NAME.fullmatch(data))

    def specimens(self) -> Iterator[np.ndarray]:
        return (self._pixels(example) for example in self._examples().take(32).as_numpy_iterator())

    def load(self, image_format: ImageFormat) -> Dataset:
        folder = Path(self.builder.data_dir).resolve()
        prepared_at = (folder / "dataset_info.json").stat().st_mtime_ns

        def records(indices: np.ndarray) -> Iterator[Record]:
            if not len(indices):
                return
            wanted = np.isin(np.arange(indices[-1] + 1), indices)
            for want, example in zip(wanted, self._examples().as_numpy_iterator(), strict=False):
                if want:
                    pixels = self._pixels(example)
                    height, width, channels = pixels.shape
                    yield Record(
                        height,
                        width,
                        "L" if channels == 1 else "RGB",
                        label=int(example.get(self.label_key, UNLABELLED)),
                        pixels=image_format.conform(pixels[None]).tobytes(),
                    )

        dataset, labels = ImageCache(folder, image_format).dataset(
            self.catalog, lambda index: f"{self.catalog.ids[index]} {prepared_at}", records
        )
        catalog = dataclasses.replace(dataset.catalog, labels=labels if self.label_key else None)
        return dataclasses.replace(dataset, catalog=catalog)

    def _examples(self) -> Any:
        import tensorflow_datasets as tfds

        # One shard at a time, so that an id is the image's index in its split.
        config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        wanted = tfds.decode.PartialDecoding({self.image_key, self.label_key} - {None})
        first, *rest = self.builder.as_dataset(self.splits, read_config=config, decoders=wanted)
        for part in rest:
            first = first.concatenate(part)
        return first

    def _pixels(self, example: dict[str | None, np.ndarray]) -> np.ndarray:
        pixels = example[self.image_key]
        if pixels.shape[-1] not in (1, 3):
            raise UserError(f"{self.settings.data} has {pixels.shape[-1]} channels, not 1 or 3")
        if pixels.dtype == np.uint8:
            return pixels
        return to_levels(pixels, self.settings.intensity_range).round().astype(np.uint8)


def _prepared(settings: DataSettings) -> Any:
    """Returns the builder, after downloading and preparing its data if need be."""
    import tensorflow_datasets as tfds

    from tf_equivariant.data.usps import Usps

    name = re.split("[/:]", settings.data)[0]
    folder = Path(settings.data_dir or tfds.core.constants.DATA_DIR).expanduser()
    # Checked first, because TFDS looks for an unknown name in a remote index.
    if name in tfds.list_builders(with_community_datasets=False):
        try:
            builder = tfds.builder(settings.data, data_dir=folder)
        except (ValueError, AssertionError) as error:
            raise UserError(f"TFDS cannot open {settings.data!r}: {error}") from error
    else:
        from tensorflow_datasets.core import read_only_builder

        try:
            return read_only_builder.builder_from_files(settings.data, data_dir=folder)
        except tfds.core.DatasetNotFoundError as error:
            raise UserError(
                f"--data {settings.data} is not a file, a folder or a TFDS data set; check the path"
            ) from error
    if builder.is_prepared():
        return builder

    manual = folder / "downloads" / "manual"
    urls = builder.missing_urls(manual) if isinstance(builder, Usps) else builder.url_infos or ()
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not any(manual.glob("*")):
        raise UserError(f"TFDS cannot download {name!r}; put its archives in {manual}")
    if urls and not _reachable(url := next(iter(urls))):
        raise UserError(
            f"{settings.data!r} is not prepared in {folder}, and {url} cannot be reached; "
            "go online, or give a --data-dir that holds it"
        )
    try:
        builder.download_and_prepare()
    except (tfds.download.DownloadError, requests.RequestException, AssertionError) as error:
        raise UserError(f"TFDS could not prepare {settings.data!r}: {error}") from error
    return builder


def _reachable(url: str) -> bool:
    """One quick try, since TFDS retries for minutes. A thread bounds the name look-up too."""
    answer: Future[bool] = Future()

    def ask() -> None:
        try:
            requests.head(url, timeout=_PROBE_SECONDS)
            answer.set_result(True)
        except requests.RequestException as error:
            answer.set_result(isinstance(error, requests.exceptions.InvalidSchema))

    Thread(target=ask, daemon=True).start()
    try:
        return answer.result(_PROBE_SECONDS)
    except TimeoutError:
        return False
