"""Finds clusters in features, and places any image among them.

Clusters' numbers and names: from labels, and from an earlier clustering.
"""

import dataclasses
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from tf_equivariant.clustering.algorithms import METHODS, choose_count, silhouette
from tf_equivariant.core.errors import choose
from tf_equivariant.data.csv_parsing import Table, read_table
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.evaluation.feature_scores import check_clusterable
from tf_equivariant.features.cluster_file import Partition
from tf_equivariant.features.files import Features
from tf_equivariant.features.novelty import Novelty
from tf_equivariant.features.preprocessing import Space, distinct_rows, sample_rows

MOST_CLUSTERS = 500
_MOST_FITTED, _MOST_COPIES = 30_000, 30
_DIMENSIONS = 64


def find_partition(
    features: Features, clusters: int | None, method: str | None, seed: int
) -> tuple[Partition, str, dict[int, float]]:
    """Returns the partition, the method used, and the silhouette of each count that was tried."""
    rows = sample_rows(len(features.values), _MOST_FITTED, seed)
    if features.digests is not None:
        # Copies of an image share one row, since whitening can magnify the rounding between them.
        _, first, copies = np.unique(features.digests[rows], return_index=True, return_inverse=True)
        rows = rows[first][copies]
    values = features.values[rows]
    first, kinds = distinct_rows(values)
    check_clusterable(values[first], 2 if clusters is None else clusters)
    method = method or "consensus"
    divide = choose(METHODS, method, "clustering method")
    # Hundreds of blank frames would otherwise outweigh everything else.
    fitted = np.flatnonzero(_earlier_copies(kinds) < np.clip(len(first) // 10, 3, _MOST_COPIES))
    values = values[first][kinds]
    space = Space.of(values[fitted], _DIMENSIONS, seed)
    points = space.project(values)
    count, evidence = (clusters, {}) if clusters else choose_count(points[fitted], seed)
    found = divide(points[fitted], count, seed)
    evidence[count] = silhouette(points[fitted], found, seed)
    members = found[np.searchsorted(fitted, first)][kinds]
    by_size = np.argsort(np.argsort(-np.bincount(members), kind="stable"))
    names, novelty = ("",) * len(by_size), Novelty.of(values)
    partition = Partition(space, points, by_size[members], names, novelty, features.fingerprint)
    return partition, method, evidence


def _earlier_copies(kinds: np.ndarray) -> np.ndarray:
    """Returns how often each of [N] integers has come before."""
    order = np.argsort(kinds, kind="stable")
    return (np.arange(len(kinds)) - np.searchsorted(kinds[order], kinds[order]))[order.argsort()]


UNPLACED = -1


def read_saved_table(path: Path) -> Table:
    """Reads a table in a folder of clusters, which a spreadsheet may have saved since."""
    return read_table(path, is_heading=lambda row: "id" in row, is_data=lambda row: False)


def columns_by_heading(table: Table) -> dict[str, list[str]]:
    return dict(zip(table.headings, table.columns, strict=True))


def earlier_clusters(earlier: Partition, table: Path, features: Features) -> np.ndarray:
    """Returns where an earlier clustering had each image [N], or would have it; or `UNPLACED`.

    Features of another model cannot be placed, so then the ids in its table say.
    """
    width = features.values.shape[1]
    if earlier.fingerprint == features.fingerprint and len(earlier.space.mean) == width:
        placement = earlier.place(features.values)
        return np.where(placement.novelty > 1, UNPLACED, placement.cluster)
    clusters = {}
    if table.is_file():
        columns = columns_by_heading(read_saved_table(table))
        numbers = {str(number): number for number in range(len(earlier.names))}
        pairs = zip(columns.get("id", ()), columns.get("cluster", ()), strict=False)
        clusters = {name: numbers[cell] for name, cell in pairs if cell in numbers}
    return np.array([clusters.get(name, UNPLACED) for name in features.catalog.ids])


def inherit(
    partition: Partition, now: np.ndarray, before: np.ndarray, names: tuple[str, ...]
) -> tuple[Partition, np.ndarray, list[int]]:
    """Gives the groups that persist their earlier numbers and `names`, and others unused numbers.

    Args:
        partition: The new clusters.
        now: Each image's [N] among them.
        before: Its earlier one [N].
        names: The earlier clusters'.

    Returns:
        The partition, each of its former numbers' new one, and the numbers that persist.
    """
    shared, placed = np.zeros((len(partition.names), len(names))), before != UNPLACED
    np.add.at(shared, (now[placed], before[placed]), 1)
    # Dice's overlap. A half is a group that has tripled, or kept a third of itself.
    overlap = 2 * shared / (shared.sum(1)[:, None] + shared.sum(0)).clip(1)
    # A new kind of image is mostly unplaced, and must not take a number from a few of its members.
    known = shared.sum(1) > 0.2 * np.bincount(now, minlength=len(shared))
    new, old = linear_sum_assignment(overlap, maximize=True)
    persists = (overlap[new, old] >= 0.5) & known[new]
    numbers = np.arange(len(shared))
    if not persists.any():
        return partition, numbers, []
    fresh = np.setdiff1d(numbers, new[persists])
    numbers[new[persists]], numbers[fresh] = old[persists], len(names) + np.arange(len(fresh))
    kept = [name if number in numbers else "" for number, name in enumerate(names)]
    partition = dataclasses.replace(
        partition, clusters=numbers[partition.clusters], names=(*kept, *[""] * len(fresh))
    )
    return partition, numbers, sorted(old[persists].tolist())


def named(partition: Partition, clusters: np.ndarray, catalog: Catalog) -> Partition:
    """Names each cluster for most of its labelled images, if those are three or all that it has.

    A cluster whose labels disagree loses its name, and one with too few keeps it.
    """
    names, rows = list(partition.names), catalog.labelled()
    for number in np.unique(clusters[rows]):
        given = np.asarray(catalog.labels)[rows[clusters[rows] == number]]
        labels, counts = np.unique(given, return_counts=True)
        least = min(3, (clusters == number).sum())
        if 2 * counts.max() > len(given) and counts.max() >= least:
            names[number] = catalog.class_name(labels[counts.argmax()])
        elif len(given) > 2 * least:
            names[number] = ""
    return dataclasses.replace(partition, names=tuple(names))
