"""Checkpoints: one `.npz` file each, with every variable by name and the run's position."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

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

_KEPT = 3


@dataclasses.dataclass
class Position:
    """How far a run is. The step alone fixes the random draws and the place in the data."""

    step: int = 0
    seconds: float = 0.0
    examples_per_second: float = 0.0


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    position: Position
    arrays: dict[str, np.ndarray]
    version: int

    def renamed(self, model: Method) -> Self:
        """Gives a checkpoint of format 1 today's names. Both list a model's weights in order."""
        old = [name for name in self.arrays if name.startswith("model/")]
        names = dict(zip(old, named_variables(model), strict=False))
        if len(old) != len(model.weights):
            raise UserError(f"{self.path} is not of the network that its config.json describes")
        arrays = {names.get(name, name): array for name, array in self.arrays.items()}
        return dataclasses.replace(self, arrays=arrays, version=FORMAT_VERSIONS["run"])

    def restore(self, variables: Mapping[str, keras.Variable]) -> None:
        for name, variable in variables.items():
            stored = self.arrays.get(name)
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
    """Lists the variables ourselves: `tf.train.Checkpoint` skips layers in lists and dicts."""
    slots = optimizer.variables if optimizer else []
    return {f"model/{name}": weight for name, weight in model.named_weights().items()} | {
        f"optimizer/{index}": slot for index, slot in enumerate(slots)
    }


def save_checkpoint(
    folder: Path, position: Position, variables: Mapping[str, keras.Variable]
) -> None:
    # Copied one at a time, here and as they are written: with Adam they are three models' worth.
    if not all(np.isfinite(variable.numpy()).all() for variable in variables.values()):
        raise diverged(position.step)
    path = folder / f"step-{position.step:09d}.npz"
    place = json.dumps(dataclasses.asdict(position))
    write_arrays(path, {**variables, "position": place, "format_version": FORMAT_VERSIONS["run"]})
    # Any later ones are damaged, or the run would have started from them.
    for old in [each for each in _paths(folder) if each <= path][:-_KEPT]:
        old.unlink()


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """Returns the newest checkpoint that is whole."""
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
    return any(int(path.stem.removeprefix("step-")) for path in _paths(folder))


def diverged(step: int) -> UserError:
    return UserError(
        f"training diverged: a value was not finite at step {step}, and was not saved; "
        "try a lower --learning-rate or --clip-norm 1, in a new --run-dir"
    )


def _paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 9 + ".npz"))
