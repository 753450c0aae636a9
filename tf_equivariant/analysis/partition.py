"""Finds clusters in features, and places any image among them."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tf_equivariant.analysis.grouping import METHODS, choose_count, silhouette
from tf_equivariant.analysis.neighbours import Index
from tf_equivariant.analysis.novelty import Novelty, neighbour_count
from tf_equivariant.analysis.space import NARROW, Space, distinct_rows, sample_rows
from tf_equivariant.artifacts.features import Features
from tf_equivariant.errors import UserError, choose
from tf_equivariant.evaluation.clustering import check_clusterable
from tf_equivariant.storage import FORMAT_VERSIONS, check_version, read_arrays, write_arrays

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
