"""Figures 3 and 4 of the AEAE paper, from an export alone.

How well an AET export decodes homographies, with and without the outline of a fill.

How well a pose-free export's pose follows a turn, and how little its features do.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import pairwise_distances_argmin

from tf_equivariant.core import progress
from tf_equivariant.core.draws import Draws
from tf_equivariant.core.ownership import SOFTWARE
from tf_equivariant.core.pictures import grid
from tf_equivariant.core.storage import staged, write_json, write_picture
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.exports.model import Arrays, Model
from tf_equivariant.geometry import (
    Isometry,
    corner_error,
    geodesic_loss,
    sample_homographies,
    to_pixels,
    to_unit,
    transform_points,
    warp,
)
from tf_equivariant.geometry.affine import CODE_UNITS, IDENTITY, PARAMETER_NAMES
from tf_equivariant.geometry.homography import turned_corners
from tf_equivariant.geometry.matrices import UNIT_CORNERS
from tf_equivariant.geometry.warping import GREY

_AXES = ("Rotation (°)", "Rightward (px)", "Downward (px)", "Scale", "Shear (°)")
_SWEEP = np.arange(-4, 5) / 10
_SWEPT_IMAGES = 4


def measure_equivariance(model: Model, dataset: Dataset, out: Path) -> dict[str, Any]:
    """Writes `curves.png`, `sweeps.png` and `equivariance.json` in `out`; returns the last.

    For each parameter, "slope" is that of its unit's mean change against t(σ), ideally 1, and
    "error" is the mean of ‖f(Tx) − f(x) − t(σ)‖². The top-level "error" has all five active, and
    "error_if_invariant" is what an encoder that ignored the transformation would get.
    """
    trained = model.manifest.description.ranges
    ranges = [trained[name] for name in PARAMETER_NAMES]
    images = dataset.read(slice(None))

    def encode(changes: np.ndarray) -> np.ndarray:
        parameters = np.broadcast_to(changes + IDENTITY, (len(images), 5)).astype(np.float32)
        return model.run_prepared("encode_transformed", images, parameters=parameters)["features"]

    # Not the features, which may hold a pretrained encoder's too.
    codes = encode(np.zeros(5))

    def respond(changes: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns the mean change of the pose [5], and the error, for σ = identity + changes."""
        difference = encode(changes) - codes
        pose = difference[:, -5:].mean(0)
        difference[:, -5:] -= changes / CODE_UNITS
        return pose, float(np.square(difference).sum(1).mean())

    curves = {}
    for unit, name in enumerate(PARAMETER_NAMES):
        changes = np.linspace(-1, 1, 9) * ranges[unit]
        poses, errors = zip(*(respond(change * np.eye(5)[unit]) for change in changes), strict=True)
        wanted, found = changes / CODE_UNITS[unit], np.array(poses)[:, unit]
        curves[name] = {
            "slope": float(np.polyfit(wanted, found, 1)[0]) if ranges[unit] else None,
            "error": float(np.mean(errors)),
            "values": (changes + IDENTITY[unit]).tolist(),
            "wanted": wanted.tolist(),
            "changes": found.tolist(),
            "errors": list(errors),
        }
    mixed = np.random.default_rng(0).uniform(-1, 1, (len(images), 5)) * ranges
    report = {
        "images": len(images),
        "error": respond(mixed)[1],
        "error_if_invariant": float(np.square(mixed / CODE_UNITS).sum(1).mean()),
        "parameters": curves,
    }
    swept = dataset.sample(_SWEPT_IMAGES).read(slice(None))
    for name, figure in {"curves": _curves(curves), "sweeps": _sweeps(model, swept)}.items():
        with staged(out / f"{name}.png") as partial:
            figure.savefig(partial, dpi=90, metadata={"Software": SOFTWARE})
    write_json(out / "equivariance.json", report)
    return report


def _curves(curves: dict[str, Any]) -> Figure:
    figure = Figure((12, 4.6), layout="constrained")
    axes = figure.subplots(2, 5, sharex="col", sharey="row")
    for (top, bottom), label, curve in zip(axes.T, _AXES, curves.values(), strict=True):
        top.plot(curve["values"], curve["wanted"], "--", color="grey", label="t(σ)")
        top.plot(curve["values"], curve["changes"], "o-", label="measured")
        top.set_title("not trained" if curve["slope"] is None else f"slope {curve['slope']:.2f}")
        bottom.plot(curve["values"], curve["errors"], "o-", color="C1")
        bottom.set(xlabel=label, title=f"mean error {curve['error']:.3f}")
    axes[0, 0].set_ylabel("Change of its unit")
    axes[0, 0].legend()
    axes[1, 0].set_ylabel("‖f(Tx) − f(x) − t(σ)‖²")
    return figure


def _sweeps(model: Model, images: np.ndarray) -> Figure:
    figure = Figure((12, 5.2), layout="constrained")
    titles = [*(label.split()[0] for label in _AXES), "All five"]
    panels = figure.subplots(1, 6, sharey=True)
    for axes, title, units in zip(panels, titles, [*np.eye(5), np.ones(5)], strict=True):
        moves = [np.tile(step * units * CODE_UNITS + IDENTITY, (len(images), 1)) for step in _SWEEP]
        rows = [model.run_prepared("transform", images, parameters=m)["images"] for m in moves]
        picture = grid([images, *rows])
        axes.imshow(picture)
        centres = (np.arange(len(rows) + 1) + 0.5) * len(picture) / (len(rows) + 1)
        axes.set(title=title, xticks=[], frame_on=False)
        axes.set_yticks(centres, ["Input", *(f"{step:+.1f}" if step else "0" for step in _SWEEP)])
    return figure


