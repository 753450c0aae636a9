"""Scores the pose-free method on users' kinds of images, with no flags, beside AETv2.

python -m benchmarks.posefree FIELD --minutes 5 --release CHECKOUT

FIELD holds the sets of `field_scores.SETS`. Cells that are in `--out` already are not run again.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import StandardScaler

from benchmarks.field_scores import load_set, score
from benchmarks.tables import markdown
from tf_equivariant import Model, embed, load, train
from tf_equivariant.clustering.partition import find_partition
from tf_equivariant.core.draws import Draws
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.data.loading import load_dataset, select
from tf_equivariant.features.files import read_features
from tf_equivariant.geometry import Isometry, warp
from tf_equivariant.geometry.isometry import upright_side
from tf_equivariant.training.building import build_model
from tf_equivariant.training.run_folder import RunFolder

ROWS = ("posefree", "untrained", "no-pose", "aetv2")
_COPIES = 400


def add_budget(
    parser: argparse.ArgumentParser, minutes: float
) -> Callable[[argparse.Namespace], tuple[str, float]]:
    """Declares the flags; returns a function from the arguments to a setting and its value."""
    parser.add_argument("--minutes", type=float, default=minutes)
    parser.add_argument("--steps", type=int, help="in place of --minutes")
    return lambda given: ("steps", given.steps) if given.steps else ("minutes", given.minutes)


def trained(data: Path, out: Path, **settings: Any) -> tuple[Model, np.ndarray]:
    """Returns a pose-free model of `data`, and its features."""
    train(data, "posefree", run_dir=out / "run", export_dir=out / "export", **settings)
    embed(model := load(out / "export"), data, out / "features.npz")
    return model, read_features(out / "features.npz").values


def untrained_features(out: Path) -> np.ndarray:
    """Returns those of the run in `out` before its first step, with its windows fitted."""
    record = RunFolder(out / "run").record()
    dataset = load_dataset(record.config.data, record.image)
    model = build_model(record.config, record.image)
    model.adapt(dataset.sample(256).read(slice(None)))
    encode = tf.function(model.call, autograph=False, reduce_retracing=True)
    return np.concatenate([encode(batch) for batch in dataset.batches()])


def copy_scores(model: Model, data: Path, features: np.ndarray, clusters: int) -> dict[str, float]:
    """Returns how often, in percent, a turned copy finds its original first, and keeps its cluster.

    Copies are made from the files, and are mirrored if the model ignores that. Their canvas is
    that of `upright`: larger, unless the image is about square.
    """
    rows, image = np.arange(min(_COPIES, len(features))), model.manifest.image
    frames = select(DataSettings(str(data)), image).source.specimens(rows, len(rows))
    angles, copies = Isometry.sample(Draws(len(rows), 7)).angle.numpy(), []
    for values, angle in zip((frame.values for frame in frames), angles, strict=True):
        side, middle = int(upright_side(values.shape[:2])), np.array(values.shape[1::-1]) - 1
        move = Isometry.of(angle, model.manifest.description.mirrored, [(side - 1) / 2] * 2)
        matrix = move.compose(Isometry.of(shift=-middle / 2)).matrix()
        corners = np.median(values[[0, 0, -1, -1], [0, -1, 0, -1]], 0)
        copies.append(warp(values[None], matrix, (side, side), fill_value=corners).numpy()[0])
    found, scaled = model.encode(copies), StandardScaler().fit(features).transform
    nearest = pairwise_distances_argmin(scaled(found), scaled(features), metric="cosine")
    place = find_partition(read_features(features), clusters, None, 0)[0].place
    return {
        "Finds its original": 100 * np.mean(nearest == rows),
        "Keeps its cluster": 100 * np.mean(place(found).cluster == place(features[rows]).cluster),
    }


def aetv2_features(data: Path, out: Path, checkout: Path, kind: str, amount: float) -> np.ndarray:
    data, out = data.resolve(), out.resolve()
    places = ["--run-dir", out / "run", "--export-dir", out / "export"]
    for words in (
        ["trainers.aetv2", f"--{kind}", amount, *places],
        ["tf_equivariant", "embed", out / "export", "--out", out / "features.npz"],
    ):
        command = [sys.executable, "-m", *map(str, words), "--data", str(data)]
        subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHONPATH": "."}, check=True)
    return read_features(out / "features.npz").values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("field", type=Path)
    parser.add_argument("--sets", nargs="+", default=["plankton", "blood", "wafers", "jurkat"])
    parser.add_argument("--rows", nargs="+", default=ROWS, choices=ROWS, help="in this order")
    parser.add_argument("--release", type=Path, default=".", help="the checkout that trains AETv2")
    parser.add_argument("--out", type=Path, default="runs/posefree")
    budget = add_budget(parser, 5)
    arguments, lines = parser.parse_args(), []
    kind, amount = budget(arguments)
    for name in arguments.sets:
        data, labels, unseen = load_set(arguments.field, name, arguments.out / "sets")
        folder = arguments.out / f"{amount}-{kind}" / name
        for row in arguments.rows:
            if not (path := folder / row / "scores.json").exists():
                copies = {}
                if row == "untrained":
                    features = untrained_features(folder / "posefree")
                elif row == "aetv2":
                    features = aetv2_features(data, folder / row, arguments.release, kind, amount)
                elif row == "no-pose":
                    features = trained(data, folder / row, pose_weight=0, **{kind: amount})[1]
                else:
                    model, features = trained(data, folder / row, **{kind: amount})
                    copies = copy_scores(model, data, features, labels.max() + 1)
                scores = [
                    str(score(features[rows], labels[rows])) for rows in (slice(None), unseen)
                ]
                write_json(
                    path, {"cells": [*scores, " / ".join(f"{x:.1f}" for x in copies.values())]}
                )
            lines.append([name, row, *read_json(path)["cells"]])
    print(markdown(["Set", "Model", "All", "Unseen third", "Original / cluster"], lines))


if __name__ == "__main__":
    main()
