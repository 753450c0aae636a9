"""A run's plan: the validation split, the images in each batch, and the budget."""

import dataclasses
import functools
import logging
import math
from typing import Any, Self

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.recipes import find_preset
from tf_equivariant.recipes.method import Method
from tf_equivariant.training.checkpoints import Position

logger = logging.getLogger(__name__)

# Training images that are scored when none are held out. More would slow each evaluation.
_MAX_MONITORED = 500


@dataclasses.dataclass(frozen=True)
class Targets:
    """A teacher's features of some of the training images, for distillation."""

    indices: np.ndarray  # [n]: those images' indices in the training set
    rows: np.ndarray  # [n]: their places in the store, in increasing order, which any subset keeps
    values: np.ndarray  # [n, D]

    @classmethod
    def of(cls, training: Dataset, indices: np.ndarray, values: np.ndarray) -> Self:
        order = np.argsort(training.rows[indices])
        return cls(indices[order], training.rows[indices[order]], values[order])

    def at(self, rows: np.ndarray) -> np.ndarray:
        """Returns the targets [N, D] of some places in the store, or zeros where there is none."""
        found = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return self.values[found] * (self.rows[found] == rows)[:, None]


@dataclasses.dataclass(frozen=True)
class Plan:
    """Each batch is a function of the seed and the step, so a run can resume at any step."""

    training: Dataset
    held_out: Dataset
    batch_size: int
    seed: int
    steps: int | None  # None if the budget is in seconds
    seconds: float
    targets: Targets | None = None

    @property
    def steps_per_epoch(self) -> int:
        # The remainder is dropped: an uneven batch cannot be shared out between replicas.
        return len(self.training) // self.batch_size

    def watched(self) -> tuple[Dataset, Dataset]:
        """Returns the held-out images, or else a training sample; and the other training images."""
        order = np.random.RandomState(0).permutation(len(self.training))
        count = 0 if len(self.held_out) else min(_MAX_MONITORED, len(order) // 2)
        watched = self.training.take(order[:count]) if count else self.held_out
        return watched, self.training.take(order[count:])

    def batch(self, step: int) -> np.ndarray:
        """Returns the indices of a step's global batch."""
        epoch, index = divmod(step, self.steps_per_epoch)
        order = _epoch_order(self.seed, epoch, len(self.training))
        batch = order[index * self.batch_size : (index + 1) * self.batch_size]
        if not self.targets or 2 * len(self.targets.indices) >= len(self.training):
            return batch
        # Half of each batch is images that have targets, however few of the set those are.
        random = np.random.RandomState([self.seed, step, 1])
        taught = np.unique(random.choice(self.targets.indices, len(batch) // 2))
        # An image that came twice would be its own negative. Shuffling evens out the replicas.
        others = batch[~np.isin(batch, taught)][: len(batch) - len(taught)]
        return random.permutation(np.concatenate([taught, others]))

    def examples(self, model: Method, dataset: Dataset, indices: np.ndarray) -> Any:
        """Returns a batch for `Method.objective`: images, with any labels or targets it uses."""
        images = dataset.read(indices)
        if self.targets:
            return images, self.targets.at(dataset.rows[indices])
        if model.target_size:  # A run with no step left to take has asked its teacher nothing.
            return images, np.zeros((len(images), model.target_size), np.float32)
        return (
            (images, np.asarray(dataset.catalog.labels)[indices]) if model.uses_labels else images
        )

    def progress(self, position: Position) -> float:
        """Returns the share of the budget that is spent; 1 or more is the end."""
        if self.steps is None:
            return position.seconds / self.seconds
        return position.step / self.steps if self.steps else 1.0

    def describe(self) -> str:
        if self.steps is None:
            return f"{round(self.seconds / 60, 3):g} min"
        return f"{self.steps:,} steps ({self.steps / self.steps_per_epoch:,.1f} epochs)"


def make_plan(config: Config, dataset: Dataset, replicas: int, stratified: bool = False) -> Plan:
    """Splits the data, in proportion to the classes if `stratified`, and sets the budget."""
    settings = config.training
    order = np.random.RandomState(0).permutation(len(dataset))
    if stratified:
        order = order[_stratified_order(np.asarray(dataset.catalog.labels)[order])]
    held, rest = np.split(order, [min(settings.holdout, len(dataset) // 10)])
    batch_size = settings.batch_size
    if batch_size % replicas:
        raise UserError(f"--batch-size {batch_size} must be a multiple of the {replicas} replicas")
    if len(rest) < max(replicas, 2):
        raise UserError(f"training needs at least {max(replicas, 2)} images; found {len(rest)}")
    if len(rest) < batch_size:
        batch_size = len(rest) // replicas * replicas
        logger.info("There are fewer images than a batch, so batches have %d.", batch_size)

    epoch, steps = len(rest) // batch_size, settings.steps
    if settings.epochs is not None:
        steps = math.ceil(settings.epochs * epoch)
    elif settings.minutes is not None:
        steps = None if settings.minutes else 0
    elif steps is None:
        steps = find_preset(config.method, config.preset).default_steps(len(dataset), epoch)
    training, held_out = dataset.take(np.sort(rest)), dataset.take(held)
    return Plan(training, held_out, batch_size, settings.seed, steps, 60 * (settings.minutes or 0))


def _stratified_order(labels: np.ndarray) -> np.ndarray:
    """Returns an order in which every prefix has each class in proportion."""
    quantiles = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        quantiles[members] = (np.arange(len(members)) + 0.5) / len(members)
    return np.argsort(quantiles, kind="stable")


@functools.lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    # NumPy promises that RandomState's numbers never change, so a run resumes after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(count)
