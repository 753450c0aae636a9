"""Monitoring of a run: the progress bar, TensorBoard summaries and online evaluation.

From time to time `Monitor` scores a `Snapshot` of the model on held-out images, with the method's
loss and diagnostics and a kNN probe, and warns of representation collapse. Only the chief has one.
"""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from tf_equivariant.core.draws import Draws
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.evaluation.feature_scores import fit_knn
from tf_equivariant.evaluation.retrieval import retrieval_score
from tf_equivariant.recipes.method import Tensors
from tf_equivariant.training.building import build_model
from tf_equivariant.training.checkpoints import Position
from tf_equivariant.training.run import Run
from tf_equivariant.training.summaries import Summaries

logger = logging.getLogger(__name__)

# The most images to evaluate on, and in the kNN reference set. More cost time, and reduce noise.
_EVALUATION_IMAGES = 500
_REFERENCE_IMAGES = 2_000
_IMAGES_SHOWN = 8  # in a row of a grid; more would not fit a screen
_LOSS_BATCHES = 2  # each costs a third of a training step
# A model has collapsed if any spread, such as `_spread` of its features, is below this.
_COLLAPSED_SPREAD = 0.02
# An untrained decoder also gives one output for all inputs, so collapse is judged from this step.
_SETTLED_STEP = 300


class Snapshot:
    """The model in float32 and outside any strategy, for evaluation and export.

    It is a separate copy only if the run uses mixed precision or several replicas.
    """

    def __init__(self, run: Run) -> None:
        self._live, self._untrained = run.model, run.untrained
        usable = run.workers.replicas == 1 and run.model.compute_dtype == "float32"
        self.model = run.model if usable else build_model(run.config, run.record.image)
        self.images = tf.TensorSpec([None, *run.record.image.shape], run.record.image.dtype)
        self._encode = tf.function(self.model.call, input_signature=[self.images], autograph=False)

    def take(self) -> None:
        """Copies the current weights from the model in training."""
        if self.model is not self._live:
            for copy, live in zip(self.model.weights, self._live.weights, strict=True):
                copy.assign(live.numpy())

    def rewind(self) -> None:
        """Restores the initial weights. The run cannot continue after this."""
        self.model.set_weights(self._untrained)

    def encode(self, dataset: Dataset) -> np.ndarray:
        """Returns features [N, D]."""
        return np.concatenate([self._encode(batch) for batch in dataset.batches()])

    def knn(self, references: Dataset, queries: Dataset) -> float:
        """Returns the kNN accuracy on `queries`. Every image of both sets needs a label."""
        classifier = fit_knn(self.encode(references), np.asarray(references.catalog.labels))
        return float(classifier.score(self.encode(queries), queries.catalog.labels))

    def retrieval(self, dataset: Dataset) -> float:
        """Returns the `retrieval_score` of a batch of the images, which need no labels."""
        image = dataset.format
        images = dataset.sample(image.batch_size).read(slice(None))
        return retrieval_score(lambda x: self._encode(x.astype(image.dtype)), images, image.is_rgb)


