"""The training loop that every method shares, on one device or on many.

`fit` spends a run's budget and saves checkpoints; `run_loop` takes the steps. Training is
synchronous and data-parallel, through `tf.distribute`. SIGINT and SIGTERM stop it after a step.
"""

import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import Interrupted
from tf_equivariant.core.hardware import describe_devices
from tf_equivariant.core.progress import doing
from tf_equivariant.optimizers import learning_rate
from tf_equivariant.recipes.method import Tensors
from tf_equivariant.training.checkpoints import Position, diverged
from tf_equivariant.training.monitor import Monitor
from tf_equivariant.training.run import Run

logger = logging.getLogger(__name__)

# The first steps trace and compile the graph, so the reported speed leaves them out.
_UNTIMED_STEPS = 3


def fit(run: Run, monitor: Monitor | None = None) -> None:
    """Trains until the budget is spent, and leaves a checkpoint. A signal raises `Interrupted`."""
    chief, position, stopped = run.workers.is_chief, run.position, 0
    saved_at = time.monotonic()

    def after_step(metrics: dict[str, float]) -> None:
        nonlocal saved_at
        if chief and time.monotonic() - saved_at >= run.config.run.checkpoint_seconds:
            run.save()
            saved_at = time.monotonic()
        if monitor:
            monitor.after_step(position, metrics)

    if run.plan.progress(position) < 1:
        _announce(run)
        with doing("training"), monitor.watching(position) if monitor else nullcontext():
            stopped = run_loop(run, after_step)
    if chief and not 0 < position.step == run.resumed_from_step:
        run.save()
    if stopped:
        raise Interrupted(stopped, position.step)


def run_loop(run: Run, after_step: Callable[[dict[str, float]], None]) -> int:
    """Takes steps from the run's position, and passes each one's metrics to `after_step`.

    Returns:
        0 when the budget is spent, or the number of the signal that stopped it sooner.
    """
    workers, plan, position = run.workers, run.plan, run.position
    strategy = workers.strategy

    def on_replica(batch: Any, clock: tf.Tensor, stop: tf.Tensor) -> Tensors:
        # All workers must stop at the same step, so they share the chief's clock and any signal.
        context = tf.distribute.get_replica_context()
        chief = tf.cast(tf.equal(context.replica_id_in_sync_group, 0), tf.float64)
        agreed = context.all_reduce("SUM", tf.stack([clock * chief, stop]))
        return {**run.update(batch), "clock": agreed[0], "stop": agreed[1]}

    @tf.function(autograph=False)
    def step(batch: Any, rate: tf.Tensor, clock: tf.Tensor, stop: tf.Tensor) -> Tensors:
        run.optimizer.learning_rate.assign(rate)
        results = strategy.run(on_replica, (batch, clock, stop))
        return strategy.experimental_local_results(results)[0]

    def read(number: int) -> Any:
        shards = np.split(plan.batch(number), workers.replicas)
        return workers.per_replica(
            lambda index: plan.examples(run.model, plan.training, shards[index])
        )

    first, began = position.step, time.monotonic() - position.seconds
    agreed, timed_from = dataclasses.replace(position), time.monotonic()
    with _caught_signals() as caught, ThreadPoolExecutor(1) as reader:
        prefetched = reader.submit(read, first)
        while plan.progress(agreed) < 1:
            batch, prefetched = prefetched.result(), reader.submit(read, position.step + 1)
            # The rate is taken at mid-step, so that neither the first nor the last is zero.
            middle = plan.progress(agreed) + (0.5 / plan.steps if plan.steps else 0)
            rate = learning_rate(run.config.training, middle)
            clock = np.float64(time.monotonic() - began)
            with workers.together():
                results = step(batch, np.float32(rate), clock, np.float64(bool(caught)))
                metrics = {name: float(value) for name, value in results.items()}
            if not all(map(math.isfinite, metrics.values())):
                raise diverged(position.step + 1)

            now = time.monotonic()
            position.step, position.seconds = position.step + 1, now - began
            agreed = Position(position.step, metrics.pop("clock"))
            if (timed := position.step - first - _UNTIMED_STEPS) > 0:
                position.examples_per_second = timed * plan.batch_size / (now - timed_from)
            else:
                timed_from = now
            stop = metrics.pop("stop")
            after_step({**metrics, "learning_rate": rate})
            if stop:
                return caught[0] if caught else signal.SIGTERM
    return 0


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Records the first SIGINT or SIGTERM, so that the step can finish. A second acts at once."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main}

    def record(number: int, _: Any) -> None:
        caught.append(number)
        signal.signal(number, handlers[signal.Signals(number)])

    for number in handlers:
        signal.signal(number, record)
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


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
