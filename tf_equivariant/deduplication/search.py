"""Summarises every image, and finds the pairs that may be copies, in one set or between two.

Aligns the previews of candidate pairs in batches, and drops the pairs that do not correlate.
"""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError
from tf_equivariant.deduplication.candidates import (
    CHUNK,
    SIDE,
    Guesses,
    blur,
    guesses,
    sample,
    square,
    unit_grid,
)
from tf_equivariant.deduplication.originals import Original, intensities, preview
from tf_equivariant.features.source_images import THREADS

# The ways in which a matrix's top rows may change: two shifts, a zoom and a turn. A stretch would
# let one organism pass for another.
_CHANGES = np.array(
    [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 1, 0], [0, -1, 0, 1, 0, 0]], np.float32
).reshape(4, 2, 3)
_LEAST_AREA = 0.4  # of one image, as a share of the other


def screen(
    first: np.ndarray, second: np.ndarray, sizes: np.ndarray, matrices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Aligns coarse squares. Returns their correlations [n], 0 if too low, and better matrices.

    Args:
        first: Uint8 [n, side, side].
        second: Likewise.
        sizes: [n, 2, 2]: each image's own width and height.
        matrices: The guesses.
    """
    first, second = (blur(each.astype(np.float32), 0.9) for each in (first, second))
    extents, matrices = sizes / sizes.max(2, keepdims=True), matrices.copy()
    # An image that is coarser than the square cannot agree as well.
    floors = np.interp(sizes.max(2).min(1), [16, 40], [0.85, 0.95])
    scores = np.ones(len(first), np.float32)
    for slack in 0.15, 0:
        at = np.flatnonzero(scores)
        matrices[at] = _align(first[at], second[at], extents[at], matrices[at], 2)
        points, inside = _overlap(matrices[at], extents[at], first.shape[1])
        found = _correlation(sample(first[at], points), second[at], inside, 3)
        scores[at] = found * (found >= floors[at] - slack) * _plausible(matrices[at], extents[at])
    return scores, matrices


def _overlap(matrices: np.ndarray, extents: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the second's pixels in the first's frame, and 1 [n, side, side] where both show."""
    grid = unit_grid(side)
    points = matrices[:, :2] @ grid
    # The outermost pixels are mixed with what lies beyond.
    reach = extents[..., None] - 2 / side
    inside = (np.abs(points) < reach[:, 0]) & (np.abs(grid[:2]) < reach[:, 1])
    return points, (inside[:, 0] & inside[:, 1]).astype(np.float32).reshape(-1, side, side)


def _align(
    first: np.ndarray,
    second: np.ndarray,
    extents: np.ndarray,
    matrices: np.ndarray,
    steps: int,
) -> np.ndarray:
    """Returns better matrices, by inverse compositional steps with a gain and an offset."""
    side = first.shape[1]
    inside = _flat(_overlap(matrices, extents, side)[1])[:, None]
    right, down = (_flat(each)[:, None] for each in np.gradient(second, 2 / side, axis=(2, 1)))
    moves = _CHANGES @ (grid := unit_grid(side))
    levels = _flat(second - second.mean((1, 2), keepdims=True))[:, None]
    columns = np.hstack([right * moves[:, 0] + down * moves[:, 1], levels, inside]) * inside
    solver = _solver(columns)
    for _ in range(steps):
        moved = _flat(sample(first, matrices[:, :2] @ grid))
        entries = (solver @ (columns @ (moved - moved.mean(1, keepdims=True))[..., None]))[..., 0]
        sizes = (entries[:, :-2] / entries[:, -2:-1].clip(0.3)).clip(-0.15, 0.15)
        change = np.pad(np.tensordot(sizes, _CHANGES, 1), [(0, 0), (0, 1), (0, 0)])
        matrices = matrices @ np.linalg.inv(np.eye(3, dtype=np.float32) + change)
    return matrices


def _solver(columns: np.ndarray) -> np.ndarray:
    """Inverts the normal equations of columns [n, k, P], a little damped; returns [n, k, k]."""
    normal, ridge = (columns @ columns.mT).astype(float), 1e-6 * np.eye(columns.shape[1])
    return np.linalg.inv(normal * (1 + ridge) + ridge).astype(np.float32)


def _correlation(
    first: np.ndarray, second: np.ndarray, inside: np.ndarray, sigma: float
) -> np.ndarray:
    """Returns that [n] of what a blur of `sigma` pixels would remove, within the overlap."""
    cover = blur(inside, sigma) + 1e-6
    a, b = (_flat((x - blur(x * inside, sigma) / cover) * inside) for x in (first, second))
    return np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b) + 1e-9)


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(*images.shape[:-2], images.shape[-1] ** 2)


