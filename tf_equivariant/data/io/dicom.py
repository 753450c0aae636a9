"""The reader for DICOM files, through pydicom.

This module is also a pydicom decoding plugin (`is_available` and `decode_frame`), which gives
imagecodecs the kinds of JPEG that Pillow cannot decode.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.data.io.stack import Refusal, Stack, array_stack, from_extra

_PLUGIN = "tf-equivariant"
_JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"
_JPEG_LOSSLESS = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")
_JPEG_LS = ("1.2.840.10008.1.2.4.80", "1.2.840.10008.1.2.4.81")
# The transfer syntaxes that pydicom cannot decode with Pillow: for the first, only at 12 bits.
_PLUGIN_SYNTAXES = (_JPEG_EXTENDED, *_JPEG_LOSSLESS, *_JPEG_LS)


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
