"""Places points on a map."""

import numpy as np

from tf_equivariant.analysis.space import main_axes

_ROUNDS, _PULLS, _PUSHES = 400, 2, 5


def lay_out(points: np.ndarray, neighbours: np.ndarray, seed: int) -> np.ndarray:
    """Returns places [N, 2] in [0, 1], for points [N, d] and their nearest rows [N, k].

    These are UMAP's forces (McInnes, Healy and Melville, 2018), from the main axes: each point is
    pulled by a neighbour, and pushed by random others. Its library would take longer to compile
    than this does to run, and t-SNE takes minutes on 20,000 points.
    """
    random, (count, nearest) = np.random.default_rng(seed), neighbours.shape
    centred = points - points.mean(0)
    start = np.pad(centred @ main_axes(centred, 2), [(0, 0), (0, 1)])
    # As complex numbers. The noise parts equal points.
    places = 3 * (start[:, 0] + 1j * start[:, 1]) / (start[:, 0].std() or 1)
    places = (places + random.normal(0, 0.05, 2 * count).view(complex)).astype(np.complex64)
    odds = 1 / np.arange(2, nearest + 2)
    choices = random.choice(nearest, 4 * count, p=odds / odds.sum())
    for rate in np.linspace(0.5, 0, _ROUNDS, endpoint=False, dtype=np.float32):
        for at in random.integers(3 * count, size=_PULLS):
            others = neighbours[np.arange(count), choices[at : at + count]]
            away = places - places[others]
            pull = rate * away / (1 + _squared(away))
            places -= pull
            np.add.at(places, others, pull)
        away = places - places[random.integers(count, size=(_PUSHES, count))]
        squares = _squared(away)
        places += rate * (away / ((0.05 + squares) * (1 + squares))).sum(0)
    xy = np.column_stack([places.real, places.imag]).astype(float)
    return 0.5 + (xy - (xy.max(0) + xy.min(0)) / 2) / np.ptp(xy, axis=0).max()


def _squared(values: np.ndarray) -> np.ndarray:
    return np.square(values.real) + np.square(values.imag)
