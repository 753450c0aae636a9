"""The `upright` verb: pose normalisation, which centres each object and rotates it upright.

A pose-free model estimates the pose on the prepared image. The pose is mapped back to the original
image, which is resampled once, at its own scale.
"""

import functools
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike, as_path
from tf_equivariant.core.pictures import border_pixels, median_intensity
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.data.in_memory import Data
from tf_equivariant.data.io.tiff_writing import save_channels
from tf_equivariant.data.io.writing import save_picture
from tf_equivariant.data.loading import data_settings, select
from tf_equivariant.data.regions.source import RegionFolder
from tf_equivariant.data.resizing import fitting_matrix
from tf_equivariant.exports.model import Model, loaded
from tf_equivariant.geometry import Isometry, warp
from tf_equivariant.geometry.isometry import before_fitting, upright_matrix, upright_side

_HEADINGS = ("angle", "mirrored", "confidence", "x", "y")
_CONFIDENT = 0.5  # below this confidence, a pose is counted as unsure


def upright(model: Model | PathLike, data: Data, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Writes each image centred and upright, at its own scale, and `poses.csv`.

    The table has `id`; `angle`, in degrees anticlockwise from upright; `mirrored` (0 or 1);
    `confidence`; `x` and `y`, the object's centre in the image's pixels; and `file`. Pictures of
    8 bits become PNG files. Other images become TIFF files that keep their channels and values.

    For regions, `file`, `x`, `y`, `width` and `height` are the frame and the box. The centre is
    `centre_x` and `centre_y`, in the frame's pixels, and the file that was written is `picture`.

    Args:
        model: A pose-free model.
        data: Anything that `--data` takes; or an array, a list of paths or a `tf.data.Dataset`.
        out: The folder to fill.
        settings: `split`, `data_dir`, `intensity_range`, `frames`, `strict`, `keep_masks` or
            `objects`, as for `embed`.

    Returns:
        "images"; "unsure", how many have a confidence below 0.5; "skipped" (each reason by id);
        and "out".

    Example:
        >>> upright("exported_models/posefree", "photos", "upright")["images"]
        60
    """
    out, model, guard = as_path(out, "out"), loaded(model), Guard(data)
    if "pose" not in model.manifest.signatures:
        raise UserError(
            f"this {model.manifest.method} model finds no poses; give one from trainers.posefree"
        )
    if out.is_file():
        raise UserError(f"--out must be a folder, and {out} is a file")
    table, image = guard.chosen(out / "poses.csv"), model.manifest.image
    with TemporaryDirectory() as folder:  # An array is in memory again once it is opened.
        selection = select(data_settings(data, Path(folder), **settings), image)
        dataset = selection.load()
    ids = dataset.catalog.ids
    pictures = not (image.bands or image.intensity or image.intensity_range)
    names = _file_names(ids, ".png" if pictures else ".tif")
    files = [guard.chosen(out / name) for name in names]

    source, in_source = selection.source, selection.source.catalog.rows_of(ids)
    frames = source.specimens(in_source, len(ids))
    rows, resample = [], _resampler(image)
    save = save_picture if pictures else save_channels
    jobs = zip(files, frames, _poses(model, dataset), strict=True)
    for file, frame, (pose, confidence) in progress.bar("rotating", jobs, len(ids)):
        if pictures:
            values = frame.intensities(image)
            fill = image.fill(values.shape[2])
        else:
            values = frame.values
            fill = median_intensity(border_pixels(values).astype(float))
        own, rotated = resample(np.float32(values - fill), *pose)
        file.parent.mkdir(parents=True, exist_ok=True)
        save(file, _typed(rotated.numpy() + fill, values.dtype))
        rows.append([own.angle[0], float(own.mirrored[0]), confidence, *own.shift.numpy()[0]])
    columns = dict(zip(_HEADINGS, np.array(rows, float).round(3).T, strict=True))
    columns["mirrored"] = columns["mirrored"].astype(int)
    if isinstance(source, RegionFolder):
        # In a table of regions, `file`, `x` and `y` belong to the box.
        corners = np.array([source.crop_box(row)[:2] for row in in_source]).T
        for axis, corner in zip("xy", corners, strict=True):
            columns[f"centre_{axis}"] = (columns.pop(axis) + corner).round(3)
        columns |= {"picture": names, **dataset.catalog.region_columns()}
    else:
        columns["file"] = names
    write_csv(table, {"id": ids, **columns})
    return {
        "images": len(ids),
        "unsure": int((columns["confidence"] < _CONFIDENT).sum()),
        "skipped": dataset.survey.unusable,
        "out": str(out),
    }


def _poses(model: Model, dataset: Dataset) -> Iterator[tuple[list[np.ndarray], float]]:
    """Yields each prepared image's pose, as batches of one, and its confidence."""
    for batch in dataset.batches():
        found = model.run_prepared("pose", batch)
        for row, confidence in enumerate(found["confidence"]):
            yield [found[k][row : row + 1] for k in ("angle", "mirrored", "centre")], confidence


@functools.cache
def _resampler(image: ImageFormat) -> Callable[..., tuple[Isometry, tf.Tensor]]:
    """Returns a traced function of an image [H, W, C] and the pose of its prepared copy.

    That returns the pose in the image's own pixels, and the upright image on a background of 0.
    """
    pose = tf.TensorSpec([1]), tf.TensorSpec([1], tf.bool), tf.TensorSpec([1, 2])

    @tf.function(input_signature=[tf.TensorSpec([None] * 3), *pose], autograph=False)
    def resample(values: tf.Tensor, *found: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        size = tf.shape(values)[:2]
        own = before_fitting(Isometry(*found), fitting_matrix(size, image))
        side = upright_side(size)
        return own, warp(values[None], upright_matrix(own, side), tf.stack([side, side]))[0]

    return resample


def _typed(values: np.ndarray, kind: np.dtype) -> np.ndarray:
    if kind.kind in "iu":
        values = values.round().clip(np.iinfo(kind).min, np.iinfo(kind).max)
    return values.astype(kind)


def _file_names(ids: np.ndarray, suffix: str) -> list[str]:
    """Returns the ids with a new suffix, made unique even on a file system that ignores case."""
    names, used = [], set()
    for file, number in map(file_and_frame, ids):
        file, frame = file_and_frame(file)  # A region of a stack has two numbers.
        name = posixpath.splitext(file)[0] + "".join(
            f"-{n}" for n in (frame, number) if n is not None
        )
        while name.casefold() in used:
            name += "_"
        used.add(name.casefold())
        names.append(name + suffix)
    return names
