"""Clusters MNIST's test digits, each at one fixed angle and shift, with the pose-free method.

python -m benchmarks.turned_digits mnist.npz --minutes 15 --seeds 0 1 2
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import field_scores
from benchmarks.posefree import add_budget, copy_scores, trained, untrained_features
from benchmarks.tables import markdown
from tf_equivariant import cluster
from tf_equivariant.core.draws import Draws
from tf_equivariant.core.pictures import grid
from tf_equivariant.core.storage import (
    read_arrays,
    read_json,
    write_arrays,
    write_json,
    write_picture,
)
from tf_equivariant.evaluation.feature_scores import clustering_accuracy
from tf_equivariant.geometry import Isometry, warp

_SIDE, _SPREAD, _REACH = 50, 5.0, 14.0
_ASYMMETRIC = (2, 3, 4, 7)


def turned(digits: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns [N, 28, 28] as uint8 [N, 50, 50, 1], and the angles [N]."""
    angles = Isometry.sample(Draws(len(digits), seed)).angle
    shifts = np.random.default_rng(seed).normal(0, _SPREAD, (len(digits), 2)).clip(-_REACH, _REACH)
    moves = Isometry.of(angles, shift=shifts + (_SIDE - 1) / 2)
    matrices = moves.compose(Isometry.of(shift=[-13.5, -13.5])).matrix()
    return warp(digits[..., None], matrices, (_SIDE, _SIDE)).numpy(), angles.numpy()


def measure(digits: np.ndarray, labels: np.ndarray, out: Path, **settings: Any) -> dict[str, float]:
    """Trains in `out`, and draws each cluster's upright average above some of its members."""
    images, angles = turned(digits, 0)
    if not (data := out / "turned.npz").exists():
        write_arrays(data, {"images": images})
    model, features = trained(data, out, flip=False, **settings)
    groups = cluster(features, clusters=10)["cluster"]

    some = np.flatnonzero(np.isin(labels, _ASYMMETRIC))[:1_000]
    others, other_angles = turned(digits[some], 1)
    first, second = (model.run("pose", images=each)["angle"] for each in (images[some], others))
    gaps = Isometry.of(second - first).distance(Isometry.of(other_angles - angles[some]))
    members = [model.run("upright", images=images[groups == k][:100])["images"] for k in range(10)]
    rows = [[each.mean(0) for each in members], *([each[n] for each in members] for n in range(3))]
    write_picture(out / "averages.png", grid([np.stack(row)[:, 9:-9, 9:-9] for row in rows], 64))
    return {
        "ACC": 100 * clustering_accuracy(labels, groups),
        "Untrained": field_scores.clustering(untrained_features(out), labels),
        "Angle error (°)": float(np.degrees(np.median(gaps))),
        **copy_scores(model, data, features, 10),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="an .npz file with x_test and y_test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default="runs/turned-digits")
    budget = add_budget(parser, 15)
    arguments, rows = parser.parse_args(), {}
    mnist, (kind, amount) = read_arrays(arguments.mnist), budget(arguments)
    for seed in arguments.seeds:
        out = arguments.out / f"{amount}-{kind}-seed-{seed}"
        if not (scores := out / "scores.json").exists():
            found = measure(mnist["x_test"], mnist["y_test"], out, seed=seed, **{kind: amount})
            write_json(scores, found)
        rows[seed] = read_json(scores)
    lines = [[str(seed), *(f"{x:.1f}" for x in row.values())] for seed, row in rows.items()]
    print(markdown(["Seed", *rows[arguments.seeds[0]]], lines))


if __name__ == "__main__":
    main()
