"""Improving a nearly right matrix on one level of two pyramids, by Newton's method.

The images are compared tile by tile. Each tile of each channel counts by how well it fits, which
allows for shot noise, for a channel that shows nothing, and for things that move on their own.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import expm

from tf_equivariant.registration.motions import centre, moved, similarity, turn_and_zoom
from tf_equivariant.registration.resampling import Pyramid, covered, sample, to_level

_TILES_ACROSS, _LEAST_TILE = 16, 4
_MOST_STEPS, _LONGEST_STEP = 12, 3.0  # the second in the level's pixels
# The rows whose products are summed over each tile: ones, and each image's level and slopes.
_ONES, _OWN, _OWN_SLOPES, _SEEN, _SLOPES = 0, 1, slice(2, 4), 4, slice(5, 7)
# For white noise: the energy of the slopes, over that of what the spline's blur takes away.
# Halving colours the noise, which multiplies that by the second.
_NOISE_SLOPES, _HALVED = 2.6, 2.3
# A tile is blank if its gradients have less than this share of the mean energy.
_BLANK = 1e-6
_TINY = 1e-12


class Fit(NamedTuple):
    """A matrix between the whole images, and what one level says of it."""

    matrix: np.ndarray
    # Of the slopes, along the change of the matrix on which the images agree least. It is near 0
    # for unrelated images, and for a lone edge, along which they could slide.
    correlation: float = 0.0
    # That agreement over its standard error, were the tiles independent.
    significance: float = 0.0
    # The matrix's standard error, in the reference's pixels.
    deviation: float = np.inf


class Tiles:
    """One level of a reference, for a motion with these `generators` [K, 3, 3].

    It is `noisy` if its slopes look more like white noise than like a picture.
    """

    def __init__(self, reference: Pyramid, level: int, generators: np.ndarray) -> None:
        planes, side = reference.levels[level], reference.side(level)
        self._level, self._generators = level, generators
        inner = np.subtract(planes.shape[1:], 2)
        counts = np.maximum(inner // max(side / _TILES_ACROSS - 1, _LEAST_TILE), 1).astype(int)
        tile = inner // counts
        # The view has a pixel more on each side than the tiles, for the slopes.
        self._size = height, width = tuple(counts * tile + 2)
        top, left = (inner - counts * tile) // 2
        self._to_view = similarity(np.array([-left, -top])) @ to_level(level)
        self._to_unit = similarity(-centre(self._size) * 2 / side, zoom=2 / side) @ self._to_view

        middles = (
            (np.indices(counts.tolist()).reshape(2, -1).T - (counts - 1) / 2) * tile * 2 / side
        )
        points = np.column_stack([middles[:, ::-1], np.ones(len(middles))]).T
        moves = generators @ points
        # How each parameter moves each tile, in the level's pixels: [K, 2, T].
        self._moves = (moves[:, :2] - points[:2] * moves[:, 2:]) * side / 2

        self._shape = (-1, counts[0], tile[0], counts[1], tile[1])
        self._tiles = np.ones((7, len(planes), *counts, *tile), np.float32)
        self._rows = self._tiles.reshape(7, len(planes), len(points[0]), -1).transpose(1, 2, 0, 3)
        view = sample(planes, similarity(np.array([left, top])), self._size)
        self._place(view, _OWN)
        self._own = self._rows[:, :, :_SEEN] @ self._rows.swapaxes(2, 3)
        # How much of each tile's slopes is not noise, [C, T]. A dark field must not hide its beads.
        lost = self._tiled(
            (planes[:, top : top + height, left : left + width] - view)[:, 1:-1, 1:-1]
        )
        noise = _NOISE_SLOPES * np.square(lost).sum((3, 4)).reshape(len(planes), -1)
        slopes = np.trace(self._own[..., _OWN_SLOPES, _OWN_SLOPES], axis1=2, axis2=3)
        self._signal = np.maximum(1 - 1.2 * (noise + _TINY) / (slopes + _TINY), 0.01)
        share = (noise.sum(1) * (_HALVED if level else 1) + _TINY) / (slopes.sum(1) + _TINY)
        self.noisy = bool(share.min() > 0.6 and self._signal.max() < 0.85)

    def refine(self, frame: Pyramid, matrix: np.ndarray, settled: float) -> Fit:
        """Steps from `matrix`, which must be within a pixel or two, until a step is `settled`."""
        middle = moved(np.linalg.inv(self._to_view), centre(self._size))
        zoom = turn_and_zoom(np.linalg.inv(matrix), middle)[1]
        planes, to_planes = frame.nearest(zoom * 2**self._level)
        for _ in range(_MOST_STEPS):
            sums, seen = self._sums(planes, to_planes @ np.linalg.inv(self._to_view @ matrix))
            if len(seen) < len(self._generators):
                return Fit(matrix)
            signal, moves = self._signal.take(seen, -1), self._moves.take(seen, -1)
            change, deviation = _newton_step(sums, signal, moves)
            length = np.abs(_combined(change, moves)).max()
            change *= _LONGEST_STEP / max(length, _LONGEST_STEP)
            step = expm(_combined(change, self._generators))
            matrix = np.linalg.solve(self._to_unit, step @ self._to_unit @ matrix)
            if length < max(settled, deviation / 2):
                break
        return Fit(matrix, *_agreement(sums, signal, moves), deviation * 2**self._level)

    def _sums(self, planes: np.ndarray, back: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows' products [7, 7, C, T], summed over each tile's part of the overlap.

        Only the tiles that have such a part are given, and their indices [T] too.
        """
        self._place(sample(planes, back, self._size), _SEEN)
        sums = np.concatenate([self._own, self._rows[:, :, _SEEN:] @ self._rows.swapaxes(2, 3)], 2)
        sums[..., :_SEEN, _SEEN:] = sums[..., _SEEN:, :_SEEN].swapaxes(2, 3)
        inside = covered(planes.shape[1:], back, self._size, 1.5)[1:-1, 1:-1]
        inside = self._tiled(inside).reshape(self._moves.shape[-1], -1)
        seen = inside.any(1)
        cut = seen & ~inside.all(1)
        rows = self._rows[:, cut]
        sums[:, cut] = (rows * inside[cut, None].astype(np.float32)) @ rows.swapaxes(2, 3)
        return sums[:, seen].transpose(2, 3, 0, 1).astype(np.float64, "C"), np.flatnonzero(seen)

    def _place(self, view: np.ndarray, row: int) -> None:
        """Writes a view's levels, and twice its slopes, into three rows."""
        self._tiles[row] = self._tiled(view[:, 1:-1, 1:-1])
        self._tiles[row + 1] = self._tiled(view[:, 1:-1, 2:] - view[:, 1:-1, :-2])
        self._tiles[row + 2] = self._tiled(view[:, 2:, 1:-1] - view[:, :-2, 1:-1])

    def _tiled(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self._shape).swapaxes(2, 3)


