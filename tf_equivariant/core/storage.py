"""Atomic writes, and the versions of the stored formats.

Write to the name that `staged` yields, or call `write_json` or `write_arrays`, which do. On
reading, `check_version` and `parsed` turn a newer or damaged file into a one-line error.
"""

import json
import os
import re
import shutil
import sys
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import prepare_replacement

T = TypeVar("T")

# Raising one of these needs a migration from every older version, and a new test fixture.
FORMAT_VERSIONS = {
    "run": 2,
    "export": 2,
    "feature file": 1,
    "clustering": 2,
    "overview": 1,
    "label history": 1,
}
_PARTIAL = re.compile(r"\.partial-[0-9a-f]{8}")


def check_version(kind: str, found: Any, where: object) -> int:
    """Returns a stored `format_version` as a number, and refuses what a later release wrote."""
    try:
        version = float(found)
    except (TypeError, ValueError) as error:
        raise UserError(f"{where} has no format_version that is a number") from error
    if not version <= FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{where} has {kind} format {version:g}, and this release reads up to "
            f"{FORMAT_VERSIONS[kind]}; upgrade tf-equivariant"
        )
    return int(max(version, 1))


def parsed(kind: type[T], stored: Any, where: object) -> T:
    """Validates stored JSON as a `kind`, or raises one line that names the key at fault."""
    try:
        return TypeAdapter(kind).validate_python(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        reason = "is missing" if fault["type"] == "missing" else f"is wrong ({fault['msg']})"
        raise UserError(f"{where} is damaged: {key!r} {reason}") from error


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden name beside `path`; the file or folder written there then becomes `path`.

    The contents reach the disk before the rename, so a kill or a power cut leaves either the old
    `path` or the whole new one. What a kill leaves beside it goes at the next write to the folder.
    """
    if path.is_dir():
        raise UserError(f"{path} is a folder; give a name that is free, or a file's")
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_staged(path.parent)
    stem = f".partial-{uuid.uuid4().hex[:8]}"
    partial, lock = path.with_name(stem + path.suffix), path.with_name(f"{stem}-lock")
    try:
        with FileLock(lock):
            yield partial
            for part in (*partial.rglob("*"), partial):
                _sync(part)
            prepare_replacement(path, partial)
            partial.replace(path)
            _sync(path.parent)
    except OSError as error:
        if stem in str(error.filename):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        _remove(partial)
        _remove(lock)


def clear_staged(folder: Path) -> None:
    """Removes what killed writers left in `folder`. A live one holds a lock, and is left alone."""
    for partial in list(folder.glob(".partial-*")):
        if stem := _PARTIAL.match(partial.name):
            lock = folder / f"{stem[0]}-lock"
            with suppress(OSError):
                FileLock(lock).acquire(blocking=False).lock.release()
                _remove(partial)
                _remove(lock)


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


def read_arrays(path: Path, without: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Reads the arrays of an `.npz` file. Checksums are verified, and pickles never loaded."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files if key not in without}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} holds pickled Python objects, which are never loaded; save arrays of "
                "numbers or of str (labels.astype(str)), with images all of one size"
            ) from error
        raise UserError(f"{path} is damaged or is not an .npz file ({error})") from error


def _sync(path: Path) -> None:
    # Windows opens no folders, and flushes only what is open for writing.
    if path.is_dir() and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    """Removes a file or a folder. It never raises, which would hide the error being handled."""
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
