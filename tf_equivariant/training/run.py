"""Opens a run: its data, its model, and the step that it starts from on every worker.

Use `open_run`. It resolves the command's settings once, into a `Record`, and builds the rest from
that.
"""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import dtype_policy
from tf_equivariant.core.progress import doing
from tf_equivariant.core.settings import Config, flag
from tf_equivariant.core.storage import parsed
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.loading import Selection, select
from tf_equivariant.optimizers import make_optimizer
from tf_equivariant.recipes import find_preset
from tf_equivariant.recipes.method import Method, Tensors
from tf_equivariant.recipes.posefree import check_distillation, taught_images
from tf_equivariant.training.building import (
    build_model,
    model_class,
    resolve_classes,
    warm_start,
)
from tf_equivariant.training.checkpoints import (
    Position,
    named_variables,
    save_checkpoint,
)
from tf_equivariant.training.distillation import teach
from tf_equivariant.training.joining import check_encoder
from tf_equivariant.training.memory import check_memory
from tf_equivariant.training.plan import Plan, make_plan
from tf_equivariant.training.run_folder import (
    Record,
    RunFolder,
    Stored,
    binding_settings,
    default_folders,
    origin_run,
    resolve_settings,
)
from tf_equivariant.training.step import make_update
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
    untrained: list[np.ndarray]  # the initial weights, which the closing scores are compared with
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
            # A folder that cannot be made should fail now, not after hours of training.
            run.export_dir.mkdir(parents=True, exist_ok=True)
            _start(run)
            if taught_images(run.config) and run.plan.progress(run.position) < 1:
                file = run.folder.targets_file
                targets = teach(run.record, run.plan.training, file, run.position.step > 0)
                run.plan = dataclasses.replace(run.plan, targets=targets)
        if run.workers.count > 1:
            _follow_the_chief(run)
        run.resumed_from_step = run.position.step
        yield run


@doing("preparing the run")
def _prepare(asked: Config, workers: Workers) -> Run:
    run_dir, export_dir = default_folders(asked)
    folder = RunFolder(run_dir)
    check_distillation(asked)
    if taught_images(asked) and workers.count > 1:
        raise UserError("--distil trains on one machine; unset TF_CONFIG, and shard only `embed`")
    if asked.training.pretrained and workers.is_chief:
        check_encoder(asked)
    record, dataset = _resolve(asked, folder, workers)
    config = record.config
    plan = make_plan(config, dataset, workers.replicas, record.stratified)
    with workers.together(), workers.strategy.scope():
        model = build_model(config, record.image, dtype_policy(config.training.precision))
        optimizer = make_optimizer(config.training, model.trainable_weights)
    update = make_update(model, optimizer, config, workers.replicas)
    untrained = model.get_weights()
    return Run(record, folder, export_dir, workers, plan, model, optimizer, update, untrained)


def _resolve(asked: Config, folder: RunFolder, workers: Workers) -> tuple[Record, Dataset]:
    """Returns the run's final settings and its images, given what earlier runs have decided."""
    begun = _chiefs_run(folder, workers)
    origin = origin_run(asked, begun)
    config = resolve_settings(asked, begun, origin)
    if workers.is_chief:
        folder.check_settings(config)
    if begun and config != asked:
        logger.info("This run keeps the settings that it began with, in place of the preset's.")
    elif config.suited and workers.is_chief:
        flags = " ".join(f"{flag(name)} {config.flat()[name]}" for name in config.suited)
        logger.info("For this budget the preset takes %s; give other values to override.", flags)

    if begun:
        selection = select(config.data, begun.image, begun.file_splits)
    else:
        channels = find_preset(config.method, config.preset).data.channels
        selection = select(config.data, None, True, origin.image if origin else None, channels)
    if not config.training.trains_nothing:
        batch = min(config.training.batch_size, len(selection.rows)) // workers.count
        check_memory(config, selection.format, batch)

    final, dataset, fingerprint = _load(config, selection, begun)
    uses_labels = model_class(config).uses_labels
    record = Record(
        final,
        dataset.format,
        fingerprint,
        class_names=dataset.catalog.class_names if uses_labels else (),
        file_splits=begun.file_splits if begun else True,
        stratified=begun.stratified if begun else uses_labels,
    )
    return record, dataset


def _chiefs_run(folder: RunFolder, workers: Workers) -> Stored | None:
    """Returns the run to resume, on every worker. Only the chief need have its folder."""
    begun = folder.begun() if workers.is_chief else None
    if workers.count == 1:
        return begun
    stored = json.loads(workers.text_from_chief(json.dumps(begun and dataclasses.asdict(begun))))
    return stored and parsed(Stored, stored, "the chief's run")


def _load(
    config: Config, selection: Selection, begun: Stored | None
) -> tuple[Config, Dataset, str]:
    """Returns what `resolve_classes` does, for the images as a resumed run first read them."""
    counted, dataset, fingerprint = resolve_classes(config, selection.load())
    if not begun or fingerprint == begun.data_fingerprint:
        return counted, dataset, fingerprint
    for data, file_splits in migrations.earlier_readings(config.data, begun.file_splits):
        with suppress(UserError):  # Read in this way, the data may lack the run's split.
            earlier = select(data, begun.image, file_splits)
            if np.array_equal(earlier.rows, selection.rows):
                continue
            loaded = resolve_classes(config, earlier.load())
            if loaded[2] == begun.data_fingerprint:
                logger.warning("this run began with other files from its data, so it keeps those")
                return loaded
    return counted, dataset, fingerprint  # `RunFolder.begin` refuses these.


def _start(run: Run) -> None:
    # Another process may have written the folder before this one took the lock.
    run.folder.check_settings(run.config)
    if checkpoint := run.folder.begin(run.record):
        checkpoint.restore(run.variables)
        run.position = checkpoint.position
        return
    if run.plan.steps != 0:
        run.model.adapt(run.plan.training.sample(run.record.image.batch_size).read(slice(None)))
    if origin := run.config.training.init_from:
        warm_start(run.model, Path(origin))


def _follow_the_chief(run: Run) -> None:
    """Checks that this worker has the chief's run, and copies its position and its variables."""
    facts = repr((binding_settings(run.config), run.record.data_fingerprint)).encode()
    mine = np.frombuffer(hashlib.sha256(facts).digest(), np.uint8).astype(np.int64)
    progress = np.array([run.position.step, run.position.seconds], np.float64)
    chiefs, progress = run.workers.from_chief([mine, progress])
    if (chiefs != mine).any():
        raise UserError("this worker's settings or images differ from the chief's; make them equal")
    run.position = dataclasses.replace(run.position, step=int(progress[0]), seconds=progress[1])
    variables = list(run.variables.values())
    values = run.workers.from_chief([variable.numpy() for variable in variables])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
