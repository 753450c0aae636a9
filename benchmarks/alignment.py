"""Compares aligners with OpenCV's SIFT, ORB and ECC, on the usual synthetic homography pairs."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.tables import markdown
from tf_equivariant import UserError, load_image
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow

_SIZE = (320, 240)  # the width and height to which photographs are resized
_PATCH = 128  # the side of a patch, in pixels
_SHIFT = 32  # the furthest that a corner moves along each axis, in pixels
_GAIN = 0.2  # a noisy patch is multiplied by 1 ± this
_NOISE = 3.0  # the standard deviation of its noise, in intensities of 255
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32) * (_PATCH - 1)
# From two RGB images to the matrix between them, and whether it is confident, if it says.
Contender = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, bool | None]]


class Pair(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    origins: np.ndarray  # [4, 2]: where the target's corners are in the source


def pairs(photographs: Sequence[np.ndarray], count: int, noisy: bool) -> Iterator[Pair]:
    """Yields the same geometry with and without noise, from each photograph in turn."""
    small = [cv2.resize(each, _SIZE, interpolation=cv2.INTER_AREA) for each in photographs]
    geometry, light = np.random.default_rng(0), np.random.default_rng(1)
    for index in range(count):
        image = small[index % len(small)]
        left, top = geometry.integers(_SHIFT, np.subtract(_SIZE, _PATCH + _SHIFT) + 1)
        origins = _CORNERS + geometry.uniform(-_SHIFT, _SHIFT, (4, 2))
        cut = cv2.getPerspectiveTransform(np.float32(origins + np.array([left, top])), _CORNERS)
        patches = [
            image[top : top + _PATCH, left : left + _PATCH],
            cv2.warpPerspective(image, cut, (_PATCH, _PATCH)),
        ]
        if noisy:
            lit = [each * light.uniform(1 - _GAIN, 1 + _GAIN) for each in patches]
            # Each channel gets the same noise, or conversion to grey would average it away.
            patches = [each + light.normal(0, _NOISE, (_PATCH, _PATCH, 1)) for each in lit]
        source, target = (np.round(each).clip(0, 255).astype(np.uint8) for each in patches)
        yield Pair(source, target, origins)


def corner_error(matrix: np.ndarray, pair: Pair) -> float:
    placed = cv2.perspectiveTransform(pair.origins[None], np.float64(matrix))[0]
    return float(np.linalg.norm(placed - _CORNERS, axis=1).mean())


def ours(location: str) -> Contender:
    from tf_equivariant import align, load

    model = load(location)

    def run(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, bool]:
        found = align(model, source, target)
        return np.array(found["matrix"]), found["confident"]

    return run


def matched(detector: cv2.Feature2D, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns the matches [2, P, 2], as source and target points, that pass Lowe's ratio test."""
    (starts, first), (ends, second) = (
        detector.detectAndCompute(_grey(each), None) for each in (source, target)
    )
    if min(len(starts), len(ends)) < 4:
        return np.empty((2, 0, 2))
    nearest = cv2.BFMatcher(detector.defaultNorm()).knnMatch(first, second, 2)
    kept = [best for best, next_best in nearest if best.distance < 0.8 * next_best.distance]
    points = [starts[each.queryIdx].pt for each in kept], [ends[each.trainIdx].pt for each in kept]
    return np.reshape(points, (2, -1, 2))


def by_keypoints(detector: cv2.Feature2D, fit: int = cv2.RANSAC) -> Contender:
    """Returns a contender that fits a homography to keypoint matches, or gives the identity."""

    def run(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, None]:
        before, after = matched(detector, source, target)
        matrix = cv2.findHomography(before, after, fit)[0] if len(before) > 3 else None
        return np.eye(3) if matrix is None else matrix, None

    return run


def by_ecc(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, None]:
    """Maximises the enhanced correlation coefficient from the identity, on three pyramid levels."""
    matrix = np.eye(3, dtype=np.float32)
    halving = np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]], np.float32)
    levels = [[_grey(source), _grey(target)]]
    levels += [[cv2.pyrDown(each) for each in levels[-1]]]
    levels += [[cv2.pyrDown(each) for each in levels[-1]]]
    until = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-5)
    for old, new in levels[::-1]:
        matrix = matrix / halving
        with contextlib.suppress(cv2.error):  # It raises when it does not converge.
            matrix = cv2.findTransformECC(old, new, matrix.copy(), cv2.MOTION_HOMOGRAPHY, until)[1]
    return matrix, None


def peers() -> dict[str, Contender]:
    # ORB's default border of 31 px would leave only a quarter of a patch.
    orb = cv2.ORB.create(1_000, edgeThreshold=15, patchSize=15, fastThreshold=10)
    sift = cv2.SIFT.create(enable_precise_upscale=True)
    return {"SIFT": by_keypoints(sift), "ORB": by_keypoints(orb), "ECC": by_ecc}


def _grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def row(contender: Contender, given: Sequence[Pair]) -> list[str]:
    contender(*given[0][:2])
    began = time.perf_counter()
    matrices, confident = zip(*(contender(*pair[:2]) for pair in given), strict=True)
    seconds = (time.perf_counter() - began) / len(given)
    errors = np.array(list(map(corner_error, matrices, given)))
    shares = [(errors <= 1).mean(), (errors <= 3).mean()]
    if any(confident):
        shares += [np.mean(confident), (errors[np.array(confident)] <= 3).mean()]
    cells = [f"{np.median(errors):.2f}", f"{errors.mean():.2f}", f"{1_000 * seconds:.0f}"]
    return [*cells, *(f"{share:.1%}" for share in shares), "", ""][:7]


def main() -> None:
    parser = Parser("python -m benchmarks.alignment", description=__doc__)
    parser.add_argument("models", nargs="+", help="exports of trainers.aligner")
    parser.add_argument("--data", type=Path, required=True, help="photographs of different scenes")
    parser.add_argument("--pairs", type=int, default=500)
    parser.add_argument("--unrelated", type=int, default=200, help="pairs, for the first model")
    arguments = parser.parse_args()
    photographs = [load_image(path) for path in sorted(arguments.data.iterdir())]
    if len(photographs) < 2 or not 0 < arguments.unrelated < arguments.pairs:
        raise UserError("give at least two photographs, and more --pairs than --unrelated")
    prepare_tensorflow(batches=False)
    contenders = {location: ours(location) for location in arguments.models} | peers()

    headings = ["Median, px", "Mean, px", "ms", "≤ 1 px", "≤ 3 px", "Confident", "Of those, ≤ 3 px"]
    for title, noisy in ("Clean", False), ("With gain and noise", True):
        given = list(pairs(photographs, arguments.pairs, noisy))
        rows = [[name, *row(contender, given)] for name, contender in contenders.items()]
        print(markdown([title, *headings], rows), end="\n\n", flush=True)

    random, began = np.random.default_rng(0), time.perf_counter()
    confident = []
    for index in range(arguments.unrelated):
        other = given[(index + random.integers(1, len(photographs))) % len(given)]
        confident.append(
            bool(contenders[arguments.models[0]](given[index].source, other.target)[1])
        )
    each = 1_000 * (time.perf_counter() - began) / len(confident)
    count = f"{sum(confident)} of {len(confident)}"
    print(f"Unrelated pairs called confident: {count}, at {each:.0f} ms each")


if __name__ == "__main__":
    with console():
        main()
