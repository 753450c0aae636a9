"""Finds whether AETv2's published decoder, loss and optimiser converge, on a narrow NIN.

Each row trains `--preset paper-literal` with the changes that it names, and is scored on held-out
training images whenever its steps have doubled. The picture shows every row that `--out` holds.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.errors import Interrupted
from tf_equivariant.core.storage import read_json, staged, write_json
from tf_equivariant.recipes import preset_config

ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "published": ("As published", {}),
    "faster": ("Rate 1e-3", {"learning_rate": 1e-3}),
    "four": ("Four hypotheses", {"decoder": "turns"}),
    "four-faster": ("Four hypotheses, rate 1e-3", {"decoder": "turns", "learning_rate": 1e-3}),
}
COLUMNS = {
    "knn": "kNN, %",
    "corner_error": "Median corner error, px",
    "rotation": "Right rotation, %",
    "area": "Median area, % of the true",
}
NARROWING = 4  # every layer has a quarter of the NIN's channels, and a sixteenth of its arithmetic
FIRST_SCORED_STEP = 250
HELD_OUT = 5_000
REFERENCE_IMAGES = 10_000
PAIRS = 1_000


def register_narrow_nin() -> None:
    from tf_equivariant.backbones import NIN, register_backbone

    class NarrowNIN(NIN):
        def unit(self, name: str, width: int, *args: Any, **kwargs: Any) -> Any:
            return super().unit(name, width // NARROWING, *args, **kwargs)

    register_backbone("narrow-nin", NarrowNIN)


def score_decoding(model: Any, images: np.ndarray) -> dict[str, float]:
    """Returns the `COLUMNS` but kNN, for the training pairs that a model makes of `images`."""
    from tf_equivariant.core.draws import Draws
    from tf_equivariant.geometry import transform_points
    from tf_equivariant.geometry.matrices import UNIT_CORNERS

    source, target, true = model.task.pair(np.float32(images), Draws(len(images)))
    wanted, found = (
        transform_points(each, UNIT_CORNERS).numpy()
        for each in (true, model.task.predict(source, target))
    )

    def area(corners: np.ndarray) -> np.ndarray:
        (x1, y1), (x2, y2) = (corners[:, 2] - corners[:, 0]).T, (corners[:, 3] - corners[:, 1]).T
        return np.abs(x1 * y2 - x2 * y1) / 2

    # The answer has the right rotation if no other order of its corners is nearer to the truth.
    errors = [np.linalg.norm(np.roll(found, k, 1) - wanted, axis=-1).mean(1) for k in range(4)]
    return {
        "corner_error": float(np.median(errors[0])) * model.width / 2,
        "rotation": 100 * float(np.mean(np.argmin(errors, 0) == 0)),
        "area": 100 * float(np.median(area(found) / area(wanted))),
    }


def train_row(row: str, arguments: argparse.Namespace) -> None:
    """Trains or resumes a row, and keeps its scores by step in `curve.json`."""
    from tf_equivariant.training.loop import run_loop
    from tf_equivariant.training.monitor import Snapshot
    from tf_equivariant.training.run import open_run

    folder = arguments.out / row
    config = preset_config("aetv2", "paper-literal").replace(
        **ROWS[row][1],
        backbone="narrow-nin",
        data=arguments.data,
        batch_size=arguments.batch_size,
        minutes=arguments.minutes,
        holdout=HELD_OUT,
        run_dir=str(folder),
        export_dir=str(folder / "export"),
    )
    record = folder / "curve.json"
    curve = read_json(record) if record.exists() else {}
    with open_run(config) as run:
        snapshot, held_out = Snapshot(run), run.plan.held_out
        references = run.plan.training.sample(REFERENCE_IMAGES)

        def score() -> None:
            snapshot.take()
            scores = score_decoding(snapshot.model, held_out.sample(PAIRS).read(slice(None)))
            scores |= {"knn": 100 * snapshot.knn(references, held_out)}
            curve[str(run.position.step)] = scores | {"minutes": run.position.seconds / 60}
            run.save()
            write_json(record, curve)

        def after_step(_: dict[str, float]) -> None:
            doublings, rest = divmod(run.position.step, FIRST_SCORED_STEP)
            if not rest and doublings.bit_count() == 1:
                score()

        if not curve:
            score()
        stopped = run_loop(run, after_step)
        score()
        if stopped:
            raise Interrupted(stopped, run.position.step)


def draw(curves: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    figure = Figure((12, 3.3), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 4), COLUMNS.items(), strict=True):
        for name, curve in curves.items():
            steps = [int(step) for step in curve if step != "0"]
            axes.plot(steps, [curve[str(step)][column] for step in steps], ".-", label=name)
        untrained = next(iter(curves.values()))["0"][column]
        axes.axhline(untrained, color="grey", linestyle=":", label="Untrained")
        axes.set(title=title, xlabel="Steps", xscale="log")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    with staged(path) as partial:
        figure.savefig(partial, dpi=90)


def main() -> None:
    parser = Parser("python -m benchmarks.aet_convergence", description=__doc__)
    parser.add_argument("--data", required=True, help="with labels")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--minutes", type=float, default=60, help="for each row")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--out", type=Path, default=Path("runs/aet-convergence"))
    arguments = parser.parse_args()
    prepare_tensorflow()
    register_narrow_nin()
    for row in arguments.rows:
        train_row(row, arguments)

    records = {name: arguments.out / row / "curve.json" for row, (name, _) in ROWS.items()}
    curves = {name: read_json(path) for name, path in records.items() if path.exists()}
    draw(curves, arguments.out / "convergence.png")
    lines = [
        [name, f"{int(step):,}", *(f"{scores[key]:.1f}" for key in ("minutes", *COLUMNS))]
        for name, curve in curves.items()
        for step, scores in curve.items()
    ]
    print(markdown(["", "Steps", "Minutes", *COLUMNS.values()], lines))


if __name__ == "__main__":
    with console():
        main()
