"""A fitted clustering, as `clusters.npz` stores it."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import FORMAT_VERSIONS, check_version, read_arrays, write_arrays
from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.novelty import Novelty, neighbour_count
from tf_equivariant.features.preprocessing import NARROW, Space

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
