"""What the chief shows while it trains: the progress bar, TensorBoard and warnings."""

import logging
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorboard.plugins.hparams import api as hparams
from tqdm import tqdm

from tf_equivariant.data.dataset import Dataset
from tf_equivariant.draws import Draws
from tf_equivariant.evaluation.classifiers import fit_knn
from tf_equivariant.methods.method import Method, Tensors
from tf_equivariant.pictures import grid
from tf_equivariant.settings import Config
from tf_equivariant.training.checkpoints import Position
from tf_equivariant.training.plan import Plan

logger = logging.getLogger(__name__)

_WATCHED, _VOTERS, _PICTURED = 500, 2_000, 12
_COLLAPSED_SPREAD = 0.02
# An untrained decoder draws one picture too, so collapse is judged only after some steps.
_SETTLED_STEP = 300


class Monitor:
    """Looks at `model` through `twin`, a float32 copy outside the strategy."""

    def __init__(self, folder: Path, config: Config, plan: Plan, model: Method, twin: Method):
        self.plan, self.model, self.twin = plan, model, twin
        self.writer = tf.summary.create_file_writer(str(folder), flush_millis=10_000)
        settings = {"method": config.method, "preset": config.preset, **config.flat()}
        with self.writer.as_default():
            plain = (bool, int, float, str)
            hparams.hparams(
                {k: v if isinstance(v, plain) else ascii(v) for k, v in settings.items()}
            )

        # With nothing held out, a sample of the training images is watched, and tagged as such.
        self.section = "held_out" if len(plan.held_out) else "training_sample"
        order = np.random.RandomState(0).permutation(len(plan.training))
        watched = 0 if len(plan.held_out) else min(_WATCHED, len(order) // 2)
        self.watched = plan.training.take(order[:watched]) if watched else plan.held_out
        self.unwatched = plan.training.take(order[watched:])
        self.voters = labelled_sample(self.unwatched, _VOTERS)

        spec = [tf.TensorSpec([None, *plan.training.format.shape], tf.uint8)]
        self._encode = tf.function(twin.call, input_signature=spec, autograph=False)
        self._measure = tf.function(
            self._measures, input_signature=[*spec, tf.TensorSpec([], tf.int64)], autograph=False
        )
        self.metrics: dict[str, float] = {}
        self.collapsed = False
        self._pending: list[dict[str, float]] = []
        self._logged_at = self._next_look = time.monotonic()
        self._bar: tqdm | None = None

    def start(self, position: Position) -> None:
        self.look(position.step)
        self._bar = tqdm(
            total=1_000,
            initial=int(1_000 * self.plan.progress(position)),
            bar_format="{percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else 15,
            maxinterval=60,
            miniters=0,
            smoothing=0,
        )

    def after_step(self, position: Position, figures: dict[str, float]) -> None:
        self._pending.append(figures)
        if time.monotonic() - self._logged_at > 1:
            self._log(position)
        if time.monotonic() > self._next_look:
            self.look(position.step)

    def close(self, position: Position) -> None:
        self._log(position)
        if self._bar is not None:
            self._bar.close()
        self.writer.flush()

    def encode(self, dataset: Dataset) -> np.ndarray:
        """Returns the twin's features [N, D]."""
        return np.concatenate([self._encode(batch) for batch in dataset.batches()])

    def knn(self, voters: Dataset, queries: Dataset) -> float:
        """Returns the twin's kNN accuracy; every image needs a label."""
        classifier = fit_knn(self.encode(voters), np.asarray(voters.catalog.labels))
        return float(classifier.score(self.encode(queries), queries.catalog.labels))

    def look(self, step: int) -> None:
        """Measures and pictures the model as it is now."""
        began = time.monotonic()
        self.twin.set_weights(self.model.get_weights())
        watched = self.watched.sample(_WATCHED)
        batches = list(watched.batches())
        parts = [self._measure(batch, number) for number, batch in enumerate(batches)]
        sizes = [len(batch) for batch in batches]
        found = {k: float(np.average([part[k] for part in parts], weights=sizes)) for k in parts[0]}
        found["feature_spread"] = _spread(self.encode(watched))
        if len(queries := labelled_sample(watched, _WATCHED)) and len(self.voters):
            found["knn"] = self.knn(self.voters, queries)

        images = tf.cast(watched.read(slice(_PICTURED)), tf.float32)
        with self.writer.as_default(step):
            for name, value in found.items():
                tf.summary.scalar(f"{self.section}/{name}", value)
            for name, rows in self.twin.pictures(images, Draws(len(images))).items():
                tf.summary.image(name, grid(rows)[None])
        self.metrics |= {f"{self.section}/{name}": value for name, value in found.items()}

        flat = [k for k, v in found.items() if k.endswith("_spread") and v < _COLLAPSED_SPREAD]
        collapsed = bool(flat) and step >= _SETTLED_STEP and len(watched) > 1
        if collapsed and not self.collapsed:
            logger.warning(
                "the model has collapsed at step %d: it treats all images alike (%s is %.3f); "
                "try a lower --learning-rate, a longer --warmup or another --seed",
                *(step, flat[0], found[flat[0]]),
            )
        self.collapsed = collapsed
        # Looking takes about 2% of the time, whatever the model.
        self._next_look = time.monotonic() + min(max(50 * (time.monotonic() - began), 10), 1_800)

    def _measures(self, images: tf.Tensor, number: tf.Tensor) -> Tensors:
        draws = Draws(tf.shape(images)[0], step=number)
        return self.twin.diagnostics(tf.cast(images, tf.float32), draws)

    def _log(self, position: Position) -> None:
        if not self._pending:
            return
        now, steps = time.monotonic(), len(self._pending)
        means = {k: float(np.mean([each[k] for each in self._pending])) for k in self._pending[0]}
        speed = steps * self.plan.batch_size / (now - self._logged_at)
        with self.writer.as_default(position.step):
            for name, value in {**means, "examples_per_second": speed}.items():
                section = "loss" if name in self.model.term_means else "training"
                tf.summary.scalar(f"{section}/{'total' if name == 'loss' else name}", value)
        self.metrics |= means
        self._pending, self._logged_at = [], now
        if self._bar is not None:
            status = f"step {position.step:,}, loss {means['loss']:.3f}, {speed:,.0f} images/s"
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(int(1_000 * min(self.plan.progress(position), 1)) - self._bar.n)


def labelled_sample(dataset: Dataset, count: int) -> Dataset:
    return dataset.take(dataset.catalog.labelled()).sample(count)


def _spread(features: np.ndarray) -> float:
    """The features' deviation over their size: 1 if they are centred, 0 if all are the same."""
    return float(np.sqrt(features.var(0).sum() / max(np.square(features).mean(0).sum(), 1e-30)))
