"""One whole run: from settings to an export and a summary."""

from contextlib import closing
from pathlib import Path
from typing import Any

from tf_equivariant.artifacts.model import Model, load
from tf_equivariant.data.given import Data, as_settings
from tf_equivariant.recipes import preset_config
from tf_equivariant.settings import Config
from tf_equivariant.training.finishing import finish
from tf_equivariant.training.fitting import fit
from tf_equivariant.training.monitor import Monitor
from tf_equivariant.training.run import open_run
from tf_equivariant.training.snapshot import Snapshot


def train(config: Config) -> dict[str, Any] | None:
    """Starts or resumes a run. The chief returns the summary, and other workers None."""
    with open_run(config) as run:
        if not run.workers.is_chief:
            fit(run)
            return None
        snapshot = Snapshot(run)
        with closing(Monitor(run, snapshot)) as monitor:
            fit(run, monitor)
            monitor.look(run.position.step)
        return finish(run, snapshot, monitor.metrics, monitor.collapsed)


def train_model(
    data: Data, method: str = "aetv2", *, preset: str = "fast", **settings: Any
) -> Model | None:
    """Starts or resumes a run, as `python -m trainers.METHOD` does.

    Args:
        data: Anything that `--data` takes; or an array of images, whose `labels` may be an array
            too. It is saved in `run_dir`, or else in the cache, so that the run can resume.
        method: A trainer's name, or one given to `register_method`.
        preset: The settings to start from.
        settings: Any flag, by its name with underscores, such as `minutes=3` or `run_dir="run"`.

    Returns:
        The export, loaded. Of several workers, all but the chief get None.
    """
    folder = Path(settings["run_dir"]) if settings.get("run_dir") else None
    given = as_settings(data, folder, **settings)
    summary = train(preset_config(method, preset).replace(**given))
    return load(summary["export"]) if summary else None
