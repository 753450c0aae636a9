"""Lucas–Kanade refinement of a nearly right matrix, on one level of two pyramids.

`Tiles.refine` takes Gauss–Newton steps in the Lie algebra of the motion model (Lucas and Kanade,
1981). The images are compared tile by tile, and each tile of each channel is reweighted by how well
it fits. That allows for shot noise, for an empty channel, and for things that move on their own.

This refiner is apart from `geometry.lucas_kanade` because `register` must not load TensorFlow, and
because it serves noisy measurements of any number of channels, under any motion model.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import expm

from tf_equivariant.registration.motions import centre, moved, rotation_and_zoom, similarity
from tf_equivariant.registration.resampling import Pyramid, covered, sample, to_level

# Tiles along a side. More isolate an outlier more closely, but each is noisier.
_TILES_ACROSS = 16
_MIN_TILE_SIDE = 4  # in pixels
# A level that has not converged after this many steps started too far off.
_MAX_STEPS = 12
# A step is capped at this many of the level's pixels, since the linearisation is local.
_MAX_STEP_LENGTH = 3.0
# Indices into a tile's sums of products: ones, then each image's intensity and two gradients.
_ONES, _FIXED, _FIXED_GRAD, _MOVING, _MOVING_GRAD = 0, 1, slice(2, 4), 4, slice(5, 7)
# For white noise, the gradients have this multiple of the energy that the spline's blur removes.
_NOISE_GRADIENT_RATIO = 2.6
# Downsampling correlates the noise, which multiplies that ratio by this on the coarser levels.
_DOWNSAMPLED_FACTOR = 2.3
# A tile is blank if its gradients have less than this share of the mean energy.
_BLANK = 1e-6
_TINY = 1e-12


class Fit(NamedTuple):
    """A matrix between the whole images, and measures of its quality on one level."""

    matrix: np.ndarray
    # The correlation of the gradients, along the motion for which it is lowest. It is near 0 for
    # unrelated images, and for a lone edge (the aperture problem).
    correlation: float = 0.0
    # That correlation's z-score, if the tiles were independent.
    significance: float = 0.0
    # The matrix's standard error, in the reference's pixels.
    deviation: float = np.inf


class Tiles:
    """One level of a reference, cut into T tiles, for a model with these `generators` [K, 3, 3].

    It is `noisy` if its gradients look more like white noise than like a picture.
    """

    def __init__(self, reference: Pyramid, level: int, generators: np.ndarray) -> None:
        planes, side = reference.levels[level], reference.side(level)
        self._level, self._generators = level, generators
        inner = np.subtract(planes.shape[1:], 2)
        counts = np.maximum(inner // max(side / _TILES_ACROSS - 1, _MIN_TILE_SIDE), 1).astype(int)
        tile = inner // counts
        # The view has a pixel more on each side than the tiles, for the gradients.
        self._size = height, width = tuple(counts * tile + 2)
        top, left = (inner - counts * tile) // 2
        self._to_view = similarity(np.array([-left, -top])) @ to_level(level)
        self._to_unit = similarity(-centre(self._size) * 2 / side, zoom=2 / side) @ self._to_view

        indices = np.indices(counts.tolist()).reshape(2, -1).T
        middles = (indices - (counts - 1) / 2) * tile * 2 / side
        points = np.column_stack([middles[:, ::-1], np.ones(len(middles))]).T
        motions = generators @ points
        # The derivatives [K, 2, T] of each tile's position, in the level's pixels.
        self._jacobian = (motions[:, :2] - points[:2] * motions[:, 2:]) * side / 2

        self._shape = (-1, counts[0], tile[0], counts[1], tile[1])
        self._tiles = np.ones((7, len(planes), *counts, *tile), np.float32)
        self._rows = self._tiles.reshape(7, len(planes), len(points[0]), -1).transpose(1, 2, 0, 3)
        view = sample(planes, similarity(np.array([left, top])), self._size)
        self._place(view, _FIXED)
        self._fixed_sums = self._rows[:, :, :_MOVING] @ self._rows.swapaxes(2, 3)
        # Each tile's share of signal [C, T] is found, so that a dark field cannot hide its beads.
        unblurred = planes[:, top : top + height, left : left + width]
        lost = self._tiled((unblurred - view)[:, 1:-1, 1:-1])
        noise = _NOISE_GRADIENT_RATIO * np.square(lost).sum((3, 4)).reshape(len(planes), -1)
        gradients = np.trace(self._fixed_sums[..., _FIXED_GRAD, _FIXED_GRAD], axis1=2, axis2=3)
        self._signal = np.maximum(1 - 1.2 * (noise + _TINY) / (gradients + _TINY), 0.01)
        share = (noise.sum(1) * (_DOWNSAMPLED_FACTOR if level else 1) + _TINY) / (
            gradients.sum(1) + _TINY
        )
        self.noisy = bool(share.min() > 0.6 and self._signal.max() < 0.85)

    def refine(self, frame: Pyramid, matrix: np.ndarray, tolerance: float) -> Fit:
        """Refines a matrix that is within a pixel or two, until a step is below `tolerance`."""
        middle = moved(np.linalg.inv(self._to_view), centre(self._size))
        zoom = rotation_and_zoom(np.linalg.inv(matrix), middle)[1]
        planes, to_planes = frame.nearest(zoom * 2**self._level)
        for _ in range(_MAX_STEPS):
            sums, seen = self._sums(planes, to_planes @ np.linalg.inv(self._to_view @ matrix))
            if len(seen) < len(self._generators):
                return Fit(matrix)
            signal, jacobian = self._signal.take(seen, -1), self._jacobian.take(seen, -1)
            change, deviation = _newton_step(sums, signal, jacobian)
            length = np.abs(np.tensordot(change, jacobian, 1)).max()
            change *= _MAX_STEP_LENGTH / max(length, _MAX_STEP_LENGTH)
            step = expm(np.tensordot(change, self._generators, 1))
            matrix = np.linalg.solve(self._to_unit, step @ self._to_unit @ matrix)
            if length < max(tolerance, deviation / 2):
                break
        return Fit(matrix, *_agreement(sums, signal, jacobian), deviation * 2**self._level)

    def _sums(self, planes: np.ndarray, inverse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows' products [7, 7, C, T], summed over each tile's part of the overlap.

        Only the tiles that have such a part are given, and their indices [T] too.
        """
        self._place(sample(planes, inverse, self._size), _MOVING)
        sums = np.concatenate(
            [self._fixed_sums, self._rows[:, :, _MOVING:] @ self._rows.swapaxes(2, 3)], 2
        )
        sums[..., :_MOVING, _MOVING:] = sums[..., _MOVING:, :_MOVING].swapaxes(2, 3)
        inside = covered(planes.shape[1:], inverse, self._size, 1.5)[1:-1, 1:-1]
        inside = self._tiled(inside).reshape(self._jacobian.shape[-1], -1)
        seen = inside.any(1)
        cut = seen & ~inside.all(1)
        rows = self._rows[:, cut]
        sums[:, cut] = (rows * inside[cut, None].astype(np.float32)) @ rows.swapaxes(2, 3)
        return sums[:, seen].transpose(2, 3, 0, 1).astype(np.float64, "C"), np.flatnonzero(seen)

    def _place(self, view: np.ndarray, row: int) -> None:
        """Writes a view's intensities, and its two central differences, into three rows."""
        self._tiles[row] = self._tiled(view[:, 1:-1, 1:-1])
        self._tiles[row + 1] = self._tiled(view[:, 1:-1, 2:] - view[:, 1:-1, :-2])
        self._tiles[row + 2] = self._tiled(view[:, 2:, 1:-1] - view[:, :-2, 1:-1])

    def _tiled(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self._shape).swapaxes(2, 3)


