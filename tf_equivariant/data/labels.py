"""Labels and names, from arrays."""

from collections.abc import Sequence

import numpy as np

from tf_equivariant.data.dataset import UNLABELLED
from tf_equivariant.errors import UserError

Label = int | str | None

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
}


def as_text(array: np.ndarray) -> np.ndarray:
    """Returns an array of Python strings. Bytes are taken for UTF-8, as file names are."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "surrogateescape")
    return np.asarray(array).astype(str).astype(object)


def label_column(array: np.ndarray, count: int) -> list[Label]:
    """Reads `count` labels from a vector, a column or one-hot rows. NaN, "" and -1 are unknown."""
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        array = array.argmax(1) if (array.sum(1) == 1).all() else array
    if array.size != count or count not in array.shape:
        raise UserError(
            f"{count} rows need one label each, not labels of shape {list(array.shape)}"
        )
    array = array.ravel()
    if array.dtype.kind in "SU":
        return [name.strip() or None for name in as_text(array)]
    numbers = np.nan_to_num(array.astype(float), nan=UNLABELLED)
    if (numbers != numbers.round()).any() or (numbers < UNLABELLED).any():
        raise UserError("labels must be names or whole numbers from 0, with -1 for unknown")
    return [None if number == UNLABELLED else int(number) for number in numbers]


def encode_labels(values: Sequence[Label]) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Returns a `Catalog`'s labels and class names. Numbers stay as they are."""
    known = set(values) - {None}
    if not known:
        return None, ()
    if all(isinstance(value, int) for value in known):
        return np.array([UNLABELLED if value is None else value for value in values], np.int64), ()
    names = tuple(sorted(set(map(str, known))))
    index = {name: number for number, name in enumerate(names)}
    numbers = [UNLABELLED if value is None else index[str(value)] for value in values]
    return np.array(numbers, np.int64), names
