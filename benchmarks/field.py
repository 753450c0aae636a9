"""Scores `explore` on scientific images, beside its untrained encoder and frozen DINOv2.

The folders that `explore` writes stay in `--out`, as SET-explore. The same command resumes.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.field_scores import Scores, load_set, score, untrained_features
from benchmarks.processes import run_module
from benchmarks.tables import cells, markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.exploring import PRETRAINED
from tf_equivariant.features.files import read_features

Result = dict[str, Any]


def explored(data: Path, labels: np.ndarray, folder: Path, minutes: float) -> Result:
    """Runs `explore` with the true number of classes, and with no labels."""
    flags = "--minutes", minutes, "--clusters", len(np.unique(labels))
    cost = run_module("tf_equivariant", "explore", data, *flags, "--out", folder)
    method = read_json(folder / "run" / "config.json")["method"]
    steps = read_json(folder / "run" / "summary.json")["steps"]
    return {
        "scores": score(read_features(folder / "features.npz").values[:], labels),
        "training": f"`{method}`, {steps:,} steps",
        "cost": f"{cost.seconds / 60:.1f} minutes, {cost.megabytes / 1_024:.1f} GB",
    }


def frozen(data: Path, labels: np.ndarray, folder: Path) -> Result:
    """Embeds the images with the pretrained encoder alone, which a run of no steps exports."""
    model, features = folder / "model", folder / "features.npz"
    places = "--run-dir", folder / "run", "--export-dir", model
    run_module("trainers.aetv2", "--data", data, "--pretrained", PRETRAINED, "--steps", 0, *places)
    run_module("tf_equivariant", "embed", model, "--data", data, "--out", features)
    return {"scores": score(read_features(features).values[:], labels, peer=True)}


def measure(name: str, column: str, arguments: argparse.Namespace) -> Result:
    """Returns one cell of the table. A set's "untrained" cell needs its "explore" cell."""
    folder = arguments.out / f"{name}-{column}"
    if not (stored := folder / "scores.json").exists():
        data, labels, _ = load_set(arguments.root, name, arguments.out / "data")
        if column == "explore":
            result = explored(data, labels, folder, arguments.minutes)
        elif column == "untrained":
            prepare_tensorflow()
            features = untrained_features(arguments.out / f"{name}-explore" / "run")
            result = {"scores": score(features, labels)}
        else:
            result = frozen(data, labels, folder)
        write_json(stored, result)
    return read_json(stored)


def main() -> None:
    parser = Parser("python -m benchmarks.field", description=__doc__)
    parser.add_argument("root", type=Path, help="holds the sets, as CLASS/ folders or .npz files")
    parser.add_argument("--sets", nargs="+", default=["plankton", "blood", "wafers"])
    parser.add_argument("--minutes", type=float, default=5, help="the training budget of each set")
    parser.add_argument("--out", type=Path, default=Path("runs/field"))
    arguments = parser.parse_args()

    columns = {"explore": "`explore`", "untrained": "Untrained", "peer": "Frozen DINOv2-small"}
    # The cells run one at a time, since the budget is in minutes.
    with cells(arguments.out, {"minutes": arguments.minutes}, [str(arguments.root)], 1) as pool:
        results = {
            name: [pool.submit(measure, name, column, arguments).result() for column in columns]
            for name in arguments.sets
        }
    scores = np.array([[cell["scores"] for cell in row] for row in results.values()])
    lines = [
        [name, *(str(Scores(*cell["scores"])) for cell in row), row[0]["training"], row[0]["cost"]]
        for name, row in results.items()
    ]
    lines.append(["Mean", *(str(Scores(*mean)) for mean in scores.mean(0)), "", ""])
    print("Each cell is kNN / few-shot / clustering accuracy, in percent.\n")
    print(markdown(["Set", *columns.values(), "Training", "The whole of `explore`"], lines))


if __name__ == "__main__":
    with console():
        main()
