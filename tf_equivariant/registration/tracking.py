"""Tracking the motion through a movie, one frame at a time.

A `Tracker` matches each frame to the first, the previous, the mean or a separate picture. Before
that, `frames_to_track` decides whether to remove fixed-pattern noise. Detail that never moves is
either on the sensor or a still scene, so a few frames are matched with and without it. If a scene
is left without it, and that scene moves otherwise, the pattern was holding the match.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator

import numpy as np

from tf_equivariant.registration.estimation import SURE, Match, Reference
from tf_equivariant.registration.fixed_patterns import SensorPattern, find_sensor_patterns
from tf_equivariant.registration.motions import Size, centre, corner_distance, moved, similarity
from tf_equivariant.registration.movies import FrameReader
from tf_equivariant.registration.resampling import LEAST_SIDE, covered, standardised, warp_image

logger = logging.getLogger(__name__)

# The most frames, evenly spaced, in which the pattern is sought.
_SURVEYED = 12
# The most frames that are matched both ways. Their spacing grows, to suit slow and fast drifts.
_PROBED = 6
# Two matches that are fewer pixels apart than this are as good as each other.
_LEAST_GAP = 0.2
# Nor do they differ within this many standard errors.
_LEAST_ERRORS = 4.0
# A later guess at the pattern replaces one that works if it frees this multiple of the motion.
_CLEARLY_MORE = 1.2
# What moves is the scene, and not an object in it, if its RMS radius is this share of that of all
# the detail: it then reaches over a sixth of the area.
_SCENE_SPREAD = 0.4
# However little the detail spreads, the scene's RMS radius must be this share of the side.
_LEAST_SPREAD = 0.1

# Each call reads the series again. A frame is [H, W, C], or None if it cannot be read.
Frames = Callable[[], Iterator[np.ndarray | None]]
# A model's search: given a frame and a reference, it finds a homography at any rotation and zoom.
Search = Callable[[np.ndarray, np.ndarray], Match]


@dataclasses.dataclass(frozen=True)
class Tracker:
    """Matches the frames of a movie to a reference. Each method returns a match for each frame.

    A match that is not confident has the matrix of the last that was, and nothing is built on it.
    """

    motion: str
    search: Search | None = None

    def first(self, frames: Frames, chained: bool = False) -> list[Match]:
        """Matches each frame to the first that shows anything; if `chained`, by way of the last."""
        start, image = _first_with_detail(frames)
        if image is None:
            return [Match(np.eye(3)) for _ in frames()]
        own = Reference(image, self.motion).refine(image, np.eye(3))._replace(matrix=np.eye(3))
        later = self.against(lambda: itertools.islice(frames(), start + 1, None), image, chained)
        return [*[Match(np.eye(3))] * start, own, *later]

    def previous(self, frames: Frames) -> list[Match]:
        return self.first(frames, chained=True)

    def mean(self, frames: Frames) -> list[Match]:
        """Matches each frame to the mean of all, once they are aligned at their mean position."""
        rough = self.first(frames)
        _, first = _first_with_detail(frames)
        if first is None or not any(match.confident for match in rough):
            return rough
        size, middle = first.shape, centre(first.shape)
        places = [moved(match.matrix, middle) for match in rough if match.confident]
        guesses = [similarity(middle - np.mean(places, 0)) @ match.matrix for match in rough]
        total, counts = np.zeros(size), np.zeros(size)
        for frame, match, matrix in zip(frames(), rough, guesses, strict=True):
            if frame is not None and match.confident:
                # Unless it is standardised, the edge of a bleached frame would show in the mean.
                total += warp_image(standardised(frame).transpose(1, 2, 0), matrix, size)
                counts += covered(frame.shape, np.linalg.inv(matrix), size, -0.5)[..., None]
        return self.against(frames, total / np.where(counts, counts, np.nan), guesses=guesses)

    def against(
        self,
        frames: Frames,
        image: np.ndarray,
        chained: bool = False,
        guesses: list[np.ndarray] | None = None,
    ) -> list[Match]:
        """Matches each frame to an image. If `chained`, each that matches then replaces it."""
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
        match = reference.locate(frame, guess)
        if match.confidence >= SURE or not self.search:
            return match
        found = self.search(frame, image)
        candidates = [match, reference.refine(frame, found.matrix)]
        # The model's search can pick one plane out of a deep scene.
        if self.motion == "homography" and not any(each.confident for each in candidates):
            candidates.append(found)
        return max(candidates, key=lambda each: each.confidence)


def _first_with_detail(frames: Frames) -> tuple[int, np.ndarray | None]:
    """Returns the first frame that is not blank or only noise, if any is, and its number."""
    fallback: tuple[int, np.ndarray | None] = 0, None
    for number, frame in enumerate(frames()):
        if frame is None or min(frame.shape[:2]) < LEAST_SIDE:
            continue
        planes = standardised(frame)
        # Clipping keeps hot pixels from making a faint scene look like noise.
        clipped = planes.clip(*np.quantile(planes, [0.02, 0.98], (1, 2), keepdims=True))
        clipped = standardised(clipped.transpose(1, 2, 0))
        # For noise, the autocorrelation at a lag of 1 has a standard error of 1 / √pixels.
        correlation = max((x[:, 1:] * x[:, :-1]).mean((1, 2)).max() for x in (planes, clipped))
        if correlation > 5 / np.sqrt(planes[0].size):
            return number, frame
        if fallback[1] is None and planes.any():
            fallback = number, frame
    return fallback


def frames_to_track(
    reader: FrameReader, series: np.ndarray, motion: str
) -> tuple[Frames, np.ndarray | None]:
    """Returns the frames on which to estimate the motion, and the reference picture if any.

    `series` holds the frame numbers [time, depth] of one stage position.
    """
    frames, picture = functools.partial(reader.frames, series), reader.picture
    start, first = _first_with_detail(lambda: reader.frames(series, quiet=True))
    pattern = None if first is None else _misleading_pattern(reader, series[start:], first, motion)
    if pattern is None:
        return frames, picture
    logger.info("ignoring a pattern that does not move with the scene, such as dust or hot pixels")

    def cleaned() -> Iterator[np.ndarray | None]:
        for number, frame in enumerate(frames()):
            # Once it is blurred, a leading frame of noise would pass for one that shows something.
            yield None if frame is None or number < start else pattern.removed_from(frame)

    return cleaned, None if picture is None else pattern.removed_from(picture)


def _misleading_pattern(
    reader: FrameReader, series: np.ndarray, first: np.ndarray, motion: str
) -> SensorPattern | None:
    """Returns the sensor's pattern, if some frame is matched to the `first` better without it."""
    if min(first.shape[:2]) < 2 * LEAST_SIDE:
        return None
    last = len(series) - 1

    def read(times: np.ndarray) -> Iterator[np.ndarray]:
        frames = reader.frames(series[np.unique(times.round().astype(int))], quiet=True)
        return (frame for frame in frames if frame is not None and frame.shape == first.shape)

    patterns = find_sensor_patterns(lambda: read(np.linspace(0, last, _SURVEYED)))
    if not patterns:
        return None
    trials = [_Trial(pattern, first, motion) for pattern in patterns]
    reference, expected = Reference(first, motion), np.eye(3)
    for frame in read(np.geomspace(1, last, _PROBED)):
        plain = reference.verify(frame, reference.locate(frame, expected), expected)
        expected = plain.matrix if plain.confident else expected
        for trial in trials:
            trial.add(frame, plain)
    best = trials[0] if trials[-1].freed <= _CLEARLY_MORE * trials[0].freed else trials[-1]
    return best.pattern if best.freed else None


