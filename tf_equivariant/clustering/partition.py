"""Fits a `Partition` to features, and gives its clusters their numbers and names.

`find_partition` numbers the clusters by size. `inherit` matches them to an earlier clustering by
the Hungarian algorithm, so that those that persist keep their numbers. `named` names them by a
majority vote of their labelled images.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from tf_equivariant.clustering.algorithms import METHODS, refine, silhouette
from tf_equivariant.clustering.automatic import Count, can_continue, choose_count, separate_islands
from tf_equivariant.core.errors import choose, counted
from tf_equivariant.data.csv_files import Table, read_table
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.evaluation.feature_scores import check_clusterable
from tf_equivariant.features.cluster_file import Partition
from tf_equivariant.features.files import Features
from tf_equivariant.features.novelty import Novelty
from tf_equivariant.features.preprocessing import Space, distinct_rows, sample_rows

# Clusters are fitted on a sample of this many images, which bounds the time and the saved file.
_MAX_FITTED = 30_000
# The most copies of one image that count, or hundreds of blank frames would outweigh all else.
_MAX_COPIES = 30
# Clusters are found on this many principal components. More keep more detail, and more noise.
_DIMENSIONS = 64
# A cluster persists from this Dice overlap on: it may have tripled, or kept a third of itself.
_MIN_OVERLAP = 0.5
# More than this fraction of its images must have had a cluster too. A new kind of image mostly had
# none, and must not take a number on account of a few members.
_MIN_PLACED = 0.2
# The labels that must agree to name a cluster, unless it has fewer images.
_MIN_VOTES = 3
# The earlier cluster of an image that was unknown then, or an outlier.
_UNPLACED = -1


def find_partition(
    features: Features,
    clusters: int | None,
    method: str | None,
    seed: int,
    before: np.ndarray | None = None,
) -> tuple[Partition, dict[str, Any]]:
    """Returns the partition, and the "method", "count_reason" and "silhouettes" of `cluster`.

    `before` is any result of `earlier_clusters`.
    """
    rows = sample_rows(len(features.values), _MAX_FITTED, seed)
    if features.digests is not None:
        # Copies of an image share one row, since whitening can magnify the rounding between them.
        _, first, copies = np.unique(features.digests[rows], return_index=True, return_inverse=True)
        rows = rows[first][copies]
    values = features.values[rows]
    first, originals = distinct_rows(values)
    check_clusterable(values[first], 2 if clusters is None else clusters)
    choose(METHODS, method or "consensus", "clustering method")
    max_copies = np.clip(len(first) // 10, 3, _MAX_COPIES)
    fitted = np.flatnonzero(_earlier_copies(originals) < max_copies)
    values = values[first][originals]
    space = Space.fit(values[fitted], _DIMENSIONS, seed)
    points = space.project(values)
    count = Count(clusters, "", {}) if clusters else choose_count(points[fitted], seed)
    method, reason = method or ("diffusion" if count.is_fine else "consensus"), count.reason
    if method == "diffusion" and before is not None and can_continue(count, before[rows][fitted]):
        found = refine(points[fitted], before[rows][fitted])
        count = count._replace(clusters=found.max() + 1)
        reason = f"the {count.clusters} earlier clusters are still fine enough to label by"
    else:
        found = METHODS[method](points[fitted], count.clusters, seed)
    if not clusters:
        found = separate_islands(points[fitted], found)
    members = found[np.searchsorted(fitted, first)][originals]
    total = len(np.unique(members))
    if (added := total - count.clusters) > 0:
        reason += f"; {counted(added, 'more holds', 'more hold')} a small, distinct group"
    silhouettes = count.silhouettes | {total: silhouette(points[fitted], found, seed)}
    by_size = np.argsort(np.argsort(-np.bincount(members), kind="stable"))
    names, novelty = ("",) * len(by_size), Novelty.fit(values, features.patch_novelty)
    partition = Partition(space, points, by_size[members], names, novelty, features.fingerprint)
    return partition, {"method": method, "count_reason": reason or None, "silhouettes": silhouettes}


def earlier_clusters(earlier: Partition, table: Path, features: Features) -> np.ndarray:
    """Returns each image's cluster [N] in an earlier clustering, or `_UNPLACED`.

    Features of another model cannot be placed in it, so their ids are looked up in its `table`.
    """
    width = features.values.shape[1]
    if earlier.fingerprint == features.fingerprint and len(earlier.space.mean) == width:
        placement = earlier.place(features.values)
        return np.where(placement.novelty > 1, _UNPLACED, placement.cluster)
    clusters = {}
    if table.is_file():
        columns = columns_by_heading(read_saved_table(table))
        numbers = {str(number): number for number in range(len(earlier.names))}
        pairs = zip(columns.get("id", ()), columns.get("cluster", ()), strict=False)
        clusters = {name: numbers[cell] for name, cell in pairs if cell in numbers}
    return np.array([clusters.get(name, _UNPLACED) for name in features.catalog.ids])


def inherit(
    partition: Partition, now: np.ndarray, before: np.ndarray, names: tuple[str, ...]
) -> tuple[Partition, np.ndarray, list[int]]:
    """Gives the clusters that persist their earlier numbers and names, and the rest new numbers.

    `now` and `before` are each image's cluster [N] in `partition` and from `earlier_clusters`.
    `names` are the earlier clusters' names, by number.

    Returns:
        The renumbered partition, the new number of each of its clusters, and those that persist.
    """
    shared, placed = np.zeros((len(partition.names), len(names))), before != _UNPLACED
    np.add.at(shared, (now[placed], before[placed]), 1)
    overlap = 2 * shared / (shared.sum(1)[:, None] + shared.sum(0)).clip(1)
    known = shared.sum(1) > _MIN_PLACED * np.bincount(now, minlength=len(shared))
    new, old = linear_sum_assignment(overlap, maximize=True)
    persists = (overlap[new, old] >= _MIN_OVERLAP) & known[new]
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
    """Names each cluster after the majority of its labelled images.

    A cluster whose labels disagree loses its name, and one with too few keeps it.
    """
    names, rows = list(partition.names), catalog.labelled()
    for number in np.unique(clusters[rows]):
        given = np.asarray(catalog.labels)[rows[clusters[rows] == number]]
        labels, counts = np.unique(given, return_counts=True)
        needed = min(_MIN_VOTES, (clusters == number).sum())
        if 2 * counts.max() > len(given) and counts.max() >= needed:
            names[number] = catalog.class_name(labels[counts.argmax()])
        elif len(given) > 2 * needed:
            names[number] = ""
    return dataclasses.replace(partition, names=tuple(names))


def read_saved_table(path: Path) -> Table:
    """Reads a table in a folder of clusters, which a spreadsheet may have saved since."""
    return read_table(path, is_heading=lambda row: "id" in row, is_data=lambda row: False)


def columns_by_heading(table: Table) -> dict[str, list[str]]:
    return dict(zip(table.headings, table.columns, strict=True))


def _earlier_copies(keys: np.ndarray) -> np.ndarray:
    """Returns how often each of the integers [N] has occurred before."""
    order = np.argsort(keys, kind="stable")
    return (np.arange(len(keys)) - np.searchsorted(keys[order], keys[order]))[order.argsort()]
