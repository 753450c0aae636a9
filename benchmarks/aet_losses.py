"""Tests the AETv2 paper's claim: three losses, with one hypothesis and with four, at equal steps.

Each row trains `--preset paper-small`. Its learning rate is chosen by kNN accuracy on held-out
training images, and only then is the test split scored. The same command resumes.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.tables import cells, markdown, mean_and_deviation
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.settings import Config, DataSettings
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.recipes import preset_config

ROWS: dict[str, dict[str, Any]] = {
    "Untrained": {"loss": "geodesic", "decoder": "turns", "steps": 0},
    "Matrix MSE, one hypothesis (AETv1)": {"loss": "matrix", "decoder": "matrix"},
    "Corner distance, one": {"loss": "corners", "decoder": "corners"},
    "Geodesic, one (AETv2 as published)": {"loss": "geodesic", "decoder": "corners"},
    "Matrix MSE, four": {"loss": "matrix", "decoder": "turns"},
    "Corner distance, four": {"loss": "corners", "decoder": "turns"},
    "Geodesic, four": {"loss": "geodesic", "decoder": "turns"},
}
COLUMNS = {
    "knn": "kNN, %",
    "fill": "Median corner error on grey, px",
    "no_fill": "With no fill, px",
    "rotation": "Right rotation on grey, %",
}
RATE_FACTOR = 3  # between the learning rates that are tried
MAX_RATE_STEPS = 5  # the search ends this many factors from the preset's rate
HELD_OUT = 5_000
REFERENCE_IMAGES = 10_000
PAIRS = 1_000


def configure(row: str, rate: float, seed: int, arguments: argparse.Namespace) -> Config:
    settings = {"steps": arguments.steps, **ROWS[row]}
    folder = arguments.out / "-".join(map(str, [*settings.values(), f"{rate:.2g}", seed]))
    return preset_config("aetv2", "paper-small").replace(
        **settings,
        data=arguments.data,
        batch_size=arguments.batch_size,
        learning_rate=rate,
        seed=seed,
        holdout=HELD_OUT,
        run_dir=str(folder),
        export_dir=str(folder / "export"),
    )


def validate(config: Config) -> dict[str, float]:
    """Trains a run, and returns its kNN accuracy on the held-out images."""
    prepare_tensorflow()
    from tf_equivariant.training.loop import fit
    from tf_equivariant.training.monitor import Snapshot
    from tf_equivariant.training.run import open_run

    with open_run(config) as run:
        fit(run)
        snapshot = Snapshot(run)
        snapshot.take()
        references = run.plan.training.sample(REFERENCE_IMAGES)
        return {"knn": snapshot.knn(references, run.plan.held_out)}


def test(config: Config) -> dict[str, float]:
    """Trains a run unless it is finished, and returns its `COLUMNS` on the test split."""
    prepare_tensorflow()
    from tf_equivariant import embed, evaluate, load
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.evaluation.equivariance import measure_decoding
    from tf_equivariant.training.loop import fit
    from tf_equivariant.training.run import open_run
    from tf_equivariant.training.trainer import export_run

    folder = Path(str(config.run.run_dir))
    with open_run(config) as run:
        fit(run)
    model = load(export_run(folder))
    embed(model, config.data.data, folder / "features.npz")
    knn = evaluate("knn", folder / "features.npz")["accuracy"]
    (folder / "features.npz").unlink()
    images = load_dataset(DataSettings(config.data.data, "test"), model.manifest.image)
    pairs = measure_decoding(model, images.sample(PAIRS), folder)["pairs"]
    errors = {kind: pairs[kind]["median_corner_error_px"] for kind in ("fill", "no_fill")}
    return {"knn": 100 * knn, "rotation": 100 * pairs["fill"]["turn_accuracy"], **errors}


def best_rate(score: Callable[[float], float], start: float) -> float:
    """Climbs a geometric grid from `start`, until the best rate has a worse one on each side."""
    scores: dict[int, float] = {}
    best = 0
    while untried := [
        k for k in (best, best - 1, best + 1) if k not in scores and abs(k) <= MAX_RATE_STEPS
    ]:
        scores |= {k: score(start * RATE_FACTOR**k) for k in untried}
        best = max(scores, key=scores.__getitem__)
    return start * RATE_FACTOR**best


def main() -> None:
    parser = Parser("python -m benchmarks.aet_losses", description=__doc__)
    parser.add_argument("--data", required=True, help="with labels, and train and test splits")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; they share the cores")
    parser.add_argument("--out", type=Path, default=Path("runs/aet-losses"))
    arguments = parser.parse_args()

    terms = {"steps": arguments.steps, "batch_size": arguments.batch_size}
    with cells(arguments.out, terms, [arguments.data], arguments.jobs) as pool:

        def scores(measure: Callable[[Config], Any], row: str, rate: float, seed: int) -> Any:
            config = configure(row, rate, seed, arguments)
            record = Path(str(config.run.run_dir), f"{measure.__name__}.json")
            if not record.exists():
                write_json(record, pool.submit(measure, config).result())
            return read_json(record)

        def line(row: str) -> list[str]:
            rate = preset_config("aetv2", "paper-small").training.learning_rate
            if is_trained := "steps" not in ROWS[row]:
                rate = best_rate(lambda each: scores(validate, row, each, 0)["knn"], rate)
            runs = [scores(test, row, rate, seed) for seed in range(arguments.seeds)]
            figures = (mean_and_deviation([run[name] for run in runs], 1) for name in COLUMNS)
            return [row, f"{rate:.2g}" * is_trained, *figures]

        with ThreadPoolExecutor(arguments.jobs) as threads:
            lines = list(threads.map(line, ROWS))
    print(markdown(["", "Learning rate", *COLUMNS.values()], lines))


if __name__ == "__main__":
    with console():
        main()
