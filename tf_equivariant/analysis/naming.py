"""Clusters' numbers and names: from labels, and from an earlier clustering."""

import dataclasses
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from tf_equivariant.analysis.partition import Partition
from tf_equivariant.artifacts.features import Features
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.tables import Table, read_table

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
