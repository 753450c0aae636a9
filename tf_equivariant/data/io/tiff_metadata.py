"""Carrying a TIFF file's metadata over to its resampled frames.

`kept_options` keeps what is still true of ImageJ's and OME's calibration, palettes and GeoTIFF's
georeferencing, as options for tifffile's writer. `tiff_writing.write_stack` uses it.
"""

import dataclasses
import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from tf_equivariant.data.io import READERS, reader_of
from tf_equivariant.data.io.stack import Stack
from tf_equivariant.data.io.tiff import NO_DATA_TAG, own_series

logger = logging.getLogger(__name__)

_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
# What the writer works out again, and what would no longer lie where it was drawn.
_IMAGEJ_STALE = {"ImageJ", "images", "channels", "slices", "frames", "ROI", "Overlays"}
_OME_KEPT = ("PhysicalSize", "TimeIncrement", "SignificantBits")
_OME_CHANNEL = ("Name", "Color", "EmissionWavelength", "ExcitationWavelength")
_OME_PLANE = ("DeltaT", "DeltaTUnit", "ExposureTime", "ExposureTimeUnit")
_PIXEL_SCALE, _TIEPOINTS, _TRANSFORMATION = 33550, 33922, 34264
# GeoTIFF's tags: those three place the pixels, and the others name the coordinate system.
_GEO_TAGS = (_PIXEL_SCALE, _TIEPOINTS, _TRANSFORMATION, 34735, 34736, 34737)
_RATIONAL_POLYNOMIALS = 50844
# Micrometres in each unit of length, as TIFF, ImageJ and OME spell them.
_MICROMETRES = {
    **dict.fromkeys(["µm", "um", "\\u00B5m", "micron", "microns"], 1.0),
    **{"Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": 25_400.0},
}
_TIFF_UNITS = {tifffile.RESUNIT.INCH: "inch", tifffile.RESUNIT.CENTIMETER: "cm"}
# Picture editors write this many dots per inch when they know no size.
_DEFAULT_DPI = 72
# A palette is a colour scale if no two neighbouring entries differ by more than this fraction.
_SMOOTH_PALETTE = 1 / 16

# Keyword arguments of `tifffile.TiffWriter.write`, and the writer's own "imagej" and "ome".
Options = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Grid:
    """The pixels onto which frames are resampled."""

    area: tuple[int, int, int, int]  # Its left, top, width and height in the reference.
    separate: bool = False  # Whether the reference is a picture of its own, and not a frame.
    reference: Path | None = None  # That picture's file, if it has one.
    zoom: float = 1.0  # Its pixels to one of the frames', along a side.


class _PixelSize(NamedTuple):
    lengths: np.ndarray  # (x, y)
    unit: str

    def in_unit(self, unit: str) -> np.ndarray:
        return self.lengths * _MICROMETRES[self.unit] / _MICROMETRES[unit]


def stored_form(path: Path) -> tuple[int, bytes] | None:
    """Returns a file's photometric interpretation and palette, if its stored values can be moved.

    They can if it is a TIFF file, whose tags the output keeps, and a value between two others is
    shown as a colour between theirs. That holds for a colour scale, but not for any other palette.
    """
    with _opened(path) as file:
        if file is None or tifffile.EXTRASAMPLE.ASSOCALPHA in file.pages.first.extrasamples:
            return None
        page = file.pages.first
        if page.photometric != tifffile.PHOTOMETRIC.PALETTE or page.colormap is None:
            return page.photometric, b""
        palette = page.colormap.astype(int)
        smooth = np.abs(np.diff(palette)).max() <= _SMOOTH_PALETTE * palette.max()
        whole = page.bitspersample in (8, 16) and page.samplesperpixel == 1
        return (page.photometric, palette.tobytes()) if smooth and whole else None


