"""An export's numbered versions, and the manifest that describes each.

An export folder has TF Serving's layout: one SavedModel in each of `1/`, `2/` and so on. Use
`find_version` to choose one, and `read_manifest` to learn what it is without loading TensorFlow.
"""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from tf_equivariant.core import migrations
from tf_equivariant.core.description import Description
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import FORMAT_VERSIONS, check_version, parsed, read_json
from tf_equivariant.data.format import ImageFormat

logger = logging.getLogger(__name__)

MANIFEST = Path("assets.extra", "manifest.json")
# The `method` in the manifest of a user's own Keras model.
USER_MODEL = "keras"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """How an exported model was trained, which images it takes, and what it can do."""

    method: str
    preset: str
    settings: dict[str, Any]  # a record of the training; `description` says what the model does
    image: ImageFormat
    steps: int
    fingerprint: str  # of the weights; features are comparable only if their fingerprints match
    signatures: list[str]
    description: Description

    def to_json(self) -> str:
        version = FORMAT_VERSIONS["export"]
        return json.dumps({"format_version": version, **dataclasses.asdict(self)}, indent=2)


def parse_manifest(stored: dict[str, Any], where: object) -> Manifest:
    """Returns the manifest that some JSON holds. Errors name `where` as its source."""
    version = check_version("export", stored.get("format_version"), where)
    return parsed(Manifest, migrations.upgraded_manifest(stored, version, where), where)


def read_manifest(version: Path) -> Manifest:
    return parse_manifest(read_json(version / MANIFEST), version / MANIFEST)


def versions(folder: Path) -> list[Path]:
    """Returns an export folder's versions, oldest first."""
    found = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def find_version(path: Path) -> Path:
    """Returns `path` if it is one version, or else the newest complete version in it."""
    if (path / MANIFEST).is_file():
        return path
    found = versions(path)
    if complete := [version for version in found if (version / MANIFEST).is_file()]:
        if complete[-1] != found[-1]:
            logger.warning("%s is not a whole export, so %s is used", found[-1], complete[-1])
        return complete[-1]
    if (path / "config.json").is_file():
        raise UserError(f"{path} is a run folder; give the export that its summary.json names")
    raise UserError(f"there is no export at {path}; give a folder such as exported_models/NAME")
