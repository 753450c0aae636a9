"""Runs each contender in its own process. This cannot be in `__main__`, which a child skips."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tf_equivariant.commands.startup import prepare_tensorflow

Figures = dict[str, float]


def _call(module: str, function: str, *arguments: Any) -> Figures:
    if module != "in_torch":
        prepare_tensorflow()
    return getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)(*arguments)


def alone(*call: Any) -> Figures:
    """Measures in a new process, so that memory and threads are the contender's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, *call).result()