def kept_options(
    source: Path | None, stack: Stack, axes: str, interval: float | None, grid: Grid
) -> list[Options]:
    """Returns the writer's options for each image of the output: one, or one for each OME series.

    `source` is the frames' file, or the first of them; `axes` are the output's; and `interval` is
    the seconds between the frames of a video.
    """
    fits_imagej = not stack.roles and stack.dtype.name in _IMAGEJ_TYPES
    fits_imagej &= "S" not in axes or (stack.rgb and not stack.alpha and stack.dtype == np.uint8)
    defaults: Options = {
        "imagej": fits_imagej,
        "metadata": {"finterval": interval} if interval else {},
    }
    with _opened(source) as file, _opened(grid.reference) as reference:
        described = _described(file, stack, axes) if file is not None else [{}]
        images = [defaults | options for options in described]
        tags = _georeferencing(file, reference if grid.separate else file, grid.area)
        if file and stack.no_data is not None and (tag := file.pages.first.tags.get(NO_DATA_TAG)):
            tags.append((NO_DATA_TAG, "s", 0, tag.value, True))
        wanted = _pixel_size(_described(reference, stack, "YX")[0]) if reference else None
    if grid.separate:
        images = [_resized(options, wanted, grid.zoom) for options in images]
    return [options | {"extratags": tags} for options in images]


def _opened(path: Path | None) -> AbstractContextManager[tifffile.TiffFile | None]:
    """Opens a TIFF file, and gives None for any other."""
    return tifffile.TiffFile(path) if path and reader_of(path) is READERS["TIFF"] else nullcontext()


def _described(file: tifffile.TiffFile, stack: Stack, axes: str) -> list[Options]:
    """Returns the options that repeat a file's form and calibration, for each output image."""

    def of_page(page: Any) -> Options:
        options = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        # Without `shown`, the frames have been converted to the values that the tags stand for.
        if stack.shown and page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            options["photometric"] = page.photometric
        elif stack.shown and page.colormap is not None and stack.mode == "P":
            options |= {"colormap": page.colormap, "photometric": page.photometric}
        return options

    if file.is_ome and set(axes) <= set("RTZCYXS"):
        images = _listed(tifffile.xml2dict(file.ome_metadata or "")["OME"]["Image"])
        own = own_series(file) or file.series
        alike = [x for x in own if (x.shape, x.dtype) == (own[0].shape, own[0].dtype)]
        return [
            of_page(series.keyframe)
            | {"imagej": False, "ome": True}
            | {"metadata": _ome_metadata(images[file.series.index(series)], stack, axes)}
            for series in (alike if axes[0] == "R" else alike[:1])
        ]
    options = of_page(file.pages.first)
    if file.is_imagej and set(axes) <= set("TZCYXS"):
        metadata = {k: v for k, v in (file.imagej_metadata or {}).items() if k not in _IMAGEJ_STALE}
        options |= {"imagej": stack.dtype.name in _IMAGEJ_TYPES, "metadata": metadata}
    return [options]


def _ome_metadata(image: dict[str, Any], stack: Stack, axes: str) -> dict[str, Any]:
    """Returns an OME image's name, calibration, channels and times, as tifffile writes them."""

    def columns(rows: list[dict[str, Any]], names: tuple[str, ...]) -> dict[str, list[str]]:
        shared = [name for name in names if rows and all(name in row for row in rows)]
        return {name: [str(row[name]) for row in rows] for name in shared}

    pixels = image["Pixels"]
    metadata = {name: value for name, value in pixels.items() if name.startswith(_OME_KEPT)}
    if "Name" in image:
        metadata["Name"] = str(image["Name"])
    stored = dict(zip(stack.axes, stack.sides, strict=False))
    sides = stored or {"T": stack.count, "C": stack.shape[2]}
    counts = {axis: sides.get(axis, 1) if axis in axes else 1 for axis in "TZC"}
    # One file of a folder describes only its own channels and planes.
    if len(channels := _listed(pixels.get("Channel", []))) == counts["C"]:
        metadata["Channel"] = columns(channels, _OME_CHANNEL)
    planes = _listed(pixels.get("Plane", []))
    # Micro-Manager's positions lie inside the times, and are written as one image of more planes.
    if len(planes) == np.prod(list(counts.values())) and "R" not in axes[1:]:
        planes.sort(key=lambda plane: [plane.get(f"The{axis}", 0) for axis in axes])
        metadata["Plane"] = columns(planes, _OME_PLANE)
    return metadata


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _pixel_size(options: Options) -> _PixelSize | None:
    """Returns the size of a pixel that the options state, if it is in a known unit."""
    metadata, resolution = options.get("metadata", {}), options.get("resolution", (0, 0))
    unit = metadata.get("unit") or _TIFF_UNITS.get(options.get("resolutionunit", 0))
    if "PhysicalSizeX" in metadata:
        width = metadata["PhysicalSizeX"]
        lengths = [width, metadata.get("PhysicalSizeY", width)]
        unit = metadata.get("PhysicalSizeXUnit", "µm")
    elif all(resolution) and (unit, resolution[0]) != ("inch", _DEFAULT_DPI):
        lengths = [1 / each for each in resolution]
    else:
        return None
    return _PixelSize(np.array(lengths, float), unit) if unit in _MICROMETRES else None


