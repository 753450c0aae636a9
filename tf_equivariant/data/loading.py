"""Loading the data that `--data`, or a Python caller, names.

`load_dataset` does it all. `select` stops before the decoding, with the rows and the format
chosen. `data_settings` makes their settings from whatever a Python caller gives.
"""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any, Self

import numpy as np

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import real
from tf_equivariant.core.settings import DataSettings, checked
from tf_equivariant.data.arrays import Digits, IdxFolder, NpzFile
from tf_equivariant.data.dataset import Catalog, Dataset, Source
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.format_selection import (
    choose_format,
    inherit_calibration,
    inherit_settings,
)
from tf_equivariant.data.in_memory import Data, as_settings
from tf_equivariant.data.label_tables import may_have_splits, with_label_file
from tf_equivariant.data.layout import describe_masks
from tf_equivariant.data.regions.source import RegionFolder
from tf_equivariant.data.tfds import Tfds

logger = logging.getLogger(__name__)

# The first that matches is used, so a folder wins over a TFDS name.
SOURCES: tuple[type[Source], ...] = (Digits, IdxFolder, ImageFolder, NpzFile, Tfds)

# The value of `--objects` for files that are crops already.
_WHOLE = "whole"
# The context around an object's box, as a share of its longer side. Boxes often cut an edge off.
_BOX_MARGIN = 0.1
# The number of warnings of one kind, which keeps a bad folder from flooding the terminal.
_MOST_WARNINGS = 20
# The number of images that are checked for being nearly black or blank.
_CHECKED_IMAGES = 64
# Just above the highest intensity that 14-bit data reaches in a 16-bit file.
_NEARLY_BLACK = 65
# A pixel stands out if it differs from its image's median by more than this intensity.
_LEAST_CONTRAST = 8
# An image is nearly blank if under this fraction of its pixels stand out.
_LEAST_VISIBLE_FRACTION = 0.005


