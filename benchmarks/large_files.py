"""Measures the peak memory of `cluster` and `classify` on a large feature file.

The rows are synthetic: Gaussian classes whose sizes follow Zipf's law, and a few have labels.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.features.files import write_features

_CLASSES = 100
_LABELS = 1_000
_BATCH = 2_000  # rows at a time, since this process's peak would count toward each verb's


def write_set(folder: Path, count: int, width: int) -> None:
    """Writes `features.npz` and `labels.csv`."""
    random, shares = np.random.default_rng(0), 1 / np.arange(1, _CLASSES + 1)
    classes = random.choice(_CLASSES, count, p=shares / shares.sum())
    centres = random.standard_normal((_CLASSES, width), np.float32) / 3
    ids = np.array([f"station-{row // 1_000}/{row}.png" for row in range(count)], object)

    def batches() -> Iterator[np.ndarray]:
        for start in range(0, count, _BATCH):
            means = centres[classes[start : start + _BATCH]]
            yield means + random.standard_normal(means.shape, np.float32)

    digests = random.integers(2**64, size=count, dtype=np.uint64)
    metadata = {"ids": ids, "digests": digests, "fingerprint": "synthetic"}
    image = {"height": 64, "width": 64, "channels": 1}
    source = {"data": {"data": str(folder / "absent")}, "image": image}
    write_features(folder / "features.npz", batches(), {**metadata, "source": json.dumps(source)})
    write_csv(folder / "labels.csv", {"id": ids[:_LABELS], "label": classes[:_LABELS]})


def main() -> None:
    parser = Parser("python -m benchmarks.large_files", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--dimensions", type=int, default=1_536)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_set(folder := Path(name), arguments.rows, arguments.dimensions)
        features, lines = folder / "features.npz", []
        size = f"{features.stat().st_size / 2**20:,.0f}"
        for verb, out in {"cluster": "clusters", "classify": "predictions.csv"}.items():
            flags = "--labels", folder / "labels.csv", "--out", folder / out
            cost = run_module("tf_equivariant", verb, features, *flags)
            lines.append([f"`{verb}`", size, f"{cost.megabytes:,.0f}", f"{cost.seconds:.0f}"])
    print(markdown(["", "File, MB", "Peak memory, MB", "Seconds"], lines))


if __name__ == "__main__":
    with console():
        main()
