"""Checkpoints: one `.npz` file each, with every variable by name and the run's position."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import (
    FORMAT_VERSIONS,
    check_version,
    parsed,
    read_arrays,
    write_arrays,
)

if TYPE_CHECKING:
    import keras

    from tf_equivariant.recipes.method import Method

logger = logging.getLogger(__name__)

# Checkpoints kept in a run, so that a damaged one has others to fall back on.
_CHECKPOINTS_KEPT = 3


@dataclasses.dataclass
class Position:
    """How far a run has got. The step alone fixes the random draws and the next batch."""

    step: int = 0
    seconds: float = 0.0
    examples_per_second: float = 0.0


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    position: Position
    arrays: dict[str, np.ndarray]
    version: int

    def named_arrays(self, weight_names: Callable[[], Iterable[str]]) -> dict[str, np.ndarray]:
        """Returns the arrays as `named_variables` names them; see `upgraded_checkpoint`."""
        return migrations.upgraded_checkpoint(self.arrays, self.version, weight_names, self.path)

    def restore(self, variables: Mapping[str, keras.Variable]) -> None:
        """Assigns the stored values to the `named_variables` of the same network."""
        arrays = self.named_arrays(lambda: [n for n in variables if n.startswith("model/")])
        for name, variable in variables.items():
            stored = arrays.get(name)
            if stored is None or stored.shape != tuple(variable.shape):
                found = "missing" if stored is None else list(stored.shape)
                raise UserError(
                    f"{self.path} is of another network: {name} is {found} there, and "
                    f"{list(variable.shape)} here; use that run's method, preset and image size"
                )
            variable.assign(stored)


def named_variables(
    model: Method, optimizer: keras.Optimizer | None = None
) -> dict[str, keras.Variable]:
    """Returns every variable by name. `tf.train.Checkpoint` would skip layers in containers."""
    slots = optimizer.variables if optimizer else []
    return {f"model/{name}": weight for name, weight in model.named_weights().items()} | {
        f"optimizer/{index}": slot for index, slot in enumerate(slots)
    }


def save_checkpoint(
    folder: Path, position: Position, variables: Mapping[str, keras.Variable]
) -> None:
    # Variables are copied one at a time, since with Adam they are three times the model's size.
    if not all(np.isfinite(variable.numpy()).all() for variable in variables.values()):
        raise diverged(position.step)
    path = folder / f"step-{position.step:09d}.npz"
    progress = json.dumps(dataclasses.asdict(position))
    write_arrays(
        path, {**variables, "position": progress, "format_version": FORMAT_VERSIONS["run"]}
    )
    # Any later ones are damaged, or the run would have started from them.
    for old in [each for each in _paths(folder) if each <= path][:-_CHECKPOINTS_KEPT]:
        old.unlink()


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """Returns the newest checkpoint that is not damaged."""
    paths = _paths(folder)
    for path in reversed(paths):
        try:
            arrays = read_arrays(path)
            position = parsed(Position, json.loads(str(arrays.pop("position"))), path)
        except (ValueError, KeyError):
            logger.warning("the checkpoint %s is damaged; trying the one before", path)
        else:
            version = check_version("run", arrays.pop("format_version", 1), path)
            return Checkpoint(path, position, arrays, version)
    if paths:
        raise UserError(f"every checkpoint in {folder} is damaged; give a new --run-dir")
    return None


def has_trained(folder: Path) -> bool:
    """Returns whether a folder holds a checkpoint later than step 0."""
    return any(int(path.stem.removeprefix("step-")) for path in _paths(folder))


def diverged(step: int) -> UserError:
    return UserError(
        f"training diverged: a value was not finite at step {step}, and was not saved; "
        "try a lower --learning-rate or --clip-norm 1, in a new --run-dir"
    )


def _paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 9 + ".npz"))
