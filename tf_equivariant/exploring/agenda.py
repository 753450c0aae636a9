"""What `explore` has decided, and all that it can refuse before it writes anything."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tf_equivariant.analysis.clusters import check_clustering
from tf_equivariant.data.loading import source_kind
from tf_equivariant.errors import UserError
from tf_equivariant.exploring.identity import KnownImages, check_same_data
from tf_equivariant.hub import fetch
from tf_equivariant.paths import Guard
from tf_equivariant.settings import DataSettings, flag
from tf_equivariant.storage import parsed, read_json, write_json
from tf_equivariant.training.run_folder import RunFolder

# `embed` takes these flags too. They say which images to read, which may change on resuming.
PLACES = ("data", "labels", "id_column", "label_column", "data_dir", "strict", "keep_masks")
_FILE = "explore.json"


@dataclasses.dataclass(frozen=True)
class Agenda:
    """A second start goes by the stored one, since its minutes come from a timing."""

    asked: dict[str, Any]
    method: str
    settings: dict[str, Any]  # those that are not the preset's
    reason: str
    sample: KnownImages | None = None  # recognises the data set until there is a feature file

    def save(self, out: Path) -> None:
        write_json(out / _FILE, dataclasses.asdict(self))

    def flags(self, asked: Mapping[str, Any], out: Path) -> dict[str, Any]:
        """Returns the trainer's settings, with the images where `asked` has them now."""
        places = {name: asked[name] for name in PLACES if name in asked}
        folders = {"run_dir": str(out / "run"), "export_dir": str(out / "model")}
        return {**places, **self.settings, **folders}


def binding(asked: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in asked.items() if name not in PLACES}


def check_request(asked: Mapping[str, Any], out: Path, clusters: int | str) -> Agenda | None:
    """Returns the agenda of the run that `out` holds, if there is one to go on with.

    Args:
        asked: Settings by name, "data" and "minutes" among them; and maybe a "method".
        out: The folder for everything.
        clusters: As `cluster` takes them.
    """
    source_kind(asked["data"])
    guard, path, begun = Guard(asked["data"], asked.get("labels")), out / _FILE, None
    guard.chosen(path)
    guard.chosen(out / "features.npz")
    check_clustering(clusters, out, guard)
    stored = parsed(Agenda, read_json(path), path) if path.exists() else None
    if stored and any((out / "run").glob("*/step-*")):
        begun, own = stored, binding(asked)
        if changed := [k for k in own | begun.asked if own.get(k) != begun.asked.get(k)]:
            raise UserError(f"{out} was begun with another {flag(changed[0])}; give a new --out")
    data = DataSettings(split="all", **{name: asked[name] for name in PLACES if name in asked})
    check_same_data(data, out, stored.sample if stored else None)
    if asked.get("pretrained"):
        fetch(asked["pretrained"])
    return begun


def agenda_bytes(out: Path) -> bytes | None:
    return (out / _FILE).read_bytes() if (out / _FILE).is_file() else None


@contextmanager
def locked(out: Path, checked: bytes | None) -> Iterator[None]:
    """Keeps other commands out of the folder, from the first write to the last.

    Args:
        out: The folder.
        checked: Its `agenda_bytes` from before `check_request`, whose answer must still hold.
    """
    busy = UserError(f"another run is using {out}; wait for it, or give a new --out")
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise busy from error
    with lock:
        if agenda_bytes(out) != checked:
            raise busy
        # A trainer that was started by hand holds only the lock of the run's folder.
        try:
            with RunFolder(out / "run").locked():
                pass
        except UserError as error:
            raise busy from error
        yield
