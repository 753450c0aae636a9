"""The report's thumbnails, as JPEG sprite sheets: as they are, and rotated upright by a model."""

import base64
import io
import itertools
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike
from tf_equivariant.data.images import conform
from tf_equivariant.exports.manifest import read_manifest
from tf_equivariant.exports.model import Model, loaded
from tf_equivariant.features.files import Features
from tf_equivariant.features.source_images import THUMBNAIL_SIDE, Pixels, thumbnail
from tf_equivariant.report.identity import pixel_checksum

# Thumbnails along each side of a sheet. Larger sheets mean fewer for the browser to decode.
_ACROSS = 16
# The most pixels in all the sheets together. A browser holds four bytes for each.
_MAX_PIXELS = 47_000_000
# The side of JPEG's blocks in pixels. A block must not straddle two thumbnails.
_JPEG_BLOCK = 16


def upright_model(features: Features, given: Model | PathLike | None) -> Model | None:
    """Returns the features' model if it can rotate images upright: `given`, or the recorded one."""
    if given is not None:
        model = loaded(given)
        features.require_fingerprint(model.manifest.fingerprint, "the model")
        return model if "upright" in model.manifest.signatures else None
    # The recorded model may have been deleted or replaced, and the report does not need it.
    with suppress(UserError, OSError):
        if features.model:
            manifest = read_manifest(features.model)
            if manifest.fingerprint == features.fingerprint and "upright" in manifest.signatures:
                return loaded(features.model)
    return None


def make_sheets(
    pixels: Pixels, rows: np.ndarray, upright: Model | None
) -> tuple[dict[str, Any], list[int | None]]:
    """Makes the sprite sheets of these rows' images, and reads each image once.

    Returns:
        "side", "across", and the "plain" and "upright" sheets in base 64, which are empty if no
        image was found; and each row's `pixel_checksum`, or None if its image was not found.
    """
    samples = (pixels.intensities(row) for row in rows[:: len(rows) // 20 + 1])
    original_side = max(
        (max(each.shape[:2]) for each in samples if each is not None), default=THUMBNAIL_SIDE
    )
    # Small images are doubled, since JPEG would blur their pixels.
    side = min(
        THUMBNAIL_SIDE, 2 * original_side + _JPEG_BLOCK - 1, int((_MAX_PIXELS / len(rows)) ** 0.5)
    )
    side -= side % _JPEG_BLOCK

    def read(image: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, int]:
        prepared = conform(image[None], upright.manifest.image) if upright else None
        return thumbnail(image, side), prepared, pixel_checksum(image)

    sheets: dict[str, list[str]] = {"plain": [], "upright": []}
    checksums: list[int | None] = []
    results = pixels.each(read, rows)
    while part := list(itertools.islice(results, _ACROSS**2)):
        found = {cell: each for cell, each in enumerate(part) if each}
        checksums += [each[2] if each else None for each in part]
        sheets["plain"].append(_sheet({cell: each[0] for cell, each in found.items()}, side))
        if upright:
            tiles = []
            if found:
                prepared = np.concatenate([each[1] for each in found.values()])
                rotated = upright.run_prepared("upright", prepared)["images"]
                tiles = [thumbnail(image, side) for image in rotated]
            sheets["upright"].append(_sheet(dict(zip(found, tiles, strict=True)), side))
    if all(each is None for each in checksums):
        sheets = {"plain": [], "upright": []}
    return {"side": side, "across": _ACROSS, **sheets}, checksums


def cut_thumbnails(sheets: dict[str, Any], rows: np.ndarray, side: int) -> np.ndarray:
    """Returns these rows' grey thumbnails from `make_sheets`'s sheets: uint8 [n, side, side]."""
    across, tile_side, thumbnails = sheets["across"], sheets["side"], []
    for row in rows.tolist():
        number, cell = divmod(row, across**2)
        top, left = (tile_side * index for index in divmod(cell, across))
        with Image.open(io.BytesIO(base64.b64decode(sheets["plain"][number]))) as sheet:
            # Only the luminance is decoded, since colour bleeds between neighbouring tiles.
            sheet.draft("L", sheet.size)
            tile = sheet.crop((left, top, left + tile_side, top + tile_side))
        thumbnails.append(np.asarray(tile.resize((side, side))))
    return np.array(thumbnails)


def _sheet(tiles: dict[int, np.ndarray], side: int) -> str:
    lines = max(tiles, default=0) // _ACROSS + 1
    cells = np.full((lines, side, _ACROSS, side, 3), 255, np.uint8)
    for cell, tile in tiles.items():
        cells[cell // _ACROSS, :, cell % _ACROSS] = tile
    picture = Image.fromarray(cells.reshape(lines * side, -1, 3))
    picture.save(buffer := io.BytesIO(), "JPEG", quality=80, optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()
