"""How well a pose-free export's pose follows a turn, and how little its features do."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import pairwise_distances_argmin

from tf_equivariant.artifacts.model import Arrays, Model
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.draws import Draws
from tf_equivariant.geometry import Isometry, warp
from tf_equivariant.paths import SOFTWARE
from tf_equivariant.pictures import grid
from tf_equivariant.storage import staged, write_json, write_picture

# As shares of the shorter side: the disc that is kept, and the shifts that leave it in view.
_RADIUS, _SHIFT = 0.47, 0.03
_SURE = 0.5
_SWEEP = np.arange(12) * 30.0
_SWEPT_IMAGES = 4


def measure_poses(model: Model, dataset: Dataset, out: Path) -> dict[str, Any]:
    """Writes `curves.png`, `sweeps.png` and `equivariance.json` in `out`; returns the last.

    Each image gets a copy at a random turn, shift and, if the model ignores it, mirror. Both are
    cut to the disc that no turn takes out of view. "error" is the median gap, in degrees, between
    the copy's angle and the one that it should have; a wrong mirror counts as 180.
    """
    side, flip = min(dataset.format.shape[:2]), model.manifest.description.mirrored
    moves = Isometry.sample(Draws(len(dataset)), flip, _SHIFT * side)
    before, after = (
        _answers(model, dataset, each) for each in (Isometry.of(0 * moves.angle), moves)
    )
    start, end = (Isometry.of(each["angle"], each["mirrored"]) for each in (before, after))
    wanted = Isometry.of(moves.angle, moves.mirrored).compose(start)
    errors = np.degrees(end.distance(wanted)).clip(max=180)
    centres = _about_middle(moves, dataset).apply(before["centre"][:, None])[:, 0]
    sure = np.minimum(before["confidence"], after["confidence"]) >= _SURE
    nearest = pairwise_distances_argmin(after["features"], before["features"], metric="cosine")
    # Against the distance between two different images.
    spread = max(np.sqrt(2 * before["features"].var(0).sum()), 1e-12)
    changes = np.linalg.norm(after["features"] - before["features"], axis=1) / spread
    report = {
        "images": len(dataset),
        "error": float(np.median(errors)),
        "sure": float(sure.mean()),
        "error_if_sure": float(np.median(errors[sure])) if sure.any() else None,
        "centre_error_px": float(np.median(np.linalg.norm(after["centre"] - centres, axis=1))),
        "feature_change": float(np.median(changes)),
        "finds_original": float((before["features"][nearest] == before["features"]).all(1).mean()),
    }
    found = end.compose(start.inverse()).angle.numpy()
    with staged(out / "curves.png") as partial:
        figure = _curves(moves.angle.numpy(), found, changes, sure)
        figure.savefig(partial, dpi=90, metadata={"Software": SOFTWARE})
    write_picture(out / "sweeps.png", _sweeps(model, dataset))
    write_json(out / "equivariance.json", report)
    return report


def _about_middle(moves: Isometry, dataset: Dataset) -> Isometry:
    middle = Isometry.of(shift=(np.array(dataset.format.shape[1::-1]) - 1) / 2)
    return middle.compose(moves).compose(middle.inverse())


def _moved(dataset: Dataset, rows: Any, matrices: Any) -> np.ndarray:
    (height, width, _), fill = dataset.format.shape, dataset.format.fill()
    y, x = np.ogrid[:height, :width]
    inside = np.hypot(x - (width - 1) / 2, y - (height - 1) / 2) <= _RADIUS * min(height, width)
    discs = np.where(inside[..., None], dataset.read(rows), fill).astype(dataset.format.dtype)
    return warp(discs, matrices, fill_value=fill).numpy()


def _answers(model: Model, dataset: Dataset, moves: Isometry) -> Arrays:
    """Returns the pose and the features of each image, after its move."""
    matrices, step, parts = _about_middle(moves, dataset).matrix(), dataset.format.batch_size, []
    for rows in (slice(start, start + step) for start in range(0, len(dataset), step)):
        images = _moved(dataset, rows, matrices[rows])
        parts.append(
            model.run_prepared("pose", images) | {"features": model.encode_prepared(images)}
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _curves(turns: np.ndarray, found: np.ndarray, changes: np.ndarray, sure: np.ndarray) -> Figure:
    figure = Figure((10, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for rows, label in (sure, f"confidence ≥ {_SURE}"), (~sure, "less"):
        left.plot(turns[rows], found[rows], ".", markersize=3, label=label)
        right.plot(turns[rows], changes[rows], ".", markersize=3)
    ticks = range(-180, 181, 90)
    left.set(xlabel="Turn (°)", ylabel="Turn found (°)", xticks=ticks, yticks=ticks)
    right.set(xlabel="Turn (°)", xticks=ticks, ylim=(0, max(1, changes.max())))
    right.set_ylabel("Change of features (1: another image)")
    figure.legend(loc="outside upper center", ncols=2, markerscale=3, frameon=False)
    return figure


def _sweeps(model: Model, dataset: Dataset) -> np.ndarray:
    """Draws a row of turns of some images, each above the same made upright."""
    some, rows = dataset.sample(_SWEPT_IMAGES), []
    matrices = _about_middle(Isometry.of(_SWEEP), dataset).matrix()
    for row in range(len(some)):
        turned = _moved(some, np.full(len(_SWEEP), row), matrices)
        rows += [turned, model.run_prepared("upright", turned)["images"]]
    return grid(rows, least_side=64)