class _Trial:
    """Matches frames without a pattern, and sums the pixels of motion that this has `freed`."""

    def __init__(self, pattern: SensorPattern, first: np.ndarray, motion: str) -> None:
        self.pattern, self.freed = pattern, 0.0
        self._first, self._expected = first, np.eye(3)
        self._reference = Reference(pattern.removed_from(first), motion)

    def add(self, frame: np.ndarray, plain: Match) -> None:
        """Tries a frame, given its `plain` match with the pattern left in."""
        reference, cleaned = self._reference, self.pattern.removed_from(frame)
        match = reference.locate(cleaned, self._expected)
        if plain.confident and not _differ(match, plain.matrix, frame.shape):
            self._expected = plain.matrix
            return
        match = reference.verify(cleaned, match, self._expected)
        if not _shows_scene(match, plain, self.pattern):
            return
        if match.confident:
            self._expected = match.matrix
            # What is left of a lattice without its waves can be confident, but is never distinct.
            if self._is_unbiased(match, frame, plain) if plain.confident else match.peaks.distinct:
                self.freed += _LEAST_GAP + corner_distance(match.matrix, plain.matrix, frame.shape)
        elif plain.confident and match.peaks.distinct:
            # A scene that is too faint to be placed can still show that the plain match is wrong.
            refuted = not reference.verify(cleaned, plain, plain.matrix).peaks.distinct
            self.freed += _LEAST_GAP * refuted

    def _is_unbiased(self, match: Match, frame: np.ndarray, plain: Match) -> bool:
        """Whether the match differs from what cleaning would give if the plain match were right."""
        control = self.pattern.removed_from(_moved_like(self._first, frame, plain.matrix))
        return _differ(match, self._reference.refine(control, plain.matrix).matrix, frame.shape)


def _shows_scene(cleaned: Match, plain: Match, pattern: SensorPattern) -> bool:
    """Whether a match of cleaned frames rests on more than one object's own motion."""
    peaks = cleaned.peaks
    widespread = peaks.spread > max(_SCENE_SPREAD * plain.peaks.spread, _LEAST_SPREAD)
    # A lone symmetric outline around what moves, such as an aperture's, is no scene.
    framed = not plain.peaks.distinct and plain.peaks.spread > max(peaks.spread, 2 * _LEAST_SPREAD)
    return widespread or framed or (peaks.distinct and peaks.area > pattern.area)


def _differ(match: Match, matrix: np.ndarray, size: Size) -> bool:
    """Whether a match is precise enough, and far enough from a matrix, to rule it out."""
    allowed = max(_LEAST_GAP, _LEAST_ERRORS * match.deviation)
    return corner_distance(match.matrix, matrix, size) > allowed


def _moved_like(first: np.ndarray, frame: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns what the frame would be if `matrix` took all of it to the first."""
    first, frame = (standardised(each).transpose(1, 2, 0) for each in (first, frame))
    inside = covered(first.shape, matrix, frame.shape, -0.5)[..., None]
    return np.where(inside, warp_image(first, np.linalg.inv(matrix), frame.shape), frame)
