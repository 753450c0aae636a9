"""Groups copies behind the one image that makes each of them safe to delete."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tf_equivariant import progress
from tf_equivariant.analysis.copies.confirmation import Match, confirm
from tf_equivariant.analysis.copies.originals import Original
from tf_equivariant.analysis.copies.search import Summary, likely_pairs

# Between two files of as many pixels, one in these formats is more likely the degraded one.
_LOSSY = {".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".gif"}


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
        for first, second, matrix in progress.bar(
            "confirming", zip(*pairs, strict=True), len(pairs.first)
        ):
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
        lossy, stored = (path.suffix.lower() in _LOSSY, path.stat().st_size) if path else (False, 0)
        return (
            -sum(summary.contents),
            -math.prod(summary.size),
            lossy,
            -stored,
            len(image.name),
            row,
        )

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
        match = self._complete_match(keeper, row, matrix)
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
