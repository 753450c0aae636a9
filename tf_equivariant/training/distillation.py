"""`--distil`: the teacher's side of knowledge distillation (Hinton et al., 2015). Use `teach`.

The frozen `--pretrained` encoder sees a sample of the images, once, before the first step. Its
features are the `Targets` that the model learns to predict from every pose of those images.
"""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import tensorflow as tf
from scipy.stats import ortho_group

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.standardisation import deviations
from tf_equivariant.core.storage import read_arrays, write_arrays
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import select
from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.preprocessing import Space, principal_axes, sample_rows
from tf_equivariant.recipes.joined import Frozen, pose_damping
from tf_equivariant.recipes.method import Method
from tf_equivariant.recipes.posefree import taught_images
from tf_equivariant.training.building import build_model
from tf_equivariant.training.joining import POSED_IMAGES, detailed_format, load_encoder, rotated
from tf_equivariant.training.plan import Targets
from tf_equivariant.training.run_folder import Record

logger = logging.getLogger(__name__)

# The sample is chosen among this many times as many images, each of which the model must encode.
CANDIDATES_PER_IMAGE = 3
# Candidates are compared on this many principal components.
_DIMENSIONS = 32
# A candidate's isolation is its distance to this nearest neighbour.
_NEIGHBOUR = 10
# Its weight is that distance to this power. At 0 the sample is random, and at a high power it is
# all oddities.
_ISOLATION_POWER = 5
# The targets' principal axes are fitted to this many images.
_MAX_FITTED = 10_000
# The settings that the targets depend on, beside the images.
_DECIDING = ("distil", "flip", "pretrained", "pretrained_size", "merge_tokens", "holdout")


def teach(record: Record, images: Dataset, file: Path, has_trained: bool) -> Targets:
    """Returns the targets of `--distil` of the images. `file` keeps them for a resumed run."""
    config, stored = record.config, _stored(file)
    # Until a step is saved, a run may be started again with any other settings. After that it keeps
    # its targets even if `explore` has adopted new images, since new ones would have other axes.
    key = json.dumps([record.data_fingerprint, *(config.flat()[name] for name in _DECIDING)])
    index_of = {name: index for index, name in enumerate(images.catalog.ids)}
    is_usable = has_trained and any(name in index_of for name in stored.get("ids", ()))
    if not is_usable and str(stored.get("key")) != key:
        model = build_model(config, record.image)
        model.adapt(images.sample(record.image.batch_size).read(slice(None)))
        ids, values = _encode(record, model, choose_sample(model, images, taught_images(config)))
        stored = {"key": np.array(key), "ids": ids.astype(str), "values": values}
        write_arrays(file, stored)
    indices = np.array([index_of.get(name, -1) for name in stored["ids"]])
    return Targets.of(images, indices[indices >= 0], stored["values"][indices >= 0])


def choose_sample(model: Method, images: Dataset, count: int) -> Dataset:
    """Draws `count` images, and favours those in sparse regions of the model's features.

    A random sample of a long-tailed set would spend most of the teacher on a few common kinds. Even
    an untrained model tells enough about shape to see where the images crowd.
    """
    if len(images) <= count:
        return images
    pool = images.sample(CANDIDATES_PER_IMAGE * count)
    encode = _traced(model, pool.format)
    space = Space.fit(np.concatenate([*map(encode, pool.sample(2_000).batches())]), _DIMENSIONS)
    # By cosine, a dominant kind would lie about the origin, and so spread over the whole sphere.
    space = dataclasses.replace(space, by_cosine=False)
    batches = _with_progress("choosing", pool)
    points = np.concatenate([space.project(encode(batch).numpy()) for batch in batches])
    isolation = Index(points).nearest(points, _NEIGHBOUR + 1)[0][:, -1]
    # The largest of the log weights plus Gumbel noise are a weighted sample without replacement.
    noise = np.random.default_rng(0).gumbel(size=len(pool))
    priority = _ISOLATION_POWER * np.log(isolation + 1e-6) + noise
    return pool.take(np.sort(np.argsort(-priority)[:count]))


def _traced(model: Method | Frozen, image: ImageFormat) -> Callable[[np.ndarray], tf.Tensor]:
    spec = tf.TensorSpec([None, *image.shape], image.dtype)
    return tf.function(model.call, input_signature=[spec], autograph=False)


def _with_progress(label: str, images: Dataset) -> Iterable[np.ndarray]:
    return progress.bar(label, images.batches(), -(-len(images) // images.format.batch_size))


def _stored(file: Path) -> dict[str, np.ndarray]:
    try:
        return read_arrays(file)
    except (FileNotFoundError, UserError):  # Damaged targets can be computed again.
        return {}


def _encode(record: Record, model: Method, sample: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sample's ids [n], and its targets [n, model.target_size] as unit vectors."""
    config = record.config
    logger.info("Passing %s through %s.", counted(len(sample), "image"), config.training.pretrained)
    encoder, source = load_encoder(config), select(config.data, record.image).source
    large = detailed_format(record.image, sample.survey, encoder.size)
    wanted = set(sample.catalog.ids)
    images = source.load(np.flatnonzero([name in wanted for name in source.catalog.ids]), large)
    teacher = Frozen(encoder, large, merge_tokens=config.training.merge_tokens)
    encode = _traced(teacher, large)
    features = np.concatenate([encode(batch) for batch in _with_progress("teaching", images)])

    # An invariant model cannot predict what a pose changes, and would only memorise it.
    rows = sample_rows(len(images), POSED_IMAGES)
    posed = encode(rotated(images.read(rows), model.traits().mirrored)).numpy()
    fitted = features[sample_rows(len(features), _MAX_FITTED)]
    mean, deviation = fitted.mean(0), deviations(fitted)
    damping = pose_damping((posed - features[rows]) / deviation) / deviation[:, None]
    axes = principal_axes((fitted - mean) @ damping, model.target_size)
    # A rotation gives every value a like variance, so that standardising them changes no distance.
    rotation = ortho_group.rvs(model.target_size, random_state=0)[: axes.shape[1]]
    space = Space(mean, (damping @ axes @ rotation).astype(np.float32), by_cosine=True)
    return images.catalog.ids, space.project(features)
