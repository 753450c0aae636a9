"""What a stack's matrices say: the table, the plot, and the area that every frame shows."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.analysis.registration.estimation import CONFIDENT, Match
from tf_equivariant.analysis.registration.motions import Size, centre, moved, turn_and_zoom
from tf_equivariant.analysis.registration.resampling import covered_columns
from tf_equivariant.errors import UserError
from tf_equivariant.paths import SOFTWARE
from tf_equivariant.storage import staged, write_csv

_FIGURES = ("x", "y", "angle", "zoom", "confidence")

Row = dict[str, Any]


def row_of(name: str, match: Match, size: Size) -> Row:
    """Describes the match of a frame of `size`."""
    middle = centre(size)
    shift, turn = moved(match.matrix, middle) - middle, turn_and_zoom(match.matrix, middle)
    figures = dict(zip(_FIGURES, map(float, (*shift, *turn, match.confidence)), strict=True))
    return {"id": name, **figures, "confident": match.confident, "matrix": match.matrix.tolist()}


def write_table(path: Path, rows: Sequence[Row]) -> None:
    columns = {name: [round(row[name], 5) + 0 for row in rows] for name in _FIGURES}
    columns = {"id": [row["id"] for row in rows], **columns}
    columns["confident"] = [int(row["confident"]) for row in rows]
    entries = [f"m{row}{column}" for row, column in np.ndindex(3, 3)]
    write_csv(path, columns, (entries, (np.ravel(row["matrix"]).tolist() for row in rows)))


def write_plot(path: Path, rows: Sequence[Row], motion: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = {"Correction, px": ["x", "y"], "Turn, degrees": ["angle"], "Zoom": ["zoom"]}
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
    with staged(path) as partial:
        figure.savefig(partial, dpi=100, metadata={"Software": SOFTWARE})


def common_area(frames: Iterable[tuple[np.ndarray, Size]], size: Size) -> tuple[int, int, int, int]:
    """Returns the left, top, width and height of the largest box that all the frames cover.

    Args:
        frames: Each one's matrix and size.
        size: The reference's.
    """
    first, last = np.zeros(size[0], int), np.full(size[0], size[1] - 1)
    for matrix, own in frames:
        # A hundredth of a pixel is no reason to lose a row.
        starts, ends = covered_columns(own, np.linalg.inv(matrix), size, -0.05)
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
