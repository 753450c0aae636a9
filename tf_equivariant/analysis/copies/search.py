"""Finds the confirmed pairs in a set of images, or between two."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from tf_equivariant import progress
from tf_equivariant.analysis.copies.candidates import CHUNK, SIDE, Guesses, guesses
from tf_equivariant.analysis.copies.confirmation import FINEST, confirm, screen
from tf_equivariant.analysis.copies.squares import blur, square
from tf_equivariant.analysis.pixels import THREADS, Pixels, as_picture

_BLANK_RANGE = 8  # levels
_SCREENED_AT_ONCE = 64  # so that they stay in the processor's cache


class Survey(NamedTuple):
    """The images of one set or more, one set after another. Each field has a row for each."""

    squares: np.ndarray  # uint8 [N, SIDE, SIDE]
    sizes: np.ndarray  # [N, 2]: width and height, or zeros if it was not found
    blank: np.ndarray  # bool
    twin: np.ndarray  # the first row of its own set that has the very same pixels
    sets: np.ndarray  # which set it is of
    rows: np.ndarray  # and its row there

    def distinct(self, number: int) -> np.ndarray:
        """Returns the rows of one set that are worth comparing."""
        own = self.twin == np.arange(len(self.twin))
        return np.flatnonzero(own & ~self.blank & self.sizes.any(1) & (self.sets == number))


def survey(sets: Sequence[Pixels]) -> Survey:
    counts = [len(each.ids) for each in sets]
    total = sum(counts)
    found = Survey(
        np.zeros((total, SIDE, SIDE), np.uint8),
        np.zeros((total, 2), np.float32),
        np.zeros(total, bool),
        np.arange(total),
        np.repeat(np.arange(len(sets)), counts),
        np.concatenate([np.arange(count) for count in counts]),
    )
    for number, pixels in enumerate(sets):
        seen: dict[bytes, int] = {}
        summaries = pixels.each(_summary, range(counts[number]))
        for row, summary in enumerate(summaries, sum(counts[:number])):
            if summary:
                found.squares[row], found.sizes[row], found.blank[row], digest = summary
                found.twin[row] = row if found.blank[row] else seen.setdefault(digest, row)
    return found


def _summary(levels: np.ndarray) -> tuple[np.ndarray, tuple[int, int], bool, bytes]:
    picture = as_picture(levels)
    small = square(grey := picture.convert("L"), SIDE)
    blank = bool(np.ptp(blur(small.astype(np.float32), 1)) < _BLANK_RANGE) and not _has_speck(grey)
    digest = hashlib.blake2b(repr(levels.shape).encode() + levels.tobytes(), digest_size=16)
    return small, picture.size, blank, digest.digest()


def _has_speck(grey: Image.Image) -> bool:
    """Whether something that is too small or thin to show on a square stands out of the noise."""
    smooth = ndimage.gaussian_filter(np.asarray(grey, np.float32), 1)
    away = np.abs(smooth - np.median(smooth))
    return bool(away.max() > max(_BLANK_RANGE / 2, 15 * np.median(away)))


def confirmed_pairs(sets: Sequence[Pixels], found: Survey) -> Iterator[tuple[int, int]]:
    """Yields rows of the survey: pairs within one set, or if there are two sets, between them."""

    @functools.lru_cache(maxsize=2_000)
    def picture(row: int) -> Image.Image | None:
        whole = sets[found.sets[row]].picture(found.rows[row])
        # Well above what is compared, so that its shape stays nearly exact.
        if whole and max(whole.size) > 4 * FINEST:
            whole.thumbnail((4 * FINEST, 4 * FINEST))
        return whole

    first, second, matrices = _likeliest(found, len(sets))
    pairs = []
    for at in progress.bar("confirming", range(len(first))):
        a, b = picture(first[at]), picture(second[at])
        if a and b and (score := confirm((a, b), matrices[at])):
            pairs.append((score, first[at], second[at]))

    # A coarse image may fit two that differ in what it has lost. It must not join them.
    attached = set()
    for _, *pair in sorted(pairs, reverse=True):
        coarse, fine = sorted(pair, key=lambda row: found.sizes[row].max())
        if found.sizes[coarse].max() < 0.8 * found.sizes[fine].max():
            if coarse in attached:
                continue
            attached.add(coarse)
        yield pair[0], pair[1]


def _likeliest(found: Survey, sets: int) -> Guesses:
    """Returns the guesses that pass the screen, each pair once, but for any far below the best."""
    parts: list[tuple[np.ndarray, ...]] = []
    rows = [found.distinct(number) for number in range(sets)]
    for asking, among in zip(rows, rows[::-1], strict=True):
        chunks = guesses(found.squares, asking, among) if len(among) else ()
        for guessed in progress.bar("searching", chunks, -(-len(asking) // CHUNK)):
            parts += _screened(found, guessed)
    if not parts:
        return Guesses(*np.zeros((3, 0), int))
    first, second, matrices, scores = map(np.concatenate, zip(*parts, strict=True))
    best = np.zeros(len(found.rows), np.float32)
    for each in first, second:
        np.maximum.at(best, each, scores)
    # The constant lets all of several good copies through.
    kept = np.flatnonzero(1 - scores <= 1.5 * (1 - np.minimum(best[first], best[second])) + 0.002)
    kept = kept[np.argsort(-scores[kept], kind="stable")]
    pairs = np.sort(np.column_stack([first, second])[kept], 1)
    kept = kept[np.unique(pairs, axis=0, return_index=True)[1]]
    return Guesses(first[kept], second[kept], matrices[kept])


def _screened(found: Survey, guessed: Guesses) -> list[tuple[np.ndarray, ...]]:
    def part(start: int) -> tuple[np.ndarray, ...]:
        first, second, matrices = (each[start : start + _SCREENED_AT_ONCE] for each in guessed)
        sizes = found.sizes[np.column_stack([first, second])]
        scores, matrices = screen(found.squares[first], found.squares[second], sizes, matrices)
        return tuple(each[scores > 0] for each in (first, second, matrices, scores))

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(part, range(0, len(guessed.first), _SCREENED_AT_ONCE)))
