"""What an export keeps so that `load_keras` can rebuild its encoder: a blueprint, and weights.

A weight that the signatures read is in the SavedModel's own checkpoint already, and is not stored
twice. The others, such as those that were folded into constants, are in `ENCODER`.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import read_arrays

ENCODER = Path("assets.extra", "encoder.npz")


class StoredEncoder(NamedTuple):
    blueprint: dict[str, Any]  # as `recipes.extractor` describes it
    weights: Mapping[str, tf.Variable | np.ndarray]  # by name

    def write(self, version: Path, saved: Sequence[tf.Variable]) -> None:
        """Writes the file. `saved` is the list that the SavedModel calls `weights`."""
        index_of = {id(variable): index for index, variable in enumerate(saved)}
        indices = {k: index_of[id(v)] for k, v in self.weights.items() if id(v) in index_of}
        arrays = {k: np.asarray(v) for k, v in self.weights.items() if k not in indices}
        contents = json.dumps({"blueprint": self.blueprint, "checkpointed": indices})
        np.savez(version / ENCODER, allow_pickle=False, contents=contents, **arrays)


def read_encoder(version: Path, saved: Any = None) -> StoredEncoder | None:
    """Returns a version's encoder, unless it keeps none.

    If the SavedModel is loaded already, as `saved`, the weights that it holds are its variables.
    """
    if not (version / ENCODER).is_file():
        return None
    arrays = read_arrays(version / ENCODER)
    try:
        contents = json.loads(str(arrays.pop("contents")))
        checkpoint = tf.train.load_checkpoint(str(version / "variables" / "variables"))
        for name, index in contents["checkpointed"].items():
            key = f"weights/{index}/.ATTRIBUTES/VARIABLE_VALUE"
            arrays[name] = saved.weights[index] if saved else checkpoint.get_tensor(key)
        return StoredEncoder(contents["blueprint"], arrays)
    except (KeyError, ValueError, IndexError, tf.errors.OpError) as error:
        raise UserError(f"the export {version} is damaged; copy or export it again") from error
