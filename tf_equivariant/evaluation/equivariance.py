"""Measures how an export's output follows a transformation of its input.

There is one function for each group that a method is trained on: `measure_equivariance` for AEAE's
affine code, `measure_decoding` for AET's homographies, and `measure_poses` for a pose-free model's
rotations. Each writes its pictures and `equivariance.json` in `out`, and returns that report.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import pairwise_distances_argmin

from tf_equivariant.core.draws import Draws
from tf_equivariant.core.pictures import grid
from tf_equivariant.core.storage import write_json
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.io.writing import write_figure, write_picture
from tf_equivariant.exports.model import Arrays, Model, in_batches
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
from tf_equivariant.geometry.homography import CODE_UNITS, IDENTITY, PARAMETER_NAMES, turned_corners
from tf_equivariant.geometry.matrices import UNIT_CORNERS
from tf_equivariant.geometry.warping import GREY

_CONFIDENT = 0.5  # the confidence at which an answer counts as accepted
# A pair without fill is cropped from the image's centre, to at least this fraction of a side.
_MIN_CROP = 0.4
# Poses are measured on a disc with this radius, as a fraction of the shorter side.
_DISC_RADIUS = 0.47
_MAX_SHIFT = 0.03  # in the same unit: the rest of 0.5, so that the disc stays in view

# These set what the pictures show.
_PAIRS_SHOWN = 10
_IMAGES_SWEPT = 4
_AFFINE_SWEEP = np.arange(-4, 5) / 10  # in units of the code
_ROTATION_SWEEP = np.arange(12) * 30.0  # in degrees
_AFFINE_LABELS = ("Rotation (°)", "Rightward (px)", "Downward (px)", "Scale", "Shear (°)")


def measure_equivariance(model: Model, dataset: Dataset, out: Path) -> dict[str, Any]:
    """Draws Figures 3 and 4 of the AEAE paper, as `curves.png` and `sweeps.png`.

    The code f should follow f(Tx) = f(x) + t(σ), where T has the parameters σ. For each parameter,
    "slope" is that of its unit's mean change against t(σ), ideally 1, and "error" is the mean of
    ‖f(Tx) − f(x) − t(σ)‖². The top-level "error" varies all five at once, and "error_if_invariant"
    is the score of an encoder that ignores the transformation.
    """
    trained = model.manifest.description.ranges
    ranges = [trained[name] for name in PARAMETER_NAMES]
    images = dataset.read(slice(None))

    def encode(changes: np.ndarray) -> np.ndarray:
        parameters = np.broadcast_to(changes + IDENTITY, (len(images), 5)).astype(np.float32)
        return model.run_prepared("encode_transformed", images, parameters=parameters)["features"]

    # The export's features will not do, since they may include a pretrained encoder's.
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
    return _write(out, report, curves=_affine_curves(curves), sweeps=_affine_sweeps(model, dataset))


def measure_decoding(model: Model, dataset: Dataset, out: Path) -> dict[str, Any]:
    """Scores the homographies that an AET export decodes from synthetic pairs; draws `pairs.png`.

    "fill" pairs each image with its warp on grey, whose outline gives the answer away. "no_fill"
    has the same homographies between two crops from inside the image, and "unrefined" is that
    without Lucas–Kanade refinement. "identity" is the baseline that always predicts no change.
    """
    ranges, size = model.manifest.description.ranges, dataset.format.shape[:2]
    true, zooms = _draw_homographies(len(dataset), ranges["scale"], ranges["corner_shift"])

    def pairs(kind: str, rows: slice) -> list[np.ndarray]:
        images = dataset.read(rows)
        if kind == "fill":
            views = [images, warp(images, to_pixels(true[rows], size), fill_value=GREY)]
        else:
            crops = zooms[rows], true[rows] @ zooms[rows]
            views = [warp(images, to_pixels(crop, size), fill="nearest") for crop in crops]
        return [np.round(view).astype(np.uint8) for view in views]

    def decode(kind: str, rows: slice) -> Arrays:
        source, target = pairs(kind, rows)
        return model.run("decode_transformation", source=source, target=target)

    scores, shown = {}, []
    for kind in "fill", "no_fill":
        found = in_batches("decoding pairs", dataset, functools.partial(decode, kind))
        scores[kind] = _scores(true, to_unit(found["matrix"], size), size, found.get("confidence"))
        source, target = pairs(kind, slice(min(_PAIRS_SHOWN, dataset.format.batch_size)))
        shown += [source, target, warp(source, found["matrix"][: len(source)], fill_value=GREY)]
    if "unrefined" in found:
        scores["unrefined"] = _scores(true, to_unit(found["unrefined"], size), size)
    identity = np.broadcast_to(np.eye(3, dtype=np.float32), true.shape)
    scores["identity"] = _scores(true, identity, size)
    return _write(out, {"images": len(dataset), "pairs": scores}, pairs=grid(shown, least_side=64))


def measure_poses(model: Model, dataset: Dataset, out: Path) -> dict[str, Any]:
    """Measures the equivariance of a pose-free export's pose, and the invariance of its features.

    Each image is masked to a disc, and compared with a copy that is rotated, shifted and, if the
    model is invariant to that, mirrored. "error" is the median error of the copy's angle, in
    degrees; a wrong mirror counts as 180. The pictures are `curves.png` and `sweeps.png`.
    """

    def respond(motions: Isometry) -> Arrays:
        """Returns the pose and the features of each image after its motion."""
        matrices = _about_centre(motions, dataset).matrix()

        def run(rows: slice) -> Arrays:
            images = _warped_discs(dataset, rows, matrices[rows])
            return model.run_prepared("pose", images) | {"features": model.encode_prepared(images)}

        return in_batches("finding poses", dataset, run)

    side, flip = min(dataset.format.shape[:2]), model.manifest.description.mirrored
    motions = Isometry.sample(Draws(len(dataset)), flip, _MAX_SHIFT * side)
    before, after = respond(Isometry.of(0 * motions.angle)), respond(motions)
    start, end = (Isometry.of(each["angle"], each["mirrored"]) for each in (before, after))
    expected = Isometry.of(motions.angle, motions.mirrored).compose(start)
    errors = np.degrees(end.distance(expected)).clip(max=180)
    centres = _about_centre(motions, dataset).apply(before["centre"][:, None])[:, 0]
    sure = np.minimum(before["confidence"], after["confidence"]) >= _CONFIDENT
    nearest = pairwise_distances_argmin(after["features"], before["features"], metric="cosine")
    # Changes are relative to the RMS distance between the features of two different images.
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
    curves = _rotation_curves(motions.angle.numpy(), found, changes, sure)
    return _write(out, report, curves=curves, sweeps=_rotation_sweeps(model, dataset))


def _write(out: Path, report: dict[str, Any], **pictures: Figure | np.ndarray) -> dict[str, Any]:
    for name, picture in pictures.items():
        if isinstance(picture, Figure):
            write_figure(out / f"{name}.png", picture, dpi=90)
        else:
            write_picture(out / f"{name}.png", picture)
    write_json(out / "equivariance.json", report)
    return report


def _draw_homographies(
    count: int, scale_range: float, corner_shift: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns unit-frame homographies [count, 3, 3], and the zooms at which they need no fill."""
    # Some are rejected, for needing too small a crop.
    drawn = sample_homographies(2 * count + 16, 0, scale_range, corner_shift).numpy()
    origins = np.linalg.inv(drawn) @ np.vstack([np.transpose(UNIT_CORNERS), np.ones(4)])
    zooms = np.abs(origins[:, :2] / origins[:, 2:]).max((1, 2)).clip(1)
    kept = np.flatnonzero((origins[:, 2] > 0).all(1) & (zooms <= 1 / _MIN_CROP))[:count]
    return drawn[kept], np.stack([np.diag([z, z, 1]) for z in zooms[kept]], dtype=np.float32)


