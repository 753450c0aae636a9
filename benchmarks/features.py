"""Scores AETv2's features and its peers' against minutes of training. The same command resumes."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.tables import cells, markdown, mean_and_deviation
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.recipes import preset_config
from tf_equivariant.settings import DataSettings
from tf_equivariant.storage import read_json, write_json

# Each row of ours: its preset, and what it changes.
RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "untrained": ("fast", {}),
    "paper": ("paper", {}),
    "simclr": ("fast", {"geodesic_weight": 0, "turn_weight": 0}),
    "no-geodesic": ("fast", {"geodesic_weight": 0}),
    "fast": ("fast", {}),
}
ROWS = ("pixels", "lightly", *RECIPES)
TIMELESS = ("pixels", "untrained")
PROTOCOLS = {"knn": "kNN, %", "linear": "Linear, %"}

Results = dict[tuple[str, float], list[dict[str, Any]]]


def measure(row: str, minutes: float, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    folder = arguments.out / f"{row}-{minutes:g}-{seed}"
    if (folder / "scores.json").exists():
        return read_json(folder / "scores.json")
    began = time.monotonic()
    prepare_tensorflow()
    from tf_equivariant import embed, evaluate
    from tf_equivariant.artifacts.features import Features, read_features
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.training.trainer import train

    scores: dict[str, Any] = {}
    if row in RECIPES:
        preset, changes = RECIPES[row]
        places = {"run_dir": str(folder / "run"), "export_dir": str(folder / "export")}
        config = preset_config("aetv2", preset).replace(
            **changes, **places, data=arguments.data, minutes=minutes, seed=seed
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
    scores |= {protocol: evaluate(protocol, features)["accuracy"] for protocol in PROTOCOLS}
    write_json(folder / "scores.json", scores)
    (folder / "features.npz").unlink(missing_ok=True)
    return scores


def plot(results: Results) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, (protocol, title) in zip(figure.subplots(1, 2), PROTOCOLS.items(), strict=True):
        for number, row in enumerate(ROWS):
            points = [
                (minutes, 100 * np.mean([run[protocol] for run in runs]))
                for (name, minutes), runs in sorted(results.items())
                if name == row
            ]
            if points and row in TIMELESS:
                axes.axhline(points[0][1], linestyle="--", color=f"C{number}", label=row)
            elif points:
                axes.plot(*zip(*points, strict=True), "o-", color=f"C{number}", label=row)
        axes.set(xlabel="Minutes of training", ylabel=title, xlim=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


def main() -> None:
    parser = Parser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("--data", required=True, help="with labels, and train and test splits")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--minutes", nargs="+", type=float, default=[1, 5, 20])
    parser.add_argument("--seeds", type=int, default=3, help="for fast, at the most minutes")
    parser.add_argument("--out", type=Path, default=Path("runs/features"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the cores")
    arguments = parser.parse_args()

    # The budgets are in minutes, so runs compare only on an equal share of the cores.
    terms, started = {"rows": ascii(RECIPES), "jobs": arguments.jobs}, {}
    with cells(arguments.out, terms, [arguments.data], arguments.jobs) as pool:
        for row in arguments.rows:
            for minutes in [0] if row in TIMELESS else arguments.minutes:
                headline = (row, minutes) == ("fast", max(arguments.minutes))
                seeds = range(max(arguments.seeds, 1) if headline else 1)
                started[row, minutes] = [
                    pool.submit(measure, row, minutes, seed, arguments) for seed in seeds
                ]
        results = {key: [run.result() for run in runs] for key, runs in started.items()}
    plot(results).savefig(arguments.out / "minutes.png", dpi=90)
    lines = [
        [
            row,
            f"{minutes:g}",
            *(mean_and_deviation([100 * r[p] for r in runs], 1) for p in PROTOCOLS),
        ]
        for (row, minutes), runs in results.items()
    ]
    print(markdown(["", "Minutes", *PROTOCOLS.values()], lines))


if __name__ == "__main__":
    with console():
        main()
