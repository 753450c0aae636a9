"""Divides points [N, d] into groups, and chooses how many."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances, silhouette_score
from sklearn.preprocessing import normalize

from tf_equivariant.evaluation.feature_scores import graph_embedding, k_means, spectral_embedding
from tf_equivariant.features.neighbours import neighbour_graph
from tf_equivariant.features.preprocessing import sample_rows

_NEIGHBOURS, _SMOOTHINGS, _STARTS = 15, 3, 10
_MOST_AUTOMATIC, _MOST_JUDGED = 20, 3_000
_CLEAR, _SEPARATE = 0.35, 0.5  # silhouettes
# Modularity at 1 splits a large class; at 0.5 it merges small ones.
_RESOLUTION = 0.75


def consensus(points: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns the groups [N] on which many runs of k-means agree, in two spaces.

    One is the points, each drawn towards its neighbours. There k-means cuts large groups at
    random. The other is the neighbour graph's, where it spends groups on islands.
    """
    plain = k_means(points, count, seed)
    if len(points) < 3 * count:
        return plain
    graph = _graph(points, count)
    spaces = _smoothed(points, graph), normalize(graph_embedding(graph, count))
    # This vote has every group, so that the result does too.
    votes = [plain]
    for space in spaces:
        distinct = len(np.unique(space.round(4), axis=0))
        votes += [_one_start(space, min(count, distinct), seed + n) for n in range(_STARTS)]
    chosen = np.stack(votes, 1) + count * np.arange(len(votes), dtype=np.int32)
    starts = np.arange(len(points) + 1, dtype=np.int32) * len(votes)
    ballots = sparse.csr_array((np.ones(chosen.size, np.float32), chosen.ravel(), starts))
    agreed = k_means(ballots, count, seed)
    # The graph loses a group of fewer members than neighbours, however clear it is.
    own, theirs = (silhouette(points, each, seed) for each in (plain, agreed))
    return plain if own >= _CLEAR and theirs < 0.98 * own else agreed


METHODS: dict[str, Callable[[np.ndarray, int, int], np.ndarray]] = {
    "consensus": consensus,
    "kmeans": k_means,
    "spectral": lambda points, count, seed: k_means(spectral_embedding(points, count), count, seed),
}


def choose_count(points: np.ndarray, seed: int) -> tuple[int, dict[int, float]]:
    """Returns a number of groups, and the silhouette of each that was tried.

    The best silhouette decides among separate groups. In a continuum it drifts to either end of
    the range, so there the share of neighbours that stay together does, beyond chance.
    """
    points = points[sample_rows(len(points), _MOST_JUDGED, seed)]
    most = max(min(len(np.unique(points, axis=0)), len(points) // 3, _MOST_AUTOMATIC), 2)
    if most == 2:
        return 2, {}

    def judged(space: np.ndarray, judge: Callable[[np.ndarray], float]) -> dict[int, float]:
        runs = (KMeans(k, n_init=3, random_state=seed) for k in range(2, most + 1))
        return {run.n_clusters: judge(run.fit_predict(space)) for run in runs}

    merits = silhouettes = judged(points, partial(_silhouette, pairwise_distances(points)))
    if max(silhouettes.values()) < _SEPARATE:
        graph = _graph(points, most)
        merits = judged(_smoothed(points, graph), partial(_modularity, graph))
    return max(merits, key=merits.__getitem__), silhouettes


def silhouette(points: np.ndarray, members: np.ndarray, seed: int) -> float:
    rows = sample_rows(len(points), _MOST_JUDGED, seed)
    return _silhouette(pairwise_distances(points[rows]), members[rows])


def _graph(points: np.ndarray, count: int) -> sparse.csr_array:
    """Among few points, fewer neighbours: they must mostly lie in a point's own group."""
    return neighbour_graph(points, int(np.clip(len(points) // (3 * count), 1, _NEIGHBOURS)))


def _smoothed(points: np.ndarray, graph: sparse.csr_array) -> np.ndarray:
    """Averages each point with its neighbours. Points of unit length keep it."""
    walk = normalize(graph + sparse.eye_array(len(points), dtype=np.float32), "l1")
    on_sphere = np.allclose(np.linalg.norm(points, axis=1), 1, atol=1e-3)
    for _ in range(_SMOOTHINGS):
        points = walk @ points
    return normalize(points - points.mean(0)) if on_sphere else points


def _one_start(space: np.ndarray, count: int, seed: int) -> np.ndarray:
    return KMeans(count, n_init=1, random_state=seed % 2**32).fit_predict(space)


def _silhouette(distances: np.ndarray, members: np.ndarray) -> float:
    defined = 1 < len(np.unique(members)) < len(members)
    return float(silhouette_score(distances, members, metric="precomputed")) if defined else 0.0


def _modularity(graph: sparse.csr_array, members: np.ndarray) -> float:
    links = (graph / graph.sum()).tocoo()
    inside = links.data[members[links.row] == members[links.col]].sum()
    return float(
        inside - _RESOLUTION * np.square(np.bincount(members[links.row], links.data)).sum()
    )
