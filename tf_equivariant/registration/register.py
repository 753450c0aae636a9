"""The `register` verb: drift correction of a stack, with a table and a plot of the motion.

The frames are one movie, of one type, and each match starts from the last. It needs no model, and
does not load TensorFlow. For images that are unrelated to one another, use `align`.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.paths import Guard, PathLike, as_path
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.io import UnreadableImage
from tf_equivariant.data.io.tiff_metadata import Grid
from tf_equivariant.data.io.tiff_writing import TIFF_SUFFIXES, Planes, write_stack
from tf_equivariant.data.io.writing import write_figure
from tf_equivariant.exports.model import Model
from tf_equivariant.registration.align import load_aligner, model_match
from tf_equivariant.registration.estimation import CONFIDENT, Match
from tf_equivariant.registration.motions import (
    MOTIONS,
    Size,
    centre,
    moved,
    rotation_and_zoom,
    similarity,
)
from tf_equivariant.registration.movies import FrameReader, Movie, open_movie
from tf_equivariant.registration.resampling import covered_columns, warp_image
from tf_equivariant.registration.tracking import Tracker, frames_to_track

_FIGURES = ("x", "y", "angle", "zoom", "confidence")
_OWN_REFERENCES: dict[str, Callable[..., list[Match]]] = {
    "first": Tracker.first,
    "previous": Tracker.previous,
    "mean": Tracker.mean,
}
# A crop may reach this many pixels beyond a frame, so that a tiny error does not cost a row.
_CROP_TOLERANCE = 0.05

Row = dict[str, Any]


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
    """Corrects the drift in a stack, by phase correlation and Lucas–Kanade refinement.

    A file's frames are read one at a time.

    Args:
        stack: A file of many frames, a folder, a video, or [T, H, W] or [T, H, W, C] of any type.
        out: A TIFF file to write, with the stack's type and axes, and the reference's pixel size.
        table: A CSV file to write, with a row for each frame.
        plot: A PNG file to write, of the drift; by default beside the table, if there is one.
        motion: "translation", "rigid", "similarity", "affine" or "homography".
        reference: "first", "previous" or "mean"; or one picture, as a file or an array.
        channel: The one to estimate on, counted from 0; by default all. All are moved.
        crop: Whether to keep only the area that every confident frame shows.
        model: An aligner, or where it is, for rotations beyond 30° and zooms beyond 1.4.

    Returns:
        "frames", each with its "id"; its "matrix" (3×3 lists, from its pixels to the reference's);
        the "x" and "y" by which that moves its centre, and its "angle" and "zoom" there;
        "confidence" and "confident". "area" is the part of the reference that is kept: its left,
        top, width and height. For an array with no `out`, "registered" is the moved array.

    Example:
        >>> import numpy as np
        >>> scene = np.random.default_rng(0).random((80, 80))
        >>> drifting = np.stack([scene[:64, :64], scene[3:67, 5:69]])
        >>> second = register(drifting)["frames"][1]
        >>> round(second["x"]), round(second["y"]), second["confident"]
        (5, 3, True)
    """
    choose(MOTIONS, motion, "motion")
    own = _OWN_REFERENCES.get(reference) if isinstance(reference, str) else None
    out, table, plot = _guarded(Guard(stack, None if own else reference), out, table, plot)
    with open_movie(stack) as movie:
        reader = FrameReader(movie, channel, None if own else reference)
        if own and movie.times().shape[1] < 2:
            raise UserError(
                f"the stack has only one frame, of shape {list(movie.stack.shape)}; "
                "give a --reference file to match it to"
            )
        search = None if model is None else functools.partial(model_match, load_aligner(model))
        tracker = Tracker(motion, search)
        matches: dict[int, Match] = {}
        for series in movie.times():
            frames, picture = frames_to_track(reader, series, motion)
            found = own(tracker, frames) if own else tracker.against(frames, np.asarray(picture))
            for slices, match in zip(series.tolist(), found, strict=True):
                matches |= dict.fromkeys(slices, match)
        size = (movie.stack if reader.picture is None else reader.picture).shape[:2]
        rows = [
            _row_of(name, matches[number], reader.sizes.get(number, size))
            for number, name in enumerate(movie.ids)
        ]
        if table:
            _write_table(table, rows)
        if plot:
            _write_plot(plot, rows, motion)
        good = [(each.matrix, reader.sizes[n]) for n, each in matches.items() if each.confident]
        area = _common_area(good, size) if crop else (0, 0, size[1], size[0])
        result: dict[str, Any] = {"frames": rows, "area": list(area)}
        planes = _moved_planes(movie, matches, area)
        if out:
            zooms = [row["zoom"] for row in rows if row["confident"]] or [1.0]
            file = None if own or isinstance(reference, np.ndarray) else Path(reference)
            grid = Grid(area, not own, file, float(np.median(zooms)))
            write_stack(out, movie.stack, grid, planes, movie.header, movie.interval)
        elif isinstance(stack, np.ndarray):
            moved = np.stack([planes(number, slice(None)) for number in range(len(stack))])
            result["registered"] = moved.reshape(moved.shape[: stack.ndim])
    return result


def _guarded(guard: Guard, *given: PathLike | None) -> list[Path | None]:
    """Checks and returns the paths of the stack, the table and the plot."""
    paths: list[Path | None] = []
    endings = {"out": TIFF_SUFFIXES, "table": ("",), "plot": (".png",)}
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
) -> Planes:
    """Returns a function that warps some channels of a frame onto the reference's `area`."""
    left, top, width, height = area
    stack, cut = movie.stack, similarity(np.array([-left, -top]))

    @functools.lru_cache(1)
    def frame(number: int) -> np.ndarray:
        try:
            return stack.frame(number)
        except UnreadableImage:
            return np.full(stack.shape, stack.no_data or 0).astype(stack.dtype)

    return lambda number, channels: warp_image(
        frame(number)[..., channels], cut @ matches[number].matrix, (height, width), stack.no_data
    )


def _row_of(name: str, match: Match, size: Size) -> Row:
    """Describes the match of a frame of `size`."""
    middle = centre(size)
    x, y = moved(match.matrix, middle) - middle
    values = x, y, *rotation_and_zoom(match.matrix, middle), match.confidence
    figures = dict(zip(_FIGURES, map(float, values), strict=True))
    return {"id": name, **figures, "confident": match.confident, "matrix": match.matrix.tolist()}


def _write_table(path: Path, rows: Sequence[Row]) -> None:
    columns = {name: [round(row[name], 5) + 0 for row in rows] for name in _FIGURES}
    columns = {"id": [row["id"] for row in rows], **columns}
    columns["confident"] = [int(row["confident"]) for row in rows]
    entries = [f"m{row}{column}" for row, column in np.ndindex(3, 3)]
    write_csv(path, columns, (entries, (np.ravel(row["matrix"]).tolist() for row in rows)))


def _write_plot(path: Path, rows: Sequence[Row], motion: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = {"Correction, px": ["x", "y"], "Rotation, degrees": ["angle"], "Zoom": ["zoom"]}
    panels = dict(list(panels.items())[: {"translation": 1, "rigid": 2}.get(motion, 3)])
    panels["Confidence"] = ["confidence"]
    figure = Figure((8, 1.2 + 1.6 * len(panels)), layout="constrained")
    heights = [2] * (len(panels) - 1) + [1]
    axes = figure.subplots(len(panels), sharex=True, height_ratios=heights)
    good = np.array([row["confident"] for row in rows])
    for each, (label, names) in zip(axes, panels.items(), strict=True):
        for name in names:
            values = np.array([row[name] for row in rows])
            if name != "confidence":
                values[~good] = np.nan
            if name == "angle":
                values[good] = np.unwrap(values[good], period=360)
            each.plot(values, ".-", markersize=4, linewidth=1, label=name)
        if not good.all():
            failed, across = np.flatnonzero(~good), each.get_xaxis_transform()
            each.vlines(failed, 0, 1, "C3", label="failed", alpha=0.4, transform=across)
        each.set_ylabel(label)
        each.grid(alpha=0.3)
    axes[0].legend(ncols=3, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    axes[-1].axhline(CONFIDENT, color="grey", linestyle=":")
    axes[-1].set(xlabel="Frame", ylim=(-0.1, 1.1))
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.align_ylabels()
    write_figure(path, figure)


def _common_area(
    frames: Iterable[tuple[np.ndarray, Size]], size: Size
) -> tuple[int, int, int, int]:
    """Returns the left, top, width and height of the largest box that all the frames cover.

    `frames` gives each frame's matrix and size, and `size` is the reference's.
    """
    first, last = np.zeros(size[0], int), np.full(size[0], size[1] - 1)
    for matrix, own in frames:
        starts, ends = covered_columns(own, np.linalg.inv(matrix), size, -_CROP_TOLERANCE)
        first, last = np.maximum(first, starts), np.minimum(last, ends)
    best = 0, 0, 0, 0
    for top in range(size[0]):
        lefts = np.maximum.accumulate(first[top:])
        widths = np.minimum.accumulate(last[top:]) - lefts + 1
        bottom = int(np.argmax(widths * np.arange(1, len(widths) + 1)))
        if widths[bottom] * (bottom + 1) > best[2] * best[3]:
            best = int(lefts[bottom]), top, int(widths[bottom]), bottom + 1
    if not best[2]:
        raise UserError("no pixel is in every frame; leave out --crop")
    return best
