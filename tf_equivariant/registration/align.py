"""The `align` verb: registers one image to another with a trained aligner.

The model finds a homography at any rotation and zoom. `estimation` then reduces it to a simpler
motion if one is asked for, and checks that it is the only match. `align_frames` does the same for
each image of a folder on its own, so they may differ in type. For a movie, use `register`.
"""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.paths import Guard, PathLike, as_path, check_picture_name
from tf_equivariant.data.format import IntensityRange
from tf_equivariant.data.frames import array_frame, frame_of
from tf_equivariant.data.images import load_image
from tf_equivariant.data.io import UnreadableImage
from tf_equivariant.data.io.stack import Stack
from tf_equivariant.data.io.tiff_metadata import Grid
from tf_equivariant.data.io.tiff_writing import TIFF_SUFFIXES, write_stack
from tf_equivariant.data.io.writing import write_picture
from tf_equivariant.exports.model import Model, loaded
from tf_equivariant.registration.estimation import Match, Reference
from tf_equivariant.registration.motions import MOTIONS, centre, rotation_and_zoom
from tf_equivariant.registration.movies import frame_names, movable, open_still
from tf_equivariant.registration.resampling import standardised, warp_image

logger = logging.getLogger(__name__)

# The percentage of pixels that is clipped at each end: hot pixels must not set the range.
_CLIPPED_PERCENT = 0.05


class _Image(NamedTuple):
    values: np.ndarray  # [H, W, C]
    stack: Stack  # its stored values and axes, for writing it as TIFF
    path: Path | None = None


def align(
    model: Model | PathLike,
    source: np.ndarray | PathLike,
    target: np.ndarray | PathLike,
    *,
    warped: PathLike | None = None,
    overlay: PathLike | None = None,
    intensity_range: IntensityRange = None,
    motion: str = "homography",
) -> dict[str, Any]:
    """Estimates the transformation between two images of any sizes and depths.

    Args:
        model: An export of `trainers.aligner`, or where it is.
        source: A file of one picture; or [H, W] or [H, W, C], of any type and in any units.
        target: The reference, in any of the same forms.
        warped: A picture to write if the match is confident: the source in the target's frame.
            TIFF keeps any depth, and PNG keeps 16-bit grey.
        overlay: A picture to write: the warped source in magenta, and the target in green.
        intensity_range: If given, high-bit-depth files become 8-bit first, as in `load_image`.
        motion: "translation", "rigid", "similarity", "affine" or "homography".

    Returns:
        "matrix" (3×3 lists, from the source's pixels to the target's), "confidence" in 0–1, and
        "confident". If that is false, the matrix is only the best guess, and most likely wrong.

    Example:
        >>> import numpy as np
        >>> scene = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint8)
        >>> scene = scene.repeat(4, 0).repeat(4, 1)
        >>> found = align("exported_models/aligner", scene[8:, 12:], scene, motion="translation")
        >>> np.round(found["matrix"])[:2, 2].tolist()
        [12.0, 8.0]
    """
    choose(MOTIONS, motion, "motion")
    guard, pictures = Guard(source, target), []
    for name, path in {"warped": warped, "overlay": overlay}.items():
        pictures.append(named := None if path is None else guard.named(as_path(path, name)))
        if named:
            check_picture_name(named)
    images = _read(source, intensity_range), _read(target, intensity_range)
    return _aligned(load_aligner(model), *images, motion, *pictures)


def align_frames(
    model: Model | PathLike,
    frames: Path,
    target: Path,
    warped: Path | None,
    overlay: Path | None,
    intensity_range: IntensityRange,
    motion: str,
) -> dict[str, Any]:
    """Aligns each image below `frames`. `warped` and `overlay` are folders.

    They get PNG files, but a warped frame that PNG cannot hold is a TIFF file.

    Returns:
        "frames", each with its "id" and what `align` gives; and "skipped", with the reasons.
    """
    choose(MOTIONS, motion, "motion")
    names = frame_names(frames)
    # Frames that differ only in their endings keep them.
    stems = [str(Path(name).with_suffix("")) for name in names]
    stems = stems if len({stem.casefold() for stem in stems}) == len(names) else list(names)
    guard = Guard(frames, target)
    for stem in stems:
        for folder, suffix in (warped, ".png"), (warped, ".tif"), (overlay, ".png"):
            if folder:
                guard.chosen(folder / f"{stem}{suffix}")
    reference, found, skipped = _read(target, intensity_range), [], {}
    model = load_aligner(model)
    for name, stem in zip(progress.bar("aligning", names), stems, strict=True):
        try:
            frame = _read(frames / name, intensity_range)
        except UnreadableImage as error:
            logger.warning("skipped %s: %s", name, error.reason)
            skipped[name] = error.reason
            continue
        first = warped and warped / f"{stem}{'.png' if _fits_png(frame.values) else '.tif'}"
        second = overlay and overlay / f"{stem}.png"
        found.append({"id": name, **_aligned(model, frame, reference, motion, first, second)})
    if not found:
        raise UserError(f"none of the images in {frames} can be read")
    return {"frames": found, "skipped": skipped}


