"""Finding a frame's place in a reference from the pixels alone.

Following a series of frames, one at a time.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import expit

from tf_equivariant.core.errors import choose
from tf_equivariant.registration.motions import (
    MOTIONS,
    centre,
    constrained,
    largest_gap,
    moved,
    similarity,
    turn_and_zoom,
)
from tf_equivariant.registration.peaks import Peaks, compare_peaks
from tf_equivariant.registration.refinement import Fit, Tiles
from tf_equivariant.registration.resampling import (
    LEAST_SIDE,
    Pyramid,
    covered,
    sample,
    to_level,
    warp_image,
)

CONFIDENT = 0.5
SURE = 0.9
# Mean sides of levels: the finest, which bounds the time; those on which a shift is sought, first
# and failing that; and the coarsest whose agreement counts, since blurs are much alike.
_FINEST, _SEARCH, _FINE_SEARCH, _JUDGED = 1_100, 64, 600, 48
# Refinement reaches across half of each step.
_TURNS, _ZOOMS = np.arange(-30, 31, 7.5), 2 ** (np.arange(-3, 4) / 6)
# In a level's pixels: the step that ends the work on the finest level, and on the others.
_SETTLED, _NEAR = 0.02, 0.2
# A match is where it was expected if it is within this share of the reference's side.
_NEARBY = 0.05


class Match(NamedTuple):
    matrix: np.ndarray  # [3, 3], from the frame's pixels to the reference's
    confidence: float = 0.0  # in 0–1
    correlation: float = 0.0  # of the aligned images' finest slopes; near 1 for one picture
    deviation: float = np.inf  # the matrix's standard error, in the reference's pixels
    peaks: Peaks = Peaks()  # once it is verified

    @property
    def confident(self) -> bool:
        return self.confidence >= CONFIDENT


class Reference:
    """An image to which others are registered. It is not safe to share between threads.

    With no guess, it finds shifts of up to about half a side, turns of 30° and zooms of 1.4.

    Args:
        image: [H, W] or [H, W, C], of any type and in any units.
        motion: One of `MOTIONS`.
    """

    def __init__(self, image: np.ndarray, motion: str) -> None:
        generators = choose(MOTIONS, motion, "motion")
        self._motion, self._pyramid = motion, (pyramid := Pyramid(image))
        self._tiles = functools.cache(lambda level: Tiles(pyramid, level, generators))
        self._spectra = functools.cache(lambda level: _template(pyramid.levels[level]))
        # Whether a match has shown that the reference's fine detail does not repeat.
        self._aperiodic = False

    def locate(self, image: np.ndarray, guesses: Sequence[np.ndarray] = ()) -> Match:
        """Returns the best match of an image of any size, with the reference's channels.

        Args:
            image: The frame.
            guesses: Matrices to try first. Each may be off by a shift.
        """
        centred = similarity(centre(self._pyramid.size) - centre(image.shape))
        best = Match(guesses[0] if guesses else centred)
        if min(*image.shape[:2], *self._pyramid.size) < LEAST_SIDE:
            return best
        frame = Pyramid(image)
        for start, level in self._starts(frame, guesses, centred):
            match = self._descend(frame, start, level)
            best = match if match.confidence > best.confidence + 0.01 else best
            if best.confidence >= SURE:
                break
        return best

    def refine(self, image: np.ndarray, matrix: np.ndarray) -> Match:
        """Returns the match near to `matrix`, which may be of any motion."""
        matrix = constrained(matrix, self._motion, image.shape, self._pyramid.size)
        if min(*image.shape[:2], *self._pyramid.size) < LEAST_SIDE:
            return Match(matrix)
        return self._descend(Pyramid(image), matrix, self._pyramid.level_within(3 * _SEARCH))

    def verify(self, image: np.ndarray, match: Match, expected: np.ndarray) -> Match:
        """Returns the match with its `peaks`, and with less confidence if another would do as well.

        Args:
            image: The frame.
            match: Its match.
            expected: The matrix that it would have if it had not moved since it was last seen.
        """
        pyramid = self._pyramid
        if min(*image.shape[:2], *pyramid.size) < LEAST_SIDE:
            return match
        frame, peaks = Pyramid(image), Peaks()
        if self._aperiodic:
            peaks = compare_peaks(pyramid, frame, match.matrix, pyramid.level_within(_SEARCH))
        if not peaks.distinct:
            peaks = compare_peaks(pyramid, frame, match.matrix, pyramid.level_within(_FINE_SEARCH))
            self._aperiodic |= peaks.distinct
        nearby = largest_gap(match.matrix, expected, frame.size) < _NEARBY * pyramid.side(0)
        return match._replace(confidence=match.confidence * peaks.confidence(nearby), peaks=peaks)

    def _starts(
        self, frame: Pyramid, guesses: Sequence[np.ndarray], centred: np.ndarray
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Yields matrices, the likeliest first, each with the level from which to refine it."""
        coarse, fine = map(self._pyramid.level_within, (_SEARCH, _FINE_SEARCH))
        coarsest, guesses = len(self._pyramid.levels) - 1, guesses or [centred]
        only_shifts = self._motion == "translation"
        for guess in guesses:
            yield self._shifted(frame, guess, coarse)[1], coarse if only_shifts else coarsest
            yield guess, coarsest
        if not only_shifts:
            zooms = [1.0] if self._motion == "rigid" else _ZOOMS
            to, back = similarity(centre(self._pyramid.size)), similarity(-centre(frame.size))
            tried = [
                self._shifted(frame, to @ similarity(np.zeros(2), *each) @ back, coarse)
                for each in itertools.product(_TURNS, zooms)
            ]
            for _, start in sorted(tried, key=lambda each: -each[0])[:2]:
                yield start, coarse
        # Small, faint things vanish from the coarse levels.
        if fine < coarse:
            yield self._shifted(frame, guesses[0], fine)[1], fine

    def _shifted(self, frame: Pyramid, guess: np.ndarray, level: int) -> tuple[float, np.ndarray]:
        """Returns the height of the correlation's peak, and the guess shifted to it."""
        size, back = self._pyramid.levels[level].shape[1:], np.linalg.inv(to_level(level) @ guess)
        planes, to_planes = frame.nearest(turn_and_zoom(back, centre(size))[1])
        inside = covered(planes.shape[1:], to_planes @ back, size, 0)
        seen = _spectrum(sample(planes, to_planes @ back, size), inside)
        scores = fft.irfft2((self._spectra(level) * seen.conj()).sum(0))
        peak, shift = np.unravel_index(scores.argmax(), scores.shape), []
        for line, place in (scores[peak[0]], peak[1]), (scores[:, peak[1]], peak[0]):
            before, top, after = line.take([place - 1, place, place + 1], mode="wrap")
            part = (after - before) / (2 * (2 * top - before - after) + 1e-12)
            shift.append((place + part + len(line) / 2) % len(line) - len(line) / 2)
        return float(scores[peak]), similarity(np.array(shift) * 2**level) @ guess

    def _descend(self, frame: Pyramid, matrix: np.ndarray, first: int) -> Match:
        """Refines from one level to ever finer ones; answers as the most exact does."""
        pyramid, zoom = self._pyramid, turn_and_zoom(matrix, centre(frame.size))[1]
        finest = pyramid.level_within(min(_FINEST, 1.5 * pyramid.side(0) / zoom))
        best, confidence = Fit(matrix), 0.0
        first = max(first, finest)
        clear = next((k for k in range(finest, first) if not self._tiles(k).noisy), first)
        for level in range(first, finest - 1, -1):
            # The search finds a shift to a part of a pixel, so two levels in three can be skipped.
            if self._motion == "translation" and level > clear and (first - level) % 3 < 2:
                continue
            settled = _NEAR if level > clear else _SETTLED
            fit = self._tiles(level).refine(frame, best.matrix, settled)
            judged = level == finest or pyramid.side(level) >= _JUDGED
            lost = fit.significance < 2 and fit.correlation < 0.2
            if not lost and fit.deviation < 1.3 * best.deviation:
                best = fit
            if judged:
                confidence = max(confidence, _confidence(fit))
                # Detail as fine as a pixel looks like noise, but unlike noise it is in both images.
                if lost or (confidence >= SURE and level <= clear and fit.correlation < 0.8):
                    break
        matrix = constrained(best.matrix, self._motion, frame.size, pyramid.size)
        return Match(matrix, confidence, fit.correlation, best.deviation)


