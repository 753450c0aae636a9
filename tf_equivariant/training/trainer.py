"""A whole run, from its settings to an export and `summary.json`. Use `train`.

After the last step it fits the feature whitening, exports the model, and compares its scores with
those of the untrained model. `export_run` exports a checkpoint without training.
"""

import dataclasses
from contextlib import closing
from pathlib import Path
from typing import Any

from tf_equivariant.core.progress import doing
from tf_equivariant.core.settings import Config
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.exports.methods import export_model
from tf_equivariant.layers.whitening import WHITENING_SAMPLE
from tf_equivariant.recipes.joined import Frozen
from tf_equivariant.recipes.method import Method
from tf_equivariant.training.building import unseeded_model
from tf_equivariant.training.checkpoints import named_variables, save_checkpoint
from tf_equivariant.training.joining import frozen_model, joined_model, load_encoder
from tf_equivariant.training.loop import fit
from tf_equivariant.training.monitor import Monitor, Snapshot
from tf_equivariant.training.patch_fitting import fit_patch_novelty
from tf_equivariant.training.run import Run, open_run
from tf_equivariant.training.run_folder import Record, RunFolder, default_folders

# The most images in the final score's kNN reference set, so that it takes seconds on any data.
_REFERENCE_IMAGES = 10_000
_MIN_RETRIEVAL_IMAGES = 2  # one image always finds itself


def train(config: Config) -> dict[str, Any] | None:
    """Starts or resumes a run. The chief returns the summary, and other workers return None."""
    with open_run(config) as run:
        if not run.workers.is_chief:
            fit(run)
            return None
        snapshot = Snapshot(run)
        with closing(Monitor(run, snapshot)) as monitor:
            fit(run, monitor)
            monitor.evaluate(run.position.step)
        return _finish(run, snapshot, monitor)


def export_run(run: Path, export_dir: Path | None = None, **sources: Any) -> Path:
    """Exports a run's newest checkpoint, finished or not; returns the version's path.

    `sources` are settings such as `data`, if the images are not those that the run recorded.
    """
    record, model, step = restore_run(RunFolder(run))
    record = dataclasses.replace(record, config=record.config.replace(**sources))
    return _export(model, record, step, export_dir or default_folders(record.config)[1])


def restore_run(folder: RunFolder) -> tuple[Record, Method, int]:
    """Returns a run's record, its model at the newest checkpoint, and that checkpoint's step."""
    record, checkpoint = folder.record(), folder.checkpoint()
    model = unseeded_model(record.config, record.image)
    checkpoint.restore(named_variables(model))
    return record, model, checkpoint.position.step


def with_pretrained(model: Method, record: Record, step: int) -> Method | Frozen:
    """Returns what a run exports: its model, joined to any encoder that it did not distil."""
    config, image = record.config, record.image
    if not config.training.pretrained or model.target_size:
        return model
    if not step:
        return frozen_model(load_encoder(config), config, image)
    return joined_model(load_encoder(config), model, config, image)


def _finish(run: Run, snapshot: Snapshot, monitor: Monitor) -> dict[str, Any]:
    """Exports and scores the model; returns what it writes to `summary.json`."""
    position, path = run.position, run.folder.summary_file
    snapshot.take()
    if _whiten(run, snapshot):
        variables = run.variables | named_variables(snapshot.model)
        save_checkpoint(run.folder.checkpoints, position, variables)
    export = _export(snapshot.model, run.record, position.step, run.export_dir)
    # A finished run that is started again trains no step, and keeps its last losses.
    earlier = read_json(path).get("metrics", {}) if run.resumed_from_step and path.exists() else {}
    scores, scored_on = _scores(run, snapshot, monitor)
    summary = {
        "steps": position.step,
        "resumed_from_step": run.resumed_from_step,
        "seconds": position.seconds,
        "examples_per_second": position.examples_per_second,
        "metrics": {**earlier, **monitor.metrics, **scores},
        "scored_on": scored_on,
        "collapsed": monitor.collapsed,
        "export": str(export.resolve()),
    }
    write_json(path, summary)
    return summary


def _export(model: Method, record: Record, step: int, folder: Path) -> Path:
    whole = with_pretrained(model, record, step)
    image, patches = record.image, None
    if isinstance(whole, Frozen):
        image, patches = whole.image, fit_patch_novelty(whole, record.config.data)
    return export_model(whole, record.config, image, step, folder, record.class_names, patches)


def _whiten(run: Run, snapshot: Snapshot) -> bool:
    """Fits the snapshot's feature whitening unless it is fitted; returns whether it did so."""
    whitening = snapshot.model.whitening
    if not whitening or whitening.adapted:
        return False
    whitening.adapt(snapshot.encode(run.plan.training.sample(WHITENING_SAMPLE)))
    return True


@doing("scoring")
def _scores(run: Run, snapshot: Snapshot, monitor: Monitor) -> tuple[dict[str, float], str | None]:
    """Returns the closing scores, trained and untrained, and a description of the kNN's images.

    They are the kNN accuracy, or without labels the retrieval score, and any corner error. The
    test split is never used, since people choose between runs by these scores.
    """
    pretrained = run.config.training.pretrained and not run.model.target_size
    if pretrained and not run.position.step:
        return {}, None
    watched, others = run.plan.watched()
    references = others.labelled_sample(_REFERENCE_IMAGES)
    queries = watched.labelled_sample(len(watched))
    has_labels = len(references) and len(queries)

    def measure() -> dict[str, float]:
        if has_labels:
            return {"knn": snapshot.knn(references, queries)}
        if snapshot.model.joins_pretrained and len(watched) >= _MIN_RETRIEVAL_IMAGES:
            return {"retrieval": snapshot.retrieval(watched)}
        return {}

    scores = measure()
    snapshot.rewind()
    _whiten(run, snapshot)
    scores |= {f"{name}_untrained": value for name, value in measure().items()}
    # The monitor's last evaluation has already measured the trained model's corner error.
    if (error := monitor.metrics.get(f"{monitor.section}/corner_error_px")) is not None:
        scores["corner_error_px"] = error
        scores["corner_error_px_untrained"] = monitor.diagnostics()["corner_error_px"]
    if not has_labels:
        return scores, None
    kind = "held-out" if len(run.plan.held_out) else "training"
    phrase = f"{len(queries):,} {kind} images, against {len(references):,} others"
    return scores, phrase + ("; without the pretrained encoder" if pretrained else "")
