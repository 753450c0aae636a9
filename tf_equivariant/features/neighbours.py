"""Nearest neighbours, by Faiss: exact among few points, and approximate among many."""

import sys

import faiss
import numpy as np
from scipy import sparse

_MOST_EXACT = 10_000
_PROBED = 12

# The macOS wheels of Faiss and scikit-learn each bundle an OpenMP runtime, and Faiss crashes when
# it starts threads beside the other. On one thread, its matrix products still use Accelerate.
if sys.platform == "darwin":
    faiss.omp_set_num_threads(1)


class Index:
    """Finds the nearest of some points [N, d], by Euclidean distance."""

    def __init__(self, points: np.ndarray) -> None:
        points = np.ascontiguousarray(points, np.float32)
        count, width = points.shape
        self._index: faiss.Index = faiss.IndexFlatL2(width)
        if count > _MOST_EXACT:
            cells = faiss.IndexIVFFlat(self._index, width, int(3 * count**0.5))
            cells.cp.min_points_per_centroid, cells.cp.max_points_per_centroid = 1, 40
            cells.train(points)
            cells.nprobe, self._index = _PROBED, cells
        self._index.add(points)

    def nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns distances and rows [n, count], nearest first; fewer if there are fewer points."""
        queries = np.ascontiguousarray(queries, np.float32)
        squares, rows = self._index.search(queries, min(count, self._index.ntotal))
        # The cells that were probed may hold too few.
        squares, rows = (np.where(rows < 0, each[:, :1], each) for each in (squares, rows))
        return np.sqrt(squares.clip(0)), rows


def neighbours_of(points: np.ndarray, count: int) -> np.ndarray:
    """Returns the rows [N, count] of each point's nearest others, or of all the others."""
    rows = Index(points).nearest(points, count + 1)[1]
    # Among equal points, a point need not come first in its own list.
    itself = rows == np.arange(len(rows))[:, None]
    return np.take_along_axis(rows, np.argsort(itself, kind="stable")[:, :-1], 1)


def neighbour_graph(points: np.ndarray, count: int) -> sparse.csr_array:
    """Returns links [N, N] to each point's nearest: 1 if they choose each other, and else ½."""
    rows = neighbours_of(points, count)
    starts = np.arange(len(rows) + 1) * rows.shape[1]
    links = np.full(rows.size, 0.5, np.float32), rows.ravel(), starts
    graph = sparse.csr_array(links, (len(rows), len(rows)))
    return graph + graph.T
