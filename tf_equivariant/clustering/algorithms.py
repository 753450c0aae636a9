"""Clustering algorithms for points [N, d], given the number of clusters.

`METHODS` holds them by name. For a few clusters the default is consensus clustering (a cluster
ensemble; Strehl and Ghosh, 2002), since k-means and spectral clustering each fail on some sets.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances, silhouette_score
from sklearn.preprocessing import normalize

from tf_equivariant.evaluation.feature_scores import graph_embedding, k_means, spectral_embedding
from tf_equivariant.features.neighbours import neighbour_graph
from tf_equivariant.features.preprocessing import sample_rows

# The k of the kNN graph. A larger one connects it better, and swallows smaller clusters.
_NEIGHBOURS = 15
# Steps of diffusion on the graph. More of them tighten clusters, and merge nearby ones.
_SMOOTHING_STEPS = 3
# The runs of k-means in each space. More make the consensus steadier, and slower.
_RUNS_PER_SPACE = 10
# The starts of k-means in `diffusion`. With many clusters, more hardly improve on the first.
_DIFFUSION_RUNS = 3
# Silhouettes are computed on a sample of this many points, since they take quadratic time.
MAX_SCORED = 3_000
# From this silhouette on, k-means alone has found clear clusters, and may overrule the consensus.
_CLEAR_SILHOUETTE = 0.35


def consensus(points: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns the clusters [N] on which many runs of k-means agree, in two spaces.

    One space is the points, smoothed over their kNN graph, where k-means cuts large clusters at
    random. The other is the graph's spectral embedding, where it wastes clusters on small
    components. The consensus is k-means on the runs' concatenated one-hot assignments.
    """
    baseline = k_means(points, count, seed)
    if len(points) < 3 * count:
        return baseline
    graph = _graph(points, count)
    # The baseline uses every cluster, so that the consensus does too.
    runs = [baseline]
    for space in _smoothed(points, graph), normalize(graph_embedding(graph, count)):
        distinct = len(np.unique(space.round(4), axis=0))
        for run in range(_RUNS_PER_SPACE):
            model = KMeans(min(count, distinct), n_init=1, random_state=(seed + run) % 2**32)
            runs.append(model.fit_predict(space))
    columns = np.stack(runs, 1) + count * np.arange(len(runs), dtype=np.int32)
    starts = np.arange(len(points) + 1, dtype=np.int32) * len(runs)
    one_hot = sparse.csr_array((np.ones(columns.size, np.float32), columns.ravel(), starts))
    agreed = k_means(one_hot, count, seed)
    # The graph loses a cluster that has fewer members than neighbours, however clear it is.
    baseline_score, agreed_score = (silhouette(points, each, seed) for each in (baseline, agreed))
    if baseline_score >= _CLEAR_SILHOUETTE and agreed_score < 0.98 * baseline_score:
        return baseline
    return agreed


def diffusion(points: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns the clusters [N] that k-means finds once the points have diffused over their graph.

    If there are many clusters, they are as pure as the consensus's, in a tenth of the time.
    """
    space = _smoothed(points, _graph(points, count))
    distinct = len(np.unique(space.round(4), axis=0))
    model = KMeans(min(count, distinct), n_init=_DIFFUSION_RUNS, random_state=seed)
    found = model.fit_predict(space)
    # Diffusion can make points coincide, which leaves too few to fill every cluster.
    return found if len(np.unique(found)) == count else k_means(points, count, seed)


def refine(points: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Continues `diffusion` from the clusters `start` [N], which are negative where unknown."""
    numbers = np.unique(start[start >= 0])
    space = _smoothed(points, _graph(points, len(numbers)))
    centres = np.array([space[start == number].mean(0) for number in numbers])
    return np.unique(KMeans(len(centres), init=centres).fit_predict(space), return_inverse=True)[1]


# Each takes points [N, d], a count and a seed, and returns the clusters [N].
METHODS: dict[str, Callable[[np.ndarray, int, int], np.ndarray]] = {
    "consensus": consensus,
    "diffusion": diffusion,
    "kmeans": k_means,
    "spectral": lambda points, count, seed: k_means(spectral_embedding(points, count), count, seed),
}


def silhouette(points: np.ndarray, clusters: np.ndarray, seed: int) -> float:
    """Returns the mean silhouette coefficient of a sample, or 0 where it is undefined."""
    rows = sample_rows(len(points), MAX_SCORED, seed)
    return silhouette_of_distances(pairwise_distances(points[rows]), clusters[rows])


def _graph(points: np.ndarray, count: int) -> sparse.csr_array:
    # Few points get fewer neighbours, since those must mostly lie in a point's own cluster.
    return neighbour_graph(points, int(np.clip(len(points) // (3 * count), 1, _NEIGHBOURS)))


def _smoothed(points: np.ndarray, graph: sparse.csr_array) -> np.ndarray:
    """Averages each point with its neighbours. Points on the unit sphere stay on it."""
    walk = normalize(graph + sparse.eye_array(len(points), dtype=np.float32), "l1")
    on_sphere = np.allclose(np.linalg.norm(points, axis=1), 1, atol=1e-3)
    for _ in range(_SMOOTHING_STEPS):
        points = walk @ points
    return normalize(points - points.mean(0)) if on_sphere else points


def silhouette_of_distances(distances: np.ndarray, clusters: np.ndarray) -> float:
    """Returns the mean silhouette coefficient for distances [N, N], or 0 where it is undefined."""
    defined = 1 < len(np.unique(clusters)) < len(clusters)
    return float(silhouette_score(distances, clusters, metric="precomputed")) if defined else 0.0
