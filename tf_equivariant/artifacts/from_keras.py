"""Exports a model that Keras's own `fit` has trained."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.artifacts.export import export_model
from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike, as_path
from tf_equivariant.recipes.method import Method
from tf_equivariant.settings import Config, TrainingSettings

_WHITENING_SAMPLE = 3_000


class _Fitted(Config):
    def flat(self) -> dict[str, Any]:
        """Leaves out the trainer's settings, which played no part."""
        return dataclasses.asdict(self.model)


def export(
    model: Method,
    export_dir: PathLike,
    images: np.ndarray | None = None,
    class_names: Sequence[str] = (),
) -> Path:
    """Adds a version to an export folder, which `load` and every verb then take.

    Args:
        model: One of `tf_equivariant.methods`, or your own subclass of `Method`, in any precision.
        export_dir: The folder.
        images: Training images [N, H, W, C]. With them, a method that ends in a whitening gets it
            fitted, as the trainers do. `model` itself is left as it is.
        class_names: Those of a supervised model's classes.

    Returns:
        The version's path.
    """
    if not isinstance(model, Method):
        raise UserError(
            f"export takes a model of tf_equivariant.methods, not {type(model).__name__}"
        )
    folder = as_path(export_dir, "export_dir")
    copy = type(model).from_config({**model.get_config(), "dtype": "float32"})
    copy.set_weights(model.get_weights())
    if images is not None and copy.whitening and not copy.whitening.adapted:
        rows = np.random.default_rng(0).permutation(len(images))[:_WHITENING_SAMPLE]
        batches = np.array_split(rows, -(-len(rows) // copy.image.batch_size))
        copy.whitening.adapt(np.concatenate([copy(np.asarray(images)[each]) for each in batches]))
    optimizer = getattr(model, "optimizer", None)
    steps = int(optimizer.iterations) if optimizer else 0
    config = _Fitted(type(model).__name__.lower(), "keras", model.settings, TrainingSettings())
    return export_model(copy, config, copy.image, steps, folder, tuple(class_names))
