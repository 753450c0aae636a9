"""Readers for NumPy `.npy`, FITS (astronomy), MRC (electron microscopy) and DICOM (medicine).

This module is also a pydicom decoding plugin (`is_available` and `decode_frame`), which gives
imagecodecs the kinds of JPEG that Pillow cannot decode.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.data.io.stack import Refusal, Stack, array_stack, from_extra

# IMOD marks its MRC files with this number ("IMOD"), and its flags follow.
_IMOD_STAMP = 1_146_047_817
_IMOD_STAMP_OFFSET = 152

_PLUGIN = "tf-equivariant"
_JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"
_JPEG_LOSSLESS = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")
_JPEG_LS = ("1.2.840.10008.1.2.4.80", "1.2.840.10008.1.2.4.81")
# The transfer syntaxes that pydicom cannot decode with Pillow: for the first, only at 12 bits.
_PLUGIN_SYNTAXES = (_JPEG_EXTENDED, *_JPEG_LOSSLESS, *_JPEG_LS)


def mapped(
    path: Path, dtype: Any, offset: int, shape: tuple[int, ...], order: Any = "C"
) -> Callable[[tuple[Any, ...]], np.ndarray]:
    """Returns a function that memory-maps the file for each read, so that none stays resident."""
    if offset + np.dtype(dtype).itemsize * np.prod(shape, dtype=float) > path.stat().st_size:
        raise Refusal("the file is truncated")
    return lambda index: np.memmap(path, dtype, "r", offset, shape, order)[index]


@contextmanager
def open_npy(path: Path, channels: int | None) -> Iterator[Stack]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        if "Python objects" in str(error):
            raise Refusal("it holds pickled Python objects, which are never loaded") from error
        raise Refusal(f"it is damaged or truncated ({error})") from error
    read = mapped(path, array.dtype, array.offset, array.shape, "F" if array.flags.fnc else "C")
    stack = array_stack(array.shape, array.dtype, "Q" * (array.ndim - 2) + "YX", read, channels)
    yield dataclasses.replace(stack, rgb=stack.shape[2] == 3 and stack.dtype == np.uint8)


@contextmanager
def open_fits(path: Path, channels: int | None) -> Iterator[Stack]:
    with from_extra("astropy.io.fits", "FITS").open(path, memmap=False) as units:
        images = [unit for unit in units if unit.is_image and len(unit.shape) > 1]
        if not images:
            raise Refusal("it holds no image, only tables or spectra")
        unit, others = images[0], len(images) - 1
        rank = len(unit.shape)
        # BZERO and BSCALE decide the type, and astropy applies them as it reads.
        dtype = np.asarray(unit.section[(slice(1),) * rank]).dtype
        notes = [f"only the first of its {others + 1} images is read"] if others else []
        axes = "I" * (rank - 2) + "YX"
        yield array_stack(unit.shape, dtype, axes, unit.section.__getitem__, channels, notes=notes)


@contextmanager
def open_mrc(path: Path, channels: int | None) -> Iterator[Stack]:
    # RELION and older programs leave these fields empty, and their files are whole.
    warnings.filterwarnings("ignore", "Map ID string|Unrecognised machine stamp", module="mrcfile")
    with from_extra("mrcfile", "MRC").mmap(path, permissive=True) as file:
        if (array := file.data) is None:
            raise Refusal("its MRC header is damaged, or the file is truncated")
        dtype = np.dtype(np.uint8) if _has_unsigned_bytes(file.header) else array.dtype
        shape = array.shape
        read = mapped(path, dtype, array.offset, shape)
    yield array_stack(shape, dtype, "TZYX"[-len(shape) :], read, channels)


def _has_unsigned_bytes(header: Any) -> bool:
    """Returns whether IMOD wrote this MRC file with the flag for signed bytes off."""
    integer = header.dtype["mode"]
    stamp, flags = np.frombuffer(header.tobytes(), integer, 2, _IMOD_STAMP_OFFSET)
    return bool(header.mode == 0 and stamp == _IMOD_STAMP and not flags & 1)


@contextmanager
def open_dicom(path: Path, channels: int | None) -> Iterator[Stack]:
    header = from_extra("pydicom", "DICOM").dcmread(path, defer_size=2**16)
    from pydicom import pixels

    if "Rows" not in header:
        raise Refusal("this DICOM file holds no image")
    kind, samples = header.PhotometricInterpretation, header.SamplesPerPixel
    shape = int(header.get("NumberOfFrames") or 1), header.Rows, header.Columns, samples
    dtype = pixels.utils.pixel_dtype(header, as_float="PixelData" not in header)
    plugin = _decoding_plugin(header)
    has_palette = kind == "PALETTE COLOR"

    def read(index: tuple[Any, ...]) -> np.ndarray:
        source = header if shape[0] == 1 else path
        return np.atleast_3d(pixels.pixel_array(source, index=index[0], decoding_plugin=plugin))

    def shown(values: np.ndarray, number: int) -> np.ndarray:
        if has_palette:
            return pixels.apply_color_lut(values[..., 0], header)
        if kind == "MONOCHROME1":
            values = ~values if dtype.kind == "i" else 2**header.BitsStored - 1 - values
        return pixels.apply_modality_lut(values, _rescale_source(header, number))

    rgb = samples == 3 or has_palette
    facts = {"shown": shown, "rgb": rgb, "colours": 3 if rgb else 1}
    if has_palette:
        facts |= {"mode": "P", "declared_white": _palette_white(header)}
    yield array_stack(shape, dtype, "TYXS", read, channels, **facts)


def _rescale_source(header: Any, number: int) -> Any:
    """Returns the data set that has a frame's rescale slope and intercept.

    An enhanced file keeps them in functional groups, for each frame or for all.
    """
    own = header.get("PerFrameFunctionalGroupsSequence") or []
    shared = header.get("SharedFunctionalGroupsSequence") or []
    for group in *own[number : number + 1], *shared:
        if transformations := group.get("PixelValueTransformationSequence"):
            return transformations[0]
    return header


def _palette_white(header: Any) -> int:
    """Returns 65,535 or 255. Some writers put 8-bit colours in a palette's 16-bit entries."""
    from pydicom import pixels

    count, first, _ = header.RedPaletteColorLookupTableDescriptor
    colours = pixels.apply_color_lut(first + np.arange(count or 2**16), header)
    return 65_535 if colours.max() > 255 else 255


def _decoding_plugin(header: Any) -> str:
    """Returns the name of this module's plugin if the file needs it, or "" for pydicom's own."""
    syntax = header.file_meta.get("TransferSyntaxUID")
    if syntax not in _PLUGIN_SYNTAXES or (syntax == _JPEG_EXTENDED and header.BitsStored <= 8):
        return ""
    _register_plugin()
    return _PLUGIN


@functools.cache
def _register_plugin() -> None:
    from pydicom import pixels

    for decoder in map(pixels.get_decoder, _PLUGIN_SYNTAXES):
        # Two threads can both get here before the cache has a result.
        with suppress(ValueError):
            decoder.add_plugin(_PLUGIN, (__name__, decode_frame.__name__))


def is_available(syntax: str) -> bool:
    """Tells pydicom which transfer syntaxes `decode_frame` takes."""
    return syntax in _PLUGIN_SYNTAXES


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    """Decodes one frame for pydicom, which then corrects its sign and converts its colours."""
    import imagecodecs

    if runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(encoded)
    else:
        # Equal colour spaces keep libjpeg from converting.
        space = "RGB" if runner.samples_per_pixel == 3 else "GRAYSCALE"
        values = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    return values.astype(f"<u{runner.bits_allocated // 8}").tobytes()
