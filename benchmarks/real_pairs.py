"""Compares aligners with SIFT and MAGSAC, on scenes in the layout of the Oxford set.

A scene is a folder of `img1`, `img2`, … and the matrices `H1to2p`, … from the first to the others.
Scenes whose names are alike up to a hyphen share a column.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.alignment import by_keypoints, ours
from benchmarks.tables import markdown
from tf_equivariant import UserError, load_image
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.registration.motions import centre, moved

_RIGHT = 5  # the largest corner error of a success, in pixels
_WRONG = 20  # the error, in pixels, above which a confident answer is a false positive
SIFT = cv2.SIFT.create(4_000)
BY_SIFT = by_keypoints(SIFT, cv2.USAC_MAGSAC)


class Pair(NamedTuple):
    scene: str
    source: np.ndarray
    target: np.ndarray
    matrix: np.ndarray

    def error(self, matrix: np.ndarray) -> float:
        """Returns the mean distance of the source's corners from their places, in pixels."""
        corners = centre(self.source.shape) * np.array([[0, 0], [2, 0], [2, 2], [0, 2]])
        misses = moved(matrix, corners) - moved(self.matrix, corners)
        return float(np.linalg.norm(misses, axis=1).mean())


def pairs(folder: Path) -> Iterator[Pair]:
    for path in sorted(folder.glob("*/H1to*p")):
        images = (next(path.parent.glob(f"img{number}.*")) for number in (1, path.name[4:-1]))
        source, target = map(load_image, images)
        yield Pair(path.parent.name, source, target, np.loadtxt(path))


def main() -> None:
    parser = Parser("python -m benchmarks.real_pairs", description=__doc__)
    parser.add_argument("models", nargs="+", help="exports of trainers.aligner")
    parser.add_argument("--data", type=Path, required=True, help="a folder of scenes")
    arguments = parser.parse_args()
    if not (given := list(pairs(arguments.data))):
        raise UserError(f"there is no SCENE/H1to2p in {arguments.data}")
    prepare_tensorflow(batches=False)
    contenders = {location: ours(location) for location in arguments.models} | {"SIFT": BY_SIFT}
    for contender in contenders.values():
        contender(given[0].source, given[0].target)
    results: dict[str, list[tuple[float, bool, float]]] = {name: [] for name in contenders}
    # The contenders alternate, so that a drift in the machine's speed reaches all alike.
    for pair in given:
        for name, contender in contenders.items():
            began = time.perf_counter()
            matrix, confident = contender(pair.source, pair.target)
            results[name].append((pair.error(matrix), bool(confident), time.perf_counter() - began))

    kinds, rows = np.array([pair.scene.split("-")[0] for pair in given]), []
    for name, found in results.items():
        errors, claims, seconds = map(np.array, zip(*found, strict=True))
        right = errors <= _RIGHT
        counts = [right[kinds == kind].sum() for kind in np.unique(kinds)]
        counts += [f"{right.sum()} of {len(right)}", claims.sum(), (errors[claims] > _WRONG).sum()]
        figures = f"{np.median(errors):.2f}", f"{1_000 * seconds.mean():.0f}"
        rows.append([name, *map(str, counts), *figures])
    headings = [f"≤ {_RIGHT} px", "Confident", f"Of those, > {_WRONG} px", "Median, px", "Mean ms"]
    print(markdown(["", *np.unique(kinds), *headings], rows))


if __name__ == "__main__":
    with console():
        main()
