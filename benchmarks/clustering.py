"""Trains AEAE for some minutes, clusters its codes, and scores them. The same command resumes."""

import argparse
import csv
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tables import cells, markdown, mean_and_deviation
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.recipes import preset_config

# The flag that locates each set, its split, and the minutes. No setting was chosen on the last.
SETS = {
    "USPS": ("usps", "all", 5),
    "MNIST-test": ("mnist", "test", 5),
    "MNIST-full": ("mnist", "all", 15),
    "Fashion": ("fashion", "all", 15),
    "Digits": ("digits", "all", 1),
}
ROWS = ("pixels", "untrained", "paper", "fast")


def measure(name: str, row: str, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    folder = arguments.out / f"{name}-{row}-{seed}"
    if (folder / "scores.json").exists():
        return read_json(folder / "scores.json")
    began = time.monotonic()
    prepare_tensorflow()
    from tf_equivariant import cluster, embed, load
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.evaluation.equivariance import measure_equivariance
    from tf_equivariant.evaluation.feature_scores import clustering_accuracy
    from tf_equivariant.features.files import Features
    from tf_equivariant.training.trainer import train

    source, split, minutes = SETS[name]
    data = {"data": getattr(arguments, source), "split": split, "data_dir": arguments.data_dir}
    dataset = load_dataset(DataSettings(**data))
    scores: dict[str, Any] = {}
    if row == "pixels":
        pixels = dataset.read(slice(None)).reshape(len(dataset), -1) / np.float32(255)
        features: Features | Path = Features(pixels, dataset.catalog, data=DataSettings(**data))
    else:
        config = preset_config("aeae", "paper" if row == "paper" else "fast").replace(
            **data,
            minutes=0 if row == "untrained" else minutes,
            seed=seed,
            run_dir=str(folder / "run"),
            export_dir=str(folder / "export"),
        )
        scores["summary"] = train(config)
        scores["command_seconds"] = time.monotonic() - began
        model, features = load(folder / "export"), folder / "features.npz"
        embed(model, out=features, **data)
        scores["equivariance"] = measure_equivariance(model, dataset.sample(1_000), folder)
    scores["method"] = cluster(features, folder / "clusters", 10)["method"]
    with (folder / "clusters/clusters.csv").open(encoding="utf-8-sig", newline="") as file:
        found = np.array([line["cluster"] for line in csv.DictReader(file)])
    scores["accuracy"] = clustering_accuracy(np.asarray(dataset.catalog.labels), found)
    write_json(folder / "scores.json", scores)
    return scores


def line(runs: list[dict[str, Any]]) -> list[str]:
    """Returns ACC, the equivariance error, the range of the slopes, and the steps."""
    accuracy = mean_and_deviation([run["accuracy"] for run in runs], 4)
    if "summary" not in runs[0]:
        return [accuracy, "", "", ""]
    reports = [run["equivariance"] for run in runs]
    slopes = [curve["slope"] for report in reports for curve in report["parameters"].values()]
    return [
        accuracy,
        mean_and_deviation([report["error"] for report in reports], 4),
        f"{min(slopes):.2f} to {max(slopes):.2f}",
        f"{np.mean([run['summary']['steps'] for run in runs]):,.0f}",
    ]


def main() -> None:
    parser = Parser("python -m benchmarks.clustering", description=__doc__)
    parser.add_argument("--mnist", default="mnist", help="anything that --data takes")
    parser.add_argument("--usps", default="usps")
    parser.add_argument("--fashion", default="fashion_mnist")
    parser.add_argument("--data-dir", help="where TFDS keeps its data sets")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--seeds", type=int, default=3, help="for fast, where it gets 5 minutes")
    parser.add_argument("--out", type=Path, default=Path("runs/clustering"))
    parser.set_defaults(digits="digits")
    arguments = parser.parse_args()

    # The cells run one at a time, since the budgets are in minutes.
    data = [arguments.mnist, arguments.usps, arguments.fashion, arguments.data_dir]
    with cells(arguments.out, {}, data, jobs=1) as pool:
        lines = []
        for name in arguments.sets:
            for row in arguments.rows:
                seeds = max(arguments.seeds, 1) if (row, SETS[name][2]) == ("fast", 5) else 1
                runs = [pool.submit(measure, name, row, seed, arguments) for seed in range(seeds)]
                lines.append([name, row, *line([run.result() for run in runs])])
    print(markdown(["Data", "Features", "ACC", "Equivariance error", "Slopes", "Steps"], lines))


if __name__ == "__main__":
    with console():
        main()
