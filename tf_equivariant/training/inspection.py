"""The `inspect` verb: statistics of a data set, and a picture of what training would see."""

import dataclasses
import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.pictures import grid
from tf_equivariant.core.settings import Config
from tf_equivariant.data.io.writing import write_picture
from tf_equivariant.data.loading import Selection, contrast_warning, notes, select
from tf_equivariant.data.regions.drawing import draw_frames
from tf_equivariant.data.regions.hints import region_hint
from tf_equivariant.data.regions.source import RegionFolder
from tf_equivariant.recipes import find_preset
from tf_equivariant.training.building import build_model, resolve_classes

logger = logging.getLogger(__name__)

# These bound the size of the picture.
_IMAGES_SHOWN = 10
_MAX_CHANNELS_SHOWN = 16
# Intensity ranges come from this many images, since each must be decoded again.
_RANGE_SAMPLE = 64


def inspect_data(config: Config, picture: Path) -> dict[str, Any]:
    """Returns the statistics, and draws some images above their augmented views and channels."""
    usual = find_preset(config.method, config.preset).data.channels
    selection = select(config.data, usual_channels=usual)
    dataset = selection.load()
    catalog, survey, image = dataset.catalog, dataset.survey, dataset.format
    images = tf.cast(dataset.sample(_IMAGES_SHOWN).read(slice(None)), tf.float32)
    config = resolve_classes(config, dataset)[0]
    views = build_model(config, image).pictures(images, Draws(len(images), config.training.seed))
    multispectral = not image.is_rgb and image.channels > 1
    bands = tf.split(images, image.channels, 3)[:_MAX_CHANNELS_SHOWN] if multispectral else []
    sheet, source = grid([images, *views["views"], *bands], least_side=96), selection.source
    if isinstance(source, RegionFolder):
        sheet = np.vstack([draw_frames(source, selection.rows, image, sheet.shape[1]), sheet])
    write_picture(picture, sheet)
    if hint := region_hint(source):
        logger.warning("%s", hint)

    columns = catalog.columns()
    return {
        "images": len(dataset),
        "splits": dict(Counter(map(str, columns.get("split", ())))),
        "classes": dict(sorted(Counter(filter(None, columns.get("label", ()))).items())),
        "unlabelled": len(dataset) - len(catalog.labelled()),
        "sizes": survey.tally(lambda form: f"{form.width}×{form.height}"),
        "modes": survey.tally(lambda form: form.mode),
        "channels": survey.tally(lambda form: str(form.channels)),
        "axes": survey.tally(lambda form: form.axes),
        "types": survey.tally(lambda form: form.dtype),
        "frames": survey.tally(lambda form: str(form.frames)),
        "ranges": _ranges(selection),
        "unusable": survey.unusable,
        "warnings": [*notes(dataset), *filter(None, [contrast_warning(dataset), hint])],
        "regions": catalog.region_counts(),
        "model_input": list(image.shape),
        "image": dataclasses.asdict(image),
        "picture": str(picture),
    }


def _ranges(selection: Selection) -> list[list[float]]:
    """Returns the minimum and maximum raw intensity of each channel read, over a sample."""
    image, found = selection.format, []
    for frame in selection.source.specimens(selection.rows, _RANGE_SAMPLE):
        try:
            values = np.ma.masked_invalid(frame.chosen(image.bands, image.picked).astype(float))
        except UserError:
            continue
        values = values.reshape(-1, values.shape[2] if image.channels > 1 else 1)
        found += [x * np.ones(image.channels) for x in (values.min(0), values.max(0))]
    if not found:
        return []
    extremes = np.ma.vstack(found)
    return np.ma.column_stack([extremes.min(0), extremes.max(0)]).filled(0).tolist()
