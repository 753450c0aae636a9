"""Measures whether the default clustering and `suggest` find rare classes, beside random picks.

`cells` crops BCCD's blood cells so that 3% are white cells, and runs `explore` on them.
`features` takes the folder that `benchmarks.long_tail` wrote, and uses its `explore` row.
"""

import argparse
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from sklearn.metrics.cluster import contingency_matrix

from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant import classify, suggest
from tf_equivariant.clustering.partition import columns_by_heading, read_saved_table
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.core.storage import read_json
from tf_equivariant.features.files import read_features

_CROPS = 2_000
_WHITE_SHARE = 0.03
_WHITE = "WBC"
# A box with a side below this many pixels is a slip of the annotator's.
_LEAST_SIDE = 8
_PURE = 0.8


def crop_cells(root: Path, folder: Path, seed: int) -> np.ndarray:
    """Writes shuffled crops of the VOC boxes in `root` to `folder`; returns their classes [N]."""
    cells = []
    for file in sorted((root / "boxes").glob("*.xml")):
        for each in ElementTree.parse(file).iter("object"):
            box = [int(each.findtext(f"bndbox/{k}", "")) for k in ("xmin", "ymin", "xmax", "ymax")]
            if min(box[2] - box[0], box[3] - box[1]) >= _LEAST_SIDE:
                cells.append(
                    (each.findtext("name", ""), file.stem, (box[0], box[1], box[2], box[3]))
                )
    classes, random = np.array([cell[0] for cell in cells]), np.random.default_rng(seed)
    white = random.permutation(np.flatnonzero(classes == _WHITE))[: round(_WHITE_SHARE * _CROPS)]
    others = random.permutation(np.flatnonzero(classes != _WHITE))[: _CROPS - len(white)]
    rows = random.permutation(np.concatenate([white, others]))
    folder.mkdir(parents=True, exist_ok=True)
    for place, (_, frame, corners) in enumerate(cells[row] for row in rows):
        Image.open(root / "frames" / f"{frame}.jpg").crop(corners).save(folder / f"{place:04d}.png")
    return classes[rows]


def suggested(
    values: np.ndarray, labels: np.ndarray, count: int, rounds: int, seed: int
) -> np.ndarray:
    """Returns the rows that a user labels who follows `suggest` for some rounds."""
    given = np.full(len(labels), -1)
    for number in range(rounds):
        found = suggest(values, count=count // rounds, labels=given if number else None, seed=seed)
        rows = found["id"].astype(int)
        given[rows] = labels[rows]
    return np.flatnonzero(given >= 0)


def classified(values: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> list[float]:
    """Returns the classes labelled, and `classify`'s accuracy and mean recall on the other rows."""
    given, rest = np.full(len(labels), -1), np.setdiff1d(np.arange(len(labels)), rows)
    given[rows] = labels[rows]
    right, truth = (classify(values, labels=given)["label"] == labels)[rest], labels[rest]
    recalls = [right[truth == label].mean() for label in np.unique(truth)]
    return [len(np.unique(labels[rows])), 100 * right.mean(), 100 * float(np.mean(recalls))]


def cluster_counts(explored: Path, labels: np.ndarray) -> np.ndarray:
    """Returns the number of each class's images in each cluster, [classes, clusters]."""
    table = columns_by_heading(read_saved_table(explored / "clusters.csv"))
    return contingency_matrix(labels, table["cluster"])


def cells(arguments: argparse.Namespace) -> None:
    data, out = arguments.out / "crops", arguments.out / "explored"
    names, labels = np.unique(crop_cells(arguments.root, data, arguments.seed), return_inverse=True)
    run_module("tf_equivariant", "explore", data, "--minutes", arguments.minutes, "--out", out)
    white, counts = names.tolist().index(_WHITE), cluster_counts(out, labels)
    best, is_pure = counts[white].argmax(), counts[white] >= _PURE * counts.sum(0)
    values = read_features(out / "features.npz").values[:]
    rows = suggested(values, labels, 50, 5, arguments.seed)
    print(f"`explore` chose {read_json(out / 'explore.json')['method']}.")
    print(
        f"Of {counts.shape[1]} clusters, the one with most white cells holds {counts[white, best]} "
        f"of the {counts[white].sum()}, and is {counts[white, best] / counts[:, best].sum():.0%} "
        f"pure. Clusters that are {_PURE:.0%} pure hold {counts[white, is_pure].sum()}."
    )
    print(
        f"50 suggestions in five rounds hold {(labels[rows] == white).sum()} white cells, and 50 "
        f"random picks {50 * _WHITE_SHARE:.1f} on average."
    )


def features(arguments: argparse.Namespace) -> None:
    labels = np.load(arguments.folder / "labels.npy")
    counts = cluster_counts(arguments.folder / "explored", labels)
    print(
        f"{counts.shape[1]} clusters are {counts.max(0).sum() / len(labels):.1%} pure, and "
        f"{len(np.unique(counts.argmax(0)))} of the {len(counts)} classes lead one.\n"
    )
    values, lines = read_features(arguments.folder / "explored" / "features.npz").values[:], []
    for name, rounds in {"Random picks": 0, "`suggest` at once": 1, "In five rounds": 5}.items():
        found = []
        for seed in range(arguments.seeds):
            rows = np.random.default_rng(seed).permutation(len(labels))[: arguments.count]
            rows = suggested(values, labels, arguments.count, rounds, seed) if rounds else rows
            found.append(classified(values, labels, rows))
        lines.append(
            [name, *(" / ".join(f"{x:.1f}" for x in each) for each in np.transpose(found))]
        )
    print("A cell lists the seeds.\n")
    print(markdown(["", "Classes labelled", "Accuracy, %", "Mean recall, %"], lines))


def main() -> None:
    parser = Parser("python -m benchmarks.rare_kinds", description=__doc__)
    parts = parser.add_subparsers(required=True, parser_class=argparse.ArgumentParser)
    part = parts.add_parser("cells")
    part.add_argument("root", type=Path, help="holds BCCD's frames/*.jpg and boxes/*.xml")
    part.add_argument("--minutes", type=float, default=5, help="the training budget")
    part.add_argument("--seed", type=int, default=0)
    part.add_argument("--out", type=Path, default=Path("runs/rare-kinds"))
    part.set_defaults(run=cells)
    part = parts.add_parser("features")
    part.add_argument("folder", type=Path, help="the --out of benchmarks.long_tail")
    part.add_argument("--count", type=int, default=500, help="how many images to label")
    part.add_argument("--seeds", type=int, default=2)
    part.set_defaults(run=features)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    with console():
        main()
