"""Clustering of features, and its scores."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.cluster import KMeans
from sklearn.metrics.cluster import contingency_matrix
from sklearn.neighbors import NearestNeighbors

from tf_equivariant.errors import UserError

_NEIGHBOURS = 10


def spectral_embedding(points: np.ndarray, dimensions: int) -> np.ndarray:
    """Returns the leading eigenvectors [N, dimensions] of a walk on the 10-neighbour graph.

    This is scikit-learn's embedding. Its solver factorises the Laplacian, though, which takes
    many minutes and gigabytes for 70,000 points; Lanczos on the sparse graph takes seconds.
    """
    finder = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(points)) - 1, algorithm="brute")
    graph = finder.fit(points).kneighbors_graph()
    return graph_embedding((graph + graph.T) / 2, dimensions)


def graph_embedding(graph: sparse.sparray, dimensions: int) -> np.ndarray:
    """The same, for symmetric links [N, N]."""
    count, graph = graph.shape[0], graph.astype(float)
    root_degree = np.sqrt(np.asarray(graph.sum(1)).ravel())
    walk = sparse.diags(1 / root_degree) @ graph @ sparse.diags(1 / root_degree)

    # Each separate piece has eigenvalue 1. Lanczos can miss repeats, so those are written down.
    _, piece = connected_components(graph, directed=False)
    largest = np.argsort(-np.bincount(piece), kind="stable")[:dimensions]
    vectors = known = (piece[:, None] == largest) * root_degree[:, None]
    known /= np.linalg.norm(known, axis=0)
    if rest := dimensions - len(largest):
        deflated = LinearOperator(walk.shape, lambda v: walk @ v - 3 * known @ (known.T @ v))
        start = np.random.default_rng(0).normal(size=count)
        _, found = eigsh(
            deflated, rest, which="LA", v0=start, ncv=min(2 * rest + 40, count), tol=1e-7
        )
        vectors = np.hstack([known, found[:, ::-1]])
    return vectors / root_degree[:, None]


# Each method is k-means in a space of its own, made from the features and the number of clusters.
SPACES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "kmeans": lambda points, clusters: points,
    "spectral": spectral_embedding,
}


def k_means(points: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    """Returns each point's cluster [N], from the tightest of ten starts."""
    return KMeans(clusters, n_init=10, random_state=seed).fit_predict(points)


def check_clusterable(points: np.ndarray, clusters: int) -> None:
    if clusters < 2:
        raise UserError(f"--clusters must be at least 2, not {clusters}")
    distinct: set[bytes] = set()
    for point in points:
        distinct.add(point.tobytes())
        if len(distinct) >= clusters:
            return
    if len(distinct) == 1:
        raise UserError("all the images have the same features, and clusters need different rows")
    raise UserError(
        f"{clusters} clusters need at least as many different rows, and there are "
        f"{len(distinct)}; give fewer --clusters"
    )


def clustering_accuracy(labels: np.ndarray, clusters: np.ndarray) -> float:
    """Returns ACC: the share of rows that are right under the best one-to-one matching."""
    counts = contingency_matrix(labels, clusters)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels))
