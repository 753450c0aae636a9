"""Proposing pairs that may be copies, by rotation-invariant Fourier–Bessel descriptors.

A disc of each preview is expanded in Fourier–Bessel coefficients. A rotation only shifts their
phases, and a reflection conjugates them, so products that cancel the phases are invariant. Those go
in a nearest-neighbour index, and the phases of the pairs that it finds give the angle. To find
crops, each image is queried with several discs, one of which follows its object.

Use `candidate_pairs`.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from tf_equivariant.features.neighbours import Index

SIDE = 32  # of a square preview, in pixels
CHUNK = 250  # the images that are described at once, which bounds the memory
# Each disc's centre and radius. The first is the whole image's.
_DISCS = np.array(
    [
        (0, 0, 1),
        *((x, y, 0.9) for x, y in itertools.product((-0.1, 0, 0.1), repeat=2)),
        (0, 0, 0.8),
        (0, 0, 0.72),
    ],
    np.float32,
)
# The highest frequency, in radians per radius. Higher would not survive a crop between the discs.
_MAX_FREQUENCY = 16
_ORDERS = 11  # the angular frequencies, from 0; higher ones have hardly a term below that
_RINGS = 5  # the radial frequencies; no order has more terms below it
_ANGLES = 72  # the rotations that are tried; screening corrects the 2.5° that may be left
_NEAREST = 6  # the neighbours of each disc, among which are the image's own two entries
_MAX_CANDIDATES = 5  # the most pairs that an image proposes, which bounds the time of screening
_LEAST_SCORE = 0.72  # the correlation of two discs from which a pair is worth screening
# The whitening counts this many blank images too, or a few equal images would cancel to nothing.
_PRIOR_COUNT = 20


class Candidates(NamedTuple):
    """Pairs of images, as indices [n], and their rough matrices [n, 3, 3]."""

    first: np.ndarray
    second: np.ndarray
    matrices: np.ndarray


def candidate_pairs(
    previews: np.ndarray, queried: np.ndarray, among: np.ndarray
) -> Iterator[Candidates]:
    """Yields the likely copies in the rows `among`, for each `CHUNK` of the rows in `queried`.

    Both index the previews in `previews`, uint8 [N, SIDE, SIDE].
    """
    parts = np.array_split(among, len(among) // CHUNK + 1)
    described = (_describe(previews[rows], 1) for rows in parts)
    stored, stored_discs = map(np.concatenate, zip(*described, strict=True))
    whitening = _Whitening.of(stored[:, 1])
    stored = whitening.apply(stored).reshape(-1, _ORDERS, _RINGS)
    owners, stored_discs = among.repeat(2), stored_discs.reshape(-1, 3)
    index = Index(np.concatenate(list(map(_invariants, np.array_split(stored, len(parts))))))
    for start in range(0, len(queried), CHUNK):
        rows = queried[start : start + CHUNK]
        terms, discs = _describe(previews[rows], len(_DISCS))
        terms = whitening.apply(terms)
        queries = _invariants(terms.reshape(-1, _ORDERS, _RINGS))
        found = index.nearest(queries, _NEAREST)[1].reshape(*terms.shape[:2], -1)
        scores, angles = _best_rotations(terms[:, :, None], stored[found])
        scores[owners[found] == rows[:, None, None]] = 0
        row, disc, near, mirrored = best = tuple(_best_candidates(owners[found], scores))
        entry = found[row, disc, near]
        inverse = np.linalg.inv(_disc_matrices(stored_discs[entry]))
        matrices = _disc_matrices(discs[row, disc], angles[best], mirrored) @ inverse
        yield Candidates(rows[row], owners[entry], matrices)


class _Whitening(NamedTuple):
    """Rotation-invariant ZCA whitening. It damps what all images share, such as a wafer's rim."""

    mean: np.ndarray  # [orders, rings]
    matrices: np.ndarray  # [orders, rings, rings]

    @classmethod
    def of(cls, terms: np.ndarray) -> "_Whitening":
        count = len(terms) + _PRIOR_COUNT
        mean = terms.real.sum(0) / count
        mean[1:] = 0
        rest = (terms - mean).swapaxes(0, 1)
        variances, axes = np.linalg.eigh((rest.mT @ rest.conj()).real / count)
        gains = (variances.clip(0) + 0.003) ** -0.5
        return cls(mean, ((axes * gains[:, None]) @ axes.mT).astype(np.float32))

    def apply(self, terms: np.ndarray) -> np.ndarray:
        rest = (terms - self.mean).reshape(-1, _ORDERS, _RINGS).swapaxes(0, 1)
        return _unit((rest @ self.matrices).swapaxes(0, 1).reshape(terms.shape))


