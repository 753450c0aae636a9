"""The `duplicates` job."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from tf_equivariant.analysis.copies.search import Survey, confirmed_pairs, survey
from tf_equivariant.analysis.inputs import table_path
from tf_equivariant.analysis.pixels import Pixels
from tf_equivariant.analysis.similarity import SearchIndex
from tf_equivariant.analysis.thumbnails import thumbnails, write_contact_sheet
from tf_equivariant.artifacts.features import FeatureSource, feature_files, read_features
from tf_equivariant.errors import UserError
from tf_equivariant.paths import Guard, PathLike, as_path
from tf_equivariant.storage import check_picture_name, write_csv

logger = logging.getLogger(__name__)

MOST_IMAGES = 1_000_000
_DRAWN_GROUPS, _DRAWN_MEMBERS = 50, 10

Member = tuple[int, int]  # which set, and the row there


def duplicates(
    features: FeatureSource,
    out: PathLike | None = None,
    *,
    against: FeatureSource | None = None,
    threshold: float | None = None,
    sheet: PathLike | None = None,
    data: PathLike | None = None,
    against_data: PathLike | None = None,
) -> dict[str, Any]:
    """Groups copies, also turned, mirrored, cropped or shrunken ones. It deletes nothing.

    Args:
        features: A feature file, or what `embed` returned. It says which images to read.
        out: A CSV of `id`, `group` and `keep`, which is 1 for each group's best copy. With
            `against`, it has the columns of "leaks".
        against: Another set. Only copies between the two are looked for.
        threshold: Group by this similarity of features instead, with no look at the pixels. That
            is also done, at 0.8, if no image is found.
        sheet: A picture of the first 50 groups.
        data: Where the images are, if they have moved since `embed`.
        against_data: Likewise, for the other set.

    Returns:
        "groups" of ids, the largest first. Each starts with its best copy, which "keep" lists: that
        of most pixels, and then of most bytes. "blank" has the ids of images with nothing in them,
        which are in no group. "confirmed" says whether the pixels were compared. With `against`,
        "leaks" pairs each "id" of this set that has a copy with the best one, "against".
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

    found = survey(pixels) if threshold is None and all(each.located for each in pixels) else None
    if found and all(found.sizes[found.sets == number].any() for number in range(len(sets))):
        groups, blank = _copies(pixels, found), found.rows[found.blank & (found.sets == 0)]
    elif against is not None:
        raise UserError(
            "--against compares pixels, so it takes no --threshold, and needs both sets' images; "
            "--data and --against-data say where they are"
        )
    else:
        similar = SearchIndex(sets[0]).duplicates(0.8 if threshold is None else threshold)
        logger.warning("these only have like features, and may be no copies; look at them first")
        row_of = {name: row for row, name in enumerate(pixels[0].ids)}
        groups = [[(0, row_of[name]) for name in group] for group in similar]
        found, blank = None, np.zeros(0, int)

    ids = [[pixels[number].ids[row] for number, row in group] for group in groups]
    result: dict[str, Any] = {"groups": ids, "keep": [each[0] for each in ids] if found else []}
    result |= {"blank": pixels[0].ids[blank].tolist(), "confirmed": found is not None}
    if against is not None:
        result["leaks"] = [
            {"id": name, "against": names[[number for number, _ in group].index(1)]}
            for group, names in zip(groups, ids, strict=True)
            for (number, _), name in zip(group, names, strict=True)
            if number == 0
        ]
    if out:
        write_csv(out, _columns(result))
    if sheet and groups:
        _draw(Path(sheet), pixels, groups)
    return result


def _copies(pixels: Sequence[Pixels], found: Survey) -> list[list[Member]]:
    count = len(found.twin)
    pairs = np.array([*confirmed_pairs(pixels, found), *enumerate(found.twin)])
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    group_of = connected_components(graph, directed=False)[1]

    def rank(row: int) -> tuple[float, ...]:
        own = pixels[found.sets[row]]
        name = own.ids[found.rows[row]]
        stored = own.folder and (own.folder / name).is_file() and (own.folder / name).stat().st_size
        # Copies tend to get longer names.
        return -found.sizes[row].prod(), -(stored or 0), len(name)

    groups: dict[int, list[Member]] = {}
    for row in sorted(np.flatnonzero(np.bincount(group_of)[group_of] > 1).tolist(), key=rank):
        groups.setdefault(group_of[row], []).append((found.sets[row], found.rows[row]))
    spanning = [g for g in groups.values() if len({number for number, _ in g}) == len(pixels)]
    return sorted(spanning, key=lambda group: (-len(group), min(group)))


def _columns(result: dict[str, Any]) -> dict[str, list[Any]]:
    if "leaks" in result:
        return {name: [leak[name] for leak in result["leaks"]] for name in ("id", "against")}
    members = [(name, at) for at, group in enumerate(result["groups"]) for name in group]
    # Where nothing is confirmed, nothing is marked to go.
    keep = set(result["keep"]) or {name for name, _ in members}
    return {
        "id": [name for name, _ in members],
        "group": [number for _, number in members],
        "keep": [int(name in keep) for name, _ in members],
    }


def _draw(path: Path, pixels: Sequence[Pixels], groups: list[list[Member]]) -> None:
    drawn = [group[:_DRAWN_MEMBERS] for group in groups[:_DRAWN_GROUPS]]
    tiles: dict[Member, np.ndarray] = {}
    for number, own in enumerate(pixels):
        rows = [row for group in drawn for each, row in group if each == number]
        tiles |= {(number, row): t for row, t in zip(rows, thumbnails(own, rows), strict=True)}
    write_contact_sheet(path, [[tiles[member] for member in group] for group in drawn])