def _newton_step(
    sums: np.ndarray, signal: np.ndarray, jacobian: np.ndarray
) -> tuple[np.ndarray, float]:
    """Returns a step [K] in the parameters, and the tiles' standard error in pixels.

    The step makes the residuals orthogonal to the reference's gradients, which act as instrumental
    variables. The frame's noise is independent of them, so there is none of the bias toward half
    pixels that least squares has on interpolated noise.
    """
    counts = sums[_ONES, _ONES]
    totals = sums[_ONES] / np.sqrt(counts)
    within = sums - totals * totals[:, None]
    own, shared, seen = within[_FIXED, _FIXED], within[_FIXED, _MOVING], within[_MOVING, _MOVING]
    edges = np.trace(sums[_FIXED_GRAD, _FIXED_GRAD]) / counts
    weights = signal / (own + seen + _sum(own + seen) / own.shape[1] + _TINY)
    # A blank tile fits perfectly, and says nothing of how well the others can.
    blank = edges < _BLANK * _sum(edges) / edges.shape[1]
    for _ in range(2):
        gains = np.maximum(_sum(weights * shared) / (_sum(weights * own) + _TINY), 1e-3)
        mse = np.maximum(seen - 2 * gains * shared + gains**2 * own, 0) / counts
        typical = _median(mse, blank) + 1e-6
        # Edges get some slack, or those that are still off would be ignored.
        weights = signal / (mse + typical + 1e-3 * gains**2 * edges)

    # A tile's mean intensity counts only as far as the illumination is even.
    offsets = totals[_MOVING] - gains * totals[_FIXED]
    offsets -= totals[_ONES] * _sum(weights * offsets * totals[_ONES]) / _sum(weights * counts)
    gradients = totals[_FIXED_GRAD] * typical / (typical + _median(offsets**2, blank) / 4)
    products = within[_FIXED_GRAD] + gradients[:, None] * totals
    descent = (
        within[_FIXED_GRAD, _MOVING] - gains * within[_FIXED_GRAD, _FIXED] + gradients * offsets
    )
    weights *= gains
    descent = 2 * ((weights * descent).sum(1) * jacobian).sum(1)

    # Unlike the reference's own gradients, those that both images share hold no noise.
    shares, axes = _generalised_eigh(
        _hessian(products[:, _MOVING_GRAD], weights, jacobian),
        _hessian(products[:, _FIXED_GRAD], weights * gains, jacobian),
    )
    descent = axes.T @ descent
    errors = descent / np.maximum(shares, 0.01)[:, None]
    reaches = axes.T @ jacobian.reshape(len(axes), -1)
    variance = ((errors @ errors.T) * (reaches @ reaches.T)).sum() / jacobian.shape[-1]
    return axes @ (descent.sum(1) / np.maximum(shares, 0.3)), float(np.sqrt(abs(variance)))


