"""Opens a run: its data, its model, and the step that it starts from on every worker."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import dtype_policy
from tf_equivariant.core.progress import doing
from tf_equivariant.core.settings import Config
from tf_equivariant.core.storage import parsed
from tf_equivariant.data.loading import Selection, select
from tf_equivariant.recipes import find_preset
from tf_equivariant.recipes.method import Method, Tensors
from tf_equivariant.training.building import (
    build_model,
    check_memory,
    fit_to_labels,
    inherit,
    model_class,
    with_backbone_of,
)
from tf_equivariant.training.checkpoints import (
    Position,
    has_trained,
    named_variables,
    save_checkpoint,
)
from tf_equivariant.training.joining import check_encoder
from tf_equivariant.training.plan import Plan, make_plan
from tf_equivariant.training.run_folder import (
    Record,
    RunFolder,
    Stored,
    as_begun,
    binding_settings,
    default_folders,
)
from tf_equivariant.training.step import make_optimizer, make_update
from tf_equivariant.training.workers import Workers

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Run:
    """A run in this process. Only the chief touches files."""

    record: Record
    folder: RunFolder
    export_dir: Path
    workers: Workers
    plan: Plan
    model: Method
    optimizer: keras.Optimizer
    update: Callable[[Any], Tensors]
    untrained: list[np.ndarray]  # the seed's weights, if there are labels to score them on
    position: Position = dataclasses.field(default_factory=Position)
    resumed_from_step: int = 0

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def variables(self) -> dict[str, keras.Variable]:
        return named_variables(self.model, self.optimizer)

    def save(self) -> None:
        save_checkpoint(self.folder.checkpoints, self.position, self.variables)


@contextmanager
def open_run(config: Config) -> Iterator[Run]:
    """Yields a new or resumed run, ready for its next step. The chief holds the folder's lock."""
    run = _prepare(config, Workers(config.run))
    with ExitStack() as stack:
        if run.workers.is_chief:
            stack.enter_context(run.folder.locked())
            # Before the hours of training, not after them.
            run.export_dir.mkdir(parents=True, exist_ok=True)
            _start(run)
        if run.workers.count > 1:
            _follow_the_chief(run)
        run.resumed_from_step = run.position.step
        yield run


@doing("preparing the run")
def _prepare(config: Config, workers: Workers) -> Run:
    run_dir, export_dir = default_folders(config)
    folder = RunFolder(run_dir)
    if config.training.pretrained and workers.is_chief:
        check_encoder(config)
    config, selection, begun = _select(config, folder, workers)
    if not config.training.trains_nothing:
        batch = min(config.training.batch_size, len(selection.rows)) // workers.count
        check_memory(config, selection.format, batch)
    config, dataset, fingerprint = fit_to_labels(config, selection.load())
    if begun and fingerprint != begun.data_fingerprint and not config.data.keep_masks:
        # A run of release 0.1.0 took a folder's masks for images, and goes on with what it had.
        with_masks = dataclasses.replace(config.data, keep_masks=True)
        whole = select(with_masks, begun.image, begun.file_splits)
        if len(whole.rows) > len(selection.rows):
            config, dataset, fingerprint = fit_to_labels(config, whole.load())
        if fingerprint == begun.data_fingerprint:
            logger.warning("this run began with the masks among its images, so it keeps them")
    stratified = begun.stratified if begun else model_class(config).uses_labels
    plan = make_plan(config, dataset, workers.replicas, stratified)
    with workers.together(), workers.strategy.scope():
        model = build_model(config, dataset.format, dtype_policy(config.training.precision))
        optimizer = make_optimizer(config.training, model.trainable_weights)
    update = make_update(model, optimizer, config, workers.replicas)
    classes = dataset.catalog.class_names if model.uses_labels else ()
    file_splits = begun.file_splits if begun else True
    record = Record(config, dataset.format, fingerprint, classes, file_splits, stratified)
    untrained = model.get_weights() if len(dataset.catalog.labelled()) else []
    return Run(record, folder, export_dir, workers, plan, model, optimizer, update, untrained)


def _select(
    config: Config, folder: RunFolder, workers: Workers
) -> tuple[Config, Selection, Stored | None]:
    """Returns the settings and images, as far as an earlier run has decided them; and that run."""
    begun = folder.stored() if has_trained(folder.checkpoints) else None
    origin = config.training.init_from
    other = (begun or RunFolder(Path(origin)).stored()) if origin else None
    config = with_backbone_of(config, other) if other else config
    if workers.is_chief:
        folder.check_settings(as_begun(config, begun.settings if begun else None))
    if workers.count > 1:
        # Only the chief need have the run's folder, and a format that is fitted anew may differ.
        stored = json.loads(
            workers.text_from_chief(json.dumps(begun and dataclasses.asdict(begun)))
        )
        begun = stored and parsed(Stored, stored, "the chief's run")
    if begun:
        if config != (config := as_begun(config, begun.settings)):
            logger.info("This run began under an earlier preset, whose settings it keeps.")
        return config, select(config.data, begun.image, begun.file_splits), begun
    usual = find_preset(config.method, config.preset).data.channels
    return config, select(config.data, None, True, other.image if other else None, usual), None


def _start(run: Run) -> None:
    run.folder.check_settings(run.config)
    if checkpoint := run.folder.begin(run.record):
        checkpoint.restore(run.variables)
        run.position = checkpoint.position
        return
    if run.plan.steps != 0:
        run.model.adapt(run.plan.training.sample(run.record.image.batch_size).read(slice(None)))
    if origin := run.config.training.init_from:
        inherit(run.model, Path(origin))


def _follow_the_chief(run: Run) -> None:
    """Checks that this worker has the chief's run, and takes its place and its variables."""
    facts = repr((binding_settings(run.config), run.record.data_fingerprint)).encode()
    mine = np.frombuffer(hashlib.sha256(facts).digest(), np.uint8).astype(np.int64)
    place = np.array([run.position.step, run.position.seconds], np.float64)
    chiefs, place = run.workers.from_chief([mine, place])
    if (chiefs != mine).any():
        raise UserError("this worker's settings or images differ from the chief's; make them equal")
    run.position = dataclasses.replace(run.position, step=int(place[0]), seconds=place[1])
    variables = list(run.variables.values())
    values = run.workers.from_chief([variable.numpy() for variable in variables])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