@dataclasses.dataclass(frozen=True)
class Selection:
    """One split of a source, and the format to read it in. Only a sample has been decoded."""

    source: Source
    rows: np.ndarray
    format: ImageFormat
    labelled: Catalog | None  # The source's catalog with the table's labels, if read already.

    def shard(self, number: int, count: int) -> Self:
        """Returns one of `count` contiguous parts, counted from 1."""
        if count > len(self.rows):
            raise UserError(f"there are only {len(self.rows):,} images; give fewer shards")
        labelled, settings = self.labelled, self.source.settings
        if settings.labels and labelled is None:
            # The table is matched to every image, or other shards' rows would seem to name none.
            labelled = _with_table(self.source.catalog.take(self.rows), settings, splits=False)
        start, end = (len(self.rows) * k // count for k in (number - 1, number))
        return dataclasses.replace(self, rows=self.rows[start:end], labelled=labelled)

    def load(self) -> Dataset:
        """Reads the images, and warns of what is amiss."""
        settings, dataset = self.source.settings, self.source.load(self.rows, self.format)
        _warn(dataset, settings)
        catalog = dataset.catalog
        if self.labelled is not None:
            catalog = self.labelled.take(self.labelled.rows_of(catalog.ids))
        elif settings.labels:
            catalog = _with_table(catalog, settings, splits=False)
        return dataclasses.replace(dataset, catalog=catalog)


def load_dataset(settings: DataSettings, image_format: ImageFormat | None = None) -> Dataset:
    """Reads the images, in the given format or in one that suits them."""
    return select(settings, image_format).load()


def select(
    settings: DataSettings,
    image_format: ImageFormat | None = None,
    file_splits: bool = True,
    precedent: ImageFormat | None = None,
    usual_channels: int | None = None,
) -> Selection:
    """Finds the images, to be read in the given format or in one that suits them.

    Args:
        settings: Which images to read. `intensity_range`, `frames` and those about regions
            override a format.
        image_format: A trained model's format.
        file_splits: Whether a split column in the label file overrides the data's own splits.
        precedent: Another run's format, which decides what the settings leave open.
        usual_channels: The preset's channels. They hold for pictures, but not for bands.
    """
    source_kind(settings.data)
    if settings.files and not Path(settings.data).is_dir():
        raise UserError(f"--files lists the images of a folder, and {settings.data} is not one")
    asked = None if settings.channels == usual_channels else settings.channels
    if image_format:
        image_format = _overridden(image_format, settings)
        limits, frames = image_format.intensity_range, image_format.frames
        settings = dataclasses.replace(settings, intensity_range=limits, frames=frames)
        source = open_source(_with_regions_of(image_format, settings), image_format.bands)
    elif precedent:
        source = open_source(inherit_settings(settings, precedent), asked or precedent.bands)
    else:
        source = open_source(settings, asked)
    labelled = None
    if file_splits and settings.labels and may_have_splits(Path(settings.labels)):
        labelled = _with_table(source.catalog, settings, splits=True)
    rows = (source.catalog if labelled is None else labelled).in_split(settings.split)
    if image_format:
        return Selection(source, rows, _for_regions(image_format, source), labelled)
    chosen = _for_regions(choose_format(source, rows), source)
    chosen = inherit_calibration(chosen, precedent, settings) if precedent else chosen
    return Selection(source, rows, chosen, labelled)


def open_source(settings: DataSettings, channels: int | None = None) -> Source:
    """Lists the images, or their regions if the settings ask for those."""
    kind = source_kind(settings.data)
    if not settings.objects and (settings.box_margin or settings.hide_neighbours):
        raise UserError("--box-margin and --hide-neighbours are for objects; give --objects")
    if not settings.tiles and settings.objects in (None, _WHOLE):
        return kind(settings, channels)
    if kind is not ImageFolder:
        raise UserError(
            f"regions are cut from image files, and {settings.data} is not a folder of them"
        )
    if settings.objects:
        margin = _BOX_MARGIN if settings.box_margin is None else settings.box_margin
        # An object's size tells much about its class, so all of them are shrunk alike.
        keep_size = settings.keep_size or settings.fit in (None, "pad")
        settings = dataclasses.replace(settings, box_margin=margin, keep_size=keep_size)
    return RegionFolder.find(settings, channels)


def open_embedded(settings: DataSettings, image: ImageFormat, catalog: Catalog) -> Source:
    """Opens the source of images that were embedded. A folder may hold far more than those."""
    kind = source_kind(settings.data)
    if kind is not ImageFolder:
        return kind(settings, image.bands)
    if catalog.regions:
        settings = dataclasses.replace(settings, box_margin=image.box_margin)
        return RegionFolder.known(settings, image.bands, catalog)
    return ImageFolder(settings, image.bands, catalog.ids)


def source_kind(data: str) -> type[Source]:
    for kind in SOURCES:
        if data and kind.matches(data):
            return kind
    raise UserError(f"--data {data}: no such file or folder; check the path")


def data_name(data: str) -> str:
    """Returns a short name for the data, fit to be part of a folder's name."""
    path = Path(data)
    name = data if Tfds.matches(data) and not path.exists() else real(path).name
    ending = r"\.(np[yz]|mrcs?|tiff?|fits)$" if path.is_file() else r"\.npz$"
    return re.sub(r"[^\w.-]+", "_", re.sub(ending, "", name))


def data_settings(data: Data, folder: Path | None = None, **settings: Any) -> DataSettings:
    """Returns the settings of a job, which reads every split unless it is told otherwise."""
    return checked(DataSettings, as_settings(data, folder, **{"split": "all", **settings}))


def notes(dataset: Dataset) -> list[str]:
    """Returns a line for each thing that was left out of some files, or of the folder."""
    counts = dataset.survey.tally(lambda form: form.note)
    lines = [
        f"{name}{f' and {counts[note] - 1:,} more' if counts[note] > 1 else ''}: {note}"
        for note, name in dataset.survey.examples.items()
    ]
    if masks := dataset.survey.masks:
        lines.insert(0, f"{describe_masks(masks)}; --keep-masks reads masks as images")
    return [*dataset.survey.notes, *lines]


def contrast_warning(dataset: Dataset) -> str | None:
    """Returns a warning with advice if most prepared images are nearly black or blank."""
    blank, brightest = [], 0.0
    for images in dataset.sample(_CHECKED_IMAGES).batches():
        contrast = np.abs(images - np.median(images, (1, 2), keepdims=True)).max(3)
        blank.extend((contrast > _LEAST_CONTRAST).mean((1, 2)) < _LEAST_VISIBLE_FRACTION)
        brightest = max(brightest, images.max())
    forms, image = dataset.survey.forms, dataset.format
    # An 8-bit file is never scaled, but an array's mask is.
    scalable = any(form.dtype != "uint8" or form.axes == "YXC" for form in forms)
    # With a fitted range the cause is not the range: downsampling dims small sources.
    fitted = image.intensity and not image.intensity_range
    if brightest < _NEARLY_BLACK and scalable and not fitted:
        return (
            f"the brightest value is only {brightest / 255:.1%} of white, so the images come out "
            "nearly black; give --intensity-range, such as 0 4095 for 12 bits or 0 1 for masks"
        )
    if np.mean(blank) <= 0.5:
        return None
    advice = "if their objects are small, give --zoom or a larger --image-size"
    if image.intensity and not image.intensity.bend:
        advice += "; if they are faint, --intensity-curve asinh"
    if not image.bands and any(form.channels in (2, 4) for form in forms):
        advice = "transparency is laid on white, and --no-colour keeps it as a channel"
    return f"{np.mean(blank):.0%} of the images come out nearly blank; {advice}"


def _warn(dataset: Dataset, settings: DataSettings) -> None:
    """Warns of what was skipped, left out or is barely visible; with `strict`, skipping fails."""
    survey = dataset.survey
    unusable = [f"{name}: {reason}" for name, reason in survey.unusable.items()]
    if unusable and (settings.strict or not len(dataset)):
        files = counted(len(unusable), "item" if dataset.catalog.regions else "file")
        raise UserError(f"cannot read {files} in {settings.data}; {unusable[0]}")
    for line in unusable[:_MOST_WARNINGS]:
        logger.warning("skipped %s", line)
    if unusable:
        total = len(unusable) + len(dataset)
        more = "; `tf-equivariant inspect` names them all" if len(unusable) > _MOST_WARNINGS else ""
        kind = "regions, frames and annotations" if dataset.catalog.regions else "files"
        logger.warning("skipped %d of %d %s%s", len(unusable), total, kind, more)
    for line in notes(dataset)[:_MOST_WARNINGS]:
        logger.warning("%s", line)
    if advice := contrast_warning(dataset):
        logger.warning("%s", advice)


def _with_table(catalog: Catalog, settings: DataSettings, splits: bool) -> Catalog:
    """Returns the catalog with the labels of the table that `settings.labels` names."""
    path = Path(str(settings.labels))
    columns = settings.id_column, settings.label_column
    return with_label_file(catalog, path, *columns, splits=splits, root=settings.data)


def _with_regions_of(image: ImageFormat, settings: DataSettings) -> DataSettings:
    """Returns the settings, with what they leave open about regions as a model was trained."""
    if image.regions or settings.objects or settings.tiles:
        settings = dataclasses.replace(settings, no_data=image.no_data)
    if not (settings.objects or settings.tiles):
        if image.regions == "given":
            raise UserError(
                "the model was trained on annotated objects; give --objects with these images' "
                f"annotations, or --objects auto, or --objects {_WHOLE} if each file is one object"
            )
        objects = "auto" if image.regions == "auto" else None
        settings = dataclasses.replace(settings, objects=objects, tiles=image.tiles)
    if settings.objects in (None, _WHOLE) or image.regions not in ("given", "auto"):
        return settings
    margin, hides = settings.box_margin, settings.hide_neighbours
    return dataclasses.replace(
        settings,
        box_margin=image.box_margin if margin is None else margin,
        hide_neighbours=image.hide_neighbours if hides is None else hides,
    )


def _for_regions(image: ImageFormat, source: Source) -> ImageFormat:
    """Returns the format, with a record of how the source's regions are cut, if it has any."""
    settings, is_cut = source.settings, isinstance(source, RegionFolder)
    kind: Any = "tiles" if settings.tiles else "auto" if settings.objects == "auto" else "given"
    return dataclasses.replace(
        image,
        regions=kind if is_cut else None,
        tiles=settings.tiles,
        box_margin=is_cut * (settings.box_margin or 0.0),
        hide_neighbours=is_cut and bool(settings.hide_neighbours),
    )


def _overridden(image: ImageFormat, settings: DataSettings) -> ImageFormat:
    if limits := settings.intensity_range:
        intensity = image.intensity
        if intensity and limits != image.intensity_range:
            intensity = intensity.between(*limits)
        image = dataclasses.replace(image, intensity_range=limits, intensity=intensity)
    return dataclasses.replace(image, frames=settings.frames or image.frames)
