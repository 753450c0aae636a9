"""`Overview`: all that the page shows of a clustering, for every image, as `overview.npz` has it.

It is a feature file of reduced features, with further keys. So the labelling application starts
without the full features, and finds the images again after a move as any verb does.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, real
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import FORMAT_VERSIONS, check_version, read_arrays
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.metadata import Column
from tf_equivariant.data.regions.boxes import SAME_OBJECT, frames_of, overlaps
from tf_equivariant.features.cluster_file import Placement
from tf_equivariant.features.files import Features, read_features, source_json, write_features
from tf_equivariant.features.preprocessing import Space
from tf_equivariant.features.rows import chunks
from tf_equivariant.features.source_images import ANY_PICTURE
from tf_equivariant.report.images import id_checksums
from tf_equivariant.report.map_layout import lay_out_all

OVERVIEW_FILE = "overview.npz"
# The principal components that are kept, which are those that the classifier's kernel uses.
_DIMENSIONS = 128


@dataclasses.dataclass(frozen=True)
class Overview:
    """Each array has a row for each of the N images."""

    images: Features  # whose values are points [N, d] of a `Space`, and which has no labels
    placement: Placement
    places: np.ndarray  # [N, 2] on the map, from 0 to 1
    order: np.ndarray  # [N]: every row, the most typical of its cluster first
    names: tuple[str, ...]  # as in `Partition`
    about: dict[str, Any]  # how the clusters were found: "method", "count_reason", "silhouette"
    metadata: list[Column]
    upright: dict[str, Any] | None = None  # as `make_sheets` gives them, if they hold every image

    @classmethod
    def of(
        cls,
        features: Features,
        placement: Placement,
        names: tuple[str, ...],
        about: dict[str, Any],
        metadata: list[Column],
        data: PathLike | None,
        seed: int,
    ) -> Self:
        """Reduces the features, and lays out the map. `data` is where the images have moved to."""
        space, most = Space.fit(features.values, _DIMENSIONS, seed), np.finfo(np.float16).max
        parts = (space.project(chunk).clip(-most, most) for chunk in chunks(features.values))
        points = np.concatenate([part.astype(np.float16) for part in parts])
        settings = features.data if data is None else DataSettings(str(real(data)), "all")
        catalog = Catalog(features.catalog.ids, regions=features.catalog.regions)
        images = dataclasses.replace(features, values=points, catalog=catalog, data=settings)
        places = lay_out_all(points, id_checksums(catalog.ids), seed)
        return cls(
            images, placement, places, _typical_first(points, placement), names, about, metadata
        )

    def save(self, path: Path, final: Path) -> None:
        """Writes it to `path`, from which it will be renamed to `final`."""
        images = self.images
        described = {
            "format_version": FORMAT_VERSIONS["overview"],
            "fingerprint": images.fingerprint,
            "names": self.names,
            "about": self.about,
            "metadata": [column[:3] for column in self.metadata],
            "upright": self.upright,
        }
        source = images.data and source_json(images.data, images.image or ANY_PICTURE, final)
        arrays = {
            "ids": images.catalog.ids,
            "source": source,
            "file_states": images.file_states,
            # Under their usual key, these would have a reader decode images, with TensorFlow.
            "pixel_digests": images.digests,
            **(images.catalog.regions.arrays() if images.catalog.regions else {}),
            **self.placement._asdict(),
            "places": self.places,
            "order": self.order,
            **{f"metadata_{at}": column.codes for at, column in enumerate(self.metadata)},
            "overview": json.dumps(described).encode(),
        }
        write_features(
            path, chunks(images.values), {k: v for k, v in arrays.items() if v is not None}
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays = read_arrays(path, without=["features", "ids", "file_states"])
        try:
            described = json.loads(arrays["overview"].item())
            check_version("overview", described["format_version"], path)
            images = dataclasses.replace(
                read_features(path, labelled=False),
                fingerprint=described["fingerprint"],
                digests=arrays.get("pixel_digests"),
            )
            columns = enumerate(described["metadata"])
            return cls(
                images,
                Placement(*(arrays[field] for field in Placement._fields)),
                arrays["places"],
                arrays["order"],
                tuple(described["names"]),
                described["about"],
                [Column._make([*column, arrays[f"metadata_{at}"]]) for at, column in columns],
                described["upright"],
            )
        except KeyError as error:
            raise UserError(f"{path} is damaged; delete it, and run `cluster` again") from error

    def metadata_for(self, ids: np.ndarray) -> list[Column]:
        """Returns its columns for another list of images. New images have no values."""
        rows = self._rows_of(ids) if self.metadata else np.zeros(0, int)
        return [x._replace(codes=np.where(rows < 0, -1, x.codes[rows])) for x in self.metadata]

    def shows_other_images(self, features: Features) -> bool:
        """Returns whether most of the ids that it shares with `features` stand for other images."""
        old, rows = self.images, self._rows_of(features.catalog.ids)
        shared, tests = rows >= 0, []
        same_model = old.fingerprint == features.fingerprint
        if same_model and old.digests is not None and features.digests is not None:
            tests.append(old.digests[rows[shared]] == features.digests[shared])
        if old.file_states is not None and features.file_states is not None:
            tests.append(old.file_states[rows[shared], -1] == features.file_states[shared, -1])
        return bool(tests and 2 * np.any(tests, 0).sum() < shared.sum())

    def moved_regions(self, catalog: Catalog) -> list[str]:
        """Returns its ids that are other regions in a catalog, or gone from a frame in it."""
        old = self.images.catalog
        if not (catalog.regions and old.regions):
            return []
        rows, shares = self._rows_of(catalog.ids), np.zeros(len(old))
        shared = rows >= 0
        shares[rows[shared]] = overlaps(
            old.regions.boxes[rows[shared]], catalog.regions.boxes[shared]
        )
        # A shard, or one split, lists frames that it did not read.
        read = {*frames_of(catalog.ids), *catalog.regions.empty}
        is_read = np.array([name in read for name in frames_of(old.ids)])
        return old.ids[is_read & (shares < SAME_OBJECT)].tolist()

    def _rows_of(self, ids: np.ndarray) -> np.ndarray:
        row_of = {name: row for row, name in enumerate(self.images.catalog.ids)}
        return np.array([row_of.get(name, -1) for name in ids])


def _typical_first(points: np.ndarray, placement: Placement) -> np.ndarray:
    clusters, confidence, novelty = placement
    distances, by_cluster = np.empty(len(points)), np.argsort(clusters, kind="stable")
    for rows in np.split(by_cluster, np.unique(clusters[by_cluster], return_index=True)[1][1:]):
        members = points[rows].astype(np.float32)
        members -= members.mean(0)
        distances[rows] = np.vecdot(members, members)
    return np.lexsort([distances, -confidence, novelty > 1]).astype(np.int32)