# A pair with no fill is cut from the middle of the image, and no smaller than this share of a side.
_LEAST_WINDOW = 0.4
_PICTURED = 10


def measure_decoding(model: Model, dataset: Dataset, out: Path) -> dict[str, Any]:
    """Writes `pairs.png` and `equivariance.json` in `out`; returns the last.

    "fill" scores each image against its warp on grey, "no_fill" the same homographies between
    two views from inside the image, and "identity" a decoder that always says "no change". If the
    export refines its answers, "unrefined" is "no_fill" without that.
    """
    ranges, size = model.manifest.description.ranges, dataset.format.shape[:2]
    true, windows = _draw(len(dataset), ranges["scale"], ranges["corner_shift"])
    predicted, confidences = defaultdict(list), defaultdict[str, list[float]](list)
    rows: list[np.ndarray] = []
    step = dataset.format.batch_size
    starts = progress.bar("decoding pairs", range(0, len(dataset), step))
    for start, images in zip(starts, dataset.batches(), strict=True):
        moves, zooms = true[start : start + step], windows[start : start + step]
        pairs = {
            "fill": [images, warp(images, to_pixels(moves, size), fill_value=GREY)],
            "no_fill": [
                warp(images, to_pixels(m, size), fill="nearest") for m in (zooms, moves @ zooms)
            ],
        }
        for name, (source, target) in pairs.items():
            pair = {"source": _levels(source), "target": _levels(target)}
            answers = model.run("decode_transformation", **pair)
            predicted[name].append(to_unit(matrices := answers["matrix"], size).numpy())
            if "confidence" in answers:
                confidences[name].extend(answers["confidence"])
            if "unrefined" in answers and name == "no_fill":
                predicted["unrefined"].append(to_unit(answers["unrefined"], size).numpy())
            if not start:
                rows += [source, target, warp(source, matrices, fill_value=GREY)]

    found = {name: np.concatenate(parts) for name, parts in predicted.items()}
    found["identity"] = np.broadcast_to(np.eye(3, dtype=np.float32), true.shape)
    report = {
        "images": len(dataset),
        "pairs": {k: _scores(true, v, size, confidences[k]) for k, v in found.items()},
    }
    write_picture(out / "pairs.png", grid([row[:_PICTURED] for row in rows], least_side=64))
    write_json(out / "equivariance.json", report)
    return report


def _levels(images: Any) -> np.ndarray:
    return np.round(images).astype(np.uint8)


def _draw(count: int, scale_range: float, corner_shift: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns homographies [count, 3, 3], and zooms within which they need no fill."""
    drawn = sample_homographies(2 * count + 16, 0, scale_range, corner_shift).numpy()
    origins = np.linalg.inv(drawn) @ np.vstack([np.transpose(UNIT_CORNERS), np.ones(4)])
    reach = np.abs(origins[:, :2] / origins[:, 2:]).max((1, 2)).clip(1)
    kept = np.flatnonzero((origins[:, 2] > 0).all(1) & (reach <= 1 / _LEAST_WINDOW))[:count]
    return drawn[kept], np.stack([np.diag([r, r, 1]) for r in reach[kept]], dtype=np.float32)


def _scores(
    true: np.ndarray, predicted: np.ndarray, size: tuple[int, ...], confidences: list[float]
) -> dict[str, float]:
    errors = corner_error(to_pixels(true, size), to_pixels(predicted, size), size).numpy()
    scores = {
        "corner_error_px": float(errors.mean()),
        "median_corner_error_px": float(np.median(errors)),
        "within_3_px": float((errors <= 3).mean()),
        "geodesic_distance": float(np.sqrt(geodesic_loss(true, predicted, 0.0)).mean()),
        "turn_accuracy": float((_nearest_turn(true) == _nearest_turn(predicted)).mean()),
    }
    if confidences:
        sure = np.array(confidences) > 0.5
        scores["confident"] = float(sure.mean())
        scores["confident_and_wrong"] = float((sure & (errors > 3)).mean())
    return scores


def _nearest_turn(matrices: np.ndarray) -> np.ndarray:
    corners = transform_points(matrices, UNIT_CORNERS).numpy()
    return (
        np.square(corners[:, None] - turned_corners(np.arange(4, dtype=np.int32)).numpy())
        .sum((2, 3))
        .argmin(1)
    )


# As shares of the shorter side: the disc that is kept, and the shifts that leave it in view.
_RADIUS, _SHIFT = 0.47, 0.03
_SURE = 0.5
_POSES_SWEEP = np.arange(12) * 30.0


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
        figure = _poses_curves(moves.angle.numpy(), found, changes, sure)
        figure.savefig(partial, dpi=90, metadata={"Software": SOFTWARE})
    write_picture(out / "sweeps.png", _poses_sweeps(model, dataset))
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


def _poses_curves(
    turns: np.ndarray, found: np.ndarray, changes: np.ndarray, sure: np.ndarray
) -> Figure:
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


def _poses_sweeps(model: Model, dataset: Dataset) -> np.ndarray:
    """Draws a row of turns of some images, each above the same made upright."""
    some, rows = dataset.sample(_SWEPT_IMAGES), []
    matrices = _about_middle(Isometry.of(_POSES_SWEEP), dataset).matrix()
    for row in range(len(some)):
        turned = _moved(some, np.full(len(_POSES_SWEEP), row), matrices)
        rows += [turned, model.run_prepared("upright", turned)["images"]]
    return grid(rows, least_side=64)
