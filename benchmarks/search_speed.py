"""Times queries on a large index of random features."""

import time

import numpy as np

from tf_equivariant import SearchIndex
from tf_equivariant.commands.console import Parser
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.features.files import Features


def main() -> None:
    parser = Parser("python -m benchmarks.search_speed", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--dimensions", type=int, default=1_536)
    arguments = parser.parse_args()
    values = np.random.default_rng(0).random((arguments.rows, arguments.dimensions), np.float32)
    began = time.perf_counter()
    index = SearchIndex(Features(values, Catalog(np.arange(arguments.rows).astype(str))))
    print(f"Index of {values.nbytes / 1e9:.1f} GB made in {time.perf_counter() - began:.1f} s")
    seconds = []
    for query in values[:20]:
        began = time.perf_counter()
        index.nearest(query)
        seconds.append(time.perf_counter() - began)
    print(f"A query: median {np.median(seconds):.3f} s, slowest {max(seconds):.3f} s")


if __name__ == "__main__":
    main()
