"""Tells whether images belong to the data set that a folder of results was made from.

Images are compared by their pixels, so a folder that was moved or renamed is recognised, and
another data set is not, whatever its path and its file names.
"""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Self

from tf_equivariant.analysis.space import sample_rows
from tf_equivariant.artifacts.features import read_features
from tf_equivariant.artifacts.image_files import current_digests, digests_by_id
from tf_equivariant.artifacts.manifest import versions
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import Selection, select
from tf_equivariant.errors import UserError
from tf_equivariant.paths import real
from tf_equivariant.settings import DataSettings
from tf_equivariant.storage import read_json, write_json
from tf_equivariant.training.checkpoints import has_trained
from tf_equivariant.training.run_folder import RunFolder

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


def check_same_data(data: DataSettings, out: Path, sample: KnownImages | None) -> None:
    """Refuses `data` if `out` holds work on another data set. It writes nothing in `out`.

    Args:
        data: The images that are to be explored now.
        out: The folder of results.
        sample: What its `explore.json` records, which is used until there is a feature file.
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
        # With no digests, only the very same set can be recognised.
        stored = run.stored()
        # The run may have begun with masks among its images.
        readings = data, dataclasses.replace(data, keep_masks=True)
        found = (_fingerprint(select(each, stored.image)) for each in readings)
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
