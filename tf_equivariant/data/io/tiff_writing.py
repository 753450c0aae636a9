"""Writing TIFF files that keep their values, channels and axes.

`write_stack` writes resampled frames in the form and with the calibration of their source.
`save_channels` writes one image of any number of channels.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tifffile

from tf_equivariant.core.paths import SOFTWARE
from tf_equivariant.core.storage import staged
from tf_equivariant.data.io.stack import Stack
from tf_equivariant.data.io.tiff_metadata import Grid, Options, kept_options

TIFF_SUFFIXES = (".tif", ".tiff")
# Classic TIFF has 32-bit offsets. This many bytes of pixels leave room for the tags.
_CLASSIC_LIMIT = 2**32 - 2**26

# A function from a frame's number and a slice of its channels to those channels, [H, W, c].
Planes = Callable[[int, slice], np.ndarray]


def write_stack(
    path: Path,
    stack: Stack,
    grid: Grid,
    planes: Planes,
    source: Path | None = None,
    interval: float | None = None,
) -> None:
    """Writes resampled frames atomically, with one plane in memory at a time.

    They keep the type and axes of the original `stack`, and the metadata of the `source` file.
    `interval` is the seconds between the frames of a video.
    """
    sides, axes, roles = _layout(stack, height=grid.area[3], width=grid.area[2])
    images = kept_options(source, stack, axes, interval, grid)
    imagej, ome = images[0]["imagej"], images[0].get("ome", False)
    large = math.prod(sides) * stack.dtype.itemsize > _CLASSIC_LIMIT
    shared: Options = {"software": SOFTWARE, "dtype": stack.dtype, "truncate": large and imagej}
    shared["photometric"] = "rgb" if stack.rgb and "S" in axes else "minisblack"
    if roles.endswith("C") or axes.endswith("SYX"):
        shared["planarconfig"] = "contig" if roles.endswith("C") else "separate"
    chunks = _chunks(sides, roles, planes)
    if ome and axes[0] == "R":  # Each position becomes an OME image of its own.
        sides, axes = sides[1:], axes[1:]
    count = math.prod(sides[: axes.index("Y")])
    # ImageJ reads no BigTIFF, but needs only the first page's tags.
    form = {"imagej": imagej, "ome": ome, "bigtiff": large and not imagej}
    with staged(path) as partial, tifffile.TiffWriter(partial, **form) as file:
        for image in images:
            options = shared | {name: value for name, value in image.items() if name not in form}
            options["metadata"] = {**image["metadata"], "axes": axes}
            file.write((next(chunks) for _ in range(count)), shape=sides, **options)


def save_channels(path: Path, values: np.ndarray) -> None:
    """Writes one image [H, W, C] in place, as `writing.save_picture` does, a page to a channel."""
    tifffile.imwrite(
        path,
        np.moveaxis(values, 2, 0),
        ome=False,  # Otherwise tifffile decides by the name.
        photometric="minisblack",
        metadata={"axes": "CYX"},
        software=SOFTWARE,
    )


def _layout(stack: Stack, height: int, width: int) -> tuple[tuple[int, ...], str, str]:
    """Returns the output's sides, axes and roles: the stack's own if TIFF allows, or TCYXS."""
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
    return (*sides[:rows], height, width, *sides[rows + 2 :]), axes, roles


def _chunks(sides: tuple[int, ...], roles: str, planes: Planes) -> Iterator[np.ndarray]:
    """Yields each plane [H, W, samples], in the order of the file."""
    rows = roles.index("Y")
    samples = math.prod(sides[rows + 2 :])
    for index in np.ndindex(sides[:rows]):
        places = {"T": 0, "C": 0}
        for place, side, role in zip(index, sides, roles, strict=False):
            places[role] = places[role] * side + place
        yield planes(places["T"], slice(places["C"] * samples, (places["C"] + 1) * samples))
