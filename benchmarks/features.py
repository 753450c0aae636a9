"""Scores AETv2's features and its peers' at equal minutes of training. The same command resumes."""

import argparse
import itertools
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.tables import cells, markdown, mean_and_deviation
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_json, staged, write_json
from tf_equivariant.recipes import preset_config

# Each row of ours: its preset, and what it changes.
RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "untrained": ("fast", {}),
    "untrained-wide": ("fast", {"backbone": "wide"}),
    "paper-literal": ("paper-literal", {}),
    "paper-small": ("paper-small", {}),
    "untrained-small": ("paper-small", {}),
    "contrastive": ("fast", {"geodesic_weight": 0, "matching_weight": 0, "turn_weight": 0}),
    "no-geodesic": ("fast", {"geodesic_weight": 0}),
    "no-turn": ("fast", {"turn_weight": 0}),
    "fast": ("fast", {}),
}
ROWS = ("pixels", "lightly", *RECIPES)
TIMELESS = ("pixels", "untrained", "untrained-wide", "untrained-small")
PROTOCOLS = {"knn": "kNN, %", "linear": "Linear, %"}
PAPER_KNN = 78.74  # percent; Table 1 of the AETv2 paper, on the lossless CIFAR-10


def measure(row: str, minutes: float, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    folder = arguments.out / f"{row}-{minutes:g}-{seed}"
    known = read_json(folder / "scores.json") if (folder / "scores.json").exists() else {}
    if known.keys() >= {*arguments.protocols}:
        return known
    began = time.monotonic()
    prepare_tensorflow()
    from tf_equivariant import embed, evaluate
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.features.files import Features, read_features
    from tf_equivariant.training.trainer import train

    scores: dict[str, Any] = {}
    if row in RECIPES:
        preset, changes = RECIPES[row]
        places = {"run_dir": str(folder / "run"), "export_dir": str(folder / "export")}
        config = preset_config(
            "aetv2", preset, **changes, **places, data=arguments.data, minutes=minutes, seed=seed
        )
        scores["summary"] = train(config)
        scores["command_seconds"] = time.monotonic() - began
        embed(folder / "export", arguments.data, folder / "features.npz")
        features = read_features(folder / "features.npz")
    else:
        dataset = load_dataset(DataSettings(arguments.data, "all"))
        images = dataset.read(slice(None))
        if row == "pixels":
            values = images.reshape(len(images), -1) / np.float32(255)
        else:
            from benchmarks.lightly_simclr import learn_features

            training = np.asarray(dataset.catalog.splits) == "train"
            values = learn_features(images, training, minutes, seed)
        features = Features(values, dataset.catalog)
    scores |= {name: evaluate(name, features)["accuracy"] for name in arguments.protocols}
    write_json(folder / "scores.json", scores)
    (folder / "features.npz").unlink(missing_ok=True)
    return scores


def draw(accuracies: dict[str, dict[float, float]], path: Path) -> None:
    """Plots each row's kNN accuracy, in percent, against its minutes of training."""
    figure = Figure((6.5, 4), layout="constrained")
    axes = figure.subplots()
    for index, (row, curve) in enumerate(accuracies.items()):
        style: dict[str, Any] = {"color": f"C{index}", "label": row}
        if row in TIMELESS:
            axes.axhline(curve[0], linestyle=":", **style)
            continue
        axes.plot(list(curve), list(curve.values()), "o-", **style)
        for point in curve.items():
            axes.annotate(f"{point[1]:.1f}", point, (0, 6), textcoords="offset points", ha="center")
    axes.axhline(PAPER_KNN, color="grey", linestyle="--", label="The paper's figure on CIFAR-10")
    budgets = sorted({minutes for curve in accuracies.values() for minutes in curve} - {0})
    axes.set(xscale="log", xlabel="Minutes of training", ylabel="kNN accuracy, %")
    axes.set_xticks(budgets, [f"{minutes:g}" for minutes in budgets])
    axes.minorticks_off()
    axes.margins(0.08)
    axes.legend()
    with staged(path) as partial:
        figure.savefig(partial, dpi=100)


def main() -> None:
    parser = Parser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("--data", required=True, help="with labels, and train and test splits")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--minutes", nargs="+", type=float, default=[5])
    parser.add_argument("--seeds", type=int, default=3, help="of each trained row")
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--out", type=Path, default=Path("runs/features"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the cores")
    arguments = parser.parse_args()

    # The budgets are in minutes, so runs compare only on an equal share of the cores.
    terms, started = {"rows": ascii(RECIPES), "jobs": arguments.jobs}, defaultdict(list)
    with cells(arguments.out, terms, [arguments.data], arguments.jobs) as pool:
        # The rows take turns, so that a drift in the machine's speed reaches all alike.
        for seed, row in itertools.product(range(max(arguments.seeds, 1)), arguments.rows):
            for minutes in [0] * (not seed) if row in TIMELESS else arguments.minutes:
                started[row, minutes].append(pool.submit(measure, row, minutes, seed, arguments))
        results = {key: [run.result() for run in runs] for key, runs in started.items()}
    if "knn" in arguments.protocols:
        accuracies: dict[str, dict[float, float]] = defaultdict(dict)
        for (row, minutes), runs in sorted(results.items()):
            accuracies[row][minutes] = 100 * float(np.mean([run["knn"] for run in runs]))
        draw(accuracies, arguments.out / "knn.png")
    lines = [
        [
            row,
            f"{minutes:g}",
            ", ".join(f"{run['summary']['steps']:,}" for run in runs if "summary" in run),
            *(mean_and_deviation([100 * r[p] for r in runs], 1) for p in arguments.protocols),
        ]
        for (row, minutes), runs in results.items()
    ]
    print(
        markdown(["", "Minutes", "Steps", *map(PROTOCOLS.__getitem__, arguments.protocols)], lines)
    )


if __name__ == "__main__":
    with console():
        main()
