"""Features that stay in their files, and are read a few rows at a time.

Code that takes `Rows` works on an array and on `StoredRows` alike, if it indexes by rows and passes
over all of them with `chunks`. The rows are read, not memory-mapped: a map's pages count towards a
process's resident memory, so one pass over a file would cost as much as holding it.
"""

import itertools
import os
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tf_equivariant.core.errors import UserError

# Rows at a time, which bounds the memory of what is computed from them.
_CHUNK = 5_000
_BLOCK_BYTES = 2**24
# The header before each member of a zip file. It ends with the lengths of two fields that follow.
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Part(NamedTuple):
    """An uncompressed array in one file."""

    path: Path
    state: tuple[int, ...]  # of the file, when its checksum was verified
    offset: int  # bytes before the first row
    dtype: np.dtype
    shape: tuple[int, int]

    def read(self, rows: np.ndarray, into: np.ndarray) -> None:
        """Fills `into` [n, D] with these rows [n]. Each run of consecutive rows is one read."""
        row_bytes = self.shape[1] * self.dtype.itemsize
        with self.path.open("rb") as file:
            if _state(os.fstat(file.fileno())) != self.state:
                raise UserError(f"{self.path} was replaced while it was in use; open it again")
            for start, end in _runs(np.diff(rows) != 1):
                file.seek(self.offset + int(rows[start]) * row_bytes)
                values = np.frombuffer(file.read((end - start) * row_bytes), self.dtype)
                into[start:end] = values.reshape(end - start, -1)


class StoredRows:
    """Features [N, D] in one file or several. Any index of rows gives a float32 array."""

    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self._numbers = np.arange(self._starts[-1])
        self.shape = len(self._numbers), parts[0].shape[1]
        self.is_float32 = all(part.dtype == np.float32 for part in parts)

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """Verifies the checksum of an `.npz` file's `features`, and leaves them in the file.

        Returns None unless they are an intact, uncompressed array [N, D] of floats, row by row.
        """
        with (
            suppress(KeyError, ValueError, EOFError, zipfile.BadZipFile),
            path.open("rb") as file,
            zipfile.ZipFile(file) as archive,
        ):
            entry = archive.getinfo("features.npy")
            if entry.compress_type != zipfile.ZIP_STORED:
                return None
            with archive.open(entry) as member:
                if np.lib.format.read_magic(member) != (1, 0):
                    return None
                (count, width), by_column, dtype = np.lib.format.read_array_header_1_0(member)
                header_bytes = member.tell()
                is_whole = 0 < count * width * dtype.itemsize == entry.file_size - header_bytes
                if by_column or dtype.kind != "f" or not is_whole:
                    return None
                while member.read(_BLOCK_BYTES):  # `zipfile` verifies the checksum at the end.
                    pass
            file.seek(entry.header_offset)
            field_lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            offset = file.tell() + sum(field_lengths) + header_bytes
            state = _state(os.fstat(file.fileno()))
            return cls([_Part(path.absolute(), state, offset, dtype, (count, width))])
        return None

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        return cls([part for each in several for part in each._parts])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        rows = np.ravel(wanted := self._numbers[index])
        values = np.empty((len(rows), self.shape[1]), np.float32)
        owners = np.searchsorted(self._starts, rows, "right") - 1
        for start, end in _runs(np.diff(owners) != 0) if len(rows) else ():
            owner = owners[start]
            self._parts[owner].read(rows[start:end] - self._starts[owner], values[start:end])
        return values.reshape(*np.shape(wanted), self.shape[1])


Rows = np.ndarray | StoredRows


def chunks(values: Rows) -> Iterator[np.ndarray]:
    """Yields features [N, D] in order, as arrays of a few thousand rows."""
    return (values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK))


def concatenated(several: Sequence[Rows]) -> Rows:
    """Puts sets of features end to end. They stay in their files if all of them are there."""
    stored = [each for each in several if isinstance(each, StoredRows)]
    if len(stored) == len(several):
        return StoredRows.joined(stored)
    return np.concatenate([each[:] for each in several])


def _runs(breaks: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields the bounds of each run of n items, given whether one ends after each item [n − 1]."""
    return itertools.pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1])


def _state(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
