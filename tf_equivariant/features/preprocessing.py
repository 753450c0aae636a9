"""The few dimensions in which features are compared."""

import dataclasses
import itertools
from typing import Self

import numpy as np
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

# Features up to this wide are a code whose own distances were trained, and are kept as they are.
NARROW = 64
_MOST_FITTED = 20_000
# The features of one image differ by up to 1e-6 of their length with its place in a batch.
_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class Space:
    """Wide features are standardised, reduced to their main axes, and compared by cosine."""

    mean: np.ndarray  # [D]
    projection: np.ndarray  # [D, d]
    by_cosine: bool

    def project(self, values: np.ndarray) -> np.ndarray:
        """Takes features [N, D] to points [N, d]."""
        points = values @ self.projection - self.mean @ self.projection
        return normalize(points) if self.by_cosine else points

    @classmethod
    def of(cls, values: np.ndarray, dimensions: int, seed: int = 0) -> Self:
        """Fits to features [N, D]. Its points lie about 0, at a usual distance of 1."""
        sample = values[sample_rows(len(values), _MOST_FITTED, seed)]
        mean, deviation = sample.mean(0), deviations(sample)
        if len(mean) <= NARROW:
            return cls(mean, np.eye(len(mean), dtype=np.float32) / np.linalg.norm(deviation), False)
        axes = main_axes((sample - mean) / deviation, dimensions, seed)
        return cls(mean, axes / deviation[:, None], True)


def sample_rows(count: int, most: int, seed: int = 0) -> np.ndarray:
    """Returns up to `most` random rows of `count`, in order."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:most])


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
    for previous, row in itertools.pairwise(rows[place].astype(np.float32) for place in order):
        starts_group.append(np.linalg.norm(row - previous) > _ROUNDING * np.linalg.norm(row))
    groups = np.cumsum(starts_group)[np.argsort(order)] - 1
    first_of_group = np.unique(groups, return_index=True)[1]
    return np.unique(first_of_group[groups], return_inverse=True)


def deviations(values: np.ndarray) -> np.ndarray:
    """Returns each feature's [D], with a floor: a unit that is nearly dead here may wake later."""
    own = values.std(0)
    return np.maximum(own, 0.05 * own.mean() or 1)


def main_axes(centred: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Returns the principal axes [D, count] of rows [N, D]; fewer if N or D is smaller."""
    return randomized_svd(centred, min(count, *centred.shape), n_iter=3, random_state=seed)[2].T
