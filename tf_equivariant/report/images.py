"""What the report holds of each image: thumbnails in JPEG sprite sheets, and checksums.

By the checksums, the page recognises an image that was labelled in another report. Ids alone
cannot: two data sets may both have `0.png`, and all local pages share one storage. Paths and model
fingerprints cannot either, since projects move and models are retrained.
"""

import base64
import functools
import hashlib
import io
import itertools
import json
import unicodedata
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike
from tf_equivariant.data.id_matching import locate_image
from tf_equivariant.data.images import conform
from tf_equivariant.exports.model import Model, loaded
from tf_equivariant.features.files import Features
from tf_equivariant.features.source_images import THUMBNAIL_SIDE, Pixels, thumbnail

# The side of a thumbnail in pixels, unless the set is too large for the report to hold that.
LARGE_SIDE = 192
# Thumbnails along each side of a sheet. Larger sheets mean fewer for the browser to decode.
_ACROSS = 16
# The most pixels in all the sheets together. A browser holds four bytes for each.
_MAX_PIXELS = 47_000_000
# The side of JPEG's blocks in pixels. A block must not straddle two thumbnails.
_JPEG_BLOCK = 16

# Bytes to read at a time, so that a large stack need not fit in memory.
_BLOCK = 1 << 20
# 2³² over the golden ratio. CRC-32 is linear, so unmixed it would sample numbered ids in patterns.
_MIXER = np.uint32(0x9E3779B1)


def upright_model(features: Features, given: Model | PathLike | None) -> Model | None:
    """Returns the features' model if it can rotate images upright: `given`, or the recorded one."""
    if given is not None:
        model = loaded(given)
        features.require_fingerprint(model.manifest.fingerprint, "the model")
        return model if "upright" in model.manifest.signatures else None
    # The recorded model may have been deleted or replaced, and the report does not need it.
    with suppress(UserError, OSError):
        if features.model:
            return upright_model(features, features.model)
    return None


def make_sheets(
    pixels: Pixels, rows: np.ndarray, upright: Model | None
) -> tuple[dict[str, Any], list[int | None]]:
    """Makes the sprite sheets of these rows' images, and reads each image once.

    Returns:
        "side", "across", and the "plain" and "upright" sheets in base 64, which are empty if no
        image was found; and the CRC-32 of each row's pixels, or None if it was not found.
    """
    samples = (pixels.intensities(row) for row in rows[:: len(rows) // 20 + 1])
    original_side = max(
        (max(each.shape[:2]) for each in samples if each is not None), default=THUMBNAIL_SIDE
    )
    # Small images are doubled, since JPEG would blur their pixels.
    side = min(
        LARGE_SIDE, 2 * original_side + _JPEG_BLOCK - 1, int((_MAX_PIXELS / len(rows)) ** 0.5)
    )
    side -= side % _JPEG_BLOCK

    def read(image: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, int]:
        prepared = conform(image[None], upright.manifest.image) if upright else None
        return thumbnail(image, side), prepared, zlib.crc32(np.ascontiguousarray(image).data)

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


def storage_key(*parts: Any) -> str:
    """Returns a key in the browser's storage that depends on all the parts."""
    return f"tf-equivariant {hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]}"


def id_checksums(ids: np.ndarray) -> np.ndarray:
    """Returns a checksum [N] of each id, as `page/offline/identity.js` computes it."""
    normalised = (unicodedata.normalize("NFC", name).strip() for name in ids)
    crcs = [zlib.crc32(name.encode("utf-16-le", "surrogatepass")) for name in normalised]
    return (np.array(crcs, np.uint32) * _MIXER).astype("<u4")


def signatures(
    features: Features, rows: np.ndarray, folder: Path | None, decoded: Sequence[int | None]
) -> list[str]:
    """Returns "FILE.PIXELS.INPUT" for each row: three checksums, each empty if it is unknown.

    The file's checksum is the same however a model reads the image. The checksum of the pixels
    survives edited metadata, and serves images that have no file of their own. The checksum of the
    model's input is known even when the images are not found.

    `folder` is where the ids' files are, if they have any. `decoded` is from `make_sheets`.
    """
    of_file = functools.cache(_file_checksum)
    inputs = features.values if features.digests is None else features.digests
    ids = features.catalog.ids[rows]
    files = (of_file(locate_image(folder / name)[0]) if folder else None for name in ids)
    return [
        ".".join(map(_as_text, (file, pixels, zlib.crc32(inputs[row].tobytes()))))
        for row, file, pixels in zip(rows, files, decoded, strict=True)
    ]


def _file_checksum(path: Path) -> int | None:
    with suppress(OSError), path.open("rb") as file:
        checksum = 0
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
        return checksum
    return None


def _as_text(checksum: int | None) -> str:
    return "" if checksum is None else base64.b64encode(checksum.to_bytes(4)).decode().rstrip("=")
