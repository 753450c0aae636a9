"""The state of an `explore` folder: the stored plan, its lock, and which data set it is for.

`check_request` makes every refusal that is possible before anything is written. Data sets are
compared by digests of their pixels, so a folder that was moved or renamed is recognised, and
another data set is not, whatever its path and its file names.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from tf_equivariant.clustering.cluster import check_clustering
from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hub import fetch
from tf_equivariant.core.paths import Guard, real
from tf_equivariant.core.settings import DataSettings, flag
from tf_equivariant.core.storage import parsed, read_json, write_json
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import Selection, open_source, select, source_kind
from tf_equivariant.data.metadata import read_metadata
from tf_equivariant.exports.manifest import versions
from tf_equivariant.features.files import read_features
from tf_equivariant.features.preprocessing import sample_rows
from tf_equivariant.features.provenance import current_digests, digests_by_id
from tf_equivariant.training.checkpoints import has_trained
from tf_equivariant.training.run_folder import RunFolder

# The settings that say which images to read. They may change on resuming, and `embed` takes them.
SOURCE_SETTINGS = (
    "data",
    "labels",
    "id_column",
    "label_column",
    "data_dir",
    "strict",
    "keep_masks",
    "files",
    "objects",
)
_FILE = "explore.json"
# This many images estimate the share that two sets have in common to within a few points.
_SAMPLE = 200
# Two sets are one data set if at least this share of the smaller is in the larger.
_LEAST_OVERLAP = 0.5


@dataclasses.dataclass(frozen=True)
class KnownImages:
    """The digests of a data set's images, or of a sample of them, by id."""

    count: int  # of the whole set
    image: ImageFormat  # in which the digests were computed
    digests: dict[str, int]

    @classmethod
    def of(cls, sample: Dataset, count: int) -> Self:
        return cls(count, sample.format, digests_by_id(sample.sample(_SAMPLE)))


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `explore` decided. A resumed run keeps it, as a new timing would change the budget."""

    asked: dict[str, Any]  # the `fixed_settings` that the user gave
    method: str
    settings: dict[str, Any]  # those that are not the preset's
    reason: str
    sample: KnownImages | None = None  # recognises the data set until there is a feature file
    schedule: str = ""  # says how the pretrained encoder is used, and how long all will take

    def save(self, out: Path) -> None:
        write_json(out / _FILE, dataclasses.asdict(self))

    def trainer_settings(self, asked: Mapping[str, Any], out: Path) -> dict[str, Any]:
        """Returns the trainer's settings, with the images where `asked` has them now."""
        folders = {"run_dir": str(out / "run"), "export_dir": str(out / "model")}
        return {**source_settings(asked), **self.settings, **folders}


def source_settings(asked: Mapping[str, Any]) -> dict[str, Any]:
    return {name: asked[name] for name in SOURCE_SETTINGS if name in asked}


