"""Writing a stack as TIFF, a plane at a time, in the form in which it came."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from tf_equivariant.analysis.registration.motions import Size
from tf_equivariant.analysis.registration.movies import Movie
from tf_equivariant.data.readers.stack import Stack
from tf_equivariant.paths import SOFTWARE
from tf_equivariant.storage import staged

SUFFIXES = (".tif", ".tiff")
_CLASSIC_LIMIT = 2**32 - 2**26  # bytes, with room for the tags
_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
# What the writer works out again, and what would no longer lie where it was drawn.
_IMAGEJ_STALE = {"ImageJ", "images", "channels", "slices", "frames", "ROI", "Overlays"}
_NO_DATA = 42113
_OME_KEPT = ("PhysicalSize", "TimeIncrement", "SignificantBits")
_OME_CHANNEL = ("Name", "Color", "EmissionWavelength", "ExcitationWavelength")

# From a frame's number and some of its channels, to those [H, W, c].
Planes = Callable[[int, slice], np.ndarray]


class Layout(NamedTuple):
    sides: tuple[int, ...]
    axes: str
    roles: str  # T, C, Y or X, for each axis


def write_tiff(path: Path, movie: Movie, size: Size, planes: Planes) -> None:
    """Writes frames of `size`, with the movie's type, axes and pixel size."""
    stack, (sides, axes, roles) = movie.stack, _layout(movie.stack, size)
    photometric = "rgb" if stack.rgb and "S" in axes else "minisblack"
    options = {"photometric": photometric, **_kept(movie, axes)}
    if roles.endswith("C") or axes.endswith("SYX"):
        options["planarconfig"] = "contig" if roles.endswith("C") else "separate"
    large = math.prod(sides) * stack.dtype.itemsize > _CLASSIC_LIMIT
    imagej, ome = options.pop("imagej", False), options.pop("ome", False)
    chunks, images = _chunks(sides, roles, planes), 1
    if ome and axes[0] == "R":
        images, sides, axes = sides[0], sides[1:], axes[1:]
    options["metadata"] = {**options.get("metadata", {}), "axes": axes}
    # ImageJ reads no BigTIFF, but needs only the first page's tags.
    form = {"imagej": imagej, "ome": ome, "bigtiff": large and not imagej}
    options |= {"truncate": large and imagej, "software": SOFTWARE, "dtype": stack.dtype}
    with staged(path) as partial, tifffile.TiffWriter(partial, **form) as file:
        for _ in range(images):
            count = math.prod(sides[: axes.index("Y")])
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


def _kept(movie: Movie, axes: str) -> dict[str, Any]:
    """Returns the writer's options that carry over what the source says of itself."""
    stack = movie.stack
    fits_imagej = not stack.roles and stack.dtype.name in _IMAGEJ_TYPES
    fits_imagej &= "S" not in axes or (stack.rgb and not stack.alpha and stack.dtype == np.uint8)
    timing = {"finterval": movie.interval} if movie.interval else {}
    options: dict[str, Any] = {"imagej": fits_imagej, "metadata": timing}
    try:
        file = tifffile.TiffFile(movie.header) if movie.header else None
    except tifffile.TiffFileError:
        file = None
    if file is None:
        return options
    with file:
        page = file.pages.first
        options |= {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        if tag := page.tags.get(_NO_DATA):
            options["extratags"] = [(_NO_DATA, "s", 0, tag.value, True)]
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            options["photometric"] = page.photometric
        if page.colormap is not None and page.colormap.shape[1] == 256**stack.dtype.itemsize:
            options |= {"colormap": page.colormap, "photometric": page.photometric}
        if file.is_ome and set(axes) <= set("RTZCYXS"):
            options |= {"imagej": False, "ome": True, "metadata": _ome_facts(file.ome_metadata)}
        elif file.is_imagej and set(axes) <= set("TZCYXS"):
            facts = file.imagej_metadata or {}
            facts = {name: value for name, value in facts.items() if name not in _IMAGEJ_STALE}
            options |= {"imagej": stack.dtype.name in _IMAGEJ_TYPES, "metadata": facts}
    return options


def _ome_facts(text: str | None) -> dict[str, Any]:
    pixels = _listed(tifffile.xml2dict(text or "")["OME"]["Image"])[0]["Pixels"]
    facts = {name: value for name, value in pixels.items() if name.startswith(_OME_KEPT)}
    channels = _listed(pixels.get("Channel", []))
    names = [name for name in _OME_CHANNEL if channels and all(name in each for each in channels)]
    return {**facts, "Channel": {name: [str(each[name]) for each in channels] for name in names}}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
