"""Runs an export in this process, as TF Serving does.

`tf.saved_model.load` rebuilds every function of every signature in Python, which takes seconds.
A session hands the graph to C++, which prepares only the signature that is called.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.artifacts.manifest import Manifest
from tf_equivariant.errors import UserError
from tf_equivariant.hardware import slow_on_one_image
from tf_equivariant.progress import doing

Arrays = dict[str, np.ndarray]


class LocalExport:
    """Calls a version's signatures. Nothing is read, and no TensorFlow imported, until `open`."""

    def __init__(self, version: Path, manifest: Manifest, bfloat16: bool = False) -> None:
        self._version, self._manifest, self._bfloat16 = version.resolve(), manifest, bfloat16
        self._lock = threading.Lock()
        self._signatures: dict[str, Callable[[Arrays], Arrays]] = {}
        self._in_pairs = False

    def open(self) -> None:
        with self._lock:
            if not self._signatures:
                self._open()

    @doing("opening the model")
    def _open(self) -> None:
        import tensorflow as tf

        # The process's own threads and devices. TensorFlow has no public way to ask for them.
        config = tf.__internal__.eager_context.get_config()
        if self._bfloat16:
            rewrites = config.graph_options.rewrite_options
            rewrites.auto_mixed_precision_onednn_bfloat16 = rewrites.ON
        session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        weakref.finalize(self, session.close)
        try:
            with session.graph.as_default():
                # Without its decorator, which tells users to call another loader.
                load = inspect.unwrap(tf.compat.v1.saved_model.load)
                stored = load(session, ["serve"], str(self._version))
        except Exception as error:  # Files, protocol buffers and kernels each have their own type.
            raise UserError(
                f"the export {self._version} is damaged; copy or export it again"
            ) from error
        variables = (node for node in stored.graph_def.node if node.op == "VarHandleOp")
        kernels = any(len(node.attr["shape"].shape.dim) == 4 for node in variables)
        # An aligner takes its pairs one at a time anyway.
        aligner = self._manifest.description.decodes == "registration"
        self._in_pairs = kernels and not aligner and slow_on_one_image()
        self._signatures = {
            name: functools.partial(_run, session, _names(each.inputs), _names(each.outputs))
            for name, each in stored.signature_def.items()
        }

    def __call__(self, signature: str, inputs: Arrays) -> Arrays:
        self.open()
        count = len(next(iter(inputs.values())))
        if self._in_pairs and count == 1:
            inputs = {name: rows.repeat(2, 0) for name, rows in inputs.items()}
        return {name: rows[:count] for name, rows in self._signatures[signature](inputs).items()}


def _names(tensors: Any) -> dict[str, str]:
    return {key: tensor.name for key, tensor in tensors.items()}


def _run(session: Any, feeds: dict[str, str], fetches: dict[str, str], inputs: Arrays) -> Arrays:
    return session.run(fetches, {feeds[name]: rows for name, rows in inputs.items()})
