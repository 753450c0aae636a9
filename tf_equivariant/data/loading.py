"""From `--data` to a data set."""

import dataclasses
import re
from pathlib import Path
from typing import Self

import numpy as np

from tf_equivariant.data.arrays import Digits, IdxFolder, NpzFile
from tf_equivariant.data.choosing import calibrated_like, choose_format, like
from tf_equivariant.data.dataset import Catalog, Dataset
from tf_equivariant.data.findings import report
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.label_files import may_have_splits, with_label_file
from tf_equivariant.data.source import Source
from tf_equivariant.data.tfds import Tfds
from tf_equivariant.errors import UserError
from tf_equivariant.paths import real
from tf_equivariant.settings import DataSettings

# The first that matches is used, so a folder wins over a TFDS name.
SOURCES: tuple[type[Source], ...] = (Digits, IdxFolder, ImageFolder, NpzFile, Tfds)


@dataclasses.dataclass(frozen=True)
class Selection:
    """One split of a source, and the format to read it in. Only a sample has been decoded."""

    source: Source
    rows: np.ndarray
    format: ImageFormat
    labelled: Catalog | None  # the source's, if the label file had a say in the split

    def shard(self, number: int, count: int) -> Self:
        """Returns one of `count` runs of rows, counted from 1."""
        if count > len(self.rows):
            raise UserError(f"there are only {len(self.rows):,} images; give fewer shards")
        labelled, settings = self.labelled, self.source.settings
        if settings.labels and labelled is None:
            # Against every image, or the other shards' rows would be taken for mistakes.
            labelled = _with_table(self.source.catalog.take(self.rows), settings, splits=False)
        start, end = (len(self.rows) * k // count for k in (number - 1, number))
        return dataclasses.replace(self, rows=self.rows[start:end], labelled=labelled)

    def load(self) -> Dataset:
        """Reads the images, and warns of what is amiss."""
        settings, dataset = self.source.settings, self.source.load(self.rows, self.format)
        report(dataset, settings)
        catalog = dataset.catalog
        if self.labelled is not None:
            row_of = {name: row for row, name in enumerate(self.labelled.ids)}
            catalog = self.labelled.take(np.array([row_of[name] for name in catalog.ids]))
        elif settings.labels:
            catalog = _with_table(catalog, settings, splits=False)
        return dataclasses.replace(dataset, catalog=catalog)


def select(
    settings: DataSettings,
    image_format: ImageFormat | None = None,
    file_splits: bool = True,
    precedent: ImageFormat | None = None,
    usual_channels: int | None = None,
) -> Selection:
    """Finds the images, to be read in the given format or in one that suits them.

    Args:
        settings: Which images. With a format, only its intensity range and frames say how.
        image_format: A model's.
        file_splits: Whether a split column in the label file overrides the data's own splits.
        precedent: Another run's format, which decides what the settings leave open.
        usual_channels: The preset's. They hold for pictures, and give way to the data's bands.
    """
    asked = None if settings.channels == usual_channels else settings.channels
    if image_format:
        image_format = _overridden(image_format, settings)
        limits, frames = image_format.intensity_range, image_format.frames
        settings = dataclasses.replace(settings, intensity_range=limits, frames=frames)
        source = _open(settings, image_format.bands)
    elif precedent:
        source = _open(like(settings, precedent), asked or precedent.bands)
    else:
        source = _open(settings, asked)
    labelled = None
    if file_splits and settings.labels and may_have_splits(Path(settings.labels)):
        labelled = _with_table(source.catalog, settings, splits=True)
    rows = (source.catalog if labelled is None else labelled).in_split(settings.split)
    if image_format:
        return Selection(source, rows, image_format, labelled)
    chosen = choose_format(source, rows)
    chosen = calibrated_like(chosen, precedent, settings) if precedent else chosen
    return Selection(source, rows, chosen, labelled)


def _with_table(catalog: Catalog, settings: DataSettings, splits: bool) -> Catalog:
    """Returns the catalog with the labels of the table that `settings.labels` names."""
    path = Path(str(settings.labels))
    columns = settings.id_column, settings.label_column
    return with_label_file(catalog, path, *columns, splits=splits, root=settings.data)


def _open(settings: DataSettings, channels: int | None) -> Source:
    return source_kind(settings.data)(settings, channels)


def _overridden(image: ImageFormat, settings: DataSettings) -> ImageFormat:
    if limits := settings.intensity_range:
        intensity = image.intensity
        if intensity and limits != image.intensity_range:
            intensity = intensity.between(*limits)
        image = dataclasses.replace(image, intensity_range=limits, intensity=intensity)
    return dataclasses.replace(image, frames=settings.frames or image.frames)


def load_dataset(settings: DataSettings, image_format: ImageFormat | None = None) -> Dataset:
    return select(settings, image_format).load()


def source_kind(data: str) -> type[Source]:
    for kind in SOURCES:
        if data and kind.matches(data):
            return kind
    raise UserError(f"--data {data}: no such file or folder; check the path")


def data_name(data: str) -> str:
    """Returns a short name for the data, fit to be part of a folder's name."""
    path = Path(data)
    name = data if Tfds.matches(data) and not path.exists() else real(path).name
    name = (
        re.sub(r"\.(np[yz]|mrcs?|tiff?|fits)$", "", name)
        if path.is_file()
        else name.removesuffix(".npz")
    )
    return re.sub(r"[^\w.-]+", "_", name)
