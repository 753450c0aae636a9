"""Aligning a `Pair` of images at full resolution, and resampling one on the other's pixels.

`Pair.aligned` takes inverse compositional Lucas–Kanade steps (Baker and Matthews, 2004). This
refiner is apart from `registration`'s because it must not explain differences away: it allows
hardly any stretch, downweights no outlier, and snaps to a lossless transformation where one fits.

Matrices [3, 3] here are in pixels. They take (x, y, 1) in the target to the same point in the
source, measured from the outer corner of the first pixel, so that they scale with the image.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

SAME_SCALE = 1.1  # the ratio of pixel sizes up to which two images count as equally fine
_STEPS = 3  # Gauss–Newton steps at each scale; the coarser scale has left under a pixel to go
_MOST_POINTS = 5_000  # the steepest pixels, which are ample for six parameters
_SMOOTHING = 0.8  # pixels; it keeps aliasing and compression noise out of the gradients
_SNAP = 0.15  # pixels; a transformation this close to a lossless one is taken to be that one


def from_unit_frames(matrix: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Converts a matrix between two images' square previews to one between their pixels."""

    def to_pixels(image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        longer = max(height, width)
        return np.array([[longer, 0, width], [0, longer, height], [0, 0, 2]]) / 2

    return to_pixels(source) @ matrix @ np.linalg.inv(to_pixels(target))


def magnification(matrix: np.ndarray) -> float:
    """Returns how many of the source's pixels span one of the target's."""
    return float(np.sqrt(abs(np.linalg.det(matrix))))


def shrink(plane: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 [H, W] made `factor` times smaller, and the matrix back to its old pixels."""
    height, width = plane.shape
    size = max(round(width / factor), 1), max(round(height / factor), 1)
    if size[0] >= width and size[1] >= height:
        return plane, np.eye(3)
    smaller = Image.fromarray(plane).resize(size, Image.Resampling.LANCZOS)
    return np.asarray(smaller), np.diag([width / size[0], height / size[1], 1])


def pyramid_factors(plane: np.ndarray, coarsest: int) -> list[int]:
    """Returns the powers of two, down to 1, that leave [H, W] at least `coarsest` pixels long."""
    halvings = int(np.log2(max(max(plane.shape) / coarsest, 1)))
    return [2**power for power in range(halvings, -1, -1)]


class Pair(NamedTuple):
    """Two planes, float32 [H, W], and the matrix from the target's pixels to the source's."""

    source: np.ndarray
    target: np.ndarray
    matrix: np.ndarray

    def reduced(self, factor: int) -> tuple["Pair", np.ndarray, np.ndarray]:
        """Shrinks the target, and the source to match. Also returns each one's matrix back."""
        target, to_target = shrink(self.target, factor)
        scale = factor * magnification(self.matrix)
        source, to_source = shrink(self.source, scale if scale > SAME_SCALE else 1)
        matrix = np.linalg.solve(to_source, self.matrix @ to_target)
        return Pair(source, target, matrix), to_source, to_target

    def aligned(self, factor: int) -> "Pair":
        """Returns the pair with a better matrix, found on planes `factor` times smaller."""
        small, to_source, to_target = self.reduced(factor)
        return self._replace(matrix=to_source @ _refine(*small) @ np.linalg.inv(to_target))


def depth_inside(source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns how far each target pixel's centre is inside the source, in the source's pixels."""
    rows, columns = (np.arange(side, dtype=np.float32) + 0.5 for side in target.shape)
    x, y = (a * columns + b * rows[:, None] + c for a, b, c in matrix[:2].astype(np.float32))
    height, width = source.shape
    return np.minimum(np.minimum(x, width - x), np.minimum(y, height - y))


def is_lossless(matrix: np.ndarray) -> bool:
    """Whether it only moves whole pixels, as a crop, a reflection or a rotation by 90° does."""
    return bool((matrix == matrix.round()).all() and np.abs(matrix[:2, :2]).sum() == 2)


def warp(source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns the source [H, W] on the target's pixels, by cubic splines."""
    linear = matrix[1::-1, 1::-1]
    offset = matrix[1::-1, 2] + linear.sum(1) / 2 - 0.5
    order = 0 if is_lossless(matrix) else 3
    return ndimage.affine_transform(
        source, linear, offset, target.shape, order=order, mode="mirror"
    )


def _refine(source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns a better affine matrix between two planes [H, W], whatever their gain and offset."""
    rows, columns = np.nonzero(depth_inside(source, target, matrix)[1:-1, 1:-1] > 1)
    if not len(rows):
        return matrix
    source = ndimage.gaussian_filter(source, _SMOOTHING * magnification(matrix))
    target = ndimage.gaussian_filter(target, _SMOOTHING)
    down, right = (gradient[rows + 1, columns + 1] for gradient in np.gradient(target))
    steepest = np.argpartition(-np.hypot(down, right), min(_MOST_POINTS, len(rows) - 1))
    down, right, rows, columns = (x[steepest[:_MOST_POINTS]] for x in (down, right, rows, columns))
    points = np.stack([columns + 1.5, rows + 1.5, np.ones(len(rows))])
    wanted = target[rows + 1, columns + 1].astype(float)
    # The inverse compositional form: the Jacobian is the target's, so it is inverted only once.
    solver = np.linalg.pinv(np.vstack([right * points, down * points, wanted, points[2]]).T)
    coefficients = ndimage.spline_filter(source, output=np.float32)
    # Resizing rounds each side to whole pixels. More stretch would let one object pass for another.
    most_stretch = 1 + 1 / min(*source.shape, *target.shape)
    for _ in range(_STEPS):
        places = (matrix @ points)[1::-1] - 0.5
        found = ndimage.map_coordinates(coefficients, places, prefilter=False, mode="mirror")
        *change, gain, _ = solver @ found
        if gain <= 0:
            break
        step = np.eye(3) + np.pad(np.reshape(change, (2, 3)) / gain, [(0, 1), (0, 0)])
        if np.linalg.det(step) < 0.5:  # The images are unrelated, and the fit has diverged.
            break
        matrix = _unstretched(matrix @ np.linalg.inv(step), points.mean(1), most_stretch)
    return _snapped(matrix, points)


def _unstretched(matrix: np.ndarray, centre: np.ndarray, most: float) -> np.ndarray:
    """Limits the ratio of the matrix's two scales to `most`, and keeps `centre` [3] in place."""
    left, scales, right = np.linalg.svd(matrix[:2, :2])
    mean, limited = np.sqrt(scales.prod()), matrix.copy()
    limited[:2, :2] = left * scales.clip(mean / np.sqrt(most), mean * np.sqrt(most)) @ right
    limited[:, 2] += (matrix - limited) @ centre
    return limited


def _snapped(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the lossless matrix that moves the points [3, n] as this one does, if any does."""
    centre, whole = points.mean(1), matrix.round()
    whole[:, 2] += ((matrix - whole) @ centre).round()
    error = np.sqrt(np.square((matrix - whole) @ points).sum(0).mean())
    return whole if is_lossless(whole) and error < _SNAP else matrix


def is_zoomed(pair: Pair) -> bool:
    """Returns whether the source is a part of the target's frame, on finer pixels."""
    if magnification(pair.matrix) < SAME_SCALE:
        return False
    height, width = pair.source.shape
    corners = np.linalg.solve(pair.matrix, [[0, width, 0, width], [0, 0, height, height], [1] * 4])
    size = np.array(pair.target.shape[::-1])[:, None]
    within = (corners[:2] > -1).all() and (corners[:2] < size + 1).all()
    return bool(within and (depth_inside(*pair) < -1).any())
