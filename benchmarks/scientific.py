"""Scores AETv2 on high-bit-depth, multichannel images, with no flag that says how to read them."""

import tempfile
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold

import tf_equivariant as tfe
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.evaluation.feature_scores import fit_knn
from tf_equivariant.features.files import read_features

_SIDE = 32  # in pixels
_OFFSET = 100  # the camera's black level, in counts
_BRIGHT = 3_500  # photons at the peak of a channel of clutter, which nearly fills 12 bits
_DIM = 70  # photons at the peak of the informative channel, which 8 bits would all but erase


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


def balanced_knn(data: Path, steps: int, folder: Path) -> float:
    """Trains and embeds; returns kNN's mean recall over the classes in five folds, in percent."""
    tfe.train(data, "aetv2", steps=steps, run_dir=folder / "run", export_dir=folder / "export")
    tfe.embed(folder / "export", data, folder / "features.npz")
    features = read_features(folder / "features.npz")
    values, labels = features.values, np.asarray(features.catalog.labels)
    votes = np.empty_like(labels)
    for training, test in StratifiedKFold(5, shuffle=True, random_state=0).split(values, labels):
        votes[test] = fit_knn(values[training], labels[training]).predict(values[test])
    return 100 * balanced_accuracy_score(labels, votes)


def main() -> None:
    parser = Parser("python -m benchmarks.scientific", description=__doc__)
    parser.add_argument("data", type=Path, nargs="*", help="labelled sets, beside a synthetic one")
    parser.add_argument("--steps", type=int, default=300)
    arguments, rows = parser.parse_args(), []
    prepare_tensorflow()
    with tempfile.TemporaryDirectory() as scratch:
        for data in write_dim_stacks(Path(scratch, "dim-channel")), *arguments.data:
            scores = [
                balanced_knn(data, steps, Path(scratch, "runs", f"{data.name}-{steps}"))
                for steps in (arguments.steps, 0)
            ]
            rows.append([data.name, *(f"{score:.1f}" for score in scores)])
    print(markdown(["Balanced kNN, %", "Trained", "Untrained"], rows))


if __name__ == "__main__":
    with console():
        main()
