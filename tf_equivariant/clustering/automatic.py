"""Clustering with no count given. `choose_count` picks one, and `separate_islands` adds to it.

Well separated groups are found as they are. Real images seldom form those, and are then
over-clustered: people merge pure clusters by giving them one name, but cannot name a mixed one.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances

from tf_equivariant.clustering.algorithms import MAX_SCORED, silhouette_of_distances
from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.preprocessing import sample_rows

# The largest count whose silhouette is measured. Each count costs a k-means fit.
_MAX_TRIED = 20
# From this silhouette on, the clusters are well separated (Kaufman and Rousseeuw, 1990).
_SEPARATED_SILHOUETTE = 0.5
# The k of the graph whose components are islands, so an island has more images than this. With a
# smaller k, chance alone would disconnect some.
_ISLAND_NEIGHBOURS = 7
# An edge is cut if it is this many times longer than any of the neighbour that it leads to. A tight
# group would otherwise be joined to the rest by the stragglers that have it for their nearest.
_LONGEST_EDGE = 1.5
# The most clusters that islands may add. Bursts of near-duplicates could make thousands.
_MAX_ISLANDS = 100
# Earlier clusters are continued while their number is within this factor of the one that is due,
_COUNT_DRIFT = 1.5
# and while this share of the images belong to them. New kinds need clusters of their own.
_LEAST_PLACED = 0.8


class Count(NamedTuple):
    clusters: int
    reason: str  # completes "Made K clusters, since ..."
    silhouettes: dict[int, float]  # of each number that was tried
    is_fine: bool = False  # whether it over-clusters a continuum


def choose_count(points: np.ndarray, seed: int) -> Count:
    """Returns a number of clusters for points [N, d]."""
    sample = points[sample_rows(len(points), MAX_SCORED, seed)]
    most = min(len(np.unique(points, axis=0)), len(points) // 3)
    largest = min(len(np.unique(sample, axis=0)), most, _MAX_TRIED)
    if largest <= 2:
        return Count(2, "there are too few different images for more", {})
    distances = pairwise_distances(sample)
    runs = (KMeans(k, n_init=3, random_state=seed) for k in range(2, largest + 1))
    scores = {x.n_clusters: silhouette_of_distances(distances, x.fit_predict(sample)) for x in runs}
    best = max(scores, key=scores.__getitem__)
    if scores[best] >= _SEPARATED_SILHOUETTE:
        reason = f"the images form {best} well separated groups (silhouette {scores[best]:.2f})"
        return Count(best, reason, scores)
    # The square root balances the work of naming the clusters against that of checking each one.
    count = min(round(len(points) ** 0.5), most)
    reason = (
        f"the images form no well separated groups (silhouette {scores[best]:.2f} at best), and "
        f"{count} parts are fine enough to label by"
    )
    return Count(count, reason, scores, is_fine=True)


def can_continue(count: Count, before: np.ndarray) -> bool:
    """Returns whether fine clusters may start from earlier ones [N], negative where unknown.

    Started afresh, k-means would divide a continuum elsewhere, and names would be lost.
    """
    earlier = len(np.unique(before[before >= 0]))
    is_as_fine = count.clusters / _COUNT_DRIFT <= earlier <= count.clusters * _COUNT_DRIFT
    return count.is_fine and is_as_fine and (before >= 0).mean() >= _LEAST_PLACED


def separate_islands(points: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Returns the clusters [N], with the kNN graph's components kept apart, the largest first.

    k-means would sooner halve a large group than give a cluster to a small one, however distinct.
    A component that leads no cluster gets a new one, numbered after the others.
    """
    components = _components(points)
    count, result = clusters.max() + 1, clusters.copy()
    # Images that are cut off alone are outliers, and stay where they are.
    is_grouped = np.bincount(components)[components] > _ISLAND_NEIGHBOURS
    shared = sparse.csr_array((is_grouped.astype(int), (clusters, components)))
    is_stray = is_grouped & (shared.argmax(1)[clusters] != components)
    strays = np.bincount(components[is_stray])
    mixed = np.argsort(-strays, kind="stable")[: np.count_nonzero(strays)]
    for component in mixed[:_MAX_ISLANDS]:
        members = components == component
        if (settled := members & ~is_stray).any():
            nearest = Index(points[settled]).nearest(points[members & is_stray], 1)[1][:, 0]
            result[members & is_stray] = clusters[settled][nearest]
        else:
            result[members], count = count, count + 1
    return result


def _components(points: np.ndarray) -> np.ndarray:
    """Returns each point's connected component [N] in the kNN graph, less its longest edges."""
    distances, rows = Index(points).nearest(points, _ISLAND_NEIGHBOURS + 1)
    starts, ranks = np.nonzero(distances <= _LONGEST_EDGE * distances[rows, -1])
    edges = np.ones(len(starts), bool), (starts, rows[starts, ranks])
    return connected_components(sparse.csr_array(edges, (len(points), len(points))))[1]