def _newton_step(
    sums: np.ndarray, signal: np.ndarray, moves: np.ndarray
) -> tuple[np.ndarray, float]:
    """Returns the change [K] after which the residuals owe nothing to the reference's slopes.

    The frame's noise is independent of those, so this has none of the pull toward half pixels that
    least squares on interpolated noise has. Also returns the tiles' standard error, in pixels.
    """
    counts = sums[_ONES, _ONES]
    totals = sums[_ONES] / np.sqrt(counts)
    within = sums - totals * totals[:, None]
    own, shared, seen = within[_OWN, _OWN], within[_OWN, _SEEN], within[_SEEN, _SEEN]
    edges = np.trace(sums[_OWN_SLOPES, _OWN_SLOPES]) / counts
    weights = signal / (own + seen + _sum(own + seen) / own.shape[1] + _TINY)
    # A blank tile fits perfectly, and says nothing of how well the others can.
    blank = edges < _BLANK * _sum(edges) / edges.shape[1]
    for _ in range(2):
        gains = np.maximum(_sum(weights * shared) / (_sum(weights * own) + _TINY), 1e-3)
        misfits = np.maximum(seen - 2 * gains * shared + gains**2 * own, 0) / counts
        usual = _median(misfits, blank) + 1e-6
        # Edges get some slack, or those that are still off would be ignored.
        weights = signal / (misfits + usual + 1e-3 * gains**2 * edges)

    # A tile's mean level counts only as far as the light is even.
    levels = totals[_SEEN] - gains * totals[_OWN]
    levels -= totals[_ONES] * _sum(weights * levels * totals[_ONES]) / _sum(weights * counts)
    slopes = totals[_OWN_SLOPES] * usual / (usual + _median(levels**2, blank) / 4)
    products = within[_OWN_SLOPES] + slopes[:, None] * totals
    pulls = within[_OWN_SLOPES, _SEEN] - gains * within[_OWN_SLOPES, _OWN] + slopes * levels
    weights *= gains
    pulls = 2 * ((weights * pulls).sum(1) * moves).sum(1)

    # Unlike the reference's own slopes, those that both images share hold no noise.
    shares, axes = _directions(
        _total(products[:, _SLOPES], weights, moves),
        _total(products[:, _OWN_SLOPES], weights * gains, moves),
    )
    pulls = axes.T @ pulls
    errors = pulls / np.maximum(shares, 0.01)[:, None]
    reaches = axes.T @ moves.reshape(len(axes), -1)
    variance = ((errors @ errors.T) * (reaches @ reaches.T)).sum() / moves.shape[-1]
    return axes @ (pulls.sum(1) / np.maximum(shares, 0.3)), float(np.sqrt(abs(variance)))


