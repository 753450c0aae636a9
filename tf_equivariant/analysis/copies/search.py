"""Summarises every image, and finds the pairs that may be copies, in one set or between two."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from tf_equivariant import progress
from tf_equivariant.analysis.copies.candidates import CHUNK, SIDE, Guesses, guesses
from tf_equivariant.analysis.copies.originals import Original, intensities, preview
from tf_equivariant.analysis.copies.screening import screen
from tf_equivariant.analysis.copies.squares import blur, square
from tf_equivariant.analysis.pixels import THREADS
from tf_equivariant.errors import UserError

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