def _scores(
    true: np.ndarray, predicted: Any, size: tuple[int, ...], confidences: np.ndarray | None = None
) -> dict[str, float]:
    """Compares unit-frame homographies [N, 3, 3] for images of a (height, width)."""
    errors = corner_error(to_pixels(true, size), to_pixels(predicted, size), size).numpy()
    scores = {
        "corner_error_px": float(errors.mean()),
        "median_corner_error_px": float(np.median(errors)),
        "within_3_px": float((errors <= 3).mean()),
        "geodesic_distance": float(np.sqrt(geodesic_loss(true, predicted, 0.0)).mean()),
        "turn_accuracy": float((_nearest_rotation(true) == _nearest_rotation(predicted)).mean()),
    }
    if confidences is not None:
        confident = confidences > _CONFIDENT
        scores["confident"] = float(confident.mean())
        scores["confident_and_wrong"] = float((confident & (errors > 3)).mean())
    return scores


def _nearest_rotation(matrices: Any) -> np.ndarray:
    """Returns the multiple of 90° [N] that is nearest to each unit-frame matrix."""
    corners = transform_points(matrices, UNIT_CORNERS).numpy()
    candidates = turned_corners(np.arange(4, dtype=np.int32)).numpy()
    return np.square(corners[:, None] - candidates).sum((2, 3)).argmin(1)


