"""Finds clusters in features, and places any image among them."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

from tf_equivariant.artifacts.features import Features
from tf_equivariant.errors import UserError, choose
from tf_equivariant.evaluation.clustering import SPACES, check_clusterable, k_means
from tf_equivariant.storage import FORMAT_VERSIONS, check_version, read_arrays, write_arrays

MOST_CLUSTERS = 500
_MOST_AUTOMATIC = 20
_MOST_FITTED = 100_000
_DIMENSIONS = 64
_NEIGHBOURS = 10
_CLEAR_SILHOUETTE = 0.35


class Placement(NamedTuple):
    """Each field is [N]."""

    cluster: np.ndarray  # that of the nearest fitted image
    confidence: np.ndarray  # the share of the ten nearest that agree, in (0, 1]
    isolation: np.ndarray  # the mean distance to them; above 1, the image is an outlier


@dataclasses.dataclass(frozen=True)
class Partition:
    """Saved clusters: the fitted images, in the space where distances were taken."""

    mean: np.ndarray  # [D]
    projection: np.ndarray  # [D, d]
    points: np.ndarray  # [n, d]
    clusters: np.ndarray  # [n], numbered from the largest
    outlier_distance: float
    fingerprint: str | None

    def project(self, values: np.ndarray) -> np.ndarray:
        """Takes features [N, D] to points [N, d]."""
        return _project(values, self.mean, self.projection)

    def place(self, points: np.ndarray) -> Placement:
        distance, nearest = _neighbours(self.points, points)
        votes = self.clusters[nearest]
        confidence = (votes == votes[:, :1]).mean(1)
        return Placement(votes[:, 0], confidence, distance / self.outlier_distance)

    def save(self, path: Path) -> None:
        arrays = {**vars(self), "fingerprint": self.fingerprint or ""}
        write_arrays(path, {**arrays, "format_version": FORMAT_VERSIONS["clustering"]})

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays = read_arrays(path)
        check_version("clustering", arrays.get("format_version", 1), path)
        names = [field.name for field in dataclasses.fields(cls)]
        if not arrays.keys() >= set(names):
            raise UserError(f"{path} holds no clusters; give the folder that `cluster` wrote")
        mean, projection, points, clusters, distance, fingerprint = map(arrays.__getitem__, names)
        return cls(mean, projection, points, clusters, float(distance), str(fingerprint) or None)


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
    points = _project(values, mean, projection)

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

    # Tukey's outer fence, with a floor: the quartiles of a few images can nearly coincide.
    low, high = np.percentile(_neighbours(points, points[judged])[0], [25, 75])
    fence = max(float(high + 3 * (high - low)), 1.2 * float(high), 1e-6)
    return (
        Partition(mean, projection, points, by_size[members], fence, features.fingerprint),
        method,
        evidence,
    )


def _better_method(silhouettes: dict[str, float]) -> str:
    """A graph draws better borders, but among clear groups it may spend a cluster on an island."""
    if len(silhouettes) == 1:
        return next(iter(silhouettes))
    clear = silhouettes["kmeans"] >= _CLEAR_SILHOUETTE
    spoilt = silhouettes["spectral"] < 0.98 * silhouettes["kmeans"]
    return "kmeans" if clear and spoilt else "spectral"


def _project(values: np.ndarray, mean: np.ndarray, projection: np.ndarray) -> np.ndarray:
    points = values @ projection - mean @ projection
    # Wide features compare by cosine.
    return normalize(points) if len(projection) > _DIMENSIONS else points


def _neighbours(points: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each query's mean distance [N] to the nearest points but itself, and their rows."""
    count = int(np.clip(len(points) // 3, 1, _NEIGHBOURS))
    finder = NearestNeighbors(n_neighbors=count + 1, algorithm="brute").fit(points)
    distances, rows = finder.kneighbors(queries)
    itself = distances[:, :1] <= distances[:, 1:2] / 100
    return np.where(itself, distances[:, 1:], distances[:, :-1]).mean(1), rows[:, :-1]


def _silhouette(points: np.ndarray, members: np.ndarray) -> float:
    defined = 1 < len(np.unique(members)) < len(members)
    return float(silhouette_score(points, members)) if defined else 0.0
