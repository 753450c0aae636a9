"""A fitted clustering, as `clusters.npz` stores it, and the assignment of any image to it.

An image takes the cluster of its nearest fitted image, whichever algorithm found the clusters.
`clustering.partition.find_partition` fits one.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import FORMAT_VERSIONS, check_version, read_arrays, write_arrays
from tf_equivariant.features.files import Features
from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.novelty import Novelty, neighbour_count
from tf_equivariant.features.preprocessing import Space
from tf_equivariant.features.rows import Rows, chunks

# The file's key for each field of `Novelty` after its space, in order.
_NOVELTY_KEYS = {
    "points": "novelty_points",
    "scale": "novelty_scale",
    "axes": "novelty_axes",
    "raw_scores": "novelty_usual",
    "threshold": "novelty_limit",
}


class Placement(NamedTuple):
    """The assignment of N images to a `Partition`. Each field is [N]."""

    cluster: np.ndarray
    confidence: np.ndarray  # the fraction of its neighbours in that cluster, in (0, 1]
    novelty: np.ndarray  # above 1, the image is an outlier


@dataclasses.dataclass(frozen=True)
class Partition:
    """The fitted images and their clusters, which serve as a kNN reference set."""

    space: Space
    points: np.ndarray  # [n, d]
    clusters: np.ndarray  # [n]
    names: tuple[str, ...]  # by number, for every number that was ever given; "" for none
    novelty: Novelty
    fingerprint: str | None  # of the model that made the features

    def place(self, values: Rows, patch_novelty: np.ndarray | None = None) -> Placement:
        """Assigns features [N, D], and any `Features.patch_novelty` [N], to the clusters."""
        index, count = Index(self.points), neighbour_count(len(self.points))
        nearest = [index.nearest(self.space.project(chunk), count)[1] for chunk in chunks(values)]
        votes = self.clusters[np.concatenate(nearest)]
        novelty = self.novelty(values, patch_novelty)
        return Placement(votes[:, 0], (votes == votes[:, :1]).mean(1), novelty)

    def require_same_model(self, features: Features) -> None:
        features.require_fingerprint(self.fingerprint, "the clusters")
        features.require_width(len(self.space.mean), "the clusters")

    def save(self, path: Path) -> None:
        arrays = {
            **vars(self.space),
            "points": self.points,
            "clusters": self.clusters,
            "names": np.array(self.names),
            **{f"novelty_{field}": array for field, array in vars(self.novelty.space).items()},
            **{key: getattr(self.novelty, field) for field, key in _NOVELTY_KEYS.items()},
            "novelty_by_patches": self.novelty.by_patches,
            "fingerprint": self.fingerprint or "",
            "format_version": FORMAT_VERSIONS["clustering"],
        }
        write_arrays(path, arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays = read_arrays(path)
        version = check_version("clustering", arrays.get("format_version", 1), path)
        try:
            arrays = migrations.upgraded_clusters(arrays, version)
            points, scale, axes, raw_scores, threshold = (arrays[k] for k in _NOVELTY_KEYS.values())
            novelty_space = _read_space(arrays, "novelty_")
            by_patches = bool(arrays.get("novelty_by_patches", False))
            return cls(
                _read_space(arrays, ""),
                arrays["points"],
                arrays["clusters"],
                tuple(arrays["names"].tolist()),
                Novelty(
                    novelty_space, points, scale, axes, raw_scores, float(threshold), by_patches
                ),
                str(arrays["fingerprint"]) or None,
            )
        except KeyError as error:
            raise UserError(
                f"{path} holds no clusters; give the folder that `cluster` wrote"
            ) from error


def _read_space(arrays: dict[str, np.ndarray], prefix: str) -> Space:
    mean, projection, by_cosine = (arrays[prefix + f.name] for f in dataclasses.fields(Space))
    return Space(mean, projection, bool(by_cosine))
