"""Registering one image, or a folder of frames, to another."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tf_equivariant.artifacts.model import Model, loaded
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.images import load_image
from tf_equivariant.data.intensity import IntensityRange
from tf_equivariant.data.readers import UnreadableImage
from tf_equivariant.errors import UserError
from tf_equivariant.geometry.views import View, shrink_for
from tf_equivariant.geometry.warping import luma, to_uint8, warp
from tf_equivariant.paths import OUR_PICTURE, Guard, PathLike, as_path
from tf_equivariant.settings import DataSettings
from tf_equivariant.storage import check_picture_name, write_picture

logger = logging.getLogger(__name__)

CONFIDENT = 0.5


def align(
    model: Model | PathLike,
    source: np.ndarray | PathLike,
    target: np.ndarray | PathLike,
    *,
    warped: PathLike | None = None,
    overlay: PathLike | None = None,
    intensity_range: IntensityRange = None,
) -> dict[str, Any]:
    """Finds the homography between two images of any sizes.

    Args:
        model: An export of `trainers.aligner`, or where it is.
        source: A file, or uint8 [H, W] or [H, W, 1 or 3].
        target: Likewise.
        warped: A picture to write if the match is confident: the source in the target's frame.
        overlay: A picture to write: that in magenta, and the target in green.
        intensity_range: As for `load_image`; by default the model's.

    Returns:
        "matrix" (3×3 lists, from the source's pixels to the target's), "confidence" in 0–1, and
        "confident". Without that last, the matrix is only the best guess, and most likely wrong.
    """
    guard = Guard(source, target)
    for name, path in {"warped": warped, "overlay": overlay}.items():
        if path is not None:
            check_picture_name(guard.named(as_path(path, name)))
    model = _aligner(model)
    source, target = (_pixels(model, image, intensity_range) for image in (source, target))
    found = model.decode_transformation([source], [target])
    matrix, confidence = found["matrix"][0].astype(np.float64), float(found["confidence"][0])
    confident = confidence >= CONFIDENT
    if overlay or (warped and confident):
        source, target = (np.atleast_3d(x) * np.ones(3, np.uint8) for x in (source, target))
        view = View(matrix, np.array(target.shape[:2], np.int32))
        moved = warp(*shrink_for(source[None], view), view.size)[0]
        if warped and confident:
            write_picture(Path(warped), to_uint8(moved).numpy())
        if overlay:
            magenta, green = (to_uint8(luma(x)) for x in (moved, target.astype(np.float32)))
            write_picture(Path(overlay), np.dstack([magenta, green, magenta]))
    return {"matrix": matrix.tolist(), "confidence": confidence, "confident": confident}


def align_frames(
    model: Model | PathLike,
    frames: Path,
    target: Path,
    warped: Path | None,
    overlay: Path | None,
    intensity_range: IntensityRange,
) -> dict[str, Any]:
    """Aligns each image below `frames`. `warped` and `overlay` are folders, which get PNG files.

    Returns:
        "frames", each with its "id" and what `align` gives; and "skipped", with the reasons.
    """
    names = ImageFolder(DataSettings(str(frames), "all")).catalog.ids
    # Frames that differ only in their endings keep them.
    stems = [str(Path(name).with_suffix("")) for name in names]
    stems = stems if len({stem.casefold() for stem in stems}) == len(names) else list(names)
    pictures = [[x and x / f"{stem}.png" for x in (warped, overlay)] for stem in stems]
    guard = Guard(frames, target)
    for path in (path for pair in pictures for path in pair if path):
        guard.chosen(path, OUR_PICTURE)
    model = _aligner(model)
    reference, found, skipped = _pixels(model, target, intensity_range), [], {}
    for name, (first, second) in zip(tqdm(names, disable=None), pictures, strict=True):
        try:
            frame = _pixels(model, frames / name, intensity_range)
        except UnreadableImage as error:
            logger.warning("skipped %s: %s", name, error.reason)
            skipped[name] = error.reason
        else:
            found.append(
                {"id": name, **align(model, frame, reference, warped=first, overlay=second)}
            )
    if not found:
        raise UserError(f"none of the images in {frames} can be read")
    return {"frames": found, "skipped": skipped}


def _aligner(model: Model | PathLike) -> Model:
    model = loaded(model)
    if model.manifest.description.decodes != "registration":
        raise UserError(
            f"this {model.manifest.method} model was not trained for alignment; "
            "train one with python -m trainers.aligner --data DATA"
        )
    return model


def _pixels(model: Model, image: np.ndarray | PathLike, limits: IntensityRange) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return load_image(image, limits or model.manifest.image.intensity_range)
    return image
