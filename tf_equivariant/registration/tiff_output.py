"""Writing a stack as TIFF, a plane at a time, in the form in which it came."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

from tf_equivariant.core.paths import SOFTWARE
from tf_equivariant.core.storage import staged
from tf_equivariant.data.io.stack import Stack
from tf_equivariant.data.io.tiff_metadata import Grid, Options, kept_options
from tf_equivariant.registration.motions import Size
from tf_equivariant.registration.movies import Movie

SUFFIXES = (".tif", ".tiff")
_CLASSIC_LIMIT = 2**32 - 2**26  # bytes, with room for the tags

# From a frame's number and some of its channels, to those [H, W, c].
Planes = Callable[[int, slice], np.ndarray]


class Layout(NamedTuple):
    sides: tuple[int, ...]
    axes: str
    roles: str  # T, C, Y or X, for each axis


def write_tiff(path: Path, movie: Movie, grid: Grid, planes: Planes) -> None:
    """Writes frames on a grid, with the movie's type and axes, and the grid's pixel size."""
    stack, (sides, axes, roles) = movie.stack, _layout(movie.stack, grid.area[:1:-1])
    images = kept_options(movie.header, stack, axes, movie.interval, grid)
    imagej, ome = images[0]["imagej"], images[0].get("ome", False)
    large = math.prod(sides) * stack.dtype.itemsize > _CLASSIC_LIMIT
    shared: Options = {"software": SOFTWARE, "dtype": stack.dtype, "truncate": large and imagej}
    shared["photometric"] = "rgb" if stack.rgb and "S" in axes else "minisblack"
    if roles.endswith("C") or axes.endswith("SYX"):
        shared["planarconfig"] = "contig" if roles.endswith("C") else "separate"
    chunks = _chunks(sides, roles, planes)
    if ome and axes[0] == "R":
        sides, axes = sides[1:], axes[1:]
    count = math.prod(sides[: axes.index("Y")])
    # ImageJ reads no BigTIFF, but needs only the first page's tags.
    form = {"imagej": imagej, "ome": ome, "bigtiff": large and not imagej}
    with staged(path) as partial, tifffile.TiffWriter(partial, **form) as file:
        for image in images:
            options = shared | {name: value for name, value in image.items() if name not in form}
            options["metadata"] = {**image["metadata"], "axes": axes}
            file.write((next(chunks) for _ in range(count)), shape=sides, **options)


def _layout(stack: Stack, size: Size) -> Layout:
    sides, axes, roles = stack.sides, stack.axes, stack.roles
    if not roles.endswith(("YX", "YXC")):
        last = stack.rgb or stack.alpha
        sides, axes = (stack.count, stack.shape[2], 0, 0, stack.shape[2]), "TCYXS"
        kept = [stack.count > 1, stack.shape[2] > 1 and not last, True, True, last]
        sides = tuple(side for side, keep in zip(sides, kept, strict=True) if keep)
        axes = "".join(axis for axis, keep in zip(axes, kept, strict=True) if keep)
        roles = axes.replace("S", "C")
    elif axes.endswith("YXS") and sides[-1] == 1:
        # A grey DICOM file has an axis for its one sample, which tifffile refuses.
        sides, axes, roles = sides[:-1], axes[:-1], roles[:-1]
    rows = roles.index("Y")
    if axes[rows] != "Y":  # An array whose channels were taken for its columns.
        axes = axes[:rows] + "YXS"
    return Layout((*sides[:rows], *size[:2], *sides[rows + 2 :]), axes, roles)


def _chunks(sides: tuple[int, ...], roles: str, planes: Planes) -> Iterator[np.ndarray]:
    """Yields each [H, W, samples], in the order of the file."""
    rows = roles.index("Y")
    samples = math.prod(sides[rows + 2 :])
    for index in np.ndindex(sides[:rows]):
        places = {"T": 0, "C": 0}
        for place, side, role in zip(index, sides, roles, strict=False):
            places[role] = places[role] * side + place
        yield planes(places["T"], slice(places["C"] * samples, (places["C"] + 1) * samples))
