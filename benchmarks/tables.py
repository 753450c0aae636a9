"""What the benchmarks that fill tables share."""

import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.errors import UserError
from tf_equivariant.storage import read_json, write_json


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def mean_and_deviation(values: Sequence[float], digits: int) -> str:
    deviation = f" ± {np.std(values):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{deviation}"


@contextmanager
def cells(out: Path, terms: dict[str, Any], jobs: int) -> Iterator[ProcessPoolExecutor]:
    """Yields a pool with a new process for each cell. `out` resumes only on the same `terms`."""
    if jobs < 1:
        raise UserError("--jobs must be at least 1")
    record = out / "tables.json"
    if record.exists() and read_json(record) != terms:
        raise UserError(f"{out} was begun with {read_json(record)}; give a new --out")
    write_json(record, terms)
    threads = str(max((os.cpu_count() or 1) // jobs, 1))
    for variable in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(variable, threads)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
