"""Deciding whether a movie is registered as it is, or without the pattern of its sensor.

Detail that never moves is either on the sensor or a scene that is still. A few frames are matched
both ways. If a scene is left without that detail, and moves otherwise, the detail held the match.
"""

import functools
import logging
from collections.abc import Iterator

import numpy as np

from tf_equivariant.registration.estimation import Frames, Match, Reference, first_with_detail
from tf_equivariant.registration.fixed_patterns import SensorPattern, find_sensor_patterns
from tf_equivariant.registration.motions import Size, largest_gap
from tf_equivariant.registration.movies import Subject
from tf_equivariant.registration.resampling import LEAST_SIDE, Pyramid, covered, warp_image

logger = logging.getLogger(__name__)

# The most frames, evenly spaced, in which the pattern is sought.
_SURVEYED = 12
# The most frames that are matched both ways. Their spacing grows, to suit slow and fast drifts.
_PROBED = 6
# Two matches differ if they are this many pixels apart, and this many standard errors.
_LEAST_GAP = 0.2
_LEAST_ERRORS = 4.0
# A later guess at the pattern replaces one that works if it frees this multiple of the motion.
_CLEARLY_MORE = 1.2
# What moves is the scene, and not an object in it, if its RMS radius is this share of that of all
# the detail: it then reaches over a sixth of the area.
_SCENE_SPREAD = 0.4
# However little the detail spreads, the scene's RMS radius must be this share of the side.
_LEAST_SPREAD = 0.1


def screened(subject: Subject, series: np.ndarray, motion: str) -> tuple[Frames, np.ndarray | None]:
    """Returns the frames on which to estimate the motion, and the reference picture if any.

    Args:
        subject: The movie.
        series: The numbers [time, depth] of the frames of one stage position.
        motion: One of `MOTIONS`.
    """
    frames, picture = functools.partial(subject.frames, series), subject.picture
    start, first = first_with_detail(lambda: subject.frames(series, quiet=True))
    pattern = None if first is None else _misleading_pattern(subject, series[start:], first, motion)
    if pattern is None:
        return frames, picture
    logger.info("ignoring a pattern that does not move with the scene, such as dust or hot pixels")

    def cleaned() -> Iterator[np.ndarray | None]:
        for number, frame in enumerate(frames()):
            # Once it is blurred, a leading frame of noise would pass for one that shows something.
            yield None if frame is None or number < start else pattern.removed_from(frame)

    return cleaned, None if picture is None else pattern.removed_from(picture)


def _misleading_pattern(
    subject: Subject, series: np.ndarray, first: np.ndarray, motion: str
) -> SensorPattern | None:
    """Returns the sensor's pattern, if some frame is matched to the `first` better without it."""
    if min(first.shape[:2]) < 2 * LEAST_SIDE:
        return None
    last = len(series) - 1

    def read(times: np.ndarray) -> Iterator[np.ndarray]:
        frames = subject.frames(series[np.unique(times.round().astype(int))], quiet=True)
        return (frame for frame in frames if frame is not None and frame.shape == first.shape)

    patterns = find_sensor_patterns(lambda: read(np.linspace(0, last, _SURVEYED)))
    if not patterns:
        return None
    trials = [_Trial(pattern, first, motion) for pattern in patterns]
    reference, expected = Reference(first, motion), np.eye(3)
    for frame in read(np.geomspace(1, last, _PROBED)):
        plain = reference.verify(frame, reference.locate(frame, [expected]), expected)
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
        match = reference.locate(cleaned, [self._expected])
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
                self.freed += _LEAST_GAP + largest_gap(match.matrix, plain.matrix, frame.shape)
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
    return largest_gap(match.matrix, matrix, size) > allowed


def _moved_like(first: np.ndarray, frame: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns what the frame would be if `matrix` took all of it to the first."""
    first, frame = (Pyramid(each).levels[0].transpose(1, 2, 0) for each in (first, frame))
    inside = covered(first.shape, matrix, frame.shape, -0.5)[..., None]
    return np.where(inside, warp_image(first, np.linalg.inv(matrix), frame.shape), frame)
