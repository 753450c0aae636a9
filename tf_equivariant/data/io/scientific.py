"""Readers for NumPy `.npy`, FITS (astronomy) and MRC (electron microscopy) files."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.data.io.stack import Refusal, Stack, array_stack, from_extra

# IMOD marks its MRC files with this number ("IMOD"), and its flags follow.
_IMOD_STAMP = 1_146_047_817
_IMOD_STAMP_OFFSET = 152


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