def load_aligner(model: Model | PathLike) -> Model:
    """Loads a model, and refuses one that was not trained for alignment."""
    model = loaded(model)
    if model.manifest.description.decodes != "registration":
        raise UserError(
            f"this {model.manifest.method} model was not trained for alignment; "
            "train one with python -m trainers.aligner --data DATA"
        )
    return model


def model_match(model: Model, source: np.ndarray, target: np.ndarray) -> Match:
    """Returns the model's match of two images [H, W, C]."""
    found = model.decode_transformation([_as_picture(source)], [_as_picture(target)])
    return Match(found["matrix"][0].astype(np.float64), float(found["confidence"][0]))


def _as_picture(image: np.ndarray) -> np.ndarray:
    """Returns an 8-bit grey or RGB image as it is, and any other as contrast-stretched grey."""
    if image.dtype == np.uint8 and image.shape[2] in (1, 3):
        return image
    grey = standardised(image).mean(0)
    black, white = np.percentile(grey, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
    if white <= black:
        black, white = grey.min(), max(grey.max(), grey.min() + 1)
    intensities = (grey - black) * (255 / (white - black))
    return intensities.round().clip(0, 255).astype(np.uint8)[..., None]


def overlaid(source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns uint8 RGB: the source [H, W, C], moved, in magenta, and the target in green."""
    magenta, green = (_as_picture(each).mean(2, keepdims=True) for each in (source, target))
    magenta = warp_image(magenta, matrix, green.shape).clip(0, 255)
    return np.dstack([magenta, green, magenta]).round().astype(np.uint8)


def _read(image: np.ndarray | PathLike, limits: IntensityRange) -> _Image:
    if isinstance(image, np.ndarray):
        if image.ndim not in (2, 3) or image.shape[2:] > (min(max(*image.shape[:2], 4), 64),):
            raise UserError(
                f"an image must be [H, W] or [H, W, C], not {list(image.shape)}; "
                "for a stack, use `register`"
            )
        frame = array_frame(np.atleast_3d(image))
        return _Image(frame.values, frame.stack)
    with open_still(path := as_path(image, "an image")) as stack:
        frame, stack = frame_of(stack), movable(stack, path)
        if frame.is_picture and (limits or not frame.is_deep):
            frame = array_frame(np.atleast_3d(load_image(path, limits)))
            return _Image(frame.values, frame.stack, path)
        stored = stack.frame(0)
    return _Image(frame.values, dataclasses.replace(stack, frame=lambda _: stored), path)


def _aligned(
    model: Model,
    source: _Image,
    target: _Image,
    motion: str,
    warped: Path | None,
    overlay: Path | None,
) -> dict[str, Any]:
    first, second = source.values, target.values
    match = model_match(model, first, second)
    if motion != "homography":
        # A simpler motion needs less detail, so it may be found where the model found nothing.
        moving, fixed = _comparable(first, second)
        reference = Reference(fixed, motion)
        if match.confident:
            match = reference.refine(moving, match.matrix)
        else:
            match = reference.locate(moving)
    if match.confident:
        match = _verified(match, *_comparable(first, second))
    if warped and match.confident:
        _write_warped(warped, source, match.matrix, target)
    if overlay:
        write_picture(overlay, overlaid(first, second, match.matrix))
    found = {"matrix": match.matrix.tolist(), "confidence": match.confidence}
    return {**found, "confident": match.confident}


def _verified(match: Match, source: np.ndarray, target: np.ndarray) -> Match:
    """Lowers the confidence if either image would fit as well at another place in the other."""
    forward = Reference(target, "homography").verify(source, match, np.eye(3))
    inverse = match._replace(matrix=np.linalg.inv(match.matrix))
    backward = Reference(source, "homography").verify(target, inverse, np.eye(3))
    return match._replace(confidence=min(forward.confidence, backward.confidence))


def _comparable(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns two images [H, W, C] as they are if they have the same bands, or else in grey."""
    if source.shape[2] != target.shape[2] or source.dtype == np.uint8:
        return _as_picture(source).mean(2), _as_picture(target).mean(2)
    return source, target


def _write_warped(path: Path, source: _Image, matrix: np.ndarray, target: _Image) -> None:
    values, size, suffix = source.values, target.values.shape[:2], path.suffix.lower()
    if suffix in TIFF_SUFFIXES:
        stack, zoom = source.stack, rotation_and_zoom(matrix, centre(values.shape))[1]
        moved = warp_image(stack.frame(0), matrix, size, stack.no_data)
        grid = Grid((0, 0, size[1], size[0]), True, target.path, zoom)
        write_stack(path, stack, grid, lambda _, channels: moved[..., channels], source.path)
        return
    if not (suffix == ".png" and _fits_png(values)) and _as_picture(values) is not values:
        logger.warning("%s is a grey picture of 8 bits; name it .tif to keep the values", path)
        values = _as_picture(values)
    write_picture(path, warp_image(values, matrix, size))


def _fits_png(values: np.ndarray) -> bool:
    return (values.dtype.name, values.shape[2]) in (("uint8", 1), ("uint8", 3), ("uint16", 1))
