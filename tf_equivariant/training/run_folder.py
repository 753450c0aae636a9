"""A run's folder: its lock, and the record of what it was started with."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tf_equivariant.data.dataset import ImageFormat
from tf_equivariant.data.loading import data_name
from tf_equivariant.errors import UserError
from tf_equivariant.presets import default_config
from tf_equivariant.settings import Config, RunSettings, flag
from tf_equivariant.storage import (
    FORMAT_VERSIONS,
    check_version,
    clear_staged,
    read_json,
    write_json,
)
from tf_equivariant.training.checkpoints import Checkpoint, has_trained, latest_checkpoint

# These do not change what is learned, or are checked through the data and the weights.
_FREE = {"data", "data_dir", "labels", "strict", "classes", *dataclasses.asdict(RunSettings())}
_ADVICE = "give a new --run-dir and --export-dir, with --init-from {} to start from its weights"


def default_folders(config: Config) -> tuple[Path, Path]:
    """Returns the run folder and the export folder."""
    name = f"{config.method}-{config.preset}-{data_name(config.data.data)}"
    run = config.run
    return Path(run.run_dir or f"runs/{name}"), Path(run.export_dir or f"exported_models/{name}")


@dataclasses.dataclass(frozen=True)
class Record:
    """What `config.json` holds."""

    config: Config
    image: ImageFormat
    data_fingerprint: str


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.config_file = path / "config.json"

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

    def record(self) -> Record:
        stored = read_json(self.config_file) if self.config_file.is_file() else {}
        if "format_version" not in stored:
            raise UserError(f"{self.path} is not a run folder; give one such as runs/NAME")
        check_version("run", stored["format_version"], self.path)
        config = default_config(stored["method"], stored["preset"])
        image = ImageFormat.from_json(stored["image"])
        return Record(config.replace(**stored["settings"]), image, stored["data_fingerprint"])

    def checkpoint(self) -> Checkpoint:
        if not (checkpoint := latest_checkpoint(self.checkpoints)):
            raise UserError(f"{self.path} has no checkpoint yet; let the run go on for longer")
        return checkpoint

    def check_settings(self, config: Config) -> None:
        """Refuses to go on with other settings. Until a step is saved, nothing can be lost."""
        if not self.config_file.exists() and not has_trained(self.checkpoints):
            return
        old, new = binding_settings(self.record().config), binding_settings(config)
        if old != new and has_trained(self.checkpoints):
            changed = ["method"] if old["method"] != new["method"] else old
            changes = [
                f"{flag(name)} was {old[name]}, not {new[name]}"
                for name in changed
                if old[name] != new[name]
            ]
            raise UserError(
                f"{self.path} holds a run with other settings ({'; '.join(changes[:4])}); "
                + _ADVICE.format(self.path)
            )

    def begin(self, record: Record) -> Checkpoint | None:
        """Returns the checkpoint to resume from; or, for a new run, writes its record."""
        if has_trained(self.checkpoints):
            if self.record().data_fingerprint != record.data_fingerprint:
                raise UserError(
                    f"the images are not those that {self.path} was trained on; "
                    + _ADVICE.format(self.path)
                )
            return self.checkpoint()
        for untrained in self.checkpoints.glob("step-*.npz"):
            untrained.unlink()
        stored = {
            "format_version": FORMAT_VERSIONS["run"],
            "method": record.config.method,
            "preset": record.config.preset,
            "settings": record.config.flat(),
            "image": dataclasses.asdict(record.image),
            "data_fingerprint": record.data_fingerprint,
        }
        write_json(self.config_file, stored)
        return None


def binding_settings(config: Config) -> dict[str, str]:
    """Returns, as text, the settings that a resumed run and its workers must share."""
    values = {"method": config.method, **config.flat()}
    return {
        name: "unset" if value is None else json.dumps(value)
        for name, value in values.items()
        if name not in _FREE
    }
