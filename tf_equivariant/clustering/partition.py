"""Finds clusters in features, and places any image among them.

Clusters' numbers and names: from labels, and from an earlier clustering.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from tf_equivariant.clustering.algorithms import METHODS, choose_count, silhouette
from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.storage import FORMAT_VERSIONS, check_version, read_arrays, write_arrays
from tf_equivariant.data.csv_parsing import Table, read_table
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.evaluation.feature_scores import check_clusterable
from tf_equivariant.features.files import Features
from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.novelty import Novelty, neighbour_count
from tf_equivariant.features.preprocessing import NARROW, Space, distinct_rows, sample_rows

MOST_CLUSTERS = 500
_MOST_FITTED, _MOST_COPIES = 30_000, 30
_DIMENSIONS = 64
_NOVELTY = ("points", "scale", "axes", "usual", "limit")


class Placement(NamedTuple):
    """Each field is [N]."""

    cluster: np.ndarray  # that of the nearest fitted image
    confidence: np.ndarray  # the share of the ten nearest that agree, in (0, 1]
    novelty: np.ndarray  # above 1, the image is an outlier


@dataclasses.dataclass(frozen=True)
class Partition:
    """The fitted images, in the space where distances were taken."""

    space: Space
    points: np.ndarray  # [n, d]
    clusters: np.ndarray  # [n]
    names: tuple[str, ...]  # by number, for every number that was ever given; "" for none
    novelty: Novelty
    fingerprint: str | None

    @property
    def neighbours(self) -> int:
        return neighbour_count(len(self.points))

    def place(self, values: np.ndarray) -> Placement:
        """Takes features [N, D]."""
        rows = Index(self.points).nearest(self.space.project(values), self.neighbours)[1]
        votes = self.clusters[rows]
        return Placement(votes[:, 0], (votes == votes[:, :1]).mean(1), self.novelty(values))

    def save(self, path: Path) -> None:
        own = {"points": self.points, "clusters": self.clusters, "names": np.array(self.names)}
        novelty = {**vars(self.novelty.space), **{k: getattr(self.novelty, k) for k in _NOVELTY}}
        arrays = {**vars(self.space), **own, **{f"novelty_{k}": v for k, v in novelty.items()}}
        facts = {
            "fingerprint": self.fingerprint or "",
            "format_version": FORMAT_VERSIONS["clustering"],
        }
        write_arrays(path, arrays | facts)

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays = read_arrays(path)
        version = check_version("clustering", arrays.get("format_version", 1), path)
        try:
            points, clusters = arrays["points"], arrays["clusters"]
            if version == 1:
                space = Space(arrays["mean"], arrays["projection"], len(arrays["mean"]) > NARROW)
                novelty = Novelty.by_distance(space, points, float(arrays["outlier_distance"]))
                names = ("",) * (clusters.max() + 1)
            else:
                space, names = _space(arrays, ""), tuple(arrays["names"].tolist())
                fitted, scale, axes, usual, limit = (arrays[f"novelty_{k}"] for k in _NOVELTY)
                own = _space(arrays, "novelty_")
                novelty = Novelty(own, fitted, scale, axes, usual, float(limit))
            return cls(space, points, clusters, names, novelty, str(arrays["fingerprint"]) or None)
        except KeyError as error:
            raise UserError(
                f"{path} holds no clusters; give the folder that `cluster` wrote"
            ) from error


def _space(arrays: dict[str, np.ndarray], prefix: str) -> Space:
    mean, projection, by_cosine = (arrays[prefix + f.name] for f in dataclasses.fields(Space))
    return Space(mean, projection, bool(by_cosine))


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