def _agreement(sums: np.ndarray, signal: np.ndarray, jacobian: np.ndarray) -> tuple[float, float]:
    """Returns a `Fit`'s correlation and significance."""
    own, seen = sums[_FIXED_GRAD, _FIXED_GRAD], sums[_MOVING_GRAD, _MOVING_GRAD]
    shared = sums[_FIXED_GRAD, _MOVING_GRAD]
    # No tile may count for much, and none for more because it fits, which would be circular.
    energies = np.trace(own) + _TINY, np.trace(seen) + _TINY
    first, second = (1 / (each + 4 * _sum(each) / each.shape[1]) for each in energies)
    # What stands out in the frame alone counts against the match.
    signal = np.maximum(signal, 1 - 3 * _median(energies[1]) / energies[1])
    both = np.sqrt(first * second)
    # A channel counts as far as it agrees.
    channels = np.maximum(_sum(signal * both * np.trace(shared)), _TINY)
    first, second, both = (signal * channels / channels.max() * x for x in (first, second, both))
    whole = _hessian(own * first + seen * second, 0.5, jacobian)
    correlations, axes = _generalised_eigh(_hessian(shared, both, jacobian), whole)
    worst = np.tensordot(axes[:, 0], jacobian, 1)
    scores = ((both * shared).sum(2) * worst * worst[:, None]).sum((0, 1))
    return float(correlations[0]), float(scores.sum() / (np.linalg.norm(scores) + _TINY))


def _hessian(products: np.ndarray, weights: np.ndarray | float, jacobian: np.ndarray) -> np.ndarray:
    """Returns the Gauss–Newton Hessian [K, K] of the tiles' structure tensors [2, 2, C, T]."""
    tiles = ((weights * products).sum(2) * jacobian[:, None]).sum(2)
    total = jacobian.reshape(len(jacobian), -1) @ tiles.reshape(len(jacobian), -1).T
    return (total + total.T) / 2


def _generalised_eigh(part: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rising generalised eigenvalues [K] and vectors, even if `whole` is singular."""
    sizes, axes = np.linalg.eigh(whole)
    whitening = axes / np.sqrt(np.abs(sizes) + 1e-5 * abs(sizes[-1]) + _TINY)
    shares, directions = np.linalg.eigh(whitening.T @ part @ whitening)
    return shares, whitening @ directions


def _sum(values: np.ndarray) -> np.ndarray:
    return values.sum(1, keepdims=True)


def _median(values: np.ndarray, left_out: np.ndarray | None = None) -> np.ndarray:
    """Returns each channel's median [C, 1] of [C, T], over the tiles that are not `left_out`."""
    left_out = np.zeros(values.shape, bool) if left_out is None else left_out
    ordered = np.sort(np.where(left_out, np.inf, values))
    return np.take_along_axis(ordered, _sum(~left_out) // 2, 1)
