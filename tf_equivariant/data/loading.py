"""From `--data` to a data set."""

import dataclasses
import logging
import re
from pathlib import Path

import numpy as np

from tf_equivariant.data.arrays import Digits, IdxFolder, NpzFile
from tf_equivariant.data.dataset import Catalog, Dataset, ImageFormat
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.label_files import may_have_splits, with_label_file
from tf_equivariant.data.source import Source
from tf_equivariant.data.tfds import Tfds
from tf_equivariant.errors import UserError
from tf_equivariant.paths import real
from tf_equivariant.settings import DataSettings

logger = logging.getLogger(__name__)

# The first that matches is used, so a folder wins over a TFDS name.
SOURCES: tuple[type[Source], ...] = (Digits, NpzFile, IdxFolder, ImageFolder, Tfds)

_LARGEST_DEFAULT = 64
_MOST_NAMED = 20
# Just above the brightest level that 14-bit data reaches in a 16-bit file.
_SLIVER = 65


@dataclasses.dataclass(frozen=True)
class Selection:
    """One split of a source, and the format to read it in. Only a sample has been decoded."""

    source: Source
    rows: np.ndarray
    format: ImageFormat
    guessed_channels: bool
    labelled: Catalog | None  # the source's, if the label file had a say in the split

    def load(self) -> Dataset:
        """Reads the images, and warns of what is amiss."""
        settings, dataset = self.source.settings, self.source.load(self.rows, self.format)
        _report(dataset, settings)
        modes = dataset.survey.modes
        if self.guessed_channels and self.format.channels == 1 and modes["L"] and modes["RGB"]:
            logger.warning("a sample is grey, so all are read as grey; --channels 3 keeps colour")
        catalog = dataset.catalog
        if self.labelled is not None:
            row_of = {name: row for row, name in enumerate(self.labelled.ids)}
            catalog = self.labelled.take(np.array([row_of[name] for name in catalog.ids]))
        elif settings.labels:
            catalog = with_label_file(catalog, Path(settings.labels), splits=False)
        return dataclasses.replace(dataset, catalog=catalog)


def select(
    settings: DataSettings, image_format: ImageFormat | None = None, file_splits: bool = True
) -> Selection:
    """Finds the images, to be read in the given format or in one that suits them.

    With `file_splits`, a split column in the label file overrides the data's own splits.
    """
    if image_format:
        limits = settings.intensity_range or image_format.intensity_range
        settings = dataclasses.replace(settings, intensity_range=limits)
        image_format = dataclasses.replace(image_format, intensity_range=limits)
    source, labelled = source_kind(settings.data)(settings), None
    if file_splits and settings.labels and may_have_splits(Path(settings.labels)):
        labelled = with_label_file(source.catalog, Path(settings.labels))
    rows = (source.catalog if labelled is None else labelled).in_split(settings.split)
    guessed = not (image_format or settings.channels)
    return Selection(source, rows, image_format or _choose_format(source, rows), guessed, labelled)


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
    name = name.removesuffix(".npz")
    return re.sub(r"[^\w.-]+", "_", name)


def _choose_format(source: Source, rows: np.ndarray) -> ImageFormat:
    settings, sizes, colour = source.settings, [], False
    for image in source.specimens(rows):
        sizes.append(image.shape[:2])
        # Grey pictures saved as colour JPEG stray by a level or two.
        colour = colour or bool(np.ptp(image[:: max(len(image) // 64, 1)], axis=-1).max() > 2)
    if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_DEFAULT:
        height, width = sizes[0]
    else:
        height = width = int(min(np.median(sizes or [(0, 0)]), _LARGEST_DEFAULT))
    height, width = settings.image_size or (max(height, 4), max(width, 4))
    channels = settings.channels or (3 if colour else 1)
    return ImageFormat(height, width, channels, settings.intensity_range, settings.centre_crop)


def _report(dataset: Dataset, settings: DataSettings) -> None:
    unusable = [f"{name}: {reason}" for name, reason in dataset.survey.unusable.items()]
    if unusable and (settings.strict or not len(dataset)):
        raise UserError(f"cannot read {len(unusable)} files in {settings.data}; {unusable[0]}")
    for line in unusable[:_MOST_NAMED]:
        logger.warning("skipped %s", line)
    if unusable:
        total = len(unusable) + len(dataset)
        more = "; `tf-equivariant inspect` names them all" if len(unusable) > _MOST_NAMED else ""
        logger.warning("skipped %d of %d files%s", len(unusable), total, more)
    if dataset.survey.peak is not None and dataset.survey.peak < _SLIVER:
        logger.warning(
            "the brightest value is only %.1f%% of white, so the images come out nearly black; "
            "give --intensity-range, such as 0 4095 for 12 bits or 0 1 for masks",
            dataset.survey.peak / 2.55,
        )
