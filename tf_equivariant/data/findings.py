"""What a user should hear of the images that were read."""

import logging

import numpy as np

from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.masks import describe_masks
from tf_equivariant.errors import UserError
from tf_equivariant.settings import DataSettings
from tf_equivariant.wording import counted

logger = logging.getLogger(__name__)

_MOST_NAMED = 20
_SAMPLE = 64
# Just above the brightest level that 14-bit data reaches in a 16-bit file.
_SLIVER = 65
# An image is nearly blank if under this share of its pixels differ from its median by these levels.
_LEAST_SHARE, _LEAST_CONTRAST = 0.005, 8


def report(dataset: Dataset, settings: DataSettings) -> None:
    """Warns of what was skipped, left out or lost to sight."""
    survey = dataset.survey
    unusable = [f"{name}: {reason}" for name, reason in survey.unusable.items()]
    if unusable and (settings.strict or not len(dataset)):
        files = counted(len(unusable), "file")
        raise UserError(f"cannot read {files} in {settings.data}; {unusable[0]}")
    for line in unusable[:_MOST_NAMED]:
        logger.warning("skipped %s", line)
    if unusable:
        total = len(unusable) + len(dataset)
        more = "; `tf-equivariant inspect` names them all" if len(unusable) > _MOST_NAMED else ""
        logger.warning("skipped %d of %d files%s", len(unusable), total, more)
    for line in notes(dataset)[:_MOST_NAMED]:
        logger.warning("%s", line)
    if advice := faintness(dataset):
        logger.warning("%s", advice)


def notes(dataset: Dataset) -> list[str]:
    """Returns a line for each thing that was left out of some files, or of the folder."""
    counts = dataset.survey.tally(lambda form: form.note)
    lines = [
        f"{name}{f' and {counts[note] - 1:,} more' if counts[note] > 1 else ''}: {note}"
        for note, name in dataset.survey.examples.items()
    ]
    if masks := dataset.survey.masks:
        lines.insert(0, f"{describe_masks(masks)}; --keep-masks reads masks as images")
    return lines


def faintness(dataset: Dataset) -> str | None:
    """Says so, with advice, if the model would see next to nothing of most images."""
    blank, brightest = [], 0.0
    for images in dataset.sample(_SAMPLE).batches():
        contrast = np.abs(images - np.median(images, (1, 2), keepdims=True)).max(3)
        blank.extend((contrast > _LEAST_CONTRAST).mean((1, 2)) < _LEAST_SHARE)
        brightest = max(brightest, images.max())
    forms, image = dataset.survey.forms, dataset.format
    # An 8-bit file is never scaled, but an array's mask is.
    scalable = any(form.dtype != "uint8" or form.axes == "YXC" for form in forms)
    # Under a range that was fitted to them, it is the shrinking that dims small sources.
    fitted = image.intensity and not image.intensity_range
    if brightest < _SLIVER and scalable and not fitted:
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
