"""k-nearest-neighbour (kNN) search and graphs, by Faiss (Johnson, Douze and Jégou, 2019).

The search is exact among few points. Among many it uses an inverted-file (IVF) index, which
divides the points into k-means cells and searches only the cells nearest to each query.
"""

import sys

import faiss
import numpy as np
from scipy import sparse

# Up to this many points are searched exactly, which takes quadratic time for a whole graph.
_MAX_EXACT = 10_000
# The cells that a query searches. More miss fewer neighbours, and take longer.
_PROBED_CELLS = 12

# The macOS wheels of Faiss and scikit-learn each bundle an OpenMP runtime, and Faiss crashes when
# it starts threads beside the other. On one thread, its matrix products still use Accelerate.
if sys.platform == "darwin":
    faiss.omp_set_num_threads(1)


class Index:
    """A search index over points [N, d], by Euclidean distance."""

    def __init__(self, points: np.ndarray) -> None:
        points = np.ascontiguousarray(points, np.float32)
        count, width = points.shape
        self._index: faiss.Index = faiss.IndexFlatL2(width)
        if count > _MAX_EXACT:
            cells = faiss.IndexIVFFlat(self._index, width, int(3 * count**0.5))
            cells.cp.min_points_per_centroid, cells.cp.max_points_per_centroid = 1, 40
            cells.train(points)
            cells.nprobe, self._index = _PROBED_CELLS, cells
        self._index.add(points)

    def nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the distances and rows [n, min(count, N)] of the points, nearest first."""
        queries = np.ascontiguousarray(queries, np.float32)
        squares, rows = self._index.search(queries, min(count, self._index.ntotal))
        # The cells that were probed may hold too few points, and the nearest then fills the gaps.
        squares, rows = (np.where(rows < 0, each[:, :1], each) for each in (squares, rows))
        return np.sqrt(squares.clip(0)), rows


def neighbours_of(points: np.ndarray, count: int) -> np.ndarray:
    """Returns the rows [N, min(count, N − 1)] of each point's neighbours, excluding itself."""
    rows = Index(points).nearest(points, count + 1)[1]
    # Among equal points, a point need not come first in its own list.
    itself = rows == np.arange(len(rows))[:, None]
    return np.take_along_axis(rows, np.argsort(itself, kind="stable")[:, :-1], 1)


def neighbour_graph(points: np.ndarray, count: int) -> sparse.csr_array:
    """Returns the symmetric kNN graph [N, N], in which mutual edges weigh 1 and others ½."""
    rows = neighbours_of(points, count)
    starts = np.arange(len(rows) + 1) * rows.shape[1]
    edges = np.full(rows.size, 0.5, np.float32), rows.ravel(), starts
    graph = sparse.csr_array(edges, (len(rows), len(rows)))
    return graph + graph.T