def _agreement(sums: np.ndarray, signal: np.ndarray, moves: np.ndarray) -> tuple[float, float]:
    """Returns a `Fit`'s correlation and significance."""
    own, seen = sums[_OWN_SLOPES, _OWN_SLOPES], sums[_SLOPES, _SLOPES]
    shared = sums[_OWN_SLOPES, _SLOPES]
    # No tile may count for much, and none for more because it fits: that would prove itself.
    energies = np.trace(own) + _TINY, np.trace(seen) + _TINY
    first, second = (1 / (each + 4 * _sum(each) / each.shape[1]) for each in energies)
    # What stands out in the frame alone counts against the match.
    signal = np.maximum(signal, 1 - 3 * _median(energies[1]) / energies[1])
    both = np.sqrt(first * second)
    # A channel counts as far as it agrees.
    channels = np.maximum(_sum(signal * both * np.trace(shared)), _TINY)
    first, second, both = (signal * channels / channels.max() * x for x in (first, second, both))
    whole = _total(own * first + seen * second, 0.5, moves)
    correlations, axes = _directions(_total(shared, both, moves), whole)
    worst = _combined(axes[:, 0], moves)
    votes = ((both * shared).sum(2) * worst * worst[:, None]).sum((0, 1))
    return float(correlations[0]), float(votes.sum() / (np.linalg.norm(votes) + _TINY))


def _total(products: np.ndarray, weights: np.ndarray | float, moves: np.ndarray) -> np.ndarray:
    """Sums tiles' products of slopes [2, 2, C, T] into those of the parameters, [K, K]."""
    tiles = ((weights * products).sum(2) * moves[:, None]).sum(2)
    total = moves.reshape(len(moves), -1) @ tiles.reshape(len(moves), -1).T
    return (total + total.T) / 2


def _directions(part: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the generalised eigenvalues [K], rising, and vectors [K, K], whatever the images."""
    sizes, axes = np.linalg.eigh(whole)
    whitening = axes / np.sqrt(np.abs(sizes) + 1e-5 * abs(sizes[-1]) + _TINY)
    shares, directions = np.linalg.eigh(whitening.T @ part @ whitening)
    return shares, whitening @ directions


def _combined(amounts: np.ndarray, parts: np.ndarray) -> np.ndarray:
    return (amounts @ parts.reshape(len(amounts), -1)).reshape(parts.shape[1:])


def _sum(values: np.ndarray) -> np.ndarray:
    return values.sum(1, keepdims=True)


def _median(values: np.ndarray, left_out: np.ndarray | None = None) -> np.ndarray:
    """Returns each channel's median [C, 1] of [C, T], over the tiles that are not `left_out`."""
    left_out = np.zeros(values.shape, bool) if left_out is None else left_out
    ordered = np.sort(np.where(left_out, np.inf, values))
    return np.take_along_axis(ordered, _sum(~left_out) // 2, 1)