def _confidence(fit: Fit) -> float:
    """Is over a half if the slopes agree closely, or weakly but all over the image."""
    return float(expit(max((fit.correlation - 0.55) / 0.05, (fit.significance - 6) / 0.5)))


def _template(planes: np.ndarray) -> np.ndarray:
    """Returns a reference's `_spectrum`, weighted to undo both images' Laplacians."""
    spectrum = _spectrum(planes)
    down, across = fft.fftfreq(spectrum.shape[1]), np.linspace(0, 0.5, spectrum.shape[2])
    return spectrum / np.float32(down[:, None] ** 2 + across**2 + 0.05**2)


def _spectrum(planes: np.ndarray, inside: np.ndarray | None = None) -> np.ndarray:
    """Returns that of the detail in [C, H, W], padded so that no likely shift wraps round."""
    # A Laplacian leaves out the light, and the edge of the image.
    detail = 4 * planes[:, 1:-1, 1:-1] - planes[:, :-2, 1:-1] - planes[:, 2:, 1:-1]
    detail -= planes[:, 1:-1, :-2] + planes[:, 1:-1, 2:]
    if inside is not None:
        detail *= inside[1:-1, 1:-1]
    size = [2 * fft.next_fast_len(-(-3 * side // 4), real=True) for side in detail.shape[1:]]
    spectrum = fft.rfft2(detail, size)
    # Halfway to phase correlation: its sharp peak, without all of its noise.
    spectrum /= np.sqrt(np.abs(spectrum)) + 1e-12
    return spectrum / (np.linalg.norm(spectrum, axis=(1, 2), keepdims=True) + 1e-12)


# Each call reads the series again. A frame is [H, W, C], or None if it cannot be read.
Frames = Callable[[], Iterator[np.ndarray | None]]
# From a frame and a reference, to a homography at any turn and zoom.
Search = Callable[[np.ndarray, np.ndarray], Match]


@dataclasses.dataclass(frozen=True)
class Tracker:
    """Each method returns a match for each frame.

    One that is not confident has the matrix of the last that was, and nothing is built on it.
    """

    motion: str
    search: Search | None = None

    def first(self, frames: Frames, chained: bool = False) -> list[Match]:
        """Matches each frame to the first that shows anything, or through its neighbour to that."""
        start, image = first_with_detail(frames)
        if image is None:
            return [Match(np.eye(3)) for _ in frames()]
        own = Reference(image, self.motion).refine(image, np.eye(3))._replace(matrix=np.eye(3))
        later = self.against(lambda: itertools.islice(frames(), start + 1, None), image, chained)
        return [*[Match(np.eye(3))] * start, own, *later]

    def previous(self, frames: Frames) -> list[Match]:
        return self.first(frames, chained=True)

    def mean(self, frames: Frames) -> list[Match]:
        """Matches each to the mean of all, once those are aligned at their mean place."""
        rough = self.first(frames)
        _, first = first_with_detail(frames)
        if first is None or not any(match.confident for match in rough):
            return rough
        size, middle = first.shape, centre(first.shape)
        places = [moved(match.matrix, middle) for match in rough if match.confident]
        guesses = [similarity(middle - np.mean(places, 0)) @ match.matrix for match in rough]
        total, counts = np.zeros(size), np.zeros(size)
        for frame, match, matrix in zip(frames(), rough, guesses, strict=True):
            if frame is not None and match.confident:
                # Each at one contrast, or the edge of a bleached frame would show in the mean.
                total += warp_image(Pyramid(frame).levels[0].transpose(1, 2, 0), matrix, size)
                counts += covered(frame.shape, np.linalg.inv(matrix), size, -0.5)[..., None]
        return self.against(frames, total / np.where(counts, counts, np.nan), guesses=guesses)

    def against(
        self,
        frames: Frames,
        image: np.ndarray,
        chained: bool = False,
        guesses: list[np.ndarray] | None = None,
    ) -> list[Match]:
        """Matches each to an image. If `chained`, each that matches then takes its place."""
        reference, matches = Reference(image, self.motion), []
        base = latest = np.eye(3)
        for number, frame in enumerate(frames()):
            match = Match(latest)
            if frame is not None:
                guess = guesses[number] if guesses else np.eye(3) if chained else latest
                match = self._located(reference, image, frame, guess)
            if frame is not None and match.confident:
                match = reference.verify(frame, match, guess)
            if frame is not None and match.confident:
                latest = base @ match.matrix
                latest /= latest[2, 2]
                if chained:
                    reference, image, base = Reference(frame, self.motion), frame, latest
            matches.append(match._replace(matrix=latest))
        return matches

    def _located(
        self, reference: Reference, image: np.ndarray, frame: np.ndarray, guess: np.ndarray
    ) -> Match:
        match = reference.locate(frame, [guess])
        if match.confidence >= SURE or not self.search:
            return match
        found = self.search(frame, image)
        candidates = [match, reference.refine(frame, found.matrix)]
        # The model's search can pick one plane out of a deep scene.
        if self.motion == "homography" and not any(each.confident for each in candidates):
            candidates.append(found)
        return max(candidates, key=lambda each: each.confidence)


def first_with_detail(frames: Frames) -> tuple[int, np.ndarray | None]:
    """Passes over frames that are blank or only noise, as with a closed shutter, unless all are."""
    fallback: tuple[int, np.ndarray | None] = 0, None
    for number, frame in enumerate(frames()):
        if frame is None or min(frame.shape[:2]) < LEAST_SIDE:
            continue
        planes = Pyramid(frame).levels[0]
        # Clipped, so that hot pixels do not make a faint scene look like noise.
        clipped = planes.clip(*np.quantile(planes, [0.02, 0.98], (1, 2), keepdims=True))
        tamed = Pyramid(clipped.transpose(1, 2, 0)).levels[0]
        # How alike neighbours are. For noise, that has a standard error of 1 / √pixels.
        likeness = max((x[:, 1:] * x[:, :-1]).mean((1, 2)).max() for x in (planes, tamed))
        if likeness > 5 / np.sqrt(planes[0].size):
            return number, frame
        if fallback[1] is None and planes.any():
            fallback = number, frame
    return fallback
