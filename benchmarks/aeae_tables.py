"""Reproduces Tables 3, 4 and 5 of the AEAE paper. Stop it at any time: the same command resumes."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tables import cells, markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.recipes import preset_config

# The flag that locates each set, its split, and the paper's epochs.
SETS = {
    "MNIST-full": ("mnist", "all", 100),
    "MNIST-test": ("mnist", "test", 500),
    "USPS": ("usps", "all", 500),
    "Fashion": ("fashion", "all", 100),
}
SVM_SETS = ("MNIST-full", "USPS", "Fashion")
METHODS = ("aeae", "ae", "dae")
UNTRAINED, PIXELS = "untrained", "pixels"


def measure(name: str, method: str, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns one cell's scores, by "protocol" or "protocol-10"."""
    folder = arguments.out / f"{name}-{method}-{seed}"
    if (folder / "scores.json").exists():
        return read_json(folder / "scores.json")
    prepare_tensorflow()
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.evaluation.feature_scores import evaluate
    from tf_equivariant.features.embedding import embed
    from tf_equivariant.features.files import Features, read_features
    from tf_equivariant.training.trainer import train

    source, split, epochs = SETS[name]
    data = {"data": getattr(arguments, source), "split": split, "data_dir": arguments.data_dir}
    scores: dict[str, Any] = {}
    if method == PIXELS:
        dataset = load_dataset(DataSettings(**data))
        pixels = dataset.read(slice(None)).reshape(len(dataset), -1) / np.float32(255)
        features = Features(pixels, dataset.catalog)
    else:
        config = preset_config("aeae" if method == UNTRAINED else method, "paper").replace(
            **data,
            epochs=0 if method == UNTRAINED else epochs * arguments.epoch_share,
            seed=seed,
            run_dir=str(folder / "run"),
            export_dir=str(folder / "export"),
        )
        scores["summary"] = train(config)
        scores["training_cpu_seconds"] = time.process_time()
        embed(folder / "export", out=folder / "features.npz", **data)
        features = read_features(folder / "features.npz")

    cuts = {"": None, "-10": 10} if method in METHODS else {"": None}
    if method not in ("ae", "dae"):
        scores["kmeans"] = evaluate("kmeans", features, repeats=1 if method == PIXELS else 5)
    for suffix, dimensions in cuts.items():
        scores[f"spectral{suffix}"] = evaluate("spectral", features, dimensions=dimensions)
        if name in SVM_SETS and method != PIXELS:
            scores[f"svm{suffix}"] = evaluate("svm", features, dimensions=dimensions, resplit=True)
    write_json(folder / "scores.json", scores | {"cpu_seconds": time.process_time()})
    return scores


def tables(results: dict[tuple[str, str], list[dict[str, Any]]]) -> str:
    """Returns Markdown. A deviation is over training seeds and clustering repeats together."""

    def cell(name: str, method: str, protocol: str) -> str:
        runs, parts = [scores[protocol] for scores in results[name, method]], []
        for key in ("accuracy", "nmi") if "nmi" in runs[0] else ("accuracy",):
            means = [run[key] for run in runs]
            variance = np.var(means) + np.mean([run[f"{key}_std"] ** 2 for run in runs])
            count = len(runs) * runs[0]["repeats"]
            spread = f"±{np.sqrt(variance * count / (count - 1)):.3f}" if count > 1 else ""
            parts.append(f"{np.mean(means):.3f}{spread}")
        return " / ".join(parts)

    def table(title: str, names: Any, rows: list[tuple[str, str, str]]) -> str:
        lines = [[label, *(cell(name, *row) for name in names)] for label, *row in rows]
        return markdown([title, *names], lines)

    def by_method(protocol: str) -> list[tuple[str, str, str]]:
        rows = [(m.upper() + cut, m, protocol + cut) for cut in ("", "-10") for m in METHODS]
        return [*rows, ("Untrained", UNTRAINED, protocol)]

    inputs = {"Pixels": PIXELS, "Untrained": UNTRAINED, "AEAE": "aeae"}
    third = [(f"{label}, {p}", m, p) for label, m in inputs.items() for p in ("kmeans", "spectral")]
    return "\n\n".join(
        [
            table("Table 3: ACC / NMI", SETS, third),
            table("Table 4: spectral ACC / NMI", SETS, by_method("spectral")),
            table("Table 5: SVM accuracy", SVM_SETS, by_method("svm")),
        ]
    )


def main() -> None:
    parser = Parser("python -m benchmarks.aeae_tables", description=__doc__)
    parser.add_argument("--mnist", default="mnist", help="anything that --data takes")
    parser.add_argument("--usps", default="usps")
    parser.add_argument("--fashion", default="fashion_mnist")
    parser.add_argument("--data-dir", help="where TFDS keeps its data sets")
    parser.add_argument("--seeds", type=int, default=1, help="training seeds for each cell")
    parser.add_argument("--epoch-share", type=float, default=1.0, help="of the paper's epochs")
    parser.add_argument("--jobs", type=int, default=1, help="cells at once; they share the cores")
    parser.add_argument("--out", type=Path, default=Path("runs/aeae-tables"))
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        raise UserError("--seeds must be at least 1")

    data = [arguments.mnist, arguments.usps, arguments.fashion, arguments.data_dir]
    with cells(arguments.out, {"epoch_share": arguments.epoch_share}, data, arguments.jobs) as pool:
        jobs = {
            (name, method): [
                pool.submit(measure, name, method, seed, arguments)
                for seed in range(1 if method == PIXELS else arguments.seeds)
            ]
            for method in (*METHODS, UNTRAINED, PIXELS)
            for name in SETS
        }
        print(tables({key: [job.result() for job in each] for key, each in jobs.items()}))


if __name__ == "__main__":
    with console():
        main()
