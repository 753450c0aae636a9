"""One whole run: from settings to an export and a summary."""

import dataclasses
import hashlib
import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tf_equivariant.artifacts.export import export_model
from tf_equivariant.data.dataset import ImageFormat
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.errors import UserError
from tf_equivariant.hardware import dtype_policy
from tf_equivariant.methods import MODELS
from tf_equivariant.methods.method import Method
from tf_equivariant.settings import Config
from tf_equivariant.storage import read_json, write_json
from tf_equivariant.training.checkpoints import (
    Position,
    has_trained,
    named_variables,
    save_checkpoint,
)
from tf_equivariant.training.labelled import fit_to_labels
from tf_equivariant.training.loop import run_loop
from tf_equivariant.training.monitor import Monitor, labelled_sample
from tf_equivariant.training.optimizers import make_optimizer
from tf_equivariant.training.plan import Plan, make_plan
from tf_equivariant.training.run_folder import Record, RunFolder, binding_settings, default_folders
from tf_equivariant.training.step import make_update
from tf_equivariant.training.workers import Workers

logger = logging.getLogger(__name__)

# The closing score uses a sample, so that it takes seconds on any data.
_SCORE_VOTERS = 10_000
_WHITENING_SAMPLE = 3_000


class Interrupted(Exception):
    """A signal stopped the run, after a checkpoint."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step:,}. The same command resumes.")
        self.signal = signal


def build_model(config: Config, image: ImageFormat, policy: str = "float32") -> Method:
    """Returns the untrained model; its weights depend on the seed alone."""
    keras.utils.set_random_seed(config.training.seed)
    return MODELS[type(config.model)](
        image.shape, config.model, config.training.seed, centre_crop=image.centre_crop, dtype=policy
    )


def export_run(run: Path, export_dir: Path | None = None) -> Path:
    """Exports a run's newest checkpoint, finished or not; returns the version's path."""
    folder = RunFolder(run)
    record, checkpoint = folder.record(), folder.checkpoint()
    model = build_model(record.config, record.image)
    checkpoint.restore(named_variables(model))
    destination = export_dir or default_folders(record.config)[1]
    return export_model(model, record.config, record.image, checkpoint.position.step, destination)


def train(config: Config) -> dict[str, Any] | None:
    """Starts or resumes a run. The chief returns the summary, and other workers None."""
    workers = Workers(config.run)
    with ExitStack() as stack:
        training = Training(config, workers, stack)
        training.fit()
        return training.finish() if workers.is_chief else None


class Training:
    """A run in this process. Only the chief touches files; it tells the others where to start."""

    def __init__(self, config: Config, workers: Workers, stack: ExitStack) -> None:
        self.config, self.workers, self.position = config, workers, Position()
        run_dir, self.export_dir = default_folders(config)
        self.folder = RunFolder(run_dir)
        if workers.is_chief:
            self.folder.check_settings(config)
        dataset = load_dataset(config.data, self._inherited_format())
        config, dataset, fingerprint = fit_to_labels(config, dataset)
        self.config, self.record = config, Record(config, dataset.format, fingerprint)
        self.plan: Plan = make_plan(config, dataset, workers.replicas)
        with workers.together(), workers.strategy.scope():
            self.model = build_model(
                config, dataset.format, dtype_policy(config.training.precision)
            )
            self.optimizer = make_optimizer(config.training, self.model.trainable_weights)
        self.variables = named_variables(self.model, self.optimizer)
        self.update = make_update(self.model, self.optimizer, config, workers.replicas)

        if workers.is_chief:
            stack.enter_context(self.folder.locked())
            # Before the hours of training, not after them.
            self.export_dir.mkdir(parents=True, exist_ok=True)
            self._restore()
        self._agree()
        self.resumed_from_step = self.position.step
        if workers.is_chief:
            twin = build_model(config, dataset.format)
            self.untrained = twin.get_weights()
            self.monitor = Monitor(self.folder.path, config, self.plan, self.model, twin)
            stack.callback(self.monitor.writer.close)

    def fit(self) -> None:
        """Trains until the budget is spent, and leaves a checkpoint."""
        chief, position, stopped = self.workers.is_chief, self.position, 0
        if self.plan.progress(position) < 1:
            self._announce()
            self._saved_at = time.monotonic()
            if chief:
                self.monitor.start(position)
            try:
                stopped = run_loop(
                    self.model,
                    self.optimizer,
                    self.update,
                    self.config.training,
                    self.plan,
                    self.workers,
                    position,
                    self._after_step if chief else lambda figures: None,
                )
            finally:
                if chief:
                    self.monitor.close(position)
        if chief and not 0 < position.step == self.resumed_from_step:
            save_checkpoint(self.folder.checkpoints, position, self.variables)
        if stopped:
            raise Interrupted(stopped, position.step)
        if chief:
            self.monitor.look(position.step)

    def finish(self) -> dict[str, Any]:
        """Exports and scores the model; returns what it writes to `summary.json`."""
        step, path = self.position.step, self.folder.path / "summary.json"
        twin = self.monitor.twin
        if self._whiten():
            variables = self.variables | named_variables(twin)
            save_checkpoint(self.folder.checkpoints, self.position, variables)
        export = export_model(twin, self.config, self.record.image, step, self.export_dir)
        # A finished run that is started again trains no step, and keeps its last losses.
        earlier = read_json(path)["metrics"] if self.resumed_from_step and path.exists() else {}
        scores, scored_on = self._scores()
        summary = {
            "steps": step,
            "resumed_from_step": self.resumed_from_step,
            "seconds": self.position.seconds,
            "examples_per_second": self.position.examples_per_second,
            "metrics": {**earlier, **self.monitor.metrics, **scores},
            "scored_on": scored_on,
            "collapsed": self.monitor.collapsed,
            "export": str(export.resolve()),
        }
        write_json(path, summary)
        return summary

    def _whiten(self) -> bool:
        """Adapts the twin's whitening if that is still to do; returns whether it was."""
        whitening = self.monitor.twin.whitening
        if not whitening or whitening.adapted:
            return False
        whitening.adapt(self.monitor.encode(self.plan.training.sample(_WHITENING_SAMPLE)))
        return True

    def _inherited_format(self) -> ImageFormat | None:
        """A run that starts from another's weights reads images as that one did, unless told."""
        origin, data = self.config.training.init_from, self.config.data
        if not origin:
            return None
        if has_trained(self.folder.checkpoints):
            return self.folder.record().image
        image = RunFolder(Path(origin)).record().image
        height, width = data.image_size or (image.height, image.width)
        channels, crop = data.channels or image.channels, data.centre_crop or image.centre_crop
        return ImageFormat(height, width, channels, image.intensity_range, crop)

    def _restore(self) -> None:
        self.folder.check_settings(self.config)
        if checkpoint := self.folder.begin(self.record):
            checkpoint.restore(self.variables)
            self.position = checkpoint.position
        elif origin := self.config.training.init_from:
            # The whitening belongs to the other run's last weights and its images.
            inherited = {
                name: variable
                for name, variable in named_variables(self.model).items()
                if not name.startswith("model/whitening/")
            }
            RunFolder(Path(origin)).checkpoint().restore(inherited)
        elif self.plan.steps != 0:
            self.model.adapt(
                self.plan.training.sample(self.record.image.batch_size).read(slice(None))
            )

    def _agree(self) -> None:
        if self.workers.count == 1:
            return
        facts = repr((binding_settings(self.config), self.record.data_fingerprint)).encode()
        mine = np.frombuffer(hashlib.sha256(facts).digest(), np.uint8).astype(np.int64)
        place = np.array([self.position.step, self.position.seconds], np.float64)
        chiefs, place = self.workers.from_chief([mine, place])
        if (chiefs != mine).any():
            raise UserError(
                "this worker's settings or images differ from the chief's; make them equal"
            )
        self.position = dataclasses.replace(self.position, step=int(place[0]), seconds=place[1])
        values = self.workers.from_chief([variable.numpy() for variable in self.variables.values()])
        for variable, value in zip(self.variables.values(), values, strict=True):
            variable.assign(value)

    def _announce(self) -> None:
        image, plan, replicas = self.record.image, self.plan, self.workers.replicas
        logger.info(
            "Training %s (%s) on %s images of %d×%d×%d for %s, in %s on %d device%s.",
            *(self.config.method, self.config.preset, f"{len(plan.training):,}", *image.shape),
            *(plan.describe(), self.model.compute_dtype, replicas, "s" * (replicas > 1)),
        )
        if self.position.step:
            logger.info("Resuming from step %d.", self.position.step)

    def _after_step(self, figures: Mapping[str, float]) -> None:
        if time.monotonic() - self._saved_at >= self.config.run.checkpoint_seconds:
            save_checkpoint(self.folder.checkpoints, self.position, self.variables)
            self._saved_at = time.monotonic()
        self.monitor.after_step(self.position, dict(figures))

    def _scores(self) -> tuple[dict[str, float], str | None]:
        """Returns kNN accuracy, trained and untrained, and a phrase for what it was scored on.

        Not on the test split: people choose between runs by this figure.
        """
        monitor = self.monitor
        voters = labelled_sample(monitor.unwatched, _SCORE_VOTERS)
        queries = labelled_sample(monitor.watched, len(monitor.watched))
        if not len(voters) or not len(queries):
            return {}, None
        scores = {"knn": monitor.knn(voters, queries)}
        monitor.twin.set_weights(self.untrained)
        self._whiten()
        scores["knn_untrained"] = monitor.knn(voters, queries)
        kind = "held-out" if len(self.plan.held_out) else "training"
        return scores, f"{len(queries):,} {kind} images, against {len(voters):,} others"
