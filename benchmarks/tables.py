"""Formats the benchmarks' tables, and runs their cells so that a stopped command resumes."""

import hashlib
import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.recipes import RECIPES, preset_config

_LONG_MINUTES = 1_000  # A preset may have other values for a budget as long as this.


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def mean_and_deviation(values: Sequence[float], digits: int) -> str:
    deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{deviation}"


def stamp(data: str | None) -> str | None:
    """Returns text that changes when the files that `--data` names do."""
    if data is None or not (root := Path(data)).exists():
        return data
    files = sorted(path for path in (root, *root.rglob("*")) if path.is_file())
    return _digest([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@contextmanager
def cells(
    out: Path, terms: dict[str, Any], data: Sequence[str | None], jobs: int
) -> Iterator[ProcessPoolExecutor]:
    """Yields a pool with a new process for each cell.

    The scores in `out` are reused only if `terms`, `data` and the presets are unchanged.
    """
    if jobs < 1:
        raise UserError("--jobs must be at least 1")
    presets = [
        preset_config(method, name, minutes=minutes)
        for method, recipe in RECIPES.items()
        for name in recipe.presets
        for minutes in (None, _LONG_MINUTES)
    ]
    terms = {**terms, "data": list(map(stamp, data)), "presets": _digest(presets)}
    record = out / "tables.json"
    old = read_json(record) if record.exists() else terms
    if changed := [name for name in terms if old.get(name) != terms[name]]:
        raise UserError(f"{out} was begun with other {' and '.join(changed)}; give a new --out")
    write_json(record, terms)
    threads = str(max((os.cpu_count() or 1) // jobs, 1))
    for variable in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(variable, threads)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
