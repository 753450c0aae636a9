"""The motion models, and NumPy functions on their matrices.

A matrix is float64 [3, 3], and maps (x, y) in one image's pixels to another's. A size is (height,
width). `geometry` has the TensorFlow counterparts, which `register` must not load.
"""

import math

import numpy as np

Size = tuple[int, ...]

# The basis matrices: each has a 1 in one entry, in row order.
_A, _B, _X, _C, _D, _Y, _P, _Q, _ = np.eye(9).reshape(9, 3, 3)
# The generators [K, 3, 3] of each model's Lie group. Its matrices are exponentials of their sums.
MOTIONS = {
    "translation": np.array([_X, _Y]),
    "rigid": np.array([_X, _Y, _B - _C]),
    "similarity": np.array([_X, _Y, _B - _C, _A + _D]),
    "affine": np.array([_X, _Y, _A, _B, _C, _D]),
    "homography": np.array([_X, _Y, _A, _B, _C, _D, _P, _Q]),
}
# The points along each side of the grid to which `constrained` fits a model.
_GRID_SIDE = 17


def similarity(shift: np.ndarray, degrees: float = 0.0, zoom: float = 1.0) -> np.ndarray:
    """Returns the matrix that rotates anticlockwise and zooms about the origin, then shifts."""
    cosine, sine = zoom * math.cos(math.radians(degrees)), zoom * math.sin(math.radians(degrees))
    return np.array([[cosine, sine, shift[0]], [-sine, cosine, shift[1]], [0, 0, 1]])


def centre(size: Size) -> np.ndarray:
    """Returns the (x, y) of an image's centre."""
    return (np.array([size[1], size[0]]) - 1) / 2


def moved(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Applies a matrix to (x, y) points [..., 2]."""
    placed = points @ matrix[:, :2].T + matrix[:, 2]
    return placed[..., :2] / placed[..., 2:]


def corner_distance(first: np.ndarray, second: np.ndarray, size: Size) -> float:
    """Returns the largest distance, in pixels, between an image's corners under two matrices."""
    corners = centre(size) * np.array([[0, 0], [2, 0], [2, 2], [0, 2]])
    return float(np.linalg.norm(moved(first, corners) - moved(second, corners), axis=1).max())


def rotation_and_zoom(matrix: np.ndarray, point: np.ndarray) -> tuple[float, float]:
    """Returns a matrix's local rotation, in degrees anticlockwise, and its zoom at a point."""
    depth = matrix[2, :2] @ point + matrix[2, 2]
    (a, b), (c, d) = (matrix[:2, :2] - np.outer(moved(matrix, point), matrix[2, :2])) / depth
    return math.degrees(math.atan2(b - c, a + d)), math.sqrt(abs(a * d - b * c))


def constrained(matrix: np.ndarray, motion: str, source: Size, target: Size) -> np.ndarray:
    """Returns the least-squares fit of a motion model to `matrix`, where two images overlap."""
    if motion == "homography":
        return matrix / matrix[2, 2]
    grid = np.indices((_GRID_SIDE, _GRID_SIDE)).reshape(2, -1).T
    starts = grid / (_GRID_SIDE // 2) * centre(source)
    ends = moved(matrix, starts)
    inside = (np.abs(ends - centre(target)) <= centre(target)).all(1)
    if inside.sum() > _GRID_SIDE:  # Fewer might lie on one line.
        starts, ends = starts[inside], ends[inside]
    start, end = starts.mean(0), ends.mean(0)
    nearest = np.eye(3)
    if motion == "affine":
        nearest[:2, :2] = np.linalg.lstsq(starts - start, ends - end)[0].T
    elif motion != "translation":
        # As complex numbers, a rotation and a zoom are one factor.
        before, after = (starts - start) @ [1, -1j], (ends - end) @ [1, -1j]
        factor = np.vdot(before, after) / np.vdot(before, before)
        zoom = abs(factor) if motion == "similarity" else 1.0
        nearest = similarity(np.zeros(2), float(np.angle(factor, deg=True)), zoom)
    nearest[:2, 2] = end - nearest[:2, :2] @ start
    return nearest
