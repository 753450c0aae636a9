"""Compares AET's three losses on the small backbone, with one decoder and no contrastive term."""

import argparse
from pathlib import Path

from benchmarks.tables import cells, markdown, mean_and_deviation
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.recipes import preset_config

RECIPE = Path(__file__).with_name("two-crops.json")
ROWS = {
    "untrained": "Untrained",
    "matrix": "Matrix MSE",
    "corners": "Corner distance",
    "geodesic": "Geodesic",
}
COLUMNS = {
    "knn": ("kNN, %", 100),
    "median_corner_error_px": ("Median corner error, px", 1),
    "turn_accuracy": ("Turn accuracy, %", 100),
}


def measure(row: str, seed: int, arguments: argparse.Namespace) -> dict[str, float]:
    """Returns the test split's kNN accuracy, and its decoding of pairs with no fill."""
    folder = arguments.out / f"{row}-{seed}"
    if (folder / "scores.json").exists():
        return read_json(folder / "scores.json")
    prepare_tensorflow()
    from tf_equivariant import embed, evaluate, load
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.evaluation.equivariance import measure_decoding
    from tf_equivariant.training.trainer import train

    config = preset_config("aetv2").replace(
        **read_json(RECIPE),
        **({"steps": 0} if row == "untrained" else {"steps": arguments.steps, "loss": row}),
        data=arguments.data,
        decoder=arguments.decoder,
        contrastive_weight=0,
        batch_size=64,
        seed=seed,
        run_dir=str(folder / "run"),
        export_dir=str(folder / "export"),
    )
    train(config)
    model = load(folder / "export")
    embed(model, arguments.data, folder / "features.npz")
    test = load_dataset(DataSettings(arguments.data, "test"), model.manifest.image)
    scores = measure_decoding(model, test.sample(1_000), folder)["pairs"]["no_fill"]
    scores["knn"] = evaluate("knn", folder / "features.npz")["accuracy"]
    write_json(folder / "scores.json", scores)
    (folder / "features.npz").unlink()
    return scores


def main() -> None:
    parser = Parser("python -m benchmarks.aet_losses", description=__doc__)
    parser.add_argument("--data", required=True, help="with labels, and train and test splits")
    parser.add_argument("--decoder", default="turns", help="turns, corners or matrix")
    parser.add_argument("--steps", type=int, default=800, help="of 64 images")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; they share the cores")
    parser.add_argument("--out", type=Path, default=Path("runs/aet-losses"))
    arguments = parser.parse_args()

    terms = {"decoder": arguments.decoder, "steps": arguments.steps, **read_json(RECIPE)}
    with cells(arguments.out, terms, [arguments.data], arguments.jobs) as pool:
        seeds = range(max(arguments.seeds, 1))
        jobs = {row: [pool.submit(measure, row, s, arguments) for s in seeds] for row in ROWS}
        rows = []
        for row, runs in jobs.items():
            values = [[run.result()[k] * unit for run in runs] for k, (_, unit) in COLUMNS.items()]
            rows.append([ROWS[row], *(mean_and_deviation(v, 1) for v in values)])
    print(markdown(["", *(title for title, _ in COLUMNS.values())], rows))


if __name__ == "__main__":
    with console():
        main()
