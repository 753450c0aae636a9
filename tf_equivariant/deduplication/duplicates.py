"""The `duplicates` verb: finds copies among the images behind a feature file.

A `Collection` groups copies behind the one image that makes each of them safe to delete. Groups are
stars and not connected components, since a copy of a copy may show what the first image lacks.
"""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import Guard, PathLike, as_path, check_picture_name
from tf_equivariant.deduplication.confirmation import Match, confirm
from tf_equivariant.deduplication.originals import Original, Summary, originals, summarise
from tf_equivariant.deduplication.search import likely_pairs
from tf_equivariant.features.files import FeatureSource, feature_files, read_features
from tf_equivariant.features.source_images import Pixels, thumbnails, write_contact_sheet
from tf_equivariant.features.tables import table_path, write_or_return

logger = logging.getLogger(__name__)

MOST_IMAGES = 1_000_000  # their previews and descriptors must fit in memory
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
        against_data: Where the other set's images are.

    Returns:
        "groups" of ids, the largest first. Each starts with the image to keep, which "keep" lists.
        "blank" has the ids of images with nothing in them, and "missing" of those that could not
        be read; neither are in any group. With `against`, "leaks" pairs each "id" of this set that
        has a copy with the closest one, "against".

    Raises:
        UserError: If none of a set's images is found.

    Example:
        >>> duplicates("features.npz", "duplicates.csv")["missing"]
        []
    """
    given = [(features, data), *([] if against is None else [(against, against_data)])]
    sets = [read_features(each, labelled=False) for each, _ in given]
    folders = data, against_data, *(each.data and each.data.data for each in sets)
    guard = Guard(*feature_files(features), *feature_files(against), *folders)
    out = table_path(out, guard)
    if sheet is not None:
        check_picture_name(guard.named(as_path(sheet, "sheet")))
    if (count := sum(len(each.catalog) for each in sets)) > MOST_IMAGES:
        raise UserError(f"the limit is {MOST_IMAGES:,} images, and there are {count:,}")
    pixels = [Pixels(each, moved) for each, (_, moved) in zip(sets, given, strict=True)]

    read = list(map(_read, pixels, ["--data", "--against-data"]))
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
        listed = [x for group in rows for x in group] if against is None else [a for a, _ in leaks]
        shown = np.array([images[x].row for x in listed], int)
        write_or_return(_columns(result), out, sets[0].catalog, shown)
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


def _columns(result: dict[str, Any]) -> dict[str, Any]:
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


class Collection:
    """Readable images that are not blank, and their summaries. Results are indices into them."""

    def __init__(self, images: Sequence[Original], summaries: Sequence[Summary]) -> None:
        self.images, self.summaries = images, summaries

    def groups(self) -> list[list[int]]:
        """Returns groups of copies. The first of each has all that each of the others shows."""
        identical = self._identical(self._distinct_entries())
        keeper_of = self._keepers(self._comparable(identical))
        groups = {row: list(rows) for row, rows in identical.items() if row not in keeper_of}
        for row in sorted(keeper_of, key=self._quality):
            groups[keeper_of[row]] += identical[row]
        return [group for group in groups.values() if len(group) > 1]

    def leaks(self, count: int) -> dict[int, int]:
        """Maps each of the first `count` images that has a copy among the rest to the best one."""
        own = self._identical(range(count))
        other = self._identical(range(count, len(self.images)))
        by_digest = {self.summaries[row].digest: row for row in other}
        best = {row: by_digest[d] for row in own if (d := self.summaries[row].digest) in by_digest}
        scores = dict.fromkeys(best, math.inf)
        pairs = likely_pairs(self.summaries, [self._comparable(own), self._comparable(other)])
        pending = progress.bar("confirming", zip(*pairs, strict=True), len(pairs.first))
        for first, second, matrix in pending:
            row, copy = sorted([int(first), int(second)])
            if scores.get(row) == math.inf:
                continue
            if self._quality(second) < self._quality(first):
                first, second, matrix = second, first, np.linalg.inv(matrix)
            # Nothing is to be deleted, so two crops that only overlap are a leak too.
            match = confirm(self.images[first], self.images[second], matrix)
            if match and match.score > scores.get(row, 0):
                best[row], scores[row] = copy, match.score
        return {twin: copy for row, copy in best.items() for twin in own[row]}

    def _distinct_entries(self) -> list[int]:
        """Returns one image for each directory entry.

        A linked folder gives a file a second path, and deleting either path deletes the file.
        """
        rows_of: dict[object, list[int]] = defaultdict(list)
        for row, image in enumerate(self.images):
            path, frame = image.location()
            if path is None:
                rows_of[row].append(row)
            else:
                folder = path.parent.stat()
                rows_of[folder.st_dev, folder.st_ino, path.name, frame].append(row)
        return [self._most_direct_first(rows)[0] for rows in rows_of.values()]

    def _identical(self, rows: Iterable[int]) -> dict[int, list[int]]:
        """Groups images of the very same values, under the one to keep, which is also first."""
        rows_of: dict[bytes, list[int]] = defaultdict(list)
        for row in rows:
            rows_of[self.summaries[row].digest].append(row)
        return {group[0]: group for group in map(self._most_direct_first, rows_of.values())}

    def _most_direct_first(self, rows: list[int]) -> list[int]:
        """Sorts equal images so that a link comes after whatever it depends on."""

        def indirection(row: int) -> tuple[int, bool]:
            path = self.images[row].location()[0]
            return (0, False) if path is None else (_link_count(path), path.resolve() != path)

        if len(rows) == 1:
            return rows
        return sorted(rows, key=lambda row: (indirection(row), self._quality(row)))

    def _comparable(self, rows: Iterable[int]) -> np.ndarray:
        return np.array(sorted(row for row in rows if not self.summaries[row].partly_read), int)

    def _quality(self, row: int) -> tuple[int, ...]:
        """Returns a key that sorts the likeliest original first. Copies often get longer names."""
        image, summary = self.images[row], self.summaries[row]
        path = image.location()[0]
        stored = path.stat().st_size if path else 0
        kinds, area = sum(summary.contents), math.prod(summary.size)
        return -kinds, -area, image.is_lossy, -stored, len(image.name), row

    def _keepers(self, rows: np.ndarray) -> dict[int, int]:
        """Maps each image that can go to the image that it was confirmed against, which stays."""
        neighbours: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
        for first, second, matrix in zip(*likely_pairs(self.summaries, [rows]), strict=True):
            neighbours[int(first)][int(second)] = matrix
            neighbours[int(second)][int(first)] = np.linalg.inv(matrix)

        keeper_of: dict[int, int] = {}
        scores: dict[int, float] = {}
        copies_of: dict[int, set[int]] = defaultdict(set)
        for keeper in progress.bar("confirming", sorted(neighbours, key=self._quality)):
            if keeper in keeper_of:
                continue
            # The search may pair a copy only with another copy, which then suggests an alignment.
            queue, tried = deque(neighbours[keeper].items()), {keeper}
            while queue:
                row, matrix = queue.popleft()
                if row in tried:
                    continue
                tried.add(row)
                match = self._replaces(keeper, row, matrix)
                # A small copy may fit two images that differ in what it has lost.
                if match is None or (row in keeper_of and match.score <= scores[row]):
                    continue
                # Its own copies were confirmed against a file that will go, so they start afresh.
                for orphan in copies_of.pop(row, ()):
                    if keeper_of.get(orphan) == row:
                        del keeper_of[orphan]
                keeper_of[row], scores[row] = keeper, match.score
                copies_of[keeper].add(row)
                queue += [(other, matrix @ onward) for other, onward in neighbours[row].items()]
        return keeper_of

    def _replaces(self, keeper: int, row: int, matrix: np.ndarray) -> Match | None:
        """Returns their match, if the image `row` can go as long as `keeper` stays."""
        if self.images[keeper].overlaps_tile(self.images[row]):
            return None
        match = self._complete_match(keeper, row, matrix)
        # More pixels are no reason to keep an enlargement, so the smaller image is tried later.
        same_contents = self.summaries[keeper].contents == self.summaries[row].contents
        if match and match.upscaled and same_contents:
            return None
        # An enlarged crop that lost only a plain margin is complete, but it is not the original.
        if match and match.zoomed and self._complete_match(row, keeper, np.linalg.inv(matrix)):
            return None
        return match

    def _complete_match(self, source: int, copy: int, matrix: np.ndarray) -> Match | None:
        kinds = zip(self.summaries[source].contents, self.summaries[copy].contents, strict=True)
        if any(needed and not present for present, needed in kinds):
            return None
        match = confirm(self.images[source], self.images[copy], matrix)
        return match if match and match.complete else None


def _link_count(path: Path) -> int:
    """Returns how many symbolic links lead from a readable path to its file."""
    return 1 + _link_count(path.parent / path.readlink()) if path.is_symlink() else 0
