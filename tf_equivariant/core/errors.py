"""`UserError`, for what a user can put right, and helpers for checks and their messages."""

import errno
import os
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


class UserError(ValueError):
    """Bad input or a bad situation. The message is one line that names the cause and the fix.

    Example:
        >>> from tf_equivariant import UserError, load
        >>> try:
        ...     load("no/such/model")
        ... except UserError as error:
        ...     print("no/such/model" in str(error))
        True
    """


class Interrupted(Exception):
    """A signal stopped the run, after a checkpoint."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step:,}. The same command resumes.")
        self.signal = signal


def choose(table: Mapping[str, T], name: str, kind: str) -> T:
    """Returns `table[name]`, or raises an error that lists the choices."""
    if name not in table:
        raise UserError(f"unknown {kind} {name!r}; choose from {', '.join(table)}")
    return table[name]


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed must be from 0 to 2³² − 1, not {seed}")


def is_disk_full(error: Exception) -> bool:
    # Python, TensorFlow and SQLite each have their own type for this.
    signs = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full")
    return any(sign in str(error) for sign in signs)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Returns "1 image" or "1,200 images". Give `plural` unless it is the noun with an "s".

    A verb can follow the noun: `counted(n, "pose is", "poses are")`.
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
