"""Spends a run's budget, with checkpoints on the way and at the end."""

import logging
import time
from contextlib import nullcontext

from tf_equivariant.hardware import describe_devices
from tf_equivariant.progress import doing
from tf_equivariant.training.loop import run_loop
from tf_equivariant.training.monitor import Monitor
from tf_equivariant.training.run import Run

logger = logging.getLogger(__name__)


class Interrupted(Exception):
    """A signal stopped the run, after a checkpoint."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step:,}. The same command resumes.")
        self.signal = signal


def fit(run: Run, monitor: Monitor | None = None) -> None:
    """Trains until the budget is spent, and leaves a checkpoint."""
    chief, position, stopped = run.workers.is_chief, run.position, 0
    saved_at = time.monotonic()

    def after_step(figures: dict[str, float]) -> None:
        nonlocal saved_at
        if chief and time.monotonic() - saved_at >= run.config.run.checkpoint_seconds:
            run.save()
            saved_at = time.monotonic()
        if monitor:
            monitor.after_step(position, figures)

    if run.plan.progress(position) < 1:
        _announce(run)
        with doing("training"), monitor.watching(position) if monitor else nullcontext():
            stopped = run_loop(run, after_step)
    if chief and not 0 < position.step == run.resumed_from_step:
        run.save()
    if stopped:
        raise Interrupted(stopped, position.step)


def _announce(run: Run) -> None:
    config, plan, replicas = run.config, run.plan, run.workers.replicas
    logger.info(
        "Training %s (%s) on %s images of %d×%d×%d for %s, in %s on %s%s.",
        *(config.method, config.preset, f"{len(plan.training):,}", *run.record.image.shape),
        *(plan.describe(), run.model.compute_dtype, describe_devices()),
        f", as {replicas} replicas" * (replicas > 1),
    )
    if run.position.step:
        logger.info("Resuming from step %d.", run.position.step)
