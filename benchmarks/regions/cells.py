"""From BCCD's frames and boxes to counts: `explore`, 30 suggested labels, `classify` and `count`.

The boxes' classes stand in for the user, and score the result. Training never sees them.
"""

from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.field_scores import untrained_features
from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant import classify, count, suggest
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.features.files import Features, read_features

LABELS, WHITE, DRAWS = 30, "WBC", 5


def score(features: Features, labelled: list[str], table: Path) -> np.ndarray:
    """Returns the accuracy, the mean recall, and the share of frames with the right white count."""
    columns = features.catalog.columns()
    truth = dict(zip(columns["id"], columns["label"], strict=True))
    labels = {name: truth[name] for name in labelled}
    if len({*labels.values()}) == 1:
        labels[next(name for name, label in truth.items() if label not in labels.values())] = "none"
    right = classify(features, labels=labels)["label"] == columns["label"]
    recalls = [right[np.equal(columns["label"], name)].mean() for name in {*truth.values()}]
    classify(features, table, labels=labels)
    white = Counter(columns["file"][np.equal(columns["label"], WHITE)])
    counts = count(table)["counts"]
    frames = [found.get(WHITE, 0) == white[frame] for frame, found in counts.items()]
    return 100 * np.array([right.mean(), np.mean(recalls), np.mean(frames)])


def main() -> None:
    parser = Parser("python -m benchmarks.regions.cells", description=__doc__)
    parser.add_argument("set", type=Path, help="BCCD, with the folders frames and boxes")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/cells"))
    arguments = parser.parse_args()
    out, table = arguments.out, arguments.out / "predictions.csv"
    flags = "--objects", arguments.set / "boxes", "--minutes", arguments.minutes, "--out", out
    cost = run_module("tf_equivariant", "explore", arguments.set / "frames", *flags)
    prepare_tensorflow()
    trained = read_features(out / "features.npz")
    untrained = Features(untrained_features(out / "run"), trained.catalog)
    lines = []
    for name, features in {"`explore`": trained, "Its own encoder, untrained": untrained}.items():
        unlabelled = Features(features.values, features.catalog.with_labels([]))
        suggested = score(features, suggest(unlabelled, count=LABELS)["id"].tolist(), table)
        draws = (
            np.random.default_rng(seed).choice(trained.catalog.ids, LABELS, False)
            for seed in range(DRAWS)
        )
        at_random = np.mean([score(features, [*each], table) for each in draws], 0)
        for picks, found in {"suggested": suggested, "random": at_random}.items():
            lines.append([f"{name}, {picks}", *(f"{value:.1f}" for value in found)])
    print(f"{len(trained.catalog):,} cells; `explore` took {cost.seconds / 60:.1f} minutes.\n")
    print(
        markdown(
            ["", "Right class, %", "Mean recall, %", "Frames with the right white count, %"], lines
        )
    )


if __name__ == "__main__":
    with console():
        main()
