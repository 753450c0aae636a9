"""Configures TensorFlow for a command. Call `prepare_tensorflow` before anything imports it.

Most of the work must surround the import itself, so an import hook does it. Two measurements, in
CPU seconds, are why a command does not simply import TensorFlow as it starts:

- The import takes 4 s. `--help`, `cluster` and most refusals never need it, and for other verbs
  only the library can tell: a model may be a URL, and a data set may be in TFDS.
- TensorFlow imports Keras if it can, which takes 2.1 s more. A verb that runs an export needs none.
"""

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

# NumPy and SciPy each have an OpenBLAS, whose idle threads would spin on the other's cores. They
# read this variable as they load, which for NumPy is before any command begins.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


def prepare_tensorflow(batches: bool = True, keras: bool = True) -> None:
    """Arranges for TensorFlow to load quietly, when it is first imported. The last call decides.

    Set TF_CPP_MIN_LOG_LEVEL=0 to see TensorFlow's own notices.

    Args:
        batches: Whether the network will see several images at a time.
        keras: Whether third-party code may run, which may expect `tensorflow.keras`. If not, Keras
            loads only when a module imports it by name.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Otherwise TensorFlow takes all of a GPU's memory, and `embed` cannot run beside a trainer.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # Importing and tracing make objects by the million, which the garbage collector would rescan.
    gc.set_threshold(100_000)
    if "tensorflow" not in sys.modules:
        sys.meta_path.insert(0, _ImportHook(batches, keras))


@dataclasses.dataclass
class _ImportHook:
    """A module finder that lets the usual ones find TensorFlow, and wraps its loader in `_load`."""

    batches: bool
    keras: bool

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "tensorflow":
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _ImportHook))
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)))
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: self._load(module, execute)
        return spec

    def _load(self, tf: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        # TensorFlow leaves oneDNN off on processors without AVX-512. There too it is faster on
        # batches, but see `hardware.slow_on_one_image`.
        if self.batches:
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        with doing("loading TensorFlow"), _quiet(), nullcontext() if self.keras else _hide_keras():
            execute(tf)
            gpus = tf.config.list_physical_devices("GPU")
        gc.freeze()
        # From Ampere on, a GPU would multiply float32 in TF32, and so give other features.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
            tf.get_logger().setLevel(logging.CRITICAL)
            # A level would not do: whatever imports absl next sets it again.
            logging.getLogger("absl").disabled = True
        if not gpus and (card := unused_card()):
            logger.warning(
                "TensorFlow cannot use this machine's %s, so the CPU does the work; install the "
                "gpu extra (pip install '.[gpu]'), or set CUDA_VISIBLE_DEVICES=-1 to use the CPU",
                card,
            )


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the notices that C++ writes straight to stderr, before any log level applies."""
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
def _hide_keras() -> Iterator[None]:
    """Makes `import keras` fail for a while, which TensorFlow takes to mean that it is absent."""
    hidden = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["keras"]
