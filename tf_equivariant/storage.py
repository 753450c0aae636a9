"""Writing whole or not at all, and the versions of the stored formats."""

import csv
import itertools
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.errors import UserError

# Raising one of these needs a migration from every older version, and a new test fixture.
FORMAT_VERSIONS = {"run": 1, "export": 1, "feature file": 1, "clustering": 1}


def check_version(kind: str, found: int, where: object) -> None:
    """Refuses what a later release wrote."""
    if found > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{where} has {kind} format {found}, and this release reads up to "
            f"{FORMAT_VERSIONS[kind]}; upgrade tf-equivariant"
        )


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden name beside `path`; the file or folder written there then becomes `path`.

    The contents reach the disk before the rename, so a kill or a power cut leaves either the old
    `path` or the whole new one.
    """
    if path.is_dir():
        raise UserError(f"{path} is a folder; give a name that is free, or a file's")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        for part in (*partial.rglob("*"), partial):
            _sync(part)
        partial.replace(path)
        _sync(path.parent)
    finally:
        _remove(partial)


def clear_staged(folder: Path) -> None:
    """Removes what killed writers left in `folder`. The caller must hold the folder's lock."""
    for partial in folder.glob(".partial-*"):
        _remove(partial)


def write_json(path: Path, value: Any) -> None:
    with staged(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f'{path} must hold one JSON object, as in {{"name": value}}')
    return value


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with staged(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads every array of an `.npz` file. Checksums are verified, and pickles never loaded."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} holds pickled Python objects, which are never loaded; save arrays of "
                "numbers or of str (labels.astype(str)), with images all of one size"
            ) from error
        raise UserError(f"{path} is damaged or is not an .npz file ({error})") from error


def write_csv(
    path: Path,
    columns: Mapping[str, Sequence[Any] | np.ndarray],
    wide: tuple[Sequence[str], Iterable[Iterable[Any]]] | None = None,
) -> None:
    """Writes a table that a spreadsheet shows as it is.

    Args:
        path: The file.
        columns: Values by heading.
        wide: More headings, and their values a row at a time.
    """
    # Without a byte-order mark Excel garbles other scripts; plain ASCII needs none.
    plain = all(str(cell).isascii() for column in columns.values() for cell in column)
    headings, rest = wide or ((), itertools.repeat(()))
    with (
        staged(path) as partial,
        partial.open("w", -1, "utf-8" if plain else "utf-8-sig", "backslashreplace", "") as file,
    ):
        writer = csv.writer(file)
        writer.writerow([*columns, *headings])
        for row, more in zip(zip(*columns.values(), strict=True), rest, strict=False):
            writer.writerow([*map(_as_text, row), *more])


def _as_text(cell: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@", "'"))
    return f"'{cell}" if risky else cell


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff"):
        raise UserError(
            f"a picture's name must end in .png, .jpg, .webp or .tif, and {path} does not"
        )


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Writes uint8 [H, W, 3] in the format that the name says."""
    from PIL import Image

    check_picture_name(path)
    with staged(path) as partial:
        Image.fromarray(pixels).save(partial)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