def _plausible(matrices: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """Whether both images of each pair cover much the same area."""
    first, second = extents.prod(2).T
    ratio = second * np.abs(np.linalg.det(matrices)) / first
    return (ratio > _LEAST_AREA) & (ratio < 1 / _LEAST_AREA)


_BLANK_RANGE = 8  # 8-bit steps; a frame with less contrast, and no speck, is blank
_READ_AT_ONCE = 256  # images; it bounds the queue of the reading threads
_SCREENED_AT_ONCE = 64  # pairs, so that they stay in the processor's cache


class Contents(NamedTuple):
    """The kinds of information that an image has. A file that is kept lacks none of its copy's."""

    high_bit_depth: bool
    colour: bool
    transparency: bool


class Summary(NamedTuple):
    """What the search needs of one image."""

    square: np.ndarray  # its preview, uint8 [SIDE, SIDE]
    size: tuple[int, int]  # width and height
    frames: int
    contents: Contents
    blank: bool
    digest: bytes  # equal for images that hold the very same values
    partly_read: bool  # whether its file holds more than the readers give, so only bytes can tell


def summarise(images: Sequence[Original]) -> Iterator[Summary | None]:
    """Yields each image's summary, or None if it is missing or unreadable."""
    with ThreadPoolExecutor(THREADS) as pool, progress.bar("reading", total=len(images)) as bar:
        for start in range(0, len(images), _READ_AT_ONCE):
            some = images[start : start + _READ_AT_ONCE]
            in_files = all(image.pixels.folder for image in some)
            yield from (pool.map if in_files else map)(_summary, some)
            bar.update(len(some))


def _summary(image: Original) -> Summary | None:
    digest, total = hashlib.blake2b(digest_size=16), np.zeros((), np.float32)
    count, blank, colour, transparency = 0, True, False, False
    try:
        for frame in image.frames():
            digest.update(f"{frame.values.shape} {frame.values.dtype}".encode())
            digest.update(frame.values.tobytes())
            values, grey = intensities(frame), preview(frame)
            total, count = total + grey, count + 1
            blank = blank and _is_blank(grey)
            colour |= frame.has_colour
            transparency |= frame.stack.alpha and values.shape == frame.values.shape
    except UserError:
        return None
    path, number = image.location()
    partly_read = bool(frame.stack.notes) and number is None
    if path and partly_read:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: digest)
    mean, contents = _as_picture(total / count), Contents(frame.is_deep, colour, transparency)
    small = square(mean, SIDE)
    return Summary(small, mean.size, count, contents, blank, digest.digest(), partly_read)


def _as_picture(grey: np.ndarray) -> Image.Image:
    return Image.fromarray(grey.round().astype(np.uint8))


def _is_blank(grey: np.ndarray) -> bool:
    """Whether a preview [H, W] is flat, with not even a speck that stands out of its noise."""
    if np.ptp(blur(square(_as_picture(grey), SIDE).astype(np.float32), 1)) >= _BLANK_RANGE:
        return False
    smooth = ndimage.gaussian_filter(grey, 1)
    away = np.abs(smooth - np.median(smooth))
    return bool(away.max() <= max(_BLANK_RANGE / 2, 15 * np.median(away)))


def likely_pairs(summaries: Sequence[Summary], sets: Sequence[np.ndarray]) -> Guesses:
    """Returns the pairs whose previews match, each once, but for any far below an image's best.

    Args:
        summaries: Of the images of every set.
        sets: One array of indices into them, to search within; or two, to search between.
    """
    squares = np.array([each.square for each in summaries])
    sizes = np.array([each.size for each in summaries], np.float32)
    frames = np.array([each.frames for each in summaries])
    parts: list[tuple[np.ndarray, ...]] = []
    for asking, among in zip(sets, sets[::-1], strict=True):
        chunks = guesses(squares, asking, among) if len(among) else ()
        for guessed in progress.bar("searching", chunks, -(-len(asking) // CHUNK)):
            alike = frames[guessed.first] == frames[guessed.second]
            parts += _screened(squares, sizes, Guesses(*(each[alike] for each in guessed)))
    if not parts:
        return Guesses(*np.zeros((3, 0), int))
    first, second, matrices, scores = map(np.concatenate, zip(*parts, strict=True))
    best = np.zeros(len(summaries), np.float32)
    for each in first, second:
        np.maximum.at(best, each, scores)
    # The constant lets all of several good copies through.
    kept = np.flatnonzero(1 - scores <= 1.5 * (1 - np.minimum(best[first], best[second])) + 0.002)
    kept = kept[np.argsort(-scores[kept], kind="stable")]
    pairs = np.sort(np.column_stack([first, second])[kept], 1)
    kept = kept[np.unique(pairs, axis=0, return_index=True)[1]]
    return Guesses(first[kept], second[kept], matrices[kept])


def _screened(
    squares: np.ndarray, sizes: np.ndarray, guessed: Guesses
) -> list[tuple[np.ndarray, ...]]:
    def part(start: int) -> tuple[np.ndarray, ...]:
        first, second, matrices = (each[start : start + _SCREENED_AT_ONCE] for each in guessed)
        pair_sizes = sizes[np.column_stack([first, second])]
        scores, matrices = screen(squares[first], squares[second], pair_sizes, matrices)
        return tuple(each[scores > 0] for each in (first, second, matrices, scores))

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(part, range(0, len(guessed.first), _SCREENED_AT_ONCE)))
