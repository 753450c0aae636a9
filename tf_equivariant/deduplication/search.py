"""Finding the pairs whose previews match, within one set or between two. Use `likely_pairs`.

Each pair from `candidates` is screened. Its previews are aligned, in batches, by inverse
compositional Lucas–Kanade steps (Baker and Matthews, 2004), and then their high-pass filtered
intensities must correlate. Only the few pairs that pass are read again at full resolution.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.hardware import THREADS
from tf_equivariant.deduplication.candidates import (
    CHUNK,
    Candidates,
    blur,
    candidate_pairs,
    sample,
    unit_grid,
)
from tf_equivariant.deduplication.originals import Summary

# The ways in which a matrix's top rows may change: two shifts, a zoom and a rotation. A stretch
# would let one organism pass for another.
_SIMILARITY_GENERATORS = np.array(
    [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 1, 0], [0, -1, 0, 1, 0, 0]], np.float32
).reshape(4, 2, 3)
_LEAST_AREA = 0.4  # of one image, as a share of the other; a tighter crop is not looked for
_STEPS = 2  # Gauss–Newton steps in each of the two rounds
_FIRST_ROUND_SLACK = 0.15  # a pair this far below the least correlation skips the second round
_MIN_GAIN = 0.3  # a step is divided by the fitted gain, which is near 0 for unrelated images
_MAX_STEP = 0.15  # in half-sides, or radians; the linearisation does not hold further out
_SMOOTHING = 0.9  # pixels; it widens the basin of convergence
_HIGH_PASS = 3  # pixels; broader shading is much alike in unrelated images
# The least correlation rises between these longer sides, since a tiny image cannot agree as well.
_SIDES = 16, 40
_LEAST_CORRELATIONS = 0.85, 0.95
# A pair is dropped if its error, 1 − correlation, is this multiple of its images' lowest.
_MAX_ERROR_RATIO = 1.5
_ERROR_SLACK = 0.002  # this is added, which lets all of several good copies through
_SCREENED_AT_ONCE = 64  # pairs, so that they stay in the processor's cache


def likely_pairs(summaries: Sequence[Summary], sets: Sequence[np.ndarray]) -> Candidates:
    """Returns the unique matching pairs, without those that score far below an image's best.

    Args:
        summaries: The images of every set.
        sets: One array of indices into them, to search within; or two, to search between.
    """
    previews = np.array([each.square for each in summaries])
    sizes = np.array([each.size for each in summaries], np.float32)
    frames = np.array([each.frames for each in summaries])
    parts: list[tuple[np.ndarray, ...]] = []
    screen = functools.partial(_screen, previews, sizes)
    with ThreadPoolExecutor(THREADS) as pool:
        for queried, among in zip(sets, sets[::-1], strict=True):
            chunks = candidate_pairs(previews, queried, among) if len(among) else ()
            for found in progress.bar("searching", chunks, -(-len(queried) // CHUNK)):
                rows = np.flatnonzero(frames[found.first] == frames[found.second])
                batches = np.split(rows, range(_SCREENED_AT_ONCE, len(rows), _SCREENED_AT_ONCE))
                parts += pool.map(screen, [Candidates(*(x[at] for x in found)) for at in batches])
    if not parts:
        return Candidates(*np.zeros((3, 0), int))
    first, second, matrices, scores = map(np.concatenate, zip(*parts, strict=True))
    best = np.zeros(len(summaries), np.float32)
    for each in first, second:
        np.maximum.at(best, each, scores)
    lowest_errors = 1 - np.minimum(best[first], best[second])
    kept = np.flatnonzero(1 - scores <= _MAX_ERROR_RATIO * lowest_errors + _ERROR_SLACK)
    kept = kept[np.argsort(-scores[kept], kind="stable")]
    pairs = np.sort(np.column_stack([first, second])[kept], 1)
    kept = kept[np.unique(pairs, axis=0, return_index=True)[1]]
    return Candidates(first[kept], second[kept], matrices[kept])


def _screen(previews: np.ndarray, sizes: np.ndarray, pairs: Candidates) -> tuple[np.ndarray, ...]:
    """Returns the fields of the pairs that pass, with better matrices, and their correlations.

    `previews` has every image's preview, and `sizes` [N, 2] its own width and height.
    """
    first, second = (blur(previews[rows].astype(np.float32), _SMOOTHING) for rows in pairs[:2])
    sizes = sizes[np.column_stack(pairs[:2])]
    extents, matrices = sizes / sizes.max(2, keepdims=True), pairs.matrices.copy()
    floors = np.interp(sizes.max(2).min(1), _SIDES, _LEAST_CORRELATIONS)
    scores = np.ones(len(first), np.float32)
    for slack in _FIRST_ROUND_SLACK, 0:
        at = np.flatnonzero(scores)
        matrices[at] = _align(first[at], second[at], extents[at], matrices[at])
        points, inside = _overlap(matrices[at], extents[at], first.shape[1])
        found = _correlation(sample(first[at], points), second[at], inside)
        scores[at] = found * (found >= floors[at] - slack) * _plausible(matrices[at], extents[at])
    return tuple(each[scores > 0] for each in (pairs.first, pairs.second, matrices, scores))


def _overlap(matrices: np.ndarray, extents: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the second's pixels in the first's frame, and 1 [n, side, side] where both show."""
    grid = unit_grid(side)
    points = matrices[:, :2] @ grid
    # The outermost pixels are mixed with what lies beyond.
    reach = extents[..., None] - 2 / side
    inside = (np.abs(points) < reach[:, 0]) & (np.abs(grid[:2]) < reach[:, 1])
    return points, (inside[:, 0] & inside[:, 1]).astype(np.float32).reshape(-1, side, side)


