"""An export's versions, and the manifest that says what one is."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

from tf_equivariant.data.dataset import ImageFormat
from tf_equivariant.errors import UserError
from tf_equivariant.storage import FORMAT_VERSIONS, check_version, read_json

MANIFEST = Path("assets.extra", "manifest.json")


@dataclasses.dataclass(frozen=True)
class Manifest:
    method: str
    preset: str
    settings: dict[str, Any]
    image: ImageFormat
    steps: int
    fingerprint: str  # of the weights; features compare only if theirs is the same
    signatures: list[str]

    def to_json(self) -> str:
        version = FORMAT_VERSIONS["export"]
        return json.dumps({"format_version": version, **dataclasses.asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, stored: dict[str, Any], where: object) -> Self:
        check_version("export", stored["format_version"], where)
        values = {field.name: stored[field.name] for field in dataclasses.fields(cls)}
        return cls(**{**values, "image": ImageFormat.from_json(stored["image"])})


def read_manifest(version: Path) -> Manifest:
    return Manifest.from_json(read_json(version / MANIFEST), version)


def versions(folder: Path) -> list[Path]:
    """Returns an export folder's versions, oldest first."""
    found = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def find_version(path: Path) -> Path:
    """Returns `path` if it is one version, or else the newest version in it."""
    for version in (path, *versions(path)[-1:]):
        if (version / MANIFEST).is_file():
            return version
    if (path / "config.json").is_file():
        raise UserError(f"{path} is a run folder; give the export that its summary.json names")
    raise UserError(f"there is no export at {path}; give a folder such as exported_models/NAME")
