"""Image retrieval: exact search by cosine similarity on standardised features."""

from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike
from tf_equivariant.core.standardisation import with_floor
from tf_equivariant.data.in_memory import Images
from tf_equivariant.exports.model import Model, loaded
from tf_equivariant.features.files import FeatureSource, read_features
from tf_equivariant.features.rows import chunks

# The most images that `duplicates` takes, since its time is quadratic.
DUPLICATES_LIMIT = 200_000
# Rows at a time, which bounds the memory of a block of similarities.
_CHUNK = 2_048
# The floor of the deviations, as a fraction of their mean. It is below the usual one, so a rarely
# used unit counts for more here; changing it would change what a `threshold` means.
_FLOOR = 0.01


class SearchIndex:
    """Finds the images of a feature file that are most similar to a query.

    The search is exact, and makes no copy of the features.

    Args:
        features: A feature file, what `embed` returned, or an array [N, D].

    Example:
        >>> import numpy as np
        >>> index = SearchIndex(np.eye(3))
        >>> index.nearest(np.array([0.1, 0.9, 0.0]), count=1)[0]["row"]
        1
    """

    def __init__(self, features: FeatureSource) -> None:
        self.features = read_features(features, labelled=False)
        values = self.features.values
        # The statistics include an extra row of zeros, so that equal images do not all become 0.
        count = len(values) + 1
        total = sum(chunk.sum(0, np.float64) for chunk in chunks(values))
        self._mean = np.asarray(total / count, np.float32)
        squares = sum(np.square(chunk - self._mean).sum(0, np.float64) for chunk in chunks(values))
        deviation = np.sqrt((squares + np.square(self._mean)) / count).astype(np.float32)
        self._scale = with_floor(deviation, _FLOOR)
        self._norms = np.concatenate([self._standardise(chunk)[1] for chunk in chunks(values)])

    def search(
        self, model: Model | PathLike, images: Images, count: int = 10
    ) -> list[list[dict[str, Any]]]:
        """Encodes each image or file with `model`, and returns what `nearest` does for each.

        Among regions, a query is a crop, or the id of one of them.
        """
        model = loaded(model)
        self.features.require_fingerprint(model.manifest.fingerprint, "the model")
        if not (known := self.features.region_rows(images)):
            return [self.nearest(query, count) for query in model.encode(images)]
        queries = [
            self.features.values[np.array([known[at]])] if at in known else model.encode([image])
            for at, image in enumerate([images] if isinstance(images, str) else images)
        ]
        return [self.nearest(query[0], count) for query in queries]

    def nearest(self, query: np.ndarray, count: int = 10) -> list[dict[str, Any]]:
        """Returns the best matches of a vector [D], as "id", "row" and "similarity" in [-1, 1].

        A region also has its "file" and its box.
        """
        if count < 1:
            raise UserError(f"--count must be at least 1, not {count}")
        self.features.require_width(np.size(query), "the query")
        # The standardisation is folded into the query, which leaves one pass over the rows.
        weights = self._standardise(np.asarray(query, np.float32)[None])[0][0] / self._scale
        products = np.concatenate([chunk @ weights for chunk in chunks(self.features.values)])
        similarity = (products - self._mean @ weights) / self._norms
        count = min(count, len(similarity))
        rows = np.argpartition(-similarity, count - 1)[:count]
        rows = rows[np.lexsort([rows, -similarity[rows]])]
        found = self.features.catalog.take(rows)
        columns = {"id": found.ids, "row": rows, "similarity": similarity[rows].clip(-1, 1)}
        columns |= found.region_columns()
        lines = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, line, strict=True)) for line in lines]

    def duplicates(self, threshold: float = 0.8) -> list[list[str]]:
        """Returns groups of ids, largest first, that are linked by at least this similarity."""
        # Imported here, since it takes longer than a search does.
        from scipy import sparse

        values = self.features.values
        if not 0 < threshold <= 1:
            raise UserError(f"threshold must be above 0 and at most 1, not {threshold}")
        if (count := len(values)) > DUPLICATES_LIMIT:
            raise UserError(
                f"every pair is compared, so the limit is {DUPLICATES_LIMIT:,} images, and there "
                f"are {count:,}; embed a part at a time"
            )
        group = np.arange(count)
        for start in range(0, count, _CHUNK):
            units = self._standardise(values[start : start + _CHUNK])[0]
            for other in range(start, count, _CHUNK):
                similarity = units @ self._standardise(values[other : other + _CHUNK])[0].T
                rows, columns = np.nonzero(similarity >= threshold - 1e-5)
                links = group[start + rows], group[other + columns]
                if (links[0] != links[1]).any():
                    graph = sparse.coo_array((np.ones(len(rows)), links), (count, count))
                    group = sparse.csgraph.connected_components(graph, directed=False)[1][group]
        groups: dict[int, list[str]] = {}
        for row in np.flatnonzero(np.bincount(group)[group] > 1):
            groups.setdefault(group[row], []).append(self.features.catalog.ids[row])
        return sorted(groups.values(), key=len, reverse=True)

    def _standardise(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the standardised rows, L2-normalised, and the norms that they had."""
        standard = (rows - self._mean) / self._scale
        norms = np.maximum(np.linalg.norm(standard, axis=1), np.float32(1e-12))
        return standard / norms[:, None], norms
