"""How well an AET export decodes homographies, with and without the outline of a fill."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant import progress
from tf_equivariant.artifacts.model import Model
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.geometry import (
    corner_error,
    geodesic_loss,
    sample_homographies,
    to_pixels,
    to_unit,
    transform_points,
    warp,
)
from tf_equivariant.geometry.coordinates import UNIT_CORNERS
from tf_equivariant.geometry.sampling import turned_corners
from tf_equivariant.geometry.warping import GREY
from tf_equivariant.pictures import grid
from tf_equivariant.storage import write_json, write_picture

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