def _about_centre(motions: Isometry, dataset: Dataset) -> Isometry:
    centre = Isometry.of(shift=(np.array(dataset.format.shape[1::-1]) - 1) / 2)
    return centre.compose(motions).compose(centre.inverse())


def _warped_discs(dataset: Dataset, rows: Any, matrices: Any) -> np.ndarray:
    """Masks images to the disc that no rotation takes out of view, and warps them."""
    (height, width, _), fill = dataset.format.shape, dataset.format.fill()
    y, x = np.ogrid[:height, :width]
    radii = np.hypot(x - (width - 1) / 2, y - (height - 1) / 2)
    inside = radii <= _DISC_RADIUS * min(height, width)
    discs = np.where(inside[..., None], dataset.read(rows), fill).astype(dataset.format.dtype)
    return warp(discs, matrices, fill_value=fill).numpy()


def _affine_curves(curves: dict[str, Any]) -> Figure:
    figure = Figure((12, 4.6), layout="constrained")
    axes = figure.subplots(2, 5, sharex="col", sharey="row")
    for (top, bottom), label, curve in zip(axes.T, _AFFINE_LABELS, curves.values(), strict=True):
        top.plot(curve["values"], curve["wanted"], "--", color="grey", label="t(σ)")
        top.plot(curve["values"], curve["changes"], "o-", label="measured")
        top.set_title("not trained" if curve["slope"] is None else f"slope {curve['slope']:.2f}")
        bottom.plot(curve["values"], curve["errors"], "o-", color="C1")
        bottom.set(xlabel=label, title=f"mean error {curve['error']:.3f}")
    axes[0, 0].set_ylabel("Change of its unit")
    axes[0, 0].legend()
    axes[1, 0].set_ylabel("‖f(Tx) − f(x) − t(σ)‖²")
    return figure


def _affine_sweeps(model: Model, dataset: Dataset) -> Figure:
    """Draws some images as the model decodes them, while each unit of the code is varied."""
    images = dataset.sample(_IMAGES_SWEPT).read(slice(None))
    figure = Figure((12, 5.2), layout="constrained")
    titles = [*(label.split()[0] for label in _AFFINE_LABELS), "All five"]
    steps = [f"{step:+.1f}" if step else "0" for step in _AFFINE_SWEEP]
    panels = figure.subplots(1, 6, sharey=True)
    for axes, title, units in zip(panels, titles, [*np.eye(5), np.ones(5)], strict=True):
        rows = []
        for step in _AFFINE_SWEEP:
            parameters = np.tile(step * units * CODE_UNITS + IDENTITY, (len(images), 1))
            rows.append(model.run_prepared("transform", images, parameters=parameters)["images"])
        picture = grid([images, *rows])
        axes.imshow(picture)
        centres = (np.arange(len(rows) + 1) + 0.5) * len(picture) / (len(rows) + 1)
        axes.set(title=title, xticks=[], frame_on=False)
        axes.set_yticks(centres, ["Input", *steps])
    return figure


def _rotation_curves(
    angles: np.ndarray, found: np.ndarray, changes: np.ndarray, sure: np.ndarray
) -> Figure:
    figure = Figure((10, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for rows, label in (sure, f"confidence ≥ {_CONFIDENT}"), (~sure, "lower"):
        left.plot(angles[rows], found[rows], ".", markersize=3, label=label)
        right.plot(angles[rows], changes[rows], ".", markersize=3)
    ticks = range(-180, 181, 90)
    left.set(xlabel="Rotation (°)", ylabel="Rotation found (°)", xticks=ticks, yticks=ticks)
    right.set(xlabel="Rotation (°)", xticks=ticks, ylim=(0, max(1, changes.max())))
    right.set_ylabel("Change of features (1: another image)")
    figure.legend(loc="outside upper center", ncols=2, markerscale=3, frameon=False)
    return figure


def _rotation_sweeps(model: Model, dataset: Dataset) -> np.ndarray:
    """Draws each of some images at every angle, above the model's upright view of each."""
    sample, rows = dataset.sample(_IMAGES_SWEPT), []
    matrices = _about_centre(Isometry.of(_ROTATION_SWEEP), dataset).matrix()
    for row in range(len(sample)):
        rotated = _warped_discs(sample, np.full(len(_ROTATION_SWEEP), row), matrices)
        rows += [rotated, model.run_prepared("upright", rotated)["images"]]
    return grid(rows, least_side=64)
