"""`--pretrained`: feature fusion of a frozen pretrained encoder with the trained model.

The encoder plays no part in training. At export, `joined_model` fits a `Joining` layer to a sample
of the run's images; after a run of no steps, `frozen_model` gives the encoder alone.
"""

import dataclasses
import logging

import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.pretrained import Pretrained, load_pretrained
from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config
from tf_equivariant.data.dataset import Dataset, Survey
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import Selection, select
from tf_equivariant.features.preprocessing import sample_rows
from tf_equivariant.recipes import find_preset
from tf_equivariant.recipes.joined import Frozen, Joined
from tf_equivariant.recipes.method import Method
from tf_equivariant.training.building import model_class

logger = logging.getLogger(__name__)

# The images that are encoded in two poses, and to which the fusion is fitted. More cost more passes
# of a slow encoder.
POSED_IMAGES = 192
# The most images that fitting passes through the encoder: the sample, and a rotated copy.
JOINING_PASSES = 2 * POSED_IMAGES


def load_encoder(config: Config) -> Pretrained:
    """Loads the `--pretrained` encoder. In a run of no steps, `--image-size` sets its size."""
    settings, size = config.training, config.training.pretrained_size
    preset = find_preset(config.method, config.preset)
    if settings.trains_nothing and config.data.image_size != preset.data.image_size:
        size = size or config.data.image_size
    encoder = load_pretrained(str(settings.pretrained), size)
    if settings.merge_tokens and not encoder.has_tokens:
        raise UserError(f"{settings.pretrained} is not a transformer; leave out --merge-tokens")
    return encoder


def check_encoder(config: Config) -> None:
    """Downloads and loads the encoder, so that any fault shows before the training."""
    if not model_class(config).joins_pretrained:
        raise UserError(
            f"{config.method} makes no use of --pretrained; give it to trainers.aetv2 or "
            "trainers.posefree, whose features `classify` learns from"
        )
    load_encoder(config)


def frozen_model(encoder: Pretrained, config: Config, image: ImageFormat) -> Frozen:
    """Returns the encoder alone. It reads files as `image` says, but at its own size."""
    return Frozen(encoder, image.at_size(*encoder.size), merge_tokens=config.training.merge_tokens)


def joined_model(encoder: Pretrained, model: Method, config: Config, image: ImageFormat) -> Joined:
    """Returns both encoders, with their fusion fitted to a sample of the run's images."""
    logger.info(
        "Joining the trained model's features with those of %s.", config.training.pretrained
    )
    sample = in_detail(sample_of(select(config.data, image), POSED_IMAGES), encoder)
    large, images, traits = sample.format, sample.read(slice(None)), model.traits()
    joined = Joined(encoder, model, large, merge_tokens=config.training.merge_tokens)
    spec = tf.TensorSpec([None, *large.shape], large.dtype)
    both_sides = tf.function(joined.parts, input_signature=[spec], autograph=False)

    def encode(images: np.ndarray) -> dict[str, np.ndarray]:
        batches = np.array_split(images, -(-len(images) // 16))
        parts = [both_sides(each) for each in progress.bar("joining", batches)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    posed = None
    if traits.transformations and traits.transformations.kind == "isometry":
        posed = encode(rotated(images, traits.mirrored))["frozen"]
    found = encode(images)
    joined.joining.adapt(found["frozen"], found["trained"], config.training.pretrained_share, posed)
    return joined


def sample_of(selection: Selection, count: int) -> Selection:
    """Returns up to `count` of the images, the same ones each time."""
    rows = selection.rows[sample_rows(len(selection.rows), count)]
    return dataclasses.replace(selection, rows=rows)


def in_detail(selection: Selection, encoder: Pretrained) -> Dataset:
    """Loads the images at the size at which an export that is joined to the encoder takes them."""
    source, rows, image = selection.source, selection.rows, selection.format
    return source.load(rows, detailed_format(image, source.load(rows, image).survey, encoder.size))


def rotated(images: np.ndarray, mirror: bool) -> np.ndarray:
    """Rotates images [N, H, W, C] by multiples of 90° and mirrors some, with no blur or fill."""
    steps = (1, 2, 3) if images.shape[1] == images.shape[2] else (2,)
    return np.stack(
        [
            np.rot90(image[:, ::-1] if mirror and number % 2 else image, steps[number % len(steps)])
            for number, image in enumerate(images)
        ]
    )


def detailed_format(image: ImageFormat, survey: Survey, limit: tuple[int, int]) -> ImageFormat:
    """Enlarges the trained model's input size, up to that of the files or of the encoder."""
    sides = survey.tally(lambda form: max(form.height, form.width))
    native = np.quantile(np.repeat([*sides], [*sides.values()]), 0.9) / image.zoom
    factor = max(min(native, max(limit)) / max(image.height, image.width), 1)
    return image.at_size(round(image.height * factor), round(image.width * factor))
