"""Synchronous data parallelism: chooses the `tf.distribute` strategy, and detects lost workers.

A worker is one process named in `TF_CONFIG`, a replica is one device, and the chief is the worker
that writes the files.
"""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import RunSettings
from tf_equivariant.core.tasks import tensorflow_task

logger = logging.getLogger(__name__)

_ADVICE = "start the same command on every worker to resume"


class Workers:
    """This process's role in a run. It must be created before any TensorFlow op runs."""

    def __init__(self, settings: RunSettings) -> None:
        self.timeout = settings.worker_timeout
        rank, self.count = tensorflow_task()
        self.is_chief = rank == 0
        self._deadline: float | None = None
        devices = _set_up_devices(settings.replicas)
        if settings.deterministic:
            tf.config.experimental.enable_op_determinism()
        if self.count > 1:
            threading.Thread(target=self._watchdog, daemon=True).start()
            with self.together():
                self.strategy = tf.distribute.MultiWorkerMirroredStrategy()
        elif devices > 1:
            self.strategy = _mirrored(devices)
        else:
            self.strategy = tf.distribute.get_strategy()
        self.replicas: int = self.strategy.num_replicas_in_sync

    def per_replica(self, make: Callable[[int], Any]) -> Any:
        """Returns an argument for `strategy.run`: `make(replica)` for this worker's replicas."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.nest.map_structure(
                tf.constant, make(context.replica_id_in_sync_group)
            )
        )

    def from_chief(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Broadcasts the chief's arrays to every worker, so that only the chief needs files."""
        shared = []
        with self.together():
            for array in arrays:
                values = self.per_replica(lambda r, a=array: np.zeros_like(a) if r else a)  # type: ignore[misc]
                shared.append(self.strategy.reduce("SUM", values, axis=None).numpy())
        return shared

    def text_from_chief(self, text: str) -> str:
        """Broadcasts the chief's string to every worker."""
        codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64)
        (length,) = self.from_chief([np.array([len(codes)])])
        return self.from_chief([np.resize(codes, length)])[0].astype(np.uint8).tobytes().decode()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Puts a timeout on collective operations, so that a lost worker cannot hang the rest."""
        self._deadline = time.monotonic() + self.timeout
        try:
            yield
        except (
            tf.errors.UnavailableError,
            tf.errors.AbortedError,
            tf.errors.CancelledError,
            tf.errors.DeadlineExceededError,
            tf.errors.FailedPreconditionError,
            tf.errors.UnknownError,
        ) as error:
            if self.count == 1:
                raise
            raise UserError(f"another worker has stopped; {_ADVICE}") from error
        finally:
            self._deadline = None

    def _watchdog(self) -> None:
        while (deadline := self._deadline) is None or time.monotonic() < deadline:
            time.sleep(0.5)
        logger.error("another worker has not answered for %g s; %s", self.timeout, _ADVICE)
        # The main thread is blocked inside TensorFlow, where no exception can reach it.
        os._exit(2)


@functools.cache
def _mirrored(devices: int) -> tf.distribute.Strategy:
    """Returns the process's one strategy: a second would reuse its collective keys, and fail."""
    kind = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return tf.distribute.MirroredStrategy([f"{kind}:{index}" for index in range(devices)])


def _set_up_devices(replicas: int | None) -> int:
    """Sets up this machine's devices; returns their number."""
    gpus = tf.config.list_physical_devices("GPU")
    if gpus and replicas:
        if replicas > len(gpus):
            raise UserError(
                f"--replicas {replicas} is more than this machine's {len(gpus)} GPUs; give fewer"
            )
        tf.config.set_visible_devices(gpus[:replicas], "GPU")
    elif replicas and replicas > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        if len(tf.config.get_logical_device_configuration(cpu) or ()) < replicas:
            logical = [tf.config.LogicalDeviceConfiguration()] * replicas
            tf.config.set_logical_device_configuration(cpu, logical)
    return replicas or len(gpus) or 1
