"""`Tfds`: the source for a data set of TensorFlow Datasets, by name.

TFDS is imported inside the functions, so that other data does not wait for it.
"""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator
from concurrent.futures import Future
from threading import Thread
from typing import Any

import numpy as np
import requests

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import real
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.cache import ImageCache, Record
from tf_equivariant.data.dataset import UNLABELLED, Catalog, Dataset, Source
from tf_equivariant.data.format import ImageFormat, to_8_bits
from tf_equivariant.data.frames import Frame, array_frame
from tf_equivariant.data.images import conform

logger = logging.getLogger(__name__)

# A TFDS name: NAME[/CONFIG][:VERSION].
_NAME = re.compile(r"([a-z][a-z0-9_]*)(/[\w.\-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?")
# How long an offline user waits to be told so.
_PROBE_SECONDS = 5
# This many images show whether the set holds masks.
_SAMPLED_IMAGES = 32


class Tfds(Source):
    """A TFDS data set, which is downloaded if need be. An id is `SPLIT/INDEX`."""

    def __init__(self, settings: DataSettings, channels: int | None = None) -> None:
        import tensorflow_datasets as tfds

        super().__init__(settings, channels)
        self.builder = _prepared(settings)
        info = self.builder.info
        features = info.features
        kinds = dict(features.items()) if isinstance(features, tfds.features.FeaturesDict) else {}

        supervised = [key for key in info.supervised_keys or () if isinstance(key, str)]

        def first(kind: type, usual: str) -> str | None:
            # Sorted, since TFDS lists them in an order that differs from process to process.
            keys = sorted(key for key, feature in kinds.items() if isinstance(feature, kind))
            named = [key for key in (usual, *supervised) if key in keys]
            if len(keys) > 1 and not named:
                logger.warning("of the columns %s, %r is read", ", ".join(keys), keys[0])
            return next(iter(named + keys), None)

        self.image_key = first(tfds.features.Image, "image")
        self.label_key = first(tfds.features.ClassLabel, "label")
        if self.image_key is None:
            raise UserError(f"the TFDS data set {settings.data!r} has no images; give another")

        self.counts = {str(name): split.num_examples for name, split in info.splits.items()}
        splits = np.repeat(np.array(list(self.counts), object), list(self.counts.values()))
        ids = [f"{name}/{row}" for name, count in self.counts.items() for row in range(count)]
        names = tuple(kinds[self.label_key].names) if self.label_key else ()
        self.catalog = Catalog(np.array(ids, object), None, names, splits)
        sample, limits = np.arange(len(ids))[:_SAMPLED_IMAGES], settings.intensity_range
        peaks = [each[self.image_key].max() for each in self._examples(sample)]
        # A range that ends below 255 and fits the values is meant for counts, such as 0 and 1.
        self.is_mask = limits is not None and np.max(peaks) <= limits[1] < 255

    @staticmethod
    def matches(data: str) -> bool:
        return bool(_NAME.fullmatch(data))

    def specimens(self, rows: np.ndarray, count: int) -> Iterator[Frame]:
        return map(self._frame, self._examples(rows[:count]))

    def load(self, rows: np.ndarray, image_format: ImageFormat) -> Dataset:
        folder, catalog = self.builder.data_path, self.catalog.take(rows)
        stamp = (folder / "dataset_info.json").stat().mtime

        def records(indices: np.ndarray) -> Iterator[Record]:
            for example in self._examples(rows[indices]):
                frame, label = self._frame(example), int(example.get(self.label_key, UNLABELLED))
                try:
                    prepared = conform(frame.intensities(image_format)[None], image_format)
                except UserError as error:
                    raise UserError(f"{self.settings.data}: {error}") from error
                pixels = image_format.pack(prepared).tobytes()
                yield Record(frame.form(image_format), label, pixels=pixels)

        def key(index: int) -> str:
            return f"{catalog.ids[index]} {stamp} {self.image_key} {self.label_key}"

        place = str(folder) if "://" in str(folder) else str(real(folder))
        dataset, labels = ImageCache(place, image_format).dataset(catalog, key, records)
        catalog = dataclasses.replace(dataset.catalog, labels=labels if self.label_key else None)
        return dataclasses.replace(dataset, catalog=catalog)

    def _examples(self, rows: np.ndarray) -> Iterator[dict[str | None, np.ndarray]]:
        """Yields the examples of some rows of the catalog, which are in increasing order."""
        import tensorflow_datasets as tfds

        # One shard at a time, so that an id is the image's index in its split.
        config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        wanted = tfds.decode.PartialDecoding({self.image_key, self.label_key} - {None})
        start = 0
        for split, count in self.counts.items():
            indices, start = rows[(rows >= start) & (rows < start + count)] - start, start + count
            if not len(indices):
                continue
            if self.builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
                records = self.builder.as_data_source(split)
                yield from (records[index] for index in indices.tolist())
            else:
                stream = self.builder.as_dataset(split, read_config=config, decoders=wanted)
                kept = np.isin(np.arange(indices[-1] + 1), indices)
                yield from itertools.compress(stream.take(len(kept)).as_numpy_iterator(), kept)

    def _frame(self, example: dict[str | None, np.ndarray]) -> Frame:
        values = example[self.image_key]
        if self.is_mask and values.dtype == np.uint8:
            values = to_8_bits(values, self.settings.intensity_range, 1)
        return array_frame(values)


def _prepared(settings: DataSettings) -> Any:
    """Returns the builder, after downloading and preparing its data if need be."""
    import tensorflow_datasets as tfds
    from etils import epath

    from tf_equivariant.data.usps import Usps

    name = re.split("[/:]", settings.data)[0]
    # Not pathlib's, which would take gs://bucket for a local folder.
    folder = epath.Path(settings.data_dir or tfds.core.constants.DATA_DIR).expanduser()
    # Checked first, because TFDS looks for an unknown name in a remote index.
    if name in tfds.list_builders(with_community_datasets=False):
        try:
            builder = tfds.builder(settings.data, data_dir=folder)
        except (ValueError, AssertionError, ImportError) as error:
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
    except (
        tfds.download.DownloadError,
        requests.RequestException,
        AssertionError,
        ImportError,
    ) as error:
        raise UserError(f"TFDS could not prepare {settings.data!r}: {error}") from error
    return builder


def _reachable(url: str) -> bool:
    """Tries once, since TFDS retries for minutes. A thread bounds the DNS look-up too."""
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
