"""The novelty score, which detects out-of-distribution images.

Such an image often lies close to the set along the principal axes, where clusters and classes are
told apart, so a kNN distance alone misses it. The *raw score* therefore combines that distance with
the PCA reconstruction error. As in the local outlier factor (Breunig et al., 2000), it is then
compared with the raw scores of the image's neighbours. Use `Novelty.fit`, and call the result.

Tiles may come with the novelty of their patches, which finds small defects, and is used instead.
"""

import dataclasses
import functools
import logging
from typing import Self

import numpy as np

from tf_equivariant.core.standardisation import MAX_CODE_WIDTH, deviations
from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.preprocessing import Space, distinct_rows, principal_axes, sample_rows
from tf_equivariant.features.rows import Rows, chunks

logger = logging.getLogger(__name__)

# Stored thresholds depend on the next two, so changing either needs a new clustering format.
# The weight of the mean kNN distance in the raw score, where the reconstruction error has 1.
DISTANCE_WEIGHT = 0.3
# The power of the neighbours' raw score that divides an image's own. At 0 the score is global, so
# sparse regions are flagged whole; at 1 it is purely local.
LOCAL_EXPONENT = 0.7
# A neighbour at less than this fraction of the next one's distance is the image itself.
SELF_MATCH_RATIO = 0.02
# The reference set is a sample of this many images, which bounds the size of what is stored.
_MAX_FITTED = 10_000
# With fewer images, each half of the set is too small for PCA, and only distances count.
_MIN_IMAGES_FOR_PCA = 12
# The most principal axes in the reconstruction, and how many of them the kNN distance uses.
_MAX_AXES = 256
_DISTANCE_AXES = 64
# The fitted images for each axis. With fewer, the axes would fit those images' noise.
_IMAGES_PER_AXIS = 6
# More neighbours give a steadier score, and blur small groups.
_NEIGHBOURS = 10
# The fraction of in-distribution images that the threshold may flag.
_FALSE_POSITIVE_RATE = 0.015
# The next two are in spreads above the median log score; a spread reaches the upper quartile.
# Fitted images beyond the first are outliers, and do not count towards the threshold.
_INLIER_SPREADS = 8
# The threshold is never below the second, which is the 99th percentile of a normal distribution.
_MIN_THRESHOLD_SPREADS = 3.5
# The quantiles of N images can nearly coincide if N is small, so the log threshold gains this / N.
_SMALL_SET_MARGIN = 3


@dataclasses.dataclass(frozen=True)
class Novelty:
    """Maps features [N, D] to scores [N]. An image that scores above 1 is an outlier."""

    space: Space
    points: np.ndarray  # [n, d]: the reference set
    scale: np.ndarray  # [D]: the inverse deviations, or zeros if there are no axes
    # [2, D, k]: the PCA of each half of the reference set. The worse reconstruction counts, so a
    # fitted image is judged by axes that have not seen it, as a new one is.
    axes: np.ndarray
    raw_scores: np.ndarray  # [n]: the raw scores of the reference set
    threshold: float
    by_patches: bool = False  # whether any novelty of a tile's patches takes the score's place

    @classmethod
    def fit(cls, values: Rows, patch_novelty: np.ndarray | None = None) -> Self:
        """Fits to features [N, D]. `patch_novelty` is that of the set's tiles, if it has any."""
        values = values[sample_rows(len(values), _MAX_FITTED)]
        # Copies, such as blank frames, count once, or they would make each other look ordinary.
        distinct = distinct_rows(values)[0]
        values = values[distinct] if len(distinct) > 1 else values
        width = values.shape[1]
        if width <= MAX_CODE_WIDTH or len(values) < _MIN_IMAGES_FOR_PCA:
            scale, axes = np.zeros(width, np.float32), np.zeros((2, width, 0), np.float32)
            space = Space.fit(values, _DISTANCE_AXES)
        else:
            scale, mean = 1 / deviations(values), values.mean(0)
            count = min(_MAX_AXES, width // 2, len(values) // _IMAGES_PER_AXIS)
            halves = values[0::2], values[1::2]
            axes = np.array([principal_axes((half - mean) * scale, count) for half in halves])
            space = Space(mean, axes[0, :, :_DISTANCE_AXES] * scale[:, None], False)
        # While the neighbours' raw scores and the threshold are 1, the model returns raw scores.
        model = cls(space, space.project(values), scale, axes, np.ones(len(values), np.float32), 1)
        model = dataclasses.replace(model, raw_scores=model(values) + np.float32(1e-6))
        by_patches = patch_novelty is not None and bool(np.median(patch_novelty) <= 1)
        if patch_novelty is not None and not by_patches:
            logger.warning(
                "most tiles are unlike those whose patches the model holds, so novelty is of whole "
                "tiles; to find small defects, `explore` these frames with a new --out"
            )
        threshold = outlier_threshold(model(values))
        return dataclasses.replace(model, threshold=threshold, by_patches=by_patches)

    def __call__(self, values: Rows, patch_novelty: np.ndarray | None = None) -> np.ndarray:
        if self.by_patches and patch_novelty is not None:
            return patch_novelty
        return np.concatenate([*map(self._local_scores, chunks(values))]) / self.threshold

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self.points)

    def _local_scores(self, values: np.ndarray) -> np.ndarray:
        count = neighbour_count(len(self.points))
        distances, rows = self._index.nearest(self.space.project(values), count + 1)
        itself = distances[:, :1] <= SELF_MATCH_RATIO * distances[:, 1:2]
        distances, rows = (np.where(itself, x[:, 1:], x[:, :-1]) for x in (distances, rows))
        standard = (values - self.space.mean) * self.scale
        residual = np.square(standard).sum(1) - np.square(standard @ self.axes).sum(2).min(0)
        raw = np.sqrt(residual.clip(0) + np.square(DISTANCE_WEIGHT * distances.mean(1)))
        return raw / self.raw_scores[rows].mean(1) ** LOCAL_EXPONENT


def neighbour_count(size: int) -> int:
    """Returns the k of a kNN search in a reference set of this size."""
    return int(np.clip(size // 3, 1, _NEIGHBOURS))


def outlier_threshold(scores: np.ndarray) -> float:
    """Returns a score that few fitted images exceed, robustly to the outliers among them."""
    logs = np.log(scores + 1e-9)
    median, upper_quartile = np.quantile(logs, [0.5, 0.75])
    spread = upper_quartile - median
    inliers = logs[logs <= median + _INLIER_SPREADS * spread]
    least = median + _MIN_THRESHOLD_SPREADS * spread
    threshold = max(np.quantile(inliers, 1 - _FALSE_POSITIVE_RATE), least)
    return float(np.exp(threshold + _SMALL_SET_MARGIN / len(scores)))
