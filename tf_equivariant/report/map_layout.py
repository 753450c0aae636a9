"""The two-dimensional layout of the page's map.

The forces are UMAP's (McInnes, Healy and Melville, 2018): from a PCA start, each point is
attracted by its neighbours and repelled by random other points. UMAP's library would take
longer to compile than this does to run, and t-SNE takes minutes on 20,000 points.
"""

import numpy as np

from tf_equivariant.features.neighbours import Index, neighbours_of
from tf_equivariant.features.preprocessing import principal_axes
from tf_equivariant.features.rows import chunks

# The most points that the forces move, which bounds the time.
_MAX_LAID_OUT = 20_000
# Their neighbours are found on this many principal components, as the clusters are.
_DIMENSIONS = 64
_NEIGHBOURS = 16
# The other points need only a rough search, and some noise, in sides of the map, to part them.
_PLACING_DIMENSIONS = 32
_JITTER = 0.002
# More epochs let the map's layout settle further, and take longer.
_EPOCHS = 400
# The neighbours that attract each point in an epoch. More of them tighten the clusters.
_POSITIVE_SAMPLES = 2
# The random points that repel it. More of them spread the points out.
_NEGATIVE_SAMPLES = 5


def lay_out_all(points: np.ndarray, priority: np.ndarray, seed: int) -> np.ndarray:
    """Returns positions float32 [N, 2] in [0, 1], for points [N, d] with the principal axes first.

    Of a large set, those of highest `priority` [N] are laid out, and the rest placed among them.
    """
    fitted = np.sort(np.argsort(priority, kind="stable")[-_MAX_LAID_OUT:])
    sample = points[fitted, :_DIMENSIONS].astype(np.float32)
    anchors = _lay_out(sample, neighbours_of(sample, _NEIGHBOURS), seed)
    places, random = np.empty((len(points), 2), np.float32), np.random.default_rng(seed)
    if len(fitted) < len(points):
        index = Index(sample[:, :_PLACING_DIMENSIONS])
        nearest = [index.nearest(x[:, :_PLACING_DIMENSIONS], 3)[1] for x in chunks(points)]
        # The median keeps a point out of the empty space between two far-flung neighbours.
        places[:] = np.median(anchors[np.concatenate(nearest)], 1)
        places += random.normal(0, _JITTER, places.shape)
    places[fitted] = anchors
    return places.clip(0, 1)


def _lay_out(points: np.ndarray, neighbours: np.ndarray, seed: int) -> np.ndarray:
    """Returns positions [N, 2] in [0, 1], for points [N, d] and their neighbours' rows [N, k]."""
    random, (count, k) = np.random.default_rng(seed), neighbours.shape
    centred = points - points.mean(0)
    start = np.pad(centred @ principal_axes(centred, 2), [(0, 0), (0, 1)])
    # Positions are complex numbers. The noise separates equal points.
    positions = 3 * (start[:, 0] + 1j * start[:, 1]) / (start[:, 0].std() or 1)
    positions = (positions + random.normal(0, 0.05, 2 * count).view(complex)).astype(np.complex64)
    # Nearer neighbours are sampled more often. The ranks are drawn once, and read at any offset.
    weights = 1 / np.arange(2, k + 2)
    ranks = random.choice(k, 4 * count, p=weights / weights.sum())
    for rate in np.linspace(0.5, 0, _EPOCHS, endpoint=False, dtype=np.float32):
        for offset in random.integers(3 * count, size=_POSITIVE_SAMPLES):
            others = neighbours[np.arange(count), ranks[offset : offset + count]]
            away = positions - positions[others]
            attraction = rate * away / (1 + _squared_norm(away))
            positions -= attraction
            np.add.at(positions, others, attraction)
        away = positions - positions[random.integers(count, size=(_NEGATIVE_SAMPLES, count))]
        squares = _squared_norm(away)
        positions += rate * (away / ((0.05 + squares) * (1 + squares))).sum(0)
    xy = np.column_stack([positions.real, positions.imag]).astype(float)
    return 0.5 + (xy - (xy.max(0) + xy.min(0)) / 2) / np.ptp(xy, axis=0).max()


def _squared_norm(values: np.ndarray) -> np.ndarray:
    return np.square(values.real) + np.square(values.imag)
