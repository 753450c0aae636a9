"""Measures the peak memory of training as the data set grows.

The data are one `.npy` stack of random frames, each 32×32 with five 16-bit channels.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console

_FRAME = (32, 32, 5)


def write_stack(path: Path, count: int) -> None:
    """Writes one frame at a time, since this process's peak would count toward the trainer's."""
    random = np.random.default_rng(0)
    header = {"descr": "<u2", "fortran_order": False, "shape": (count, *_FRAME)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(count):
            file.write(random.integers(0, 4_096, _FRAME, np.uint16).astype("<u2").tobytes())


def main() -> None:
    parser = Parser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    rows = []
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            os.environ["TF_EQUIVARIANT_CACHE"] = str(folder / "cache")
            write_stack(stack := folder / "stack.npy", count)
            places = "--run-dir", folder / "run", "--export-dir", folder / "export"
            cost = run_module("trainers.ae", "--data", stack, "--steps", 30, *places)
            size = stack.stat().st_size / 2**20
        rows.append([f"{count:,}", f"{size:,.0f}", f"{cost.megabytes:,.0f}"])
    print(markdown(["Frames", "File, MB", "Peak memory, MB"], rows))


if __name__ == "__main__":
    with console():
        main()
