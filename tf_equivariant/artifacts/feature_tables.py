"""Reads features from the CSV that `embed` writes: `id`, any `label` and `split`, `f0`, `f1`..."""

import csv
import re
from pathlib import Path

import numpy as np

from tf_equivariant.data.dataset import UNLABELLED
from tf_equivariant.data.tables import unescaped
from tf_equivariant.errors import UserError

# The feature file's key for each column of text.
_KEYS = {"id": "ids", "label": "labels", "split": "splits"}


def read_feature_table(path: Path) -> dict[str, np.ndarray]:
    """Returns a feature file's arrays: "features" [N, D]; and any "ids", "labels" and "splits"."""
    vectors = []
    # A row at a time, since the text of all the numbers is many times the size of the array.
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, strict=True)
        try:
            headings = next(reader, [])
            numeric = [at for at, name in enumerate(headings) if re.fullmatch(r"f\d+", name)]
            if not numeric:
                raise ValueError("there are no columns headed f0, f1 and so on")
            texts: dict[int, list[str]] = {headings.index(h): [] for h in _KEYS if h in headings}
            for row in filter(any, reader):
                if len(row) != len(headings):
                    raise ValueError(f"it has {len(row)} cells under {len(headings)} headings")
                vectors.append(np.array([row[at] for at in numeric], np.float32))
                for at, cells in texts.items():
                    cells.append(unescaped(row[at]))
        except (csv.Error, ValueError) as error:
            where = f"{path}, line {reader.line_num}"
            raise UserError(f"{where}: {error}; make the file with `embed`") from error
    arrays = {_KEYS[headings[at]]: np.array(cells, str) for at, cells in texts.items()}
    labels = arrays.get("labels", [])
    # Numbered classes stay numbers, as in an .npz file, where 2 comes before 10.
    if len(labels) and all(re.fullmatch(r"|0|[1-9][0-9]{0,8}", label) for label in labels):
        arrays["labels"] = np.array([int(label or UNLABELLED) for label in labels])
    return {"features": np.array(vectors), **arrays}
