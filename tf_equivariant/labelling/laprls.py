"""Laplacian-regularised least squares (LapRLS), a semi-supervised classifier.

It is ridge regression on Nyström features of a Gaussian (RBF) kernel, with a penalty on scores that
differ between neighbouring images. Unlabelled images therefore move the decision boundaries into
the gaps between groups (Belkin, Niyogi and Sindhwani, "Manifold Regularization", 2006).
"""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
from scipy import linalg
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils import gen_batches

from tf_equivariant.features.neighbours import Index, neighbour_graph
from tf_equivariant.features.preprocessing import Space, distinct_rows, sample_rows
from tf_equivariant.features.rows import Rows, chunks

# The ridge penalty, for Nyström features of unit mean squared length.
_RIDGE = 0.3
# The size of the constant feature. It is small, so that only many labels can overrule the prior.
_INTERCEPT_SCALE = 0.05
# The kernel compares images on this many principal components.
_DIMENSIONS = 128
# Fitting is cubic in the number of Nyström landmarks.
_LANDMARKS = 1_000
# The neighbour graph is built on a sample of this many images.
_GRAPH_SIZE = 10_000
# The k of that graph. A larger one smooths further, and across more class boundaries.
_NEIGHBOURS = 10
# The weight of the graph's penalty. Labels are better evidence, so it fades as they accumulate.
_SMOOTHING = 3_000.0
# Up to this many labels per class, the penalty has its full weight.
_FEW_LABELS_PER_CLASS = 5
# Rows at a time, which bounds the memory that their kernel values take.
_CHUNK = 10_000


@dataclasses.dataclass(frozen=True)
class KernelMap:
    """An affine function of the RBF kernel between features [N, D] and some landmarks."""

    space: Space
    landmarks: np.ndarray  # [m, d]
    gamma: float
    weights: np.ndarray  # [m, K]
    bias: np.ndarray  # [K]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        parts = map(self.space.project, chunks(values))
        kernels = (gaussian_kernel(points, self.landmarks, self.gamma) for points in parts)
        return np.concatenate([kernel @ self.weights + self.bias for kernel in kernels])

    def then(self, matrix: np.ndarray, offset: np.ndarray) -> Self:
        """Returns the map that is this one followed by `@ matrix + offset`."""
        weights, bias = self.weights @ matrix, self.bias @ matrix + offset
        return dataclasses.replace(self, weights=weights.astype("f4"), bias=bias.astype("f4"))


def gaussian_kernel(points: np.ndarray, others: np.ndarray, gamma: float) -> np.ndarray:
    """Returns exp(−gamma · distance²) [N, M], for points [N, d] and others [M, d].

    It stays in float32, where scikit-learn's goes through float64 and takes several times as long.
    """
    exponents = points @ (np.float32(2 * gamma) * others.T)
    exponents -= np.float32(gamma) * np.vecdot(points, points)[:, None]
    exponents -= np.float32(gamma) * np.vecdot(others, others)
    # The floor keeps out denormal numbers, which slow every later product.
    return np.exp(exponents.clip(-60, 0, out=exponents), out=exponents)


def nystroem_features(
    values: Rows, labels_per_class: float, space: Space | None = None
) -> KernelMap:
    """Returns a map from features [N, D] to a space in which ridge regression is LapRLS.

    The mapped features have zero mean over the whole set, apart from the last, which is constant.
    The kernel compares images in `space`, which by default is fitted to them.
    """
    sample = values[sample_rows(len(values), _GRAPH_SIZE)]
    # Copies of an image would be each other's only neighbours.
    first, groups = distinct_rows(sample)
    if len(first) == 1:
        first = groups = np.arange(len(sample))
    space = space or Space.fit(sample[first], _DIMENSIONS)
    points = space.project(sample[first])
    landmarks = points[sample_rows(len(points), _LANDMARKS)]
    # Points that lie on a thin manifold need a narrower kernel.
    spacing = np.square(Index(landmarks).nearest(landmarks, _NEIGHBOURS)[0][:, -1]).mean()
    gamma = float(np.clip(0.4 / (spacing + 1e-9), 0.5, 20))
    kernel = gaussian_kernel(points, landmarks, gamma)
    mean = kernel[groups].mean(0)
    kernel -= mean

    graph = neighbour_graph(points, _NEIGHBOURS)
    roughness = kernel.T @ (kernel * graph.sum(1)[:, None] - graph @ kernel) / graph.sum()
    penalty = rbf_kernel(landmarks.astype(float), gamma=gamma) + 1e-2 * np.eye(len(landmarks))
    penalty += _SMOOTHING / max(labels_per_class / _FEW_LABELS_PER_CLASS, 1) * roughness
    whitening = linalg.inv(linalg.cholesky(penalty)).astype(np.float32)
    whitening /= np.sqrt(np.square(kernel @ whitening).sum(1).mean()) or 1
    bias = np.append(-mean @ whitening, np.float32(_INTERCEPT_SCALE))
    return KernelMap(space, landmarks, gamma, np.pad(whitening, [(0, 0), (0, 1)]), bias)


def fit_least_squares(
    features: KernelMap,
    values: np.ndarray,
    classes: np.ndarray,
    prior: np.ndarray,
    negatives: Mapping[int, np.ndarray] | None = None,
    importance: np.ndarray | None = None,
) -> tuple[KernelMap, np.ndarray]:
    """Regresses the classes [n] of labelled `values` [n, D] on their Nyström `features`.

    `prior` is each class's share [K] of the whole set, and its scores have about that mean.
    `negatives` holds, by class, features [m, D] of images that are only known not to be of it. The
    leave-one-out scores ignore them. `importance` weights each labelled image's error [n].

    Returns:
        The map to scores [N, K], and the labelled images' exact leave-one-out scores [n, K].
    """
    targets = np.eye(len(prior), dtype=np.float32)[classes] - prior.astype(np.float32)
    width = len(features.bias)
    importance = (
        np.ones((len(values), 1), np.float32) if importance is None else importance[:, None]
    )
    normal_matrix, moments = _RIDGE * np.eye(width), np.zeros((width, len(prior)))
    for rows in gen_batches(len(values), _CHUNK):
        mapped = features(values[rows]) * np.sqrt(importance[rows])
        normal_matrix += mapped.T @ mapped
        moments += mapped.T @ (targets[rows] * np.sqrt(importance[rows]))
    inverse = linalg.inv(normal_matrix).astype(np.float32)
    weights, left_out = inverse @ moments, np.empty_like(targets)
    for rows in gen_batches(len(values), _CHUNK):
        mapped = features(values[rows])
        leverage = importance[rows] * np.vecdot(mapped @ inverse, mapped)[:, None]
        left_out[rows] = (mapped @ weights - leverage * targets[rows]) / (1 - leverage)
    for number, some in (negatives or {}).items():
        # Each class has a regression of its own, so the Woodbury identity adds rows to it alone.
        mapped = features(some)
        gain, errors = inverse @ mapped.T, mapped @ weights[:, number] + prior[number]
        weights[:, number] -= gain @ np.linalg.solve(np.eye(len(some)) + mapped @ gain, errors)
    return features.then(weights, prior), left_out + prior
