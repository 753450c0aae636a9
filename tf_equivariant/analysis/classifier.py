"""A classifier that also learns from the images that have no label.

It is Laplacian-regularised least squares (Belkin, Niyogi and Sindhwani, 2006) on a Gaussian
kernel: scores that differ between neighbouring images cost more. As a ridge regression, it gives
exactly what it would have said of each labelled image without that label.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, optimize, special
from sklearn.metrics.pairwise import rbf_kernel

from tf_equivariant.analysis.neighbours import Index, neighbour_graph
from tf_equivariant.analysis.space import Space, sample_rows

RIDGE = 0.5
_DIMENSIONS, _LANDMARKS, _MOST_LINKED, _NEIGHBOURS = 128, 1_000, 10_000, 10
# The neighbours' say, which fades once there are more than a few labels a class.
_SMOOTHING, _FEW = 3_000.0, 5
_CHUNK = 10_000


@dataclasses.dataclass(frozen=True)
class Basis:
    """Takes features [N, D] to a linear function of their likeness to some landmarks."""

    space: Space
    landmarks: np.ndarray  # [m, d]
    gamma: float
    weights: np.ndarray  # [m, K]
    bias: np.ndarray  # [K]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        parts = (self.space.project(values[rows]) for rows in _chunks(len(values)))
        likeness = (rbf_kernel(points, self.landmarks, self.gamma) for points in parts)
        return np.concatenate([each @ self.weights + self.bias for each in likeness])

    def times(self, matrix: np.ndarray) -> Self:
        matrix = matrix.astype(np.float32)
        return dataclasses.replace(self, weights=self.weights @ matrix, bias=self.bias @ matrix)


class Classifier(NamedTuple):
    logits: Basis
    classes: np.ndarray  # [K] labels
    left_out: np.ndarray  # [n, K]: each labelled row's probabilities, had it no label

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        """Returns [N, K], for features [N, D]."""
        return special.softmax(self.logits(values), 1)


def smooth_basis(values: np.ndarray, labels_per_class: float = 0) -> Basis:
    """Returns coordinates in which short weights mean scores that vary little among neighbours."""
    space = Space.of(values, _DIMENSIONS)
    points = space.project(values[sample_rows(len(values), _MOST_LINKED)])
    landmarks = points[sample_rows(len(points), _LANDMARKS)]
    # Points that lie on a thin sheet need a narrower kernel.
    spacing = np.square(Index(landmarks).nearest(landmarks, _NEIGHBOURS)[0][:, -1]).mean()
    gamma = float(np.clip(0.4 / (spacing + 1e-9), 0.5, 20))
    mean = (likeness := rbf_kernel(points, landmarks, gamma)).mean(0)
    likeness -= mean

    graph = neighbour_graph(points, _NEIGHBOURS)
    roughness = likeness.T @ (likeness * graph.sum(1)[:, None] - graph @ likeness) / graph.sum()
    cost = rbf_kernel(landmarks.astype(float), gamma=gamma) + 1e-2 * np.eye(len(landmarks))
    cost += _SMOOTHING / max(labels_per_class / _FEW, 1) * roughness
    weights = linalg.inv(linalg.cholesky(cost)).astype(np.float32)
    weights /= np.sqrt(np.square(likeness @ weights).sum(1).mean()) or 1
    # One more, small and constant, lets many labels say which classes are common.
    bias = np.append(-mean @ weights, np.float32(0.05))
    return Basis(space, landmarks, gamma, np.pad(weights, [(0, 0), (0, 1)]), bias)


def fit_classifier(values: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> Classifier:
    """Fits to all the features [N, D], of which these rows [n] have these labels [n]."""
    basis = smooth_basis(values, len(rows) / len(np.unique(labels)))
    return fit_on_basis(basis, values[rows], labels)


def fit_on_basis(basis: Basis, values: np.ndarray, labels: np.ndarray) -> Classifier:
    """Fits to the labelled features [n, D] alone."""
    classes, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
    targets = np.eye(len(classes), dtype=np.float32)[index] - 1 / len(classes)
    width = len(basis.bias)
    normal, moments = RIDGE * np.eye(width), np.zeros((width, len(classes)))
    for rows in _chunks(len(values)):
        normal += (x := basis(values[rows])).T @ x
        moments += x.T @ targets[rows]
    inverse = linalg.inv(normal).astype(np.float32)
    weights, left_out = inverse @ moments, np.empty_like(targets)
    for rows in _chunks(len(values)):
        leverage = np.vecdot((x := basis(values[rows])) @ inverse, x)[:, None]
        left_out[rows] = (x @ weights - leverage * targets[rows]) / (1 - leverage)
    fair = counts[index] > 1
    sharpness = _sharpness(left_out[fair], index[fair])
    return Classifier(
        basis.times(sharpness * weights), classes, special.softmax(sharpness * left_out, 1)
    )


def _sharpness(scores: np.ndarray, index: np.ndarray) -> float:
    """Returns the factor that makes left-out scores [n, K] the best logits. Few leave it near 8."""

    def loss(log: float) -> float:
        right = special.log_softmax(np.exp(log) * scores, 1)[np.arange(len(index)), index]
        return float((log - np.log(8)) ** 2 - right.sum())

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(0, 4)).x))


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))
