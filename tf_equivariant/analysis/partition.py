"""Finds clusters in features, and places any image among them."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import StandardScaler

from tf_equivariant.analysis.neighbours import Index
from tf_equivariant.analysis.novelty import Novelty, neighbour_count
from tf_equivariant.analysis.space import NARROW, Space
from tf_equivariant.artifacts.features import Features
from tf_equivariant.errors import UserError, choose
from tf_equivariant.evaluation.clustering import SPACES, check_clusterable, k_means
from tf_equivariant.storage import FORMAT_VERSIONS, check_version, read_arrays, write_arrays

MOST_CLUSTERS = 500
_MOST_AUTOMATIC = 20
_MOST_FITTED = 100_000
_DIMENSIONS = 64
_CLEAR_SILHOUETTE = 0.35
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
    values, random = features.values, np.random.default_rng(seed)
    if clusters is not None and clusters > MOST_CLUSTERS:
        raise UserError(f"--clusters is limited to {MOST_CLUSTERS}; got {clusters}")
    if len(values) > _MOST_FITTED:
        values = values[np.sort(random.choice(len(values), _MOST_FITTED, replace=False))]
    check_clusterable(values, 2 if clusters is None else clusters)
    # An autoencoder's code is a curved manifold, which a graph follows. Wide features are not.
    narrow = values.shape[1] <= _DIMENSIONS
    methods = [method] if method else ["kmeans", "spectral"] if narrow else ["kmeans"]
    to_spaces = {name: choose(SPACES, name, "clustering method") for name in methods}

    mean, projection = (
        np.zeros_like(values[0]),
        np.eye(min(values.shape[1], _DIMENSIONS), dtype="f4"),
    )
    if not narrow:
        sample = values[random.permutation(len(values))[:20_000]]
        scaler = StandardScaler().fit(sample)
        pca = PCA(min(_DIMENSIONS, len(sample)), random_state=seed).fit(scaler.transform(sample))
        mean, projection = (
            scaler.mean_.astype("f4"),
            (pca.components_ / scaler.scale_).T.astype("f4"),
        )
    reduced = Space(mean, projection, by_cosine=not narrow)
    points = reduced.project(values)

    most = int(np.clip(len(np.unique(points[:5_000], axis=0)) // 3, 2, _MOST_AUTOMATIC))
    counts = [clusters] if clusters else range(2, most + 1)
    judged, tried = random.permutation(len(points))[:3_000], {}
    for name, to_space in to_spaces.items():
        space = to_space(points, counts[-1])
        found = {k: k_means(space[:, :k] if name == "spectral" else space, k, seed) for k in counts}
        tried[name] = found, {k: _silhouette(points[judged], v[judged]) for k, v in found.items()}
    method = _better_method({name: max(each.values()) for name, (_, each) in tried.items()})
    found, evidence = tried[method]
    members = found[max(evidence, key=evidence.__getitem__)]
    by_size = np.argsort(np.argsort(-np.bincount(members), kind="stable"))
    names, novelty = ("",) * len(by_size), Novelty.of(values)
    partition = Partition(reduced, points, by_size[members], names, novelty, features.fingerprint)
    return partition, method, evidence


def _better_method(silhouettes: dict[str, float]) -> str:
    """A graph draws better borders, but among clear groups it may spend a cluster on an island."""
    if len(silhouettes) == 1:
        return next(iter(silhouettes))
    clear = silhouettes["kmeans"] >= _CLEAR_SILHOUETTE
    spoilt = silhouettes["spectral"] < 0.98 * silhouettes["kmeans"]
    return "kmeans" if clear and spoilt else "spectral"


def _silhouette(points: np.ndarray, members: np.ndarray) -> float:
    defined = 1 < len(np.unique(members)) < len(members)
    return float(silhouette_score(points, members)) if defined else 0.0