def _align(
    first: np.ndarray, second: np.ndarray, extents: np.ndarray, matrices: np.ndarray
) -> np.ndarray:
    """Returns better matrices, by inverse compositional steps with a gain and an offset."""
    side = first.shape[1]
    inside = _flat(_overlap(matrices, extents, side)[1])[:, None]
    right, down = (_flat(each)[:, None] for each in np.gradient(second, 2 / side, axis=(2, 1)))
    moves = _SIMILARITY_GENERATORS @ (grid := unit_grid(side))
    centred = _flat(second - second.mean((1, 2), keepdims=True))[:, None]
    jacobian = np.hstack([right * moves[:, 0] + down * moves[:, 1], centred, inside]) * inside
    normal, ridge = (jacobian @ jacobian.mT).astype(float), 1e-6 * np.eye(jacobian.shape[1])
    solver = np.linalg.inv(normal * (1 + ridge) + ridge).astype(np.float32)
    for _ in range(_STEPS):
        moved = _flat(sample(first, matrices[:, :2] @ grid))
        entries = (solver @ (jacobian @ (moved - moved.mean(1, keepdims=True))[..., None]))[..., 0]
        step = (entries[:, :-2] / entries[:, -2:-1].clip(_MIN_GAIN)).clip(-_MAX_STEP, _MAX_STEP)
        change = np.pad(np.tensordot(step, _SIMILARITY_GENERATORS, 1), [(0, 0), (0, 1), (0, 0)])
        matrices = matrices @ np.linalg.inv(np.eye(3, dtype=np.float32) + change)
    return matrices


def _correlation(first: np.ndarray, second: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Returns the correlations [n] of the high-pass filtered images, within their overlap."""
    cover = blur(inside, _HIGH_PASS) + 1e-6
    a, b = (_flat((x - blur(x * inside, _HIGH_PASS) / cover) * inside) for x in (first, second))
    return np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b) + 1e-9)


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(*images.shape[:-2], images.shape[-1] ** 2)


def _plausible(matrices: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """Returns whether the smaller image of each pair covers `_LEAST_AREA` of the larger."""
    first, second = extents.prod(2).T
    ratio = second * np.abs(np.linalg.det(matrices)) / first
    return (ratio > _LEAST_AREA) & (ratio < 1 / _LEAST_AREA)
