"""Registering all the frames of a stack."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.analysis.registration import drift, tiffs
from tf_equivariant.analysis.registration.estimation import Match
from tf_equivariant.analysis.registration.motions import MOTIONS, similarity
from tf_equivariant.analysis.registration.movies import Movie, open_movie
from tf_equivariant.analysis.registration.resampling import warp_image
from tf_equivariant.analysis.registration.screening import screened
from tf_equivariant.analysis.registration.search import load_aligner, searched
from tf_equivariant.analysis.registration.subject import Subject
from tf_equivariant.analysis.registration.tiff_metadata import Grid
from tf_equivariant.analysis.registration.tracking import Tracker
from tf_equivariant.artifacts.model import Model
from tf_equivariant.data.readers import UnreadableImage
from tf_equivariant.errors import UserError, choose
from tf_equivariant.paths import Guard, PathLike, as_path

_OWN_REFERENCES: dict[str, Callable[..., list[Match]]] = {
    "first": Tracker.first,
    "previous": Tracker.previous,
    "mean": Tracker.mean,
}


def register(
    stack: np.ndarray | PathLike,
    out: PathLike | None = None,
    *,
    table: PathLike | None = None,
    plot: PathLike | None = None,
    motion: str = "translation",
    reference: np.ndarray | PathLike = "first",
    channel: int | None = None,
    crop: bool = False,
    model: Model | PathLike | None = None,
) -> dict[str, Any]:
    """Takes the drift out of a stack. A file's frames are read one at a time.

    Args:
        stack: A file of many frames, a folder, a video, or [T, H, W] or [T, H, W, C] of any type.
        out: A TIFF file to write, with the stack's type and axes, and the reference's pixel size.
        table: A CSV file to write, with a row for each frame.
        plot: A PNG file to write, of the drift; by default beside the table, if there is one.
        motion: "translation", "rigid", "similarity", "affine" or "homography".
        reference: "first", "previous" or "mean"; or one picture, as a file or an array.
        channel: The one to estimate on, counted from 0; by default all. All are moved.
        crop: Whether to keep only the area that every confident frame shows.
        model: An aligner, or where it is, for turns beyond 30° and zooms beyond 1.4.

    Returns:
        "frames", each with its "id"; its "matrix" (3×3 lists, from its pixels to the reference's);
        the "x" and "y" by which that moves its centre, and its "angle" and "zoom" there;
        "confidence" and "confident". "area" is the part of the reference that is kept: its left,
        top, width and height. For an array with no `out`, "registered" is the moved array.
    """
    choose(MOTIONS, motion, "motion")
    own = _OWN_REFERENCES.get(reference) if isinstance(reference, str) else None
    out, table, plot = _guarded(Guard(stack, None if own else reference), out, table, plot)
    with open_movie(stack) as movie:
        subject = Subject(movie, channel, None if own else reference)
        if own and movie.times().shape[1] < 2:
            raise UserError(
                f"the stack has only one frame, of shape {list(movie.stack.shape)}; "
                "give a --reference file to match it to"
            )
        search = None if model is None else functools.partial(searched, load_aligner(model))
        tracker = Tracker(motion, search)
        matches: dict[int, Match] = {}
        for series in movie.times():
            frames, picture = screened(subject, series, motion)
            found = own(tracker, frames) if own else tracker.against(frames, np.asarray(picture))
            for slices, match in zip(series.tolist(), found, strict=True):
                matches |= dict.fromkeys(slices, match)
        size = (movie.stack if subject.picture is None else subject.picture).shape[:2]
        rows = [
            drift.row_of(name, matches[number], subject.sizes.get(number, size))
            for number, name in enumerate(movie.ids)
        ]
        if table:
            drift.write_table(table, rows)
        if plot:
            drift.write_plot(plot, rows, motion)
        good = [(each.matrix, subject.sizes[n]) for n, each in matches.items() if each.confident]
        area = drift.common_area(good, size) if crop else (0, 0, size[1], size[0])
        result: dict[str, Any] = {"frames": rows, "area": list(area)}
        planes = _moved_planes(movie, matches, area)
        if out:
            zooms = [row["zoom"] for row in rows if row["confident"]] or [1.0]
            file = (
                None
                if own or isinstance(reference, np.ndarray)
                else as_path(reference, "reference")
            )
            tiffs.write_tiff(out, movie, Grid(area, not own, file, float(np.median(zooms))), planes)
        elif isinstance(stack, np.ndarray):
            moved = np.stack([planes(number, slice(None)) for number in range(len(stack))])
            result["registered"] = moved.reshape(moved.shape[: stack.ndim])
    return result


def _guarded(guard: Guard, *given: PathLike | None) -> list[Path | None]:
    """Returns the paths of the stack, the table and the plot."""
    paths: list[Path | None] = []
    endings = {"out": tiffs.SUFFIXES, "table": ("",), "plot": (".png",)}
    for path, (name, suffixes) in zip(given, endings.items(), strict=True):
        paths.append(named := None if path is None else guard.named(as_path(path, name)))
        if named and not named.name.lower().endswith(suffixes):
            raise UserError(f"--{name} must end in {suffixes[0]}, and {path} does not")
        if named and named.is_dir():
            raise UserError(f"{path} is a folder; give --{name} a file's name")
    if paths[1] and not paths[2]:
        paths[2] = guard.chosen(paths[1].with_suffix(".png"))
    return paths


def _moved_planes(
    movie: Movie, matches: dict[int, Match], area: tuple[int, int, int, int]
) -> tiffs.Planes:
    stack, cut = movie.stack, similarity(-np.array(area[:2]))

    @functools.lru_cache(1)
    def frame(number: int) -> np.ndarray:
        try:
            return stack.frame(number)
        except UnreadableImage:
            return np.full(stack.shape, stack.no_data or 0).astype(stack.dtype)

    return lambda number, channels: warp_image(
        frame(number)[..., channels], cut @ matches[number].matrix, area[:1:-1], stack.no_data
    )
