"""`train`: a trainer as a Python function. `trainer` carries out the run."""

from pathlib import Path
from typing import Any

from tf_equivariant.data.in_memory import Data, training_settings
from tf_equivariant.exports.model import Model, load
from tf_equivariant.recipes import preset_config
from tf_equivariant.training import trainer


def train(
    data: Data, method: str = "aetv2", *, preset: str = "fast", **settings: Any
) -> Model | None:
    """Starts or resumes a run, as `python -m trainers.METHOD` does.

    Args:
        data: Anything that `--data` takes; or an array, a list of paths or a finite
            `tf.data.Dataset`, whose `labels` may be an array too. Those are saved in `run_dir`, or
            else in the cache, so that the run can resume.
        method: A trainer's name, or one given to `register_method`.
        preset: The settings to start from.
        settings: Any flag, by its name with underscores, such as `minutes=3` or `run_dir="run"`.

    Returns:
        The export, loaded. Of several workers, all but the chief get None.

    Example:
        >>> from tf_equivariant import train
        >>> model = train("digits", "ae", steps=2, hidden_sizes=[16], run_dir="run")
        >>> model.manifest.method
        'ae'
    """
    folder = Path(settings["run_dir"]) if settings.get("run_dir") else None
    given = training_settings(data, folder, **settings)
    summary = trainer.train(preset_config(method, preset, **given))
    return load(summary["export"]) if summary else None
