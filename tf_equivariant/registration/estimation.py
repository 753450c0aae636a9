"""Registering one frame to a `Reference`, from the pixels alone.

Phase correlation (Kuglin and Hines, 1975) finds the translation, at each of a grid of rotations and
zooms if the motion model has them. Lucas–Kanade steps (`refinement`) then improve the match from
coarse to fine, and `peaks` checks that no other match is as good.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import expit

from tf_equivariant.core.errors import choose
from tf_equivariant.registration.motions import (
    MOTIONS,
    centre,
    constrained,
    corner_distance,
    rotation_and_zoom,
    similarity,
)
from tf_equivariant.registration.peaks import Peaks, compare_peaks, subpixel_peak
from tf_equivariant.registration.refinement import Fit, Tiles
from tf_equivariant.registration.resampling import LEAST_SIDE, Pyramid, to_level

CONFIDENT = 0.5  # the confidence from which a match is trusted
SURE = 0.9  # the confidence from which no other start is tried
# The mean side, in pixels, of the finest level that is refined. It bounds the time.
_FINEST_SIDE = 1_100
# The mean side at which phase correlation is tried first, since it is cheap there.
_SEARCH_SIDE = 64
# The mean side at which it is tried last, for small, faint things that vanish from coarse levels.
_FINE_SEARCH_SIDE = 600
# A level with a smaller mean side gives no confidence, since any two blurs are much alike.
_MIN_JUDGED_SIDE = 48
# The rotations, in degrees, that are searched. Refinement reaches across half of each step.
_ROTATIONS = np.arange(-30, 31, 7.5)
# The zooms that are searched, from 1/√2 to √2, in steps that refinement can likewise bridge.
_ZOOMS = 2 ** (np.arange(-3, 4) / 6)
# Refinement ends at a step of this many of a level's pixels; the next would be far smaller.
_FINE_TOLERANCE = 0.02
# On a coarser level this is enough, since the next one carries on.
_COARSE_TOLERANCE = 0.2
# A match is where it was expected if it is within this share of the reference's side.
_NEARBY = 0.05


class Match(NamedTuple):
    """A frame's estimated motion, with measures of its quality."""

    matrix: np.ndarray  # [3, 3], from the frame's pixels to the reference's
    confidence: float = 0.0  # in 0–1
    correlation: float = 0.0  # of the aligned images' finest gradients
    deviation: float = np.inf  # the matrix's standard error, in the reference's pixels
    peaks: Peaks = Peaks()  # once it is verified

    @property
    def confident(self) -> bool:
        return self.confidence >= CONFIDENT


