"""Clusters rotated MNIST with the pose-free method: each digit has one random angle and shift.

Each run's folder also gets a picture of the clusters' upright averages. The same command resumes.
"""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.field_scores import untrained_features
from benchmarks.posefree import add_budget, budget, invariance, trained
from benchmarks.tables import markdown
from tf_equivariant import Model, cluster
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.core.draws import Draws
from tf_equivariant.core.pictures import grid
from tf_equivariant.core.storage import read_arrays, read_json, write_arrays, write_json
from tf_equivariant.data.io.writing import write_picture
from tf_equivariant.evaluation.feature_scores import clustering_accuracy
from tf_equivariant.geometry import Isometry, warp

_SIDE = 50  # of the canvas, in pixels
_SHIFT_DEVIATION = 5.0  # in pixels
_LARGEST_SHIFT = 14.0  # in pixels; a digit that lies further out would leave the canvas
_CLASSES = 10
_CLUSTERING = "kmeans"
# The angle is scored on digits with no rotational symmetry, since only they have one right answer.
_ASYMMETRIC = (2, 3, 4, 7)


def rotated(digits: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns digits [N, 28, 28] as uint8 [N, 50, 50, 1], and their angles [N] in radians."""
    angles = Isometry.sample(Draws(len(digits), seed)).angle
    shifts = np.random.default_rng(seed).normal(0, _SHIFT_DEVIATION, (len(digits), 2))
    centres = shifts.clip(-_LARGEST_SHIFT, _LARGEST_SHIFT) + (_SIDE - 1) / 2
    poses = Isometry.of(angles, shift=centres).compose(Isometry.of(shift=[-13.5, -13.5]))
    return warp(digits[..., None], poses.matrix(), (_SIDE, _SIDE)).numpy(), angles.numpy()


def angle_error(model: Model, digits: np.ndarray, images: np.ndarray, angles: np.ndarray) -> float:
    """Returns the median error, in degrees, of the angle from `images` to a second pose of each."""
    others, other_angles = rotated(digits, 1)
    first, second = (model.run("pose", images=each)["angle"] for each in (images, others))
    errors = Isometry.of(second - first).distance(Isometry.of(other_angles - angles))
    return float(np.degrees(np.median(errors)))


def draw_averages(model: Model, images: np.ndarray, clusters: np.ndarray, path: Path) -> None:
    """Draws each cluster's upright average above three of its members."""
    members = [
        model.run("upright", images=images[clusters == number][:100])["images"]
        for number in range(_CLASSES)
    ]
    rows = [[each.mean(0) for each in members], *([each[n] for each in members] for n in range(3))]
    write_picture(path, grid([np.stack(row)[:, 9:-9, 9:-9] for row in rows], 64))


def measure(digits: np.ndarray, labels: np.ndarray, out: Path, **settings: Any) -> dict[str, float]:
    """Trains in `out`, and returns a row of the table."""
    images, angles = rotated(digits, 0)
    if not (data := out / "rotated.npz").exists():
        write_arrays(data, {"images": images})
    model, features = trained(data, "posefree", out, flip=False, **settings)
    clusters, untrained = (
        cluster(each, clusters=_CLASSES, method=_CLUSTERING)["cluster"]
        for each in (features, untrained_features(out / "run"))
    )
    draw_averages(model, images, clusters, out / "averages.png")
    rows = np.flatnonzero(np.isin(labels, _ASYMMETRIC))[:1_000]
    return {
        "ACC": 100 * clustering_accuracy(labels, clusters),
        "Untrained": 100 * clustering_accuracy(labels, untrained),
        "Angle error (°)": angle_error(model, digits[rows], images[rows], angles[rows]),
        **invariance(model, data, features, _CLASSES, _CLUSTERING),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.rotated_digits", description=__doc__)
    parser.add_argument("mnist", type=Path, help="an .npz file with x_test and y_test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, default="runs/rotated-digits")
    add_budget(parser, 2_000)
    arguments, rows = parser.parse_args(), {}
    mnist, (unit, amount) = read_arrays(arguments.mnist), budget(arguments)
    for seed in arguments.seeds:
        out = arguments.out / f"{amount}-{unit}-seed-{seed}"
        if not (scores := out / "scores.json").exists():
            found = measure(mnist["x_test"], mnist["y_test"], out, seed=seed, **{unit: amount})
            write_json(scores, found)
        rows[seed] = read_json(scores)
    lines = [[str(seed), *(f"{x:.1f}" for x in row.values())] for seed, row in rows.items()]
    print(markdown(["Seed", *rows[arguments.seeds[0]]], lines))


if __name__ == "__main__":
    with console():
        main()
