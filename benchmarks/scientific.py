"""Scores features of deep, many-channel images, with no flag that says how to read them."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold

from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.evaluation.feature_scores import fit_knn
from tf_equivariant.features.files import read_features

_SIDE, _OFFSET, _BRIGHT, _DIM = 32, 100, 3_500, 70


def write_dim_stacks(folder: Path, count: int = 1_200) -> Path:
    """Writes 12-bit TIFFs of five pages, with shot noise. Only the dim fourth shows the class."""
    random = np.random.default_rng(0)
    for number in range(count):
        y, x = np.mgrid[:_SIDE, :_SIDE] - random.uniform(12, 20, (2, 1, 1))
        radius, angle = np.hypot(x, y) / random.uniform(7, 10), random.uniform(0, np.pi)
        shapes = {
            "disc": radius < 1,
            "ring": np.abs(radius - 1) < 0.2,
            "rod": (radius < 1.3) & (np.abs(x * np.cos(angle) + y * np.sin(angle)) < 2),
            "spots": gaussian_filter(random.normal(size=x.shape), 1.2) > 0.35,
        }
        name, shape = list(shapes.items())[number % len(shapes)]
        clutter = gaussian_filter(random.normal(size=(5, _SIDE, _SIDE)), (0, 2.5, 2.5)).clip(0)
        light = _BRIGHT * clutter / clutter.max((1, 2), keepdims=True).clip(1e-6)
        light[3] = _DIM * gaussian_filter(1.0 * shape, 0.7)
        pages = np.uint16(random.poisson(light + 10) + _OFFSET).clip(0, 4_095)
        (folder / name).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / name / f"{number}.tif", pages, photometric="minisblack")
    return folder


def balanced_knn(data: Path, steps: int, folder: Path, checkout: Path) -> float:
    """Trains and embeds; returns the classes' mean recall over five folds, in percent."""
    export, out = folder / "export", folder / "features.npz"
    places = "--run-dir", folder / "run", "--export-dir", export
    for words in (
        ("trainers.aetv2", "--data", data, "--steps", steps, *places),
        ("tf_equivariant", "embed", export, "--data", data, "--out", out),
    ):
        command = [sys.executable, "-m", *map(str, words)]
        subprocess.run(command, cwd=checkout, stdout=subprocess.DEVNULL, check=True)
    features = read_features(out)
    values, labels = features.values, np.asarray(features.catalog.labels)
    votes = np.empty_like(labels)
    for known, asked in StratifiedKFold(5, shuffle=True, random_state=0).split(values, labels):
        votes[asked] = fit_knn(values[known], labels[known]).predict(values[asked])
    return 100 * balanced_accuracy_score(labels, votes)


def main() -> None:
    parser = Parser("python -m benchmarks.scientific", description=__doc__)
    parser.add_argument("data", type=Path, nargs="*", help="labelled sets, beside the made-up one")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkout", type=Path, default=".", help="whose commands to run")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for data in write_dim_stacks(Path(scratch, "dim-channel")), *arguments.data:
            scores = [
                balanced_knn(data.resolve(), steps, folder, arguments.checkout)
                for steps in (arguments.steps, 0)
                for folder in [Path(scratch, "runs", f"{data.name}-{steps}")]
            ]
            rows.append([data.name, *(f"{score:.1f}" for score in scores)])
    print(markdown(["Balanced kNN, %", "Trained", "Untrained"], rows))


if __name__ == "__main__":
    with console():
        main()