class Monitor:
    """Reports a run's progress. `metrics` holds the latest value of each scalar."""

    def __init__(self, run: Run, snapshot: Snapshot) -> None:
        self.plan, self.snapshot = run.plan, snapshot
        self.summaries = Summaries(run.folder.path, run.config, snapshot.model)
        self.section = "held_out" if len(run.plan.held_out) else "training_sample"
        watched, others = run.plan.watched()
        self.watched, self.references = (
            watched.sample(_EVALUATION_IMAGES),
            others.labelled_sample(_REFERENCE_IMAGES),
        )
        spec = [snapshot.images, tf.TensorSpec([], tf.int64)]
        self._diagnose = tf.function(self._diagnostics, input_signature=spec, autograph=False)
        self._objective = tf.function(snapshot.model.objective, autograph=False)
        self.metrics: dict[str, float] = {}
        self.collapsed = False
        self._pending: list[dict[str, float]] = []
        self._logged_at = self._next_evaluation = time.monotonic()
        self._bar: tqdm | None = None

    @contextmanager
    def watching(self, position: Position) -> Iterator[None]:
        """Shows the progress bar while the enclosed steps advance `position`."""
        self.evaluate(position.step)
        self._bar = tqdm(
            total=1_000,
            initial=int(1_000 * self.plan.progress(position)),
            bar_format="{percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else 15,
            maxinterval=60,
            miniters=0,
            smoothing=0,
        )
        try:
            yield
        finally:
            self._log(position)
            self._bar.close()
            self.summaries.writer.flush()

    def after_step(self, position: Position, metrics: dict[str, float]) -> None:
        self._pending.append(metrics)
        if time.monotonic() - self._logged_at > 1:
            self._log(position)
        if time.monotonic() > self._next_evaluation:
            self.evaluate(position.step)

    def close(self) -> None:
        self.summaries.writer.close()

    def evaluate(self, step: int) -> None:
        """Scores the current model, and writes the scores and its pictures to TensorBoard."""
        began = time.monotonic()
        snapshot, watched = self.snapshot, self.watched
        snapshot.take()
        found = {"loss": self._loss(), **self.diagnostics()}
        found["feature_spread"] = _spread(snapshot.encode(watched))
        if len(queries := watched.labelled_sample(_EVALUATION_IMAGES)) and len(self.references):
            found["knn"] = snapshot.knn(self.references, queries)

        images = tf.cast(watched.read(slice(_IMAGES_SHOWN)), tf.float32)
        self.summaries.scalars(step, self.section, found)
        self.summaries.pictures(step, snapshot.model.pictures(images, Draws(len(images))))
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
        # Evaluation takes about 2% of the time, at intervals of 10 seconds to 30 minutes.
        interval = min(max(50 * (time.monotonic() - began), 10), 1_800)
        self._next_evaluation = time.monotonic() + interval

    def diagnostics(self) -> dict[str, float]:
        """Returns the means of the snapshot's `Method.diagnostics` over the watched images."""
        batches = list(self.watched.batches())
        parts = [self._diagnose(batch, number) for number, batch in enumerate(batches)]
        sizes = [len(batch) for batch in batches]
        return {k: float(np.average([part[k] for part in parts], weights=sizes)) for k in parts[0]}

    def _loss(self) -> float:
        """Returns the mean loss on batches of the training size, which a contrastive loss feels."""
        size, watched, losses = min(self.plan.batch_size, len(self.watched)), self.watched, []
        for number in range(min(len(watched) // size, _LOSS_BATCHES)):
            rows = np.arange(number * size, (number + 1) * size)
            batch = self.plan.examples(self.snapshot.model, watched, rows)
            losses.append(self._objective(batch, tf.constant(number), training=False)["loss"])
        return float(np.mean(losses))

    def _diagnostics(self, images: tf.Tensor, number: tf.Tensor) -> Tensors:
        draws = Draws(tf.shape(images)[0], step=number)
        return self.snapshot.model.diagnostics(tf.cast(images, tf.float32), draws)

    def _log(self, position: Position) -> None:
        if not self._pending:
            return
        now, steps = time.monotonic(), len(self._pending)
        means = {k: float(np.mean([each[k] for each in self._pending])) for k in self._pending[0]}
        speed = steps * self.plan.batch_size / (now - self._logged_at)
        others = {**means, "examples_per_second": speed}
        terms = {name: others.pop(name) for name in self.snapshot.model.term_means}
        self.summaries.scalars(position.step, "loss", {"total": terms.pop("loss"), **terms})
        self.summaries.scalars(position.step, "training", others)
        self.metrics |= means
        self._pending, self._logged_at = [], now
        if self._bar is not None:
            status = f"step {position.step:,}, loss {means['loss']:.3f}, {speed:,.0f} images/s"
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(int(1_000 * min(self.plan.progress(position), 1)) - self._bar.n)


def _spread(features: np.ndarray) -> float:
    """Returns the features' standard deviation over their RMS: 1 if centred, 0 if all equal."""
    return float(np.sqrt(features.var(0).sum() / max(np.square(features).mean(0).sum(), 1e-30)))
