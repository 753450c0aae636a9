"""Scores the pose-free method on scientific images, beside its ablations and AETv2.

Every model has its preset's settings. The same command resumes.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import StandardScaler

from benchmarks.field_scores import load_set, score, untrained_features
from benchmarks.tables import markdown
from tf_equivariant import Model, embed, load, train
from tf_equivariant.clustering.partition import find_partition
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.core.draws import Draws
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.data.loading import select
from tf_equivariant.features.files import read_features
from tf_equivariant.geometry import Isometry, warp
from tf_equivariant.geometry.isometry import upright_side

# The "untrained" row reads the run of the "posefree" row, so it must come after that.
ROWS = ("posefree", "untrained", "no-pose", "aetv2")
# The images that get a rotated copy. With this many, a share is known to about a point.
_COPIES = 400


def add_budget(parser: argparse.ArgumentParser, steps: int) -> None:
    parser.add_argument("--steps", type=int, default=steps, help="the training budget of each run")
    parser.add_argument("--minutes", type=float, help="a budget of time, in place of --steps")


def budget(arguments: argparse.Namespace) -> tuple[str, float]:
    """Returns the name of the trainer's setting that `add_budget`'s flags give, and its value."""
    return ("minutes", arguments.minutes) if arguments.minutes else ("steps", arguments.steps)


def trained(data: Path, method: str, out: Path, **settings: Any) -> tuple[Model, np.ndarray]:
    """Trains in `out`; returns the exported model, and the features [N, D] of `data`."""
    train(data, method, run_dir=out / "run", export_dir=out / "export", **settings)
    model = load(out / "export")
    embed(model, data, out / "features.npz")
    return model, read_features(out / "features.npz").values[:]


def rotated_copies(model: Model, data: Path, count: int) -> list[np.ndarray]:
    """Returns the first images [H, W, C] at random angles, and mirrored if the model ignores that.

    The canvas is that of `upright`: as wide as the diagonal, unless the image is about square.
    """
    source = select(DataSettings(str(data)), model.manifest.image).source
    angles, copies = Isometry.sample(Draws(count, 7)).angle.numpy(), []
    for frame, angle in zip(source.specimens(np.arange(count), count), angles, strict=True):
        image = frame.values
        side, centre = int(upright_side(image.shape[:2])), (np.array(image.shape[1::-1]) - 1) / 2
        pose = Isometry.of(angle, model.manifest.description.mirrored, [(side - 1) / 2] * 2)
        matrix = pose.compose(Isometry.of(shift=-centre)).matrix()
        background = np.median(image[[0, 0, -1, -1], [0, -1, 0, -1]], 0)
        copies.append(warp(image[None], matrix, (side, side), fill_value=background).numpy()[0])
    return copies


def invariance(
    model: Model, data: Path, features: np.ndarray, clusters: int, method: str | None = None
) -> dict[str, float]:
    """Returns how often, in percent, a rotated copy retrieves its original and keeps its cluster.

    Args:
        model: A pose-free model.
        data: Its images.
        features: Their features [N, D].
        clusters: The number of clusters.
        method: The clustering method, or None for the default.
    """
    rows = np.arange(min(_COPIES, len(features)))
    copies = model.encode(rotated_copies(model, data, len(rows)))
    scaled = StandardScaler().fit(features).transform
    nearest = pairwise_distances_argmin(scaled(copies), scaled(features), metric="cosine")
    place = find_partition(read_features(features), clusters, method, 0)[0].place
    return {
        "Recall@1": 100 * np.mean(nearest == rows),
        "Same cluster": 100 * np.mean(place(copies).cluster == place(features[rows]).cluster),
    }


def measure(name: str, row: str, arguments: argparse.Namespace) -> list[str]:
    """Returns the scores of all the images, of the held-out third, and of the rotated copies."""
    unit, amount = budget(arguments)
    folder = arguments.out / f"{amount}-{unit}" / name / row
    if (stored := folder / "scores.json").exists():
        return read_json(stored)["cells"]
    data, labels, held_out = load_set(arguments.root, name, arguments.out / "sets")
    copies: dict[str, float] = {}
    if row == "untrained":
        features = untrained_features(folder.parent / "posefree" / "run")
    elif row == "aetv2":
        _, features = trained(data, "aetv2", folder, **{unit: amount})
    elif row == "no-pose":
        _, features = trained(data, "posefree", folder, pose_weight=0, **{unit: amount})
    else:
        model, features = trained(data, "posefree", folder, **{unit: amount})
        copies = invariance(model, data, features, len(np.unique(labels)))
    cells = [str(score(features[rows], labels[rows])) for rows in (slice(None), held_out)]
    cells.append(" / ".join(f"{share:.1f}" for share in copies.values()))
    write_json(stored, {"cells": cells})
    return cells


def main() -> None:
    parser = Parser("python -m benchmarks.posefree", description=__doc__)
    parser.add_argument("root", type=Path, help="holds the sets, as CLASS/ folders or .npz files")
    parser.add_argument("--sets", nargs="+", default=["plankton", "blood", "wafers", "jurkat"])
    parser.add_argument("--rows", nargs="+", default=ROWS, choices=ROWS, help="in this order")
    parser.add_argument("--out", type=Path, default="runs/posefree")
    add_budget(parser, 600)
    arguments = parser.parse_args()
    lines = [
        [name, row, *measure(name, row, arguments)]
        for name in arguments.sets
        for row in arguments.rows
    ]
    headings = ["Set", "Model", "All images", "Held-out third", "Copies: recall@1 / same cluster"]
    print(markdown(headings, lines))


if __name__ == "__main__":
    with console():
        main()