@functools.cache
def _roots() -> np.ndarray:
    return np.array([special.jn_zeros(order, _RINGS) for order in range(_ORDERS)])


@functools.cache
def _basis() -> np.ndarray:
    """Returns complex64 [SIDE², discs, orders, rings]; zero where a term would be too fine."""
    x, y, _ = unit_grid(SIDE)[:, :, None]
    places = (x - _DISCS[:, 0] + 1j * (y - _DISCS[:, 1])) / _DISCS[:, 2]
    places, inside = places[..., None, None], np.abs(places)[..., None, None] < 1
    orders, roots = np.arange(_ORDERS)[:, None], _roots()
    # A lookup table is used, since Bessel functions are slow.
    table = special.jv(orders, roots * np.linspace(0, 1, 256)[:, None, None])
    radii = (255 * np.abs(places[..., 0, 0])).round().astype(int).clip(0, 255)
    waves = table[radii] * np.exp(-1j * orders * np.angle(places))
    waves = (waves - (waves * inside).sum(0) / inside.sum(0)) * inside
    return (waves / np.linalg.norm(waves, axis=0) * (roots < _MAX_FREQUENCY)).astype(np.complex64)


def _describe(previews: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns unit-norm terms [n, 1 + count, orders, rings], and discs [n, 1 + count, 3].

    The first disc is about the image's own object, and the others are the first of `_DISCS`.
    """
    images, grid = previews.astype(np.float32), unit_grid(SIDE)
    pixels = images.reshape(len(images), SIDE**2)
    weights = np.square(pixels - np.median(pixels, 1, keepdims=True)) + 1e-3
    weights /= weights.sum(1, keepdims=True)
    centres = weights @ grid[:2].T
    spread = np.sqrt((weights @ np.square(grid[:2]).sum(0) - np.square(centres).sum(1)).clip(0))
    own = np.column_stack([centres, (2.5 * spread).clip(0.3, 1)])
    centred = sample(images, _disc_matrices(own)[:, :2] @ grid).reshape(pixels.shape)

    basis = _basis()[:, :count].reshape(SIDE**2, -1).view(np.float32)
    terms = np.hstack([centred @ basis[:, : 2 * _ORDERS * _RINGS], pixels @ basis])
    discs = np.hstack([own[:, None], np.broadcast_to(_DISCS[:count], (len(own), count, 3))])
    return _unit(terms.view(np.complex64).reshape(-1, 1 + count, _ORDERS, _RINGS)), discs


def _disc_matrices(
    discs: np.ndarray, angles: np.ndarray | float = 0.0, mirrored: np.ndarray | int = 0
) -> np.ndarray:
    """Returns matrices that reflect and rotate the unit disc, and map it to discs [n, 3]."""
    x, y, radius = discs.T
    cos, sin, sign = radius * np.cos(angles), radius * np.sin(angles), 1 - 2 * mirrored
    rows = [[cos, -sin * sign, x], [sin, cos * sign, y], [0 * x, 0 * x, 0 * x + 1]]
    return np.array(rows, np.float32).transpose(2, 0, 1)


def _unit(terms: np.ndarray) -> np.ndarray:
    return terms / (np.linalg.norm(terms, axis=(-2, -1), keepdims=True) + 1e-9)


def _invariants(terms: np.ndarray) -> np.ndarray:
    """Returns rotation and reflection invariants, float32 [n, d], of terms [n, orders, rings]."""
    used = _roots() < _MAX_FREQUENCY
    order, a, b = np.nonzero(np.triu(used[:, :, None] & used[:, None])[1:])
    products = (terms[:, order + 1, a] * terms[:, order + 1, b].conj()).real
    sizes = np.linalg.norm(terms, axis=-1)[:, order + 1] + 1e-9
    return np.hstack([terms[:, 0].real, products / sizes * np.where(a == b, 1, 2**0.5)], dtype="f4")


def _best_rotations(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the best correlation and its angle, each [..., 2]: unmirrored, and mirrored."""
    angles = np.linspace(0, 2 * np.pi, _ANGLES, endpoint=False, dtype=np.float32)
    phases = np.arange(_ORDERS, dtype=np.float32)[:, None] * angles
    waves = np.stack([np.cos(phases), -np.sin(phases)], 1).reshape(-1, _ANGLES)
    products = np.stack([np.vecdot(each, first) for each in (second, second.conj())], -2)
    curves = products.view(np.float32).reshape(-1, 2 * _ORDERS) @ waves
    best, shape = curves.argmax(-1), products.shape[:-1]
    return curves[np.arange(len(best)), best].reshape(shape), angles[best].reshape(shape)


def _best_candidates(others: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns indices [4, m] into `scores`, [n, discs, nearest, 2]: each row's best few pairs.

    `others`, [n, discs, nearest], says which image each is about, so that none is made twice.
    """
    places = np.argwhere(scores >= _LEAST_SCORE)
    places = places[np.lexsort([-scores[*places.T], places[:, 0]])]
    guessed = (others[*places[:, :3].T] * len(scores) + places[:, 0]) * 2 + places[:, 3]
    places = places[np.sort(np.unique(guessed, return_index=True)[1])]
    rank = np.arange(len(places)) - np.searchsorted(places[:, 0], places[:, 0])
    return places[rank < _MAX_CANDIDATES].T


@functools.cache
def unit_grid(side: int) -> np.ndarray:
    """Returns the pixels' centres as rows of x, y and 1: float32 [3, side²]."""
    y, x = (2 * np.indices((side, side), np.float32).reshape(2, -1) + 1) / side - 1
    return np.stack([x, y, np.ones_like(x)])


def sample(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Samples float32 [n, side, side] bilinearly at points [n, 2, side²] in the unit frame."""
    count, side, _ = images.shape
    places = (points * (side / 2) + (side - 1) / 2).clip(0, side - 1.001)
    corner = np.floor(places)
    right, down = (places - corner).swapaxes(0, 1)
    at = (corner[:, 1] * side + corner[:, 0]).astype(np.intp)
    at += np.arange(count)[:, None] * side**2
    a, b, c, d = (images.ravel()[step:].take(at) for step in (0, 1, side, side + 1))
    upper = a + right * (b - a)
    return (upper + down * (c + right * (d - c) - upper)).reshape(images.shape)


def blur(images: np.ndarray, sigma: float) -> np.ndarray:
    """Blurs [..., side, side] by a Gaussian, in pixels. On small images a product is quickest."""
    weights = _gaussian(images.shape[-1], sigma)
    return weights @ images @ weights.T


@functools.cache
def _gaussian(side: int, sigma: float) -> np.ndarray:
    places = np.arange(side, dtype=np.float32)
    squares = np.square((places[:, None] - places) / sigma)
    # The far tails would become subnormal numbers, which are slow.
    weights = np.exp(-squares / 2) * (squares < 25)
    return weights / weights.sum(1, keepdims=True)