def fixed_settings(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that cannot change once training has begun."""
    return {name: value for name, value in asked.items() if name not in SOURCE_SETTINGS}


def check_request(asked: Mapping[str, Any], out: Path, clusters: int | str) -> Plan | None:
    """Returns the plan of the run that `out` holds, if there is one to resume.

    `asked` holds settings by name. It has "data" and "minutes", and may have "method".
    """
    source_kind(asked["data"])
    guard, path = Guard(asked["data"], asked.get("labels")), out / _FILE
    guard.chosen(path)
    guard.chosen(out / "features.npz")
    check_clustering(clusters, out, guard)
    stored = None
    if path.exists():
        stored = parsed(Plan, migrations.upgraded_exploration(read_json(path)), path)
    resumed = stored if any((out / "run").glob("*/step-*")) else None
    if resumed:
        before, now = resumed.asked, fixed_settings(asked)
        if changed := [name for name in now | before if now.get(name) != before.get(name)]:
            raise UserError(f"{out} was begun with another {flag(changed[0])}; give a new --out")
    data = DataSettings(split="all", **source_settings(asked))
    check_same_data(data, out, stored.sample if stored else None)
    if asked.get("pretrained"):
        fetch(asked["pretrained"])
    return resumed


def check_metadata(asked: Mapping[str, Any], table: Path) -> None:
    """Reads the table once before the training, so that a fault in it shows at once."""
    data = DataSettings(**{k: v for k, v in asked.items() if k in DataSettings.__annotations__})
    read_metadata(table, open_source(data).catalog.ids, data.data)


def plan_bytes(out: Path) -> bytes | None:
    return (out / _FILE).read_bytes() if (out / _FILE).is_file() else None


@contextmanager
def locked(out: Path, checked: bytes | None) -> Iterator[None]:
    """Keeps other commands out of the folder, from the first write to the last.

    `checked` is its `plan_bytes` from before `check_request`, whose answer must still hold.
    """
    busy = UserError(f"another run is using {out}; wait for it, or give a new --out")
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise busy from error
    with lock:
        if plan_bytes(out) != checked:
            raise busy
        # A trainer that was started by hand holds only the lock of the run's folder.
        try:
            with RunFolder(out / "run").locked():
                pass
        except UserError as error:
            raise busy from error
        yield


def check_same_data(data: DataSettings, out: Path, sample: KnownImages | None) -> None:
    """Refuses `data` if `out` holds work on another data set. It writes nothing in `out`.

    `sample` is what its `explore.json` records, which is used until there is a feature file.
    """
    run = RunFolder(out / "run")
    known, place = _embedded_images(out / "features.npz")
    if not known and (has_trained(run.checkpoints) or versions(out / "model")):
        known = sample
    if known:
        is_second_folder = place is not None and place.exists() and place != real(data.data)
        if not _overlaps(known, data, is_second_folder):
            raise UserError(
                f"{out} holds the results for another data set than {data.data}; give a new --out"
            )
    elif has_trained(run.checkpoints):
        # With no digests, only an identical set can be recognised.
        stored = run.stored()
        readings = (data, True), *migrations.earlier_readings(data, file_splits=True)
        found = (_fingerprint(select(each, stored.image, splits)) for each, splits in readings)
        if stored.data_fingerprint not in found:
            raise UserError(
                f"the images in {data.data} are not those that the model in {out} was trained on; "
                "restore those, or give a new --out"
            )


def adopt_images(data: DataSettings, run: RunFolder) -> None:
    """Lets an unfinished run resume on `data`, which has passed `check_same_data`."""
    if has_trained(run.checkpoints):
        fingerprint = _fingerprint(select(data, run.stored().image))
        write_json(run.config_file, read_json(run.config_file) | {"data_fingerprint": fingerprint})


def _fingerprint(images: Selection) -> str:
    return images.source.load(images.rows, images.format).fingerprint()


def _embedded_images(file: Path) -> tuple[KnownImages | None, Path | None]:
    """Returns the images of a feature file and where they are, if the file can tell."""
    with suppress(UserError, FileNotFoundError):
        features = read_features(file, labelled=False)
        if features.data and features.image and features.digests is not None:
            digests = dict(zip(features.catalog.ids, features.digests.tolist(), strict=True))
            return KnownImages(len(digests), features.image, digests), Path(features.data.data)
    return None, None


def _overlaps(known: KnownImages, data: DataSettings, is_second_folder: bool) -> bool:
    """Estimates how many images the two sets share, and returns whether that is enough.

    While the first folder is still there, a second one must be nearly a copy of it. Otherwise its
    subfolders and its parent would pass for it, with images removed or added.
    """
    images = select(data, known.image)
    old_ids, new_ids = list(known.digests), images.source.catalog.ids
    old_sample = [old_ids[row] for row in sample_rows(len(old_ids), _SAMPLE)]
    new_sample = new_ids[sample_rows(len(new_ids), _SAMPLE)]
    try:
        now = current_digests(images, [*old_sample, *new_sample])
    except UserError:  # They cannot even be read as the first images were.
        return False

    # Sets of digests count equal images once, so that blank frames prove nothing.
    before = {known.digests[name] for name in old_sample}
    unchanged = {now[name] for name in old_sample if now.get(name) == known.digests[name]}
    shared_by_name = known.count * len(unchanged) / len(before)
    if is_second_folder:
        return shared_by_name >= _LEAST_OVERLAP * max(known.count, len(new_ids))
    present = {now[name] for name in new_sample if name in now}
    familiar = present.intersection(known.digests.values())
    shared_by_content = len(new_ids) * len(familiar) / max(len(present), 1)
    return max(shared_by_name, shared_by_content) >= _LEAST_OVERLAP * min(known.count, len(new_ids))
