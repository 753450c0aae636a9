"""Following a series of frames, one at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from tf_equivariant.analysis.registration.estimation import SURE, Match, Reference
from tf_equivariant.analysis.registration.motions import centre, moved, similarity
from tf_equivariant.analysis.registration.pyramid import LEAST_SIDE, Pyramid
from tf_equivariant.analysis.registration.resampling import covered, warp_image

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
