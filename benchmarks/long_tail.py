"""Times and scores `explore` on a large, long-tailed set, beside frozen DINOv2 in PyTorch.

The set is flattened and shuffled, and its first `--sample` images are scored. The peer encodes only
those, and its time for the whole set is scaled up. The distilled model trains without them, so
neither it nor its teacher has seen any. Each run starts with an empty image cache. Results stay in
`--out`, and the same command resumes.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import KFold

from benchmarks.field_scores import load_set, untrained_features
from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant import load
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.storage import read_arrays, read_json, write_json
from tf_equivariant.evaluation.feature_scores import fit_knn
from tf_equivariant.features.files import read_features

# A run's features of the scored images, and its other results by heading.
Result = tuple[np.ndarray, dict[str, Any]]


def knn(features: np.ndarray, labels: np.ndarray) -> list[float]:
    """Returns accuracy and mean recall in percent. Some classes are too rare to stratify by."""
    right = np.zeros(len(labels), bool)
    for known, rest in KFold(5, shuffle=True, random_state=0).split(features):
        right[rest] = (
            fit_knn(features[known], labels[known]).predict(features[rest]) == labels[rest]
        )
    recalls = [right[labels == label].mean() for label in np.unique(labels)]
    return [100 * float(right.mean()), 100 * float(np.mean(recalls))]


def peer(files: list[Path], arguments: argparse.Namespace) -> Result:
    out = arguments.out / "peer.npz"
    cost = run_module("benchmarks.peer", files[0].parent, out, "--first", arguments.sample)
    found = read_arrays(out)
    speed = arguments.sample / float(found["seconds"])
    costs = {"minutes": len(files) / speed / 60, "megabytes": cost.megabytes}
    return found["features"], {**costs, "speed": speed}


def whole_set(
    name: str, flags: list[str], files: list[Path], arguments: argparse.Namespace
) -> Result:
    out = arguments.out / name
    costs = _explore(files[0].parent, out, *flags)
    return read_features(out / "features.npz").values[: arguments.sample], costs


def distilled(files: list[Path], arguments: argparse.Namespace) -> Result:
    out, listed = arguments.out / "distilled", arguments.out / "not-scored.json"
    write_json(listed, {"files": [file.name for file in files[arguments.sample :]]})
    flags = "--files", listed, "--distil", arguments.distil, "--minutes", arguments.minutes
    costs = _explore(files[0].parent, out, *flags)
    prepare_tensorflow()
    model = load(out / "model")
    model.encode(files[:8])  # As for the peer, the loading of the model is not timed.
    began = time.perf_counter()
    features = model.encode(files[: arguments.sample])
    return features, {**costs, "speed": arguments.sample / (time.perf_counter() - began)}


def untrained(files: list[Path], arguments: argparse.Namespace) -> Result:
    prepare_tensorflow()
    return untrained_features(arguments.out / "joined" / "run")[: arguments.sample], {}


def _explore(data: Path, out: Path, *flags: object) -> dict[str, Any]:
    cost = run_module("tf_equivariant", "explore", data, "--out", out, *flags)
    size = sum(file.stat().st_size for file in (out / "model").rglob("*") if file.is_file())
    return {"minutes": cost.seconds / 60, "megabytes": cost.megabytes, "export": size / 1e6}


# The rows that load TensorFlow into this process come last, or they would raise the others' peaks.
ROWS: dict[str, Callable[[list[Path], argparse.Namespace], Result]] = {
    "peer": peer,
    "explore": partial(whole_set, "explored", []),
    "joined": partial(whole_set, "joined", ["--distil", "0"]),
    "distilled": distilled,
    "untrained": untrained,
}
_COLUMNS = {
    "knn": ("kNN, %", ".1f"),
    "recall": ("Mean recall, %", ".1f"),
    "minutes": ("Minutes in all", ".1f"),
    "megabytes": ("Peak MB", ",.0f"),
    "speed": ("Files a second", ",.1f"),
    "export": ("Export, MB", ".1f"),
}


def main() -> None:
    parser = Parser("python -m benchmarks.long_tail", description=__doc__)
    parser.add_argument("set", type=Path, help="a folder with a folder for each class")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--sample", type=int, default=3_000, help="how many images are scored")
    parser.add_argument("--distil", type=int, default=10_000, help="the teacher's images")
    parser.add_argument("--minutes", type=float, default=5, help="the distilled model's budget")
    parser.add_argument("--out", type=Path, default=Path("runs/long-tail"))
    arguments = parser.parse_args()
    data, labels, _ = load_set(arguments.set.parent, arguments.set.name, arguments.out / "data")
    np.save(arguments.out / "labels.npy", labels)
    lines = []
    for row in (name for name in ROWS if name in arguments.rows):
        if not (stored := arguments.out / f"{row}.json").exists():
            with tempfile.TemporaryDirectory() as os.environ["TF_EQUIVARIANT_CACHE"]:
                features, others = ROWS[row](sorted(data.iterdir()), arguments)
            accuracy, recall = knn(features, labels[: arguments.sample])
            write_json(stored, {"knn": accuracy, "recall": recall, **others})
        found = read_json(stored)
        cells = (format(found[k], form) if k in found else "" for k, (_, form) in _COLUMNS.items())
        lines.append([row, *cells])
    print(markdown(["", *(heading for heading, _ in _COLUMNS.values())], lines))


if __name__ == "__main__":
    with console():
        main()
