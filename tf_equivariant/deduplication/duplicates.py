"""The `duplicates` verb: finds copies among the images behind a feature file."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import Guard, PathLike, as_path, check_picture_name
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.deduplication.confirmation import Collection
from tf_equivariant.deduplication.originals import Original, originals
from tf_equivariant.deduplication.search import Summary, summarise
from tf_equivariant.features.files import FeatureSource, feature_files, read_features
from tf_equivariant.features.source_images import Pixels, thumbnails, write_contact_sheet
from tf_equivariant.features.tables import table_path

logger = logging.getLogger(__name__)

MOST_IMAGES = 1_000_000
_DRAWN_GROUPS = 50  # rows of the contact sheet
_DRAWN_MEMBERS = 10  # images in each row


def duplicates(
    features: FeatureSource,
    out: PathLike | None = None,
    *,
    against: FeatureSource | None = None,
    sheet: PathLike | None = None,
    data: PathLike | None = None,
    against_data: PathLike | None = None,
) -> dict[str, Any]:
    """Groups copies, also rotated, mirrored, cropped or shrunken ones. It deletes nothing.

    Each copy is confirmed against the image that its group keeps, at full resolution and on every
    frame and channel.

    Args:
        features: A feature file, or what `embed` returned. It says which images to read.
        out: A CSV of `id`, `group` and `keep`. A row with `keep` 0 shows nothing that its group's
            row with `keep` 1 lacks. With `against`, the table has the columns of "leaks".
        against: Another set. Only copies between the two are looked for.
        sheet: A picture of the first 50 groups.
        data: Where the images are, if they have moved since `embed`.
        against_data: Likewise, for the other set.

    Returns:
        "groups" of ids, the largest first. Each starts with the image to keep, which "keep" lists.
        "blank" has the ids of images with nothing in them, and "missing" of those that could not
        be read; neither are in any group. With `against`, "leaks" pairs each "id" of this set that
        has a copy with the closest one, "against".

    Raises:
        UserError: If none of a set's images is found.
    """
    given = [(features, data), *([] if against is None else [(against, against_data)])]
    sets = [read_features(each, labelled=False) for each, _ in given]
    guard = Guard(
        *feature_files(features),
        *feature_files(against),
        data,
        against_data,
        *(s.data and s.data.data for s in sets),
    )
    out = table_path(out, guard)
    if sheet is not None:
        check_picture_name(guard.named(as_path(sheet, "sheet")))
    if (count := sum(len(each.catalog) for each in sets)) > MOST_IMAGES:
        raise UserError(f"the limit is {MOST_IMAGES:,} images, and there are {count:,}")
    pixels = [Pixels(each, moved) for each, (_, moved) in zip(sets, given, strict=True)]

    read = [
        _read(each, flag) for each, flag in zip(pixels, ["--data", "--against-data"], strict=False)
    ]
    usable = {
        image: summary
        for summaries in read
        for image, summary in summaries.items()
        if summary and not summary.blank
    }
    images = list(usable)
    collection = Collection(images, list(usable.values()))
    result: dict[str, Any] = {}
    if against is None:
        rows = collection.groups()
    else:
        leaks = sorted(collection.leaks(sum(image.pixels is pixels[0] for image in images)).items())
        result["leaks"] = [{"id": images[a].name, "against": images[b].name} for a, b in leaks]
        copies_of = defaultdict(list)
        for row, other in leaks:
            copies_of[other].append(row)
        rows = [[other, *copies] for other, copies in copies_of.items()]
    rows.sort(key=lambda group: (-len(group), min(group)))
    groups = [[images[row] for row in group] for group in rows]

    result |= {
        "groups": [[image.name for image in group] for group in groups],
        "keep": [group[0].name for group in groups],
        "blank": [image.name for image, summary in read[0].items() if summary and summary.blank],
        "missing": [image.name for image, summary in read[0].items() if summary is None],
    }
    if out:
        write_csv(out, _columns(result))
    if sheet and groups:
        _draw(Path(sheet), pixels, groups)
    return result


def _read(pixels: Pixels, flag: str) -> dict[Original, Summary | None]:
    """Summarises one set's images. `flag` is the option that says where they are."""
    images = originals(pixels)
    summaries = dict(zip(images, summarise(images), strict=True))
    missing = [image.name for image, summary in summaries.items() if summary is None]
    if len(missing) == len(images):
        raise UserError(f"the images to compare were not found; give {flag} to say where they are")
    # Some are gone whenever the copies of an earlier run were deleted, and the rest still compare.
    if missing:
        logger.warning(
            "left out %s that could not be read, such as %s; give %s if the images have moved",
            counted(len(missing), "image"),
            missing[0],
            flag,
        )
    return summaries


def _columns(result: dict[str, Any]) -> dict[str, list[Any]]:
    if "leaks" in result:
        return {name: [leak[name] for leak in result["leaks"]] for name in ("id", "against")}
    groups = result["groups"]
    return {
        "id": [name for group in groups for name in group],
        "group": [number for number, group in enumerate(groups) for _ in group],
        "keep": [int(place == 0) for group in groups for place in range(len(group))],
    }


def _draw(path: Path, pixels: list[Pixels], groups: list[list[Original]]) -> None:
    drawn = [group[:_DRAWN_MEMBERS] for group in groups[:_DRAWN_GROUPS]]
    tiles: dict[Original, np.ndarray] = {}
    for own in pixels:
        images = [image for group in drawn for image in group if image.pixels is own]
        tiles |= zip(images, thumbnails(own, [image.row for image in images]), strict=True)
    write_contact_sheet(path, [[tiles[image] for image in group] for group in drawn])
