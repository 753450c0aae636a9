"""How unlike a set of images another one is.

A stranger often lies near the set along its main axes, where clusters and classes are told apart.
It shows in what those axes leave over, compared with what they leave of its neighbours.
"""

import dataclasses
import functools
from typing import Self

import numpy as np

from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.preprocessing import (
    NARROW,
    Space,
    deviations,
    distinct_rows,
    main_axes,
    sample_rows,
)

# How much the distance to the neighbours counts, and how much their own oddness excuses.
DISTANCE_WEIGHT, ALLOWANCE = 0.3, 0.7
# A fitted image is this much nearer to its own point than to the next, despite rounding.
ITSELF = 0.02
_MOST_FITTED, _MOST_AXES, _NEIGHBOURS = 10_000, 256, 10
_FLAGGED = 0.015  # of images like the fitted ones
_CHUNK = 5_000


@dataclasses.dataclass(frozen=True)
class Novelty:
    """Scores features [N, D]. Above 1, an image is an outlier."""

    space: Space
    points: np.ndarray  # [n, d]: the fitted images
    scale: np.ndarray  # [D]: standardises features; zero if there are no axes
    # [2, D, k], each from half of the images. Every image is new to one, fitted or not.
    axes: np.ndarray
    usual: np.ndarray  # [n]: each fitted image's oddness
    limit: float

    @property
    def neighbours(self) -> int:
        return neighbour_count(len(self.points))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        parts = [self._oddness(values[at : at + _CHUNK]) for at in range(0, len(values), _CHUNK)]
        scores = [odd / self.usual[rows].mean(1) ** ALLOWANCE for odd, rows in parts]
        return np.concatenate(scores) / self.limit

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Fits to features [N, D]."""
        values = values[sample_rows(len(values), _MOST_FITTED)]
        # A hundred equal blank frames must not vouch for each other.
        distinct = distinct_rows(values)[0]
        values = values[distinct] if len(distinct) > 1 else values
        width = values.shape[1]
        if width <= NARROW or len(values) < 12:
            scale, axes = np.zeros(width, np.float32), np.zeros((2, width, 0), np.float32)
            space = Space.of(values, NARROW)
        else:
            scale, mean = 1 / deviations(values), values.mean(0)
            count = min(_MOST_AXES, width // 2, len(values) // 6)
            axes = np.array([main_axes((values[h::2] - mean) * scale, count) for h in (0, 1)])
            space = Space(mean, axes[0, :, :NARROW] * scale[:, None], False)
        draft = cls(space, space.project(values), scale, axes, np.ones(len(values), np.float32), 1)
        draft = dataclasses.replace(draft, usual=draft(values) + np.float32(1e-6))
        return dataclasses.replace(draft, limit=_limit(draft(values)))

    @classmethod
    def by_distance(cls, space: Space, points: np.ndarray, distance: float) -> Self:
        """Returns the rule of the first clustering format: a mean distance to the neighbours."""
        width, ones = len(space.mean), np.ones(len(points), np.float32)
        nothing = np.zeros(width, np.float32), np.zeros((2, width, 0), np.float32)
        return cls(space, points, *nothing, ones, DISTANCE_WEIGHT * distance)

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self.points)

    def _oddness(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns it [N], and the rows [N, k] of the nearest fitted images but the image itself."""
        distances, rows = self._index.nearest(self.space.project(values), self.neighbours + 1)
        itself = distances[:, :1] <= ITSELF * distances[:, 1:2]
        distances, rows = (np.where(itself, x[:, 1:], x[:, :-1]) for x in (distances, rows))
        standard = (values - self.space.mean) * self.scale
        rest = np.square(standard).sum(1) - np.square(standard @ self.axes).sum(2).min(0)
        return np.sqrt(rest.clip(0) + np.square(DISTANCE_WEIGHT * distances.mean(1))), rows


def neighbour_count(points: int) -> int:
    return int(np.clip(points // 3, 1, _NEIGHBOURS))


def _limit(scores: np.ndarray) -> float:
    """Returns the score that few of the fitted images pass, apart from strangers among them."""
    logs = np.log(scores + 1e-9)
    middle, upper = np.quantile(logs, [0.5, 0.75])
    usual = logs[logs <= middle + 8 * (upper - middle)]
    limit = max(np.quantile(usual, 1 - _FLAGGED), middle + 3.5 * (upper - middle))
    # The quantiles of a few images can nearly coincide.
    return float(np.exp(limit + 3 / len(scores)))