class Reference:
    """An image to which others are registered. It is not safe to share between threads.

    The image is [H, W] or [H, W, C], of any type and in any units, and `motion` is in `MOTIONS`.
    With no guess, it finds shifts of up to about half a side, rotations of 30° and zooms of 1.4.
    """

    def __init__(self, image: np.ndarray, motion: str) -> None:
        generators = choose(MOTIONS, motion, "motion")
        self._motion, self._pyramid = motion, (pyramid := Pyramid(image))
        self._tiles = functools.cache(lambda level: Tiles(pyramid, level, generators))
        self._spectra = functools.cache(lambda level: _template(pyramid.levels[level]))
        self._coarse, self._fine = map(pyramid.level_within, (_SEARCH_SIDE, _FINE_SEARCH_SIDE))
        # Whether a match has shown that the reference's fine detail does not repeat.
        self._aperiodic = False

    def locate(self, image: np.ndarray, guess: np.ndarray | None = None) -> Match:
        """Returns the best match of an image of any size, with the reference's channels.

        The matrix `guess` is tried first. It may be off by a translation.
        """
        if guess is None:
            guess = similarity(centre(self._pyramid.size) - centre(image.shape))
        best = Match(guess)
        if min(*image.shape[:2], *self._pyramid.size) < LEAST_SIDE:
            return best
        frame = Pyramid(image)
        for start, level in self._starts(frame, guess):
            match = self._coarse_to_fine(frame, start, level)
            best = match if match.confidence > best.confidence + 0.01 else best
            if best.confidence >= SURE:
                break
        return best

    def refine(self, image: np.ndarray, matrix: np.ndarray) -> Match:
        """Returns the match near to `matrix`, which may be of any motion model."""
        matrix = constrained(matrix, self._motion, image.shape, self._pyramid.size)
        if min(*image.shape[:2], *self._pyramid.size) < LEAST_SIDE:
            return Match(matrix)
        level = self._pyramid.level_within(3 * _SEARCH_SIDE)
        return self._coarse_to_fine(Pyramid(image), matrix, level)

    def verify(self, image: np.ndarray, match: Match, expected: np.ndarray) -> Match:
        """Returns the match with its `peaks`, and with less confidence if another would do as well.

        `expected` is the matrix that the frame would have if it had not moved since the last one.
        """
        pyramid = self._pyramid
        if min(*image.shape[:2], *pyramid.size) < LEAST_SIDE:
            return match
        frame, peaks = Pyramid(image), Peaks()
        if self._aperiodic:
            peaks = compare_peaks(pyramid, frame, match.matrix, self._coarse)
        if not peaks.distinct:
            peaks = compare_peaks(pyramid, frame, match.matrix, self._fine)
            self._aperiodic |= peaks.distinct
        nearby = corner_distance(match.matrix, expected, frame.size) < _NEARBY * pyramid.side(0)
        return match._replace(confidence=match.confidence * peaks.confidence(nearby), peaks=peaks)

    def _starts(self, frame: Pyramid, guess: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """Yields matrices, the likeliest first, each with the level from which to refine it."""
        coarse, fine, coarsest = self._coarse, self._fine, len(self._pyramid.levels) - 1
        only_shifts = self._motion == "translation"
        yield self._phase_correlate(frame, guess, coarse)[1], coarse if only_shifts else coarsest
        yield guess, coarsest
        if not only_shifts:
            zooms = [1.0] if self._motion == "rigid" else _ZOOMS
            to, back = similarity(centre(self._pyramid.size)), similarity(-centre(frame.size))
            tried = [
                self._phase_correlate(frame, to @ similarity(np.zeros(2), *each) @ back, coarse)
                for each in itertools.product(_ROTATIONS, zooms)
            ]
            for _, start in sorted(tried, key=lambda each: -each[0])[:2]:
                yield start, coarse
        if fine < coarse:
            yield self._phase_correlate(frame, guess, fine)[1], fine

    def _phase_correlate(
        self, frame: Pyramid, guess: np.ndarray, level: int
    ) -> tuple[float, np.ndarray]:
        """Returns the height of the phase correlation's peak, and the guess shifted to it."""
        size = self._pyramid.levels[level].shape[1:]
        spectrum = _spectrum(*frame.view(to_level(level) @ guess, size, margin=0))
        scores = fft.irfft2((self._spectra(level) * spectrum.conj()).sum(0))
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        peak = np.array([subpixel_peak(scores[row], column), subpixel_peak(scores[:, column], row)])
        periods = np.array(scores.shape[::-1])
        shift = (peak + periods / 2) % periods - periods / 2
        return float(scores[row, column]), similarity(shift * 2**level) @ guess

    def _coarse_to_fine(self, frame: Pyramid, matrix: np.ndarray, first: int) -> Match:
        """Refines from level `first` to finer ones, and returns the most precise fit's match."""
        pyramid, zoom = self._pyramid, rotation_and_zoom(matrix, centre(frame.size))[1]
        finest = pyramid.level_within(min(_FINEST_SIDE, 1.5 * pyramid.side(0) / zoom))
        best, confidence = Fit(matrix), 0.0
        first = max(first, finest)
        clear = next((k for k in range(finest, first) if not self._tiles(k).noisy), first)
        for level in range(first, finest - 1, -1):
            # The search finds a shift to a part of a pixel, so two levels in three can be skipped.
            if self._motion == "translation" and level > clear and (first - level) % 3 < 2:
                continue
            tolerance = _COARSE_TOLERANCE if level > clear else _FINE_TOLERANCE
            fit = self._tiles(level).refine(frame, best.matrix, tolerance)
            judged = level == finest or pyramid.side(level) >= _MIN_JUDGED_SIDE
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
    """Returns over 0.5 if the gradients correlate closely, or weakly but all over the image."""
    return float(expit(max((fit.correlation - 0.55) / 0.05, (fit.significance - 6) / 0.5)))


def _template(planes: np.ndarray) -> np.ndarray:
    """Returns a reference's `_spectrum`, weighted to undo both images' Laplacians."""
    spectrum = _spectrum(planes)
    down, across = fft.fftfreq(spectrum.shape[1]), np.linspace(0, 0.5, spectrum.shape[2])
    return spectrum / np.float32(down[:, None] ** 2 + across**2 + 0.05**2)


def _spectrum(planes: np.ndarray, inside: np.ndarray | None = None) -> np.ndarray:
    """Returns the spectrum of the Laplacian of [C, H, W], padded so that no likely shift wraps."""
    # A Laplacian leaves out uneven illumination, and the edge of the image.
    detail = 4 * planes[:, 1:-1, 1:-1] - planes[:, :-2, 1:-1] - planes[:, 2:, 1:-1]
    detail -= planes[:, 1:-1, :-2] + planes[:, 1:-1, 2:]
    if inside is not None:
        detail *= inside[1:-1, 1:-1]
    size = [2 * fft.next_fast_len(-(-3 * side // 4), real=True) for side in detail.shape[1:]]
    spectrum = fft.rfft2(detail, size)
    # Partial whitening keeps phase correlation's sharp peak, without all of its noise.
    spectrum /= np.sqrt(np.abs(spectrum)) + 1e-12
    return spectrum / (np.linalg.norm(spectrum, axis=(1, 2), keepdims=True) + 1e-12)