def _resized(options: Options, wanted: _PixelSize | None, zoom: float) -> Options:
    """Returns the options with the reference's pixel size, or else with their own over the zoom."""
    own, options = _pixel_size(options), {**options, "metadata": {**options["metadata"]}}
    metadata = options["metadata"]
    if wanted is None:
        # A resolution with no unit, as tifffile's default of 1, is not a size.
        if own or "unit" in metadata:
            options["resolution"] = tuple(zoom * each for each in options["resolution"])
        metadata |= {
            k: metadata[k] / zoom for k in ("PhysicalSizeX", "PhysicalSizeY") if k in metadata
        }
    elif options["imagej"]:
        # The spacing of the slices is in the same unit, so a known one stays.
        unit = metadata["unit"] = metadata["unit"] if metadata.get("unit") in _MICROMETRES else "um"
        options |= {"resolution": tuple(1 / wanted.in_unit(unit)), "resolutionunit": None}
    else:
        unit = "inch" if wanted.unit == "inch" else "cm"
        options["resolution"] = tuple(1 / wanted.in_unit(unit))
        options["resolutionunit"] = next(key for key, x in _TIFF_UNITS.items() if x == unit)
        for axis, length in zip("XY", wanted.in_unit("µm"), strict=True):
            if options.get("ome"):
                metadata |= {f"PhysicalSize{axis}": float(length), f"PhysicalSize{axis}Unit": "µm"}
    return options


def _georeferencing(
    source: tifffile.TiffFile | None, reference: tifffile.TiffFile | None, area: tuple[int, ...]
) -> list[tuple[Any, ...]]:
    """Returns the reference's GeoTIFF tags as tifffile's `extratags`, for a crop at `area`."""
    found: Any = reference.pages.first.tags if reference else {}
    tags = {code: found[code] for code in _GEO_TAGS if code in found}
    if source and not tags and any(code in source.pages.first.tags for code in _GEO_TAGS):
        logger.warning("the output is not georeferenced, because the reference is not")
    if source and _RATIONAL_POLYNOMIALS in source.pages.first.tags:
        logger.warning("the output has no RPC georeferencing, which does not fit moved pixels")
    values, corner = {code: tag.value for code, tag in tags.items()}, np.array(area[:2])
    if _TIEPOINTS in values:
        # Each row is a pixel's column, row and height, and then its place in the world.
        points = np.reshape(values[_TIEPOINTS], (-1, 6)).astype(float)
        if _PIXEL_SCALE in values:
            points[:, 3:5] += corner * values[_PIXEL_SCALE][:2] * [1, -1]
        else:
            points[:, :2] -= corner
        values[_TIEPOINTS] = points.ravel().tolist()
    if _TRANSFORMATION in values:
        matrix = np.reshape(values[_TRANSFORMATION], (4, 4)).astype(float)
        matrix[:, 3] += matrix[:, :2] @ corner
        values[_TRANSFORMATION] = matrix.ravel().tolist()
    return [(code, tag.dtype, tag.count, values[code], True) for code, tag in tags.items()]
