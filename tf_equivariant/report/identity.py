"""Checksums and keys by which the page recognises an image that was labelled in another report.

Ids alone cannot: two data sets may both have `0.png`, and all local pages share one storage.
Paths and model fingerprints cannot either, since projects move and models are retrained.
"""

import base64
import functools
import hashlib
import json
import unicodedata
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.features.files import Features

# Bytes to read at a time, so that a large stack need not fit in memory.
_BLOCK = 1 << 20
# 2³² over the golden ratio. CRC-32 is linear, so unmixed it would sample numbered ids in patterns.
_MIXER = np.uint32(0x9E3779B1)


def storage_key(*parts: Any) -> str:
    """Returns a key in the browser's storage that depends on all the parts."""
    return f"tf-equivariant {hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]}"


def id_checksums(ids: np.ndarray) -> np.ndarray:
    """Returns a checksum [N] of each id, as `idChecksum` in `page/identity.js` computes it."""
    normalised = (unicodedata.normalize("NFC", name).strip() for name in ids)
    crcs = [zlib.crc32(name.encode("utf-16-le", "surrogatepass")) for name in normalised]
    return (np.array(crcs, np.uint32) * _MIXER).astype("<u4")


def pixel_checksum(intensities: np.ndarray) -> int:
    """Returns the CRC-32 of an image [H, W, C] at its own size."""
    return zlib.crc32(np.ascontiguousarray(intensities).data)


def signatures(
    features: Features, rows: np.ndarray, folder: Path | None, decoded: Sequence[int | None]
) -> list[str]:
    """Returns "FILE.PIXELS.INPUT" for each row: three checksums, each empty if it is unknown.

    Each survives what another does not. The file's is the same however a model reads the image.
    The pixels' survives edited metadata, and serves images that have no file of their own. That
    of the model's input is known even when the images are not found.

    Args:
        features: The images' features.
        rows: The rows [n] to describe.
        folder: The folder that the ids are relative to, if they name files.
        decoded: Each of those rows' `pixel_checksum`, or None if the image was not found.
    """
    of_file = functools.cache(_file_checksum)
    inputs = features.values if features.digests is None else features.digests
    ids = features.catalog.ids[rows]
    files = (of_file(image_file(folder, name)) if folder else None for name in ids)
    return [
        ".".join(map(_as_text, (file, pixels, zlib.crc32(inputs[row].tobytes()))))
        for row, file, pixels in zip(rows, files, decoded, strict=True)
    ]


def image_file(folder: Path, name: str) -> Path:
    """Returns the file that holds the image with this id, which may be one frame of a stack."""
    return folder / name if (folder / name).exists() else folder / file_and_frame(name)[0]


def _file_checksum(path: Path) -> int | None:
    with suppress(OSError), path.open("rb") as file:
        checksum = 0
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
        return checksum
    return None


def _as_text(checksum: int | None) -> str:
    return "" if checksum is None else base64.b64encode(checksum.to_bytes(4)).decode().rstrip("=")
