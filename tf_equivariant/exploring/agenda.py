"""What `explore` has decided, and all that it can refuse before TensorFlow is loaded."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_equivariant.analysis.clusters import check_clustering
from tf_equivariant.data.loading import source_kind
from tf_equivariant.errors import UserError
from tf_equivariant.hub import fetch
from tf_equivariant.paths import Guard
from tf_equivariant.settings import flag
from tf_equivariant.storage import parsed, read_json, write_json

# `embed` takes these flags too. They say where the images are, which may change on resuming.
PLACES = ("data", "labels", "data_dir", "strict")
_FILE = "explore.json"


@dataclasses.dataclass(frozen=True)
class Agenda:
    """A second start goes by the stored one, since its minutes come from a timing."""

    asked: dict[str, Any]
    method: str
    settings: dict[str, Any]  # those that are not the preset's
    reason: str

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
    guard.chosen(path, rb'"asked": \{')
    guard.chosen(out / "features.npz", rb"\APK.{28}features\.npy")
    check_clustering(clusters, out, guard)
    if path.exists() and any((out / "run").glob("*/step-*")):
        begun, own = parsed(Agenda, read_json(path), path), binding(asked)
        if changed := [k for k in own | begun.asked if own.get(k) != begun.asked.get(k)]:
            raise UserError(f"{out} was begun with another {flag(changed[0])}; give a new --out")
    if asked.get("pretrained"):
        fetch(asked["pretrained"])
    return begun
