"""Sets TensorFlow up for a command, at the moment that anything first imports it."""

import dataclasses
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from tf_equivariant.core.hardware import unused_card
from tf_equivariant.core.progress import doing

logger = logging.getLogger(__name__)

# NumPy and SciPy each have an OpenBLAS, whose idle threads would spin on the other's cores. It is
# read as they load, which for NumPy is before any command begins.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


def prepare_tensorflow(batches: bool = True, keras: bool = True) -> None:
    """Imports nothing. Set TF_CPP_MIN_LOG_LEVEL=0 to see TensorFlow's own notices.

    Args:
        batches: Whether the network will see several images at a time.
        keras: Whether other people's code may run, and expect `tensorflow.keras`.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Or it takes the whole card, and `embed` cannot run beside a training.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # Importing and tracing make objects by the million, which the collector would keep visiting.
    gc.set_threshold(100_000)
    if "tensorflow" not in sys.modules:
        sys.meta_path.insert(0, _Finder(batches, keras))


@dataclasses.dataclass
class _Finder:
    """Lets the usual finders find TensorFlow, and then runs it inside `_start`."""

    batches: bool
    keras: bool

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "tensorflow":
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder))
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)))
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: _start(module, execute, self)
        return spec


def _start(tf: ModuleType, execute: Callable[[ModuleType], None], wanted: _Finder) -> None:
    # TensorFlow leaves it off on processors without AVX-512. There too it is faster on batches,
    # but see `hardware.slow_on_one_image`.
    if wanted.batches:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    with doing("loading TensorFlow"), _quiet(), nullcontext() if wanted.keras else _without_keras():
        execute(tf)
        gpus = tf.config.list_physical_devices("GPU")
    gc.freeze()
    # From Ampere on, a GPU would multiply float32 with 10 bits, and give other features.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
        tf.get_logger().setLevel(logging.CRITICAL)
        # Its level is set again by whatever imports absl next.
        logging.getLogger("absl").disabled = True
    if not gpus and (card := unused_card()):
        logger.warning(
            "TensorFlow cannot use this machine's %s, so the CPU does the work; install the gpu "
            "extra (pip install '.[gpu]'), or set CUDA_VISIBLE_DEVICES=-1 if you want the CPU",
            card,
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the notices that are written straight to the descriptor, before any level applies."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0":
        yield
        return
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # With this lock, the notes of other threads wait instead of vanishing.
    with tqdm.get_lock(), Path(os.devnull).open("w") as nowhere:
        stderr = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


@contextmanager
def _without_keras() -> Iterator[None]:
    """TensorFlow imports Keras if it can, which takes as long again. An export needs none."""
    hidden = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["keras"]
