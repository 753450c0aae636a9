"""Prepares features for distance computations: standardisation, PCA and L2 normalisation.

Clustering, the classifier's kernel and active learning all compare images in a fitted `Space`.
"""

import dataclasses
import itertools
from typing import Self

import numpy as np
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from tf_equivariant.core.standardisation import MAX_CODE_WIDTH, deviations
from tf_equivariant.features.rows import Rows

# PCA is fitted on a sample of this many images, which bounds its time and memory.
_MAX_FITTED = 20_000
# The features of one image differ by up to 1e-6 of their norm with its position in a batch, so
# rows that differ by less than this fraction count as equal.
_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class Space:
    """A linear projection of features, after which they are compared by Euclidean distance.

    Wide features are standardised, reduced by PCA and L2-normalised, so that the distance ranks
    as cosine similarity does. A narrow latent code is only centred and scaled as a whole.
    """

    mean: np.ndarray  # [D]
    projection: np.ndarray  # [D, d]
    by_cosine: bool

    def project(self, values: np.ndarray) -> np.ndarray:
        """Maps features [N, D] to points [N, d]."""
        points = values @ self.projection - self.mean @ self.projection
        return normalize(points) if self.by_cosine else points

    @classmethod
    def fit(cls, values: Rows, dimensions: int, seed: int = 0) -> Self:
        """Fits to features [N, D], so that their points lie about 0 with a typical norm of 1."""
        sample = values[sample_rows(len(values), _MAX_FITTED, seed)]
        mean, deviation = sample.mean(0), deviations(sample)
        if len(mean) <= MAX_CODE_WIDTH:
            return cls(mean, np.eye(len(mean), dtype=np.float32) / np.linalg.norm(deviation), False)
        axes = principal_axes((sample - mean) / deviation, dimensions, seed)
        return cls(mean, axes / deviation[:, None], True)


def sample_rows(count: int, limit: int, seed: int = 0) -> np.ndarray:
    """Returns up to `limit` random indices below `count`, sorted."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:limit])


def distinct_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Groups the rows of an array [N, ...] that are equal up to rounding.

    Returns:
        The first row [n] of each group, in order, and each row's group [N] as an index into those.
    """
    rows = values.reshape(len(values), -1)
    # Sorting along a random direction brings equal rows next to each other.
    direction = np.random.default_rng(0).normal(size=rows.shape[1])
    order = np.argsort([row @ direction for row in rows], kind="stable")
    starts_group = [True]
    for previous, row in itertools.pairwise(rows[index].astype(np.float32) for index in order):
        starts_group.append(np.linalg.norm(row - previous) > _ROUNDING * np.linalg.norm(row))
    groups = np.cumsum(starts_group)[np.argsort(order)] - 1
    first_of_group = np.unique(groups, return_index=True)[1]
    return np.unique(first_of_group[groups], return_inverse=True)


def principal_axes(centred: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Returns the PCA axes [D, count] of centred rows [N, D], or fewer if N or D is smaller."""
    return randomized_svd(centred, min(count, *centred.shape), n_iter=3, random_state=seed)[2].T
