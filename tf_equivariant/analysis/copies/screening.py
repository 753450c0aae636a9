"""Aligns the previews of candidate pairs in batches, and drops the pairs that do not correlate."""

import numpy as np

from tf_equivariant.analysis.copies.squares import blur, sample, unit_grid

# The ways in which a matrix's top rows may change: two shifts, a zoom and a turn. A stretch would
# let one organism pass for another.
_CHANGES = np.array(
    [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 1, 0], [0, -1, 0, 1, 0, 0]], np.float32
).reshape(4, 2, 3)
_LEAST_AREA = 0.4  # of one image, as a share of the other


def screen(
    first: np.ndarray, second: np.ndarray, sizes: np.ndarray, matrices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Aligns coarse squares. Returns their correlations [n], 0 if too low, and better matrices.

    Args:
        first: Uint8 [n, side, side].
        second: Likewise.
        sizes: [n, 2, 2]: each image's own width and height.
        matrices: The guesses.
    """
    first, second = (blur(each.astype(np.float32), 0.9) for each in (first, second))
    extents, matrices = sizes / sizes.max(2, keepdims=True), matrices.copy()
    # An image that is coarser than the square cannot agree as well.
    floors = np.interp(sizes.max(2).min(1), [16, 40], [0.85, 0.95])
    scores = np.ones(len(first), np.float32)
    for slack in 0.15, 0:
        at = np.flatnonzero(scores)
        matrices[at] = _align(first[at], second[at], extents[at], matrices[at], 2)
        points, inside = _overlap(matrices[at], extents[at], first.shape[1])
        found = _correlation(sample(first[at], points), second[at], inside, 3)
        scores[at] = found * (found >= floors[at] - slack) * _plausible(matrices[at], extents[at])
    return scores, matrices


def _overlap(matrices: np.ndarray, extents: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the second's pixels in the first's frame, and 1 [n, side, side] where both show."""
    grid = unit_grid(side)
    points = matrices[:, :2] @ grid
    # The outermost pixels are mixed with what lies beyond.
    reach = extents[..., None] - 2 / side
    inside = (np.abs(points) < reach[:, 0]) & (np.abs(grid[:2]) < reach[:, 1])
    return points, (inside[:, 0] & inside[:, 1]).astype(np.float32).reshape(-1, side, side)


def _align(
    first: np.ndarray,
    second: np.ndarray,
    extents: np.ndarray,
    matrices: np.ndarray,
    steps: int,
) -> np.ndarray:
    """Returns better matrices, by inverse compositional steps with a gain and an offset."""
    side = first.shape[1]
    inside = _flat(_overlap(matrices, extents, side)[1])[:, None]
    right, down = (_flat(each)[:, None] for each in np.gradient(second, 2 / side, axis=(2, 1)))
    moves = _CHANGES @ (grid := unit_grid(side))
    levels = _flat(second - second.mean((1, 2), keepdims=True))[:, None]
    columns = np.hstack([right * moves[:, 0] + down * moves[:, 1], levels, inside]) * inside
    solver = _solver(columns)
    for _ in range(steps):
        moved = _flat(sample(first, matrices[:, :2] @ grid))
        entries = (solver @ (columns @ (moved - moved.mean(1, keepdims=True))[..., None]))[..., 0]
        sizes = (entries[:, :-2] / entries[:, -2:-1].clip(0.3)).clip(-0.15, 0.15)
        change = np.pad(np.tensordot(sizes, _CHANGES, 1), [(0, 0), (0, 1), (0, 0)])
        matrices = matrices @ np.linalg.inv(np.eye(3, dtype=np.float32) + change)
    return matrices


def _solver(columns: np.ndarray) -> np.ndarray:
    """Inverts the normal equations of columns [n, k, P], a little damped; returns [n, k, k]."""
    normal, ridge = (columns @ columns.mT).astype(float), 1e-6 * np.eye(columns.shape[1])
    return np.linalg.inv(normal * (1 + ridge) + ridge).astype(np.float32)


def _correlation(
    first: np.ndarray, second: np.ndarray, inside: np.ndarray, sigma: float
) -> np.ndarray:
    """Returns that [n] of what a blur of `sigma` pixels would remove, within the overlap."""
    cover = blur(inside, sigma) + 1e-6
    a, b = (_flat((x - blur(x * inside, sigma) / cover) * inside) for x in (first, second))
    return np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b) + 1e-9)


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(*images.shape[:-2], images.shape[-1] ** 2)


def _plausible(matrices: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """Whether both images of each pair cover much the same area."""
    first, second = extents.prod(2).T
    ratio = second * np.abs(np.linalg.det(matrices)) / first
    return (ratio > _LEAST_AREA) & (ratio < 1 / _LEAST_AREA)
