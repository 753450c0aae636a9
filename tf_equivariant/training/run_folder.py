"""A run's folder: its lock, its checkpoints, and the record of what it was started with.

`resolve_settings` combines a command's settings with those of the run that it resumes or starts
from. Nothing here loads TensorFlow, so `check_command` can refuse a mistake at once.
"""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard
from tf_equivariant.core.settings import Config, RunSettings, flag
from tf_equivariant.core.storage import (
    FORMAT_VERSIONS,
    check_version,
    clear_staged,
    parsed,
    read_json,
    write_json,
)
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.label_tables import may_have_splits
from tf_equivariant.data.loading import data_name, source_kind
from tf_equivariant.recipes import default_config, preset_config
from tf_equivariant.recipes.posefree import check_distillation
from tf_equivariant.training.checkpoints import Checkpoint, has_trained, latest_checkpoint

# Settings that may change when a run resumes. They do not affect what is learned, or are checked
# through the data's fingerprint and the weights' shapes.
_CHANGEABLE = {"data", "data_dir", "labels", "id_column", "label_column", "strict", "classes"}
_CHANGEABLE |= {"files", "objects", *dataclasses.asdict(RunSettings())}
# What `--init-from` takes from the other run, whose weights would not fit otherwise.
_NETWORK_SETTINGS = ("backbone", "detail")
_ADVICE = "give a new --run-dir and --export-dir, with --init-from {} to start from its weights"


def default_folders(config: Config) -> tuple[Path, Path]:
    """Returns the run folder and the export folder."""
    name = f"{config.method}-{config.preset}-{data_name(config.data.data)}"
    run = config.run
    return Path(run.run_dir or f"runs/{name}"), Path(run.export_dir or f"exported_models/{name}")


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run was started with: its resolved settings, and what it found in the data."""

    config: Config
    image: ImageFormat
    data_fingerprint: str
    class_names: tuple[str, ...]
    file_splits: bool  # whether a label table's split column overrides the data's own splits
    stratified: bool  # whether the holdout was drawn class by class


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stored:
    """A `Record` as `config.json` holds it. It can be read even if its method is not registered."""

    method: str
    preset: str
    settings: dict[str, Any]
    image: ImageFormat
    data_fingerprint: str
    class_names: tuple[str, ...] = ()
    file_splits: bool
    stratified: bool


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.targets_file = self.checkpoints / "targets.npz"
        self.config_file = path / "config.json"
        self.summary_file = path / "summary.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system lifts the lock when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise UserError(
                f"another run is using {self.path}; wait for it, or give a new --run-dir"
            ) from error
        with lock:
            clear_staged(self.path)
            clear_staged(self.checkpoints)
            yield

    def stored(self) -> Stored:
        stored = read_json(self.config_file) if self.config_file.is_file() else {}
        if "format_version" not in stored:
            raise UserError(f"{self.path} is not a run folder; give one such as runs/NAME")
        check_version("run", stored["format_version"], self.path)
        return parsed(Stored, migrations.upgraded_run(stored), self.config_file)

    def begun(self) -> Stored | None:
        """Returns the run that there is to resume, if the folder has saved a step."""
        return self.stored() if has_trained(self.checkpoints) else None

    def record(self) -> Record:
        stored = vars(self.stored())
        config = default_config(stored.pop("method"), stored.pop("preset"))
        return Record(config.replace(**stored.pop("settings")), **stored)

    def checkpoint(self) -> Checkpoint:
        if not (checkpoint := latest_checkpoint(self.checkpoints)):
            raise UserError(f"{self.path} has no checkpoint yet; let the run go on for longer")
        return checkpoint

    def check_settings(self, config: Config) -> None:
        """Refuses to resume with other settings. Until a step is saved, nothing can be lost."""
        Guard().chosen(self.summary_file)
        if not self.config_file.exists() and not has_trained(self.checkpoints):
            return
        before = self.record().config
        if not has_trained(self.checkpoints):
            return
        old, new = binding_settings(before), binding_settings(config)
        changed = ["method"] if old["method"] != new["method"] else old
        if changes := [
            f"{flag(k)} was {old[k]}, not {new[k]}" for k in changed if old[k] != new[k]
        ]:
            raise UserError(
                f"{self.path} holds a run with other settings ({'; '.join(changes[:4])}); "
                + _ADVICE.format(self.path)
            )

    def begin(self, record: Record) -> Checkpoint | None:
        """Writes the run's record; returns the checkpoint to resume from, if there is one."""
        checkpoint = None
        if has_trained(self.checkpoints):
            if (begun := self.record()).data_fingerprint != record.data_fingerprint:
                raise UserError(
                    f"the images are not those that {self.path} was trained on; "
                    + _ADVICE.format(self.path)
                )
            checkpoint = self.checkpoint()
            record = dataclasses.replace(begun, class_names=record.class_names)
        else:
            for untrained in self.checkpoints.glob("step-*.npz"):
                untrained.unlink()
        facts = dataclasses.asdict(record)
        config = record.config
        facts |= {"method": config.method, "preset": config.preset, "settings": config.flat()}
        stored = {field.name: facts[field.name] for field in dataclasses.fields(Stored)}
        write_json(self.config_file, {"format_version": FORMAT_VERSIONS["run"], **stored})
        return checkpoint


def binding_settings(config: Config) -> dict[str, str]:
    """Returns, as text, the settings that a resumed run and its workers must share."""
    values = {"method": config.method, **config.flat()}
    return {
        name: "unset" if value is None else json.dumps(value)
        for name, value in values.items()
        if name not in _CHANGEABLE
    }


def origin_run(config: Config, begun: Stored | None) -> Stored | None:
    """Returns the run that `--init-from` names. A run that has begun stands in for it."""
    path = config.training.init_from
    return (begun or RunFolder(Path(path)).stored()) if path else None


def resolve_settings(asked: Config, begun: Stored | None, origin: Stored | None) -> Config:
    """Returns the settings to train with.

    Where `asked` has the preset's value, the `origin` run's network replaces it, and so does a
    value that the preset had when the run was `begun`.
    """
    inherited = migrations.former_settings(asked, begun.settings) if begun else {}
    for name in _NETWORK_SETTINGS:
        if origin and origin.settings.get(name) and asked.flat().get(name) is not None:
            inherited[name] = origin.settings[name]
    return unless_given(asked, inherited)


def unless_given(config: Config, values: Mapping[str, Any]) -> Config:
    """Returns `config` with those `values` whose settings the user has left at the preset's."""
    asked, preset = config.flat(), preset_config(config.method, config.preset).flat()
    preset |= {name: asked[name] for name in config.suited}
    return config.replace(**{k: value for k, value in values.items() if asked[k] == preset[k]})


def check_command(config: Config) -> None:
    """Refuses at once what the run itself would refuse some seconds later."""
    check_distillation(config)
    data, kind = config.data, source_kind(config.data.data)
    file_splits = data.labels and may_have_splits(Path(data.labels))
    # Other sources read their images as they open, which is too slow to do twice.
    if kind is ImageFolder and data.frames != "each" and not file_splits:
        kind(data).catalog.in_split(data.split)
    if os.environ.get("TF_CONFIG"):
        return  # Only the chief's folders count.
    folder = RunFolder(default_folders(config)[0])
    begun = folder.begun()
    folder.check_settings(resolve_settings(config, begun, origin_run(config, begun)))
