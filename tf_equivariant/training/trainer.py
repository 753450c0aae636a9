"""One whole run: from settings to an export and a summary.

What follows the last step: the whitening, the export and the closing score.
"""

from contextlib import closing
from pathlib import Path
from typing import Any

from tf_equivariant.core.progress import doing
from tf_equivariant.core.settings import Config
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.data.loading import Data, as_settings
from tf_equivariant.exports.methods import export_model
from tf_equivariant.exports.model import Model, load
from tf_equivariant.recipes import preset_config
from tf_equivariant.recipes.method import Method
from tf_equivariant.training.building import build_model
from tf_equivariant.training.checkpoints import named_variables, save_checkpoint
from tf_equivariant.training.joining import alone, beside, load_encoder
from tf_equivariant.training.loop import fit
from tf_equivariant.training.monitor import Monitor, Snapshot
from tf_equivariant.training.run import Run, open_run
from tf_equivariant.training.run_folder import Record, RunFolder, default_folders

# The closing score uses a sample, so that it takes seconds on any data.
_SCORE_VOTERS = 10_000
_WHITENING_SAMPLE = 3_000


def finish(
    run: Run, snapshot: Snapshot, metrics: dict[str, float], collapsed: bool
) -> dict[str, Any]:
    """Exports and scores the model; returns what it writes to `summary.json`."""
    position, path = run.position, run.folder.summary_file
    snapshot.take()
    if _whiten(run, snapshot):
        variables = run.variables | named_variables(snapshot.model)
        save_checkpoint(run.folder.checkpoints, position, variables)
    export = _export(snapshot.model, run.record, position.step, run.export_dir)
    # A finished run that is started again trains no step, and keeps its last losses.
    earlier = read_json(path).get("metrics", {}) if run.resumed_from_step and path.exists() else {}
    scores, scored_on = _scores(run, snapshot)
    summary = {
        "steps": position.step,
        "resumed_from_step": run.resumed_from_step,
        "seconds": position.seconds,
        "examples_per_second": position.examples_per_second,
        "metrics": {**earlier, **metrics, **scores},
        "scored_on": scored_on,
        "collapsed": collapsed,
        "export": str(export.resolve()),
    }
    write_json(path, summary)
    return summary


def export_run(run: Path, export_dir: Path | None = None) -> Path:
    """Exports a run's newest checkpoint, finished or not; returns the version's path."""
    folder = RunFolder(run)
    record, checkpoint = folder.record(), folder.checkpoint()
    model = build_model(record.config, record.image)
    checkpoint.restore(named_variables(model))
    destination = export_dir or default_folders(record.config)[1]
    return _export(model, record, checkpoint.position.step, destination)


def _export(model: Method, record: Record, step: int, folder: Path) -> Path:
    config, image = record.config, record.image
    if not config.training.pretrained:
        return export_model(model, config, image, step, folder, record.class_names)
    encoder = load_encoder(config)
    whole = beside(encoder, model, config, image) if step else alone(encoder, image)
    return export_model(whole, config, whole.image, step, folder)


def _whiten(run: Run, snapshot: Snapshot) -> bool:
    """Adapts the snapshot's whitening if that is still to do; returns whether it was."""
    whitening = snapshot.model.whitening
    if not whitening or whitening.adapted:
        return False
    whitening.adapt(snapshot.encode(run.plan.training.sample(_WHITENING_SAMPLE)))
    return True


@doing("scoring")
def _scores(run: Run, snapshot: Snapshot) -> tuple[dict[str, float], str | None]:
    """Returns kNN accuracy, trained and untrained, and a phrase for what it was scored on.

    Not on the test split: people choose between runs by this figure.
    """
    watched, others = run.plan.watched()
    voters, queries = others.labelled_sample(_SCORE_VOTERS), watched.labelled_sample(len(watched))
    pretrained = run.config.training.pretrained
    if not len(voters) or not len(queries) or (pretrained and not run.position.step):
        return {}, None
    scores = {"knn": snapshot.knn(voters, queries)}
    snapshot.rewind()
    _whiten(run, snapshot)
    scores["knn_untrained"] = snapshot.knn(voters, queries)
    kind = "held-out" if len(run.plan.held_out) else "training"
    phrase = f"{len(queries):,} {kind} images, against {len(voters):,} others"
    return scores, phrase + ("; without the pretrained encoder" if pretrained else "")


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
