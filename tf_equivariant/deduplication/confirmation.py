"""Decides whether one image is a copy of another, on every frame and channel at full resolution.

Groups copies behind the one image that makes each of them safe to delete.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.data.frames import Frame
from tf_equivariant.deduplication import residuals as warping
from tf_equivariant.deduplication.originals import LUMA, Original, intensities
from tf_equivariant.deduplication.residuals import Comparison
from tf_equivariant.deduplication.search import Summary, likely_pairs

_COARSEST_ALIGNED = 48  # pixels on the longer side; the previews' alignment is good to one there
_COARSEST_COMPARED = 32  # pixels on the longer side; faint, broad differences show best there
_LEAST_CORRELATION = 0.93  # of the edges at the coarsest aligned scale, which JPEG barely changes
_CHROMA_FACTOR = 2  # codecs keep colour at half the resolution
# From red, green and blue to JPEG's luma and its two colour differences.
_YCBCR = np.array([LUMA, 0.564 * ([0, 0, 1] - LUMA), 0.713 * ([1, 0, 0] - LUMA)], np.float32)
_FLOAT_STEP = 1e-3  # of the median deviation: what stands for one step of floating-point data


class Match(NamedTuple):
    """How a source relates to its copy."""

    score: float  # the correlation of their edges
    complete: bool  # whether the source has all of the copy's area and fine detail
    zoomed: bool  # whether the source is a part of the copy's frame, on finer pixels
    upscaled: bool  # whether the source is an enlargement of the copy


def confirm(source: Original, copy: Original, matrix: np.ndarray) -> Match | None:
    """Returns how two images match, or None if they differ anywhere that both of them show.

    Args:
        source: The image that is resampled. It has as many frames as the copy.
        copy: The image on whose pixels they are compared.
        matrix: A rough alignment [3, 3], from the copy's preview to the source's.
    """
    previews = source.mean_preview(), copy.mean_preview()
    pair = warping.Pair(*previews, warping.from_unit_frames(matrix, *previews))
    coarsest, *finer = warping.pyramid_factors(pair.target, _COARSEST_ALIGNED)
    pair = pair.aligned(coarsest)
    rough = Comparison(pair, coarsest)
    if not rough.is_testable or (score := rough.correlation()) < _LEAST_CORRELATION:
        return None
    for factor in finer:
        pair = pair.aligned(factor)

    complete = True
    with closing(source.frames()) as sources, closing(copy.frames()) as copies:
        for first, second in zip(sources, copies, strict=True):
            if not (planes := _planes(first, second)):
                return None
            # Nothing compresses measurements lossily, so unless resampled they must be equal.
            exact = second.is_deep and warping.is_lossless(pair.matrix)
            for source_plane, copy_plane, chroma in planes:
                own = warping.Pair(source_plane, copy_plane, pair.matrix)
                if (finest := _finest_if_alike(own, chroma, exact)) is None:
                    return None
                complete &= not finest.copy_shows_more()
                complete &= chroma or not finest.copy_is_sharper()
    upscaled = warping.is_upscaled(pair, source.is_lossy and not copy.is_lossy)
    return Match(score, complete, _is_zoomed(pair), upscaled)


def _finest_if_alike(pair: warping.Pair, chroma: bool, exact: bool) -> Comparison | None:
    """Compares two planes from coarse to fine; returns the last comparison, if all agree."""
    finest = _CHROMA_FACTOR if chroma and not exact else 1
    for factor in warping.pyramid_factors(pair.target, _COARSEST_COMPARED):
        if factor > finest and not Comparison(pair, factor, chroma).agrees(finest=False):
            return None
    last = Comparison(pair, finest, chroma)
    if exact:
        return last if np.array_equal(last.source[last.overlap], last.copy[last.overlap]) else None
    if not last.agrees(finest=True) or (not chroma and last.are_separate_exposures()):
        return None
    return last


def _planes(source: Frame, copy: Frame) -> list[tuple[np.ndarray, np.ndarray, bool]]:
    """Pairs two frames' channels, in steps of the copy's values, and says which pairs are chroma.

    The list is empty if the source cannot have given the copy.
    """
    first, second = intensities(source), intensities(copy)
    if copy.is_deep and not source.is_deep:
        return []
    if source.is_deep and not copy.is_deep:
        # An 8-bit export may have had any linear scale.
        gain = second.std() / (first.std() + np.finfo(np.float32).tiny)
        first = (first - first.mean()) * gain + second.mean()
    elif copy.values.dtype.kind == "f":
        deviation = np.median(np.abs(second - np.median(second))) or second.std() or 1
        first, second = first / (_FLOAT_STEP * deviation), second / (_FLOAT_STEP * deviation)

    if not (source.is_picture and copy.is_picture):
        if first.shape[2] != second.shape[2]:
            return []
        return [(first[..., at], second[..., at], False) for at in range(first.shape[2])]
    pairs = zip(_picture_planes(first), _picture_planes(second), strict=False)
    planes = [(a, b, number in (1, 2)) for number, (a, b) in enumerate(pairs)]
    return [(a, b, chroma) for a, b, chroma in planes if not chroma or a.any() or b.any()]


def _picture_planes(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the luma and two chromas of a grey or RGB picture [H, W, C], and any opacity."""
    colours = values[..., : 3 if values.shape[2] >= 3 else 1]
    if (colours == colours[..., :1]).all():
        yield from (colours[..., 0], *[np.zeros_like(colours[..., 0])] * 2)
    else:
        yield from (colours @ weights for weights in _YCBCR)
    if values.shape[2] > colours.shape[2]:
        yield values[..., -1]


def _is_zoomed(pair: warping.Pair) -> bool:
    if warping.magnification(pair.matrix) < warping.SAME_SCALE:
        return False
    corners = np.linalg.solve(pair.matrix, warping.corners(pair.source))[:2]
    size = np.array(pair.target.shape[::-1])[:, None]
    within = (corners > -1).all() and (corners < size + 1).all()
    return bool(within and (warping.depth_inside(*pair) < -1).any())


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
        stored = path.stat().st_size if path else 0
        return (
            -sum(summary.contents),
            -math.prod(summary.size),
            image.is_lossy,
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
