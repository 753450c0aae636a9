"""What `--pretrained` does to a run: nothing until the export, which then holds that encoder."""

import dataclasses
import logging

import numpy as np

from tf_equivariant.backbones.pretrained import Pretrained, load_pretrained
from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config
from tf_equivariant.data.dataset import Survey
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import select
from tf_equivariant.recipes import find_preset
from tf_equivariant.recipes.joined import Frozen, Joined
from tf_equivariant.recipes.method import Method
from tf_equivariant.training.building import model_class

logger = logging.getLogger(__name__)

_SAMPLE = 192
# The most images that joining passes through the encoder.
JOINING_PASSES = 2 * _SAMPLE


def load_encoder(config: Config) -> Pretrained:
    settings, size = config.training, config.training.pretrained_size
    preset = find_preset(config.method, config.preset)
    if settings.trains_nothing and config.data.image_size != preset.data.image_size:
        size = size or config.data.image_size
    return load_pretrained(str(settings.pretrained), size)


def check_encoder(config: Config) -> None:
    """Downloads and reads it before the training, so that no fault shows only afterwards."""
    if not model_class(config).joins_pretrained:
        raise UserError(
            f"{config.method} makes no use of --pretrained; give it to trainers.aetv2 or "
            "trainers.posefree, whose features `classify` learns from"
        )
    load_encoder(config)


def alone(encoder: Pretrained, image: ImageFormat) -> Frozen:
    """Returns the encoder as it is. `image` says how files are read, but not at which size."""
    return Frozen(encoder, _at_size(image, *encoder.size))


def beside(encoder: Pretrained, model: Method, config: Config, image: ImageFormat) -> Joined:
    """Returns both encoders, joined as suits a sample of the run's images."""
    logger.info("Joining it with %s.", config.training.pretrained)
    selection = select(config.data, image)
    rows = np.sort(np.random.default_rng(0).permutation(selection.rows)[:_SAMPLE])
    survey = selection.source.load(rows, image).survey
    large = _at_size(image, *_detailed_size(image, survey, encoder.size))
    joined, traits = Joined(encoder, model, large), model.traits()
    images = selection.source.load(rows, large).read(slice(None))

    def encode(images: np.ndarray) -> dict[str, np.ndarray]:
        batches = np.array_split(images, -(-len(images) // 16))
        parts = [joined.parts(each) for each in progress.bar("joining", batches)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    posed = None
    if traits.transformations and traits.transformations.kind == "isometry":
        posed = encode(_reposed(images, traits.mirrored))["frozen"]
    found = encode(images)
    joined.joining.adapt(found["frozen"], found["trained"], config.training.pretrained_share, posed)
    return joined


def _reposed(images: np.ndarray, mirror: bool) -> np.ndarray:
    """Turns and mirrors [N, H, W, C] only in ways that neither blur them nor need a fill."""
    turns = (1, 2, 3) if images.shape[1] == images.shape[2] else (2,)
    return np.stack(
        [
            np.rot90(image[:, ::-1] if mirror and number % 2 else image, turns[number % len(turns)])
            for number, image in enumerate(images)
        ]
    )


def _detailed_size(image: ImageFormat, survey: Survey, most: tuple[int, int]) -> tuple[int, int]:
    """Enlarges the trained model's size until it holds the detail that the encoder can use."""
    sides = survey.tally(lambda form: max(form.height, form.width))
    own = np.quantile(np.repeat([*sides], [*sides.values()]), 0.9) / image.zoom
    factor = max(min(own, max(most)) / max(image.height, image.width), 1)
    return round(image.height * factor), round(image.width * factor)


def _at_size(image: ImageFormat, height: int, width: int) -> ImageFormat:
    scale = image.scale and image.scale * min(height / image.height, width / image.width)
    return dataclasses.replace(image, height=height, width=width, scale=scale)
