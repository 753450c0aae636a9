"""The one image reader."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike, as_path

PIXEL_LIMIT = 80_000_000
IntensityRange = tuple[float, float] | None

_HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")
# Pillow recognises these, but they are video or data, and it cannot decode them.
_NOT_STILL = {"BUFR", "GRIB", "HDF5", "MPEG"}
# Pillow hands PostScript, which is a program, to Ghostscript.
_NOT_SAFE = {"EPS"}
_DEEP_COLOUR = ("RGB;16", "RGBA;16", "RGBX;16")


class UnreadableImage(UserError):
    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}")
        self.reason = reason


class Decoded(NamedTuple):
    pixels: np.ndarray  # uint8 [H, W, 3]
    mode: str  # Pillow's name for the form in the file
    peak: float | None  # the brightest level before rounding, 0–255, if deeper than 8 bits


def load_image(path: PathLike, intensity_range: IntensityRange = None) -> np.ndarray:
    """Reads a still image of any format, by its content; returns uint8 [H, W, 3], upright.

    Transparency is laid on white. Of several frames or pages, the first is read.

    Args:
        path: The file. It may have up to 80 million pixels.
        intensity_range: The values of black and white in a file of more than 8 bits. By default,
            0 and 65,535 for integers, and 0 and 1 for floats.

    Raises:
        UserError: If the file cannot be read, with the reason.
    """
    return decode(as_path(path, "the image"), intensity_range).pixels


def decode(path: Path, intensity_range: IntensityRange) -> Decoded:
    try:
        with _open(path) as image:
            if image.width * image.height > PIXEL_LIMIT:
                raise Image.DecompressionBombError
            return _pixels(path, image, intensity_range)
    except Image.DecompressionBombError as error:
        reason = f"it has more than the limit of {PIXEL_LIMIT:,} pixels; shrink or tile it"
        raise UnreadableImage(path, reason) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(path, _why_unidentified(path)) from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from error


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, by its name or else by its content."""
    if path[path.rfind(".") :].lower() in _suffixes():
        return True
    try:
        with _open(Path(path)):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


def is_mask(values: np.ndarray, intensity_range: IntensityRange) -> bool:
    """Whether a data set's 8-bit values are counts that the range is meant for, such as 0 and 1."""
    return intensity_range is not None and values.max() <= intensity_range[1] < 255


def to_levels(values: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Scales values of more than 8 bits to float32 in 0–255. Only a given range may clip."""
    black, white = intensity_range or (0, 1 if values.dtype.kind == "f" else 65_535)
    levels = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    if not np.isfinite(levels).all():
        raise UserError("some values are NaN or infinite")
    # Resampled floats overshoot a little.
    if intensity_range is None and (levels.min() < -8 or levels.max() > 263):
        raise UserError(
            f"values run from {values.min():g} to {values.max():g}, not from {black} to {white}; "
            "give --intensity-range BLACK WHITE"
        )
    return levels.clip(0, 255)


def _pixels(path: Path, image: ImageFile.ImageFile, intensity_range: IntensityRange) -> Decoded:
    mode, peak = image.mode, None
    deep_colour = bool(image.tile) and _raw_mode(image.tile[0]).startswith(_DEEP_COLOUR)
    if deep_colour or mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
        if deep_colour:
            values, mode = values.astype(np.uint16) << 8 | _low_bytes(path), f"{mode};16"
        levels = to_levels(values[..., :3], intensity_range)
        peak = float(levels.max())
        colour = np.broadcast_to(levels.round().astype(np.uint8), (*levels.shape[:2], 3))
        pixels = np.dstack([colour, (values[..., 3:] / 257).round().astype(np.uint8)])
    else:
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))

    if pixels.shape[-1] == 4:
        ink = (255 - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:]
        pixels = 255 - ((ink + 127) // 255).astype(np.uint8)
    return Decoded(np.array(_upright(pixels, image), order="C"), mode, peak)


def _upright(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    # Not `exif_transpose`: it writes the tags back, and fails on odd ones.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def _raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _low_bytes(path: Path) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. With the byte order swapped, it is the low."""
    with _open(path) as image:
        for index, tile in enumerate(image.tile):
            raw = _raw_mode(tile)
            swapped = raw[:-1] + ("L" if raw.endswith("B") else "B")
            args = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            image.tile[index] = tile._replace(args=args)
        return np.asarray(image)


def _open(path: Path) -> ImageFile.ImageFile:
    return Image.open(path, formats=_formats())


@functools.cache
def _formats() -> tuple[str, ...]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.preinit()
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_STILL | _NOT_SAFE)


@functools.cache
def _suffixes() -> set[str]:
    formats = _formats()
    known = Image.registered_extensions()
    return {suffix for suffix, name in known.items() if name in formats} | _HEIC_SUFFIXES


def _why_unidentified(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(12)
    if not head:
        return "the file is empty"
    if head[4:] in _HEIC_BRANDS and "HEIF" not in _formats():
        return "HEIC needs the 'heic' extra: pip install '.[heic]' in the project's folder"
    return "the content is not an image in any known format"
