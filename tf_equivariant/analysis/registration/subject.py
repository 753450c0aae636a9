"""The part of a movie on which its motion is estimated."""

import logging
from collections.abc import Iterator

import numpy as np

from tf_equivariant import progress
from tf_equivariant.analysis.registration.motions import Size
from tf_equivariant.analysis.registration.movies import Movie, open_still
from tf_equivariant.data.frames import Frame, frame_of
from tf_equivariant.data.readers import UnreadableImage
from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike, as_path

logger = logging.getLogger(__name__)


class Subject:
    """A movie's frames as floats: one `channel`, or all but opacity; NaN where missing.

    With a `reference`, `picture` is that in the same form. If its channels are not the movie's,
    the sums of each one's channels are compared.
    """

    def __init__(
        self, movie: Movie, channel: int | None, reference: np.ndarray | PathLike | None
    ) -> None:
        stack = movie.stack
        if channel is not None and not 0 <= channel < stack.shape[2]:
            raise UserError(f"--channel must be from 0 to {stack.shape[2] - 1}, not {channel}")
        self._movie, self._channel = movie, channel
        self._warned: set[int] = set()
        self.sizes: dict[int, Size] = {}  # of the frames that have been read
        # Colours say much the same, so their sum is as exact, and quicker.
        self._summed = stack.rgb
        self.picture = None
        if reference is not None:
            values = _reference(reference)
            alike = values.shape[2] in (stack.shape[2], stack.shape[2] - stack.alpha)
            self._summed |= not alike
            self.picture = self._chosen(values) if alike else values.mean(2, keepdims=True)

    def frames(self, series: np.ndarray, quiet: bool = False) -> Iterator[np.ndarray | None]:
        """Yields the sum of each time's slices, given their numbers [time, depth]."""
        times = series.tolist()
        for slices in times if quiet else progress.bar("reading frames", times):
            try:
                yield sum(map(self._frame, slices[1:]), self._frame(slices[0]))
            except UnreadableImage as error:
                if slices[0] not in self._warned:
                    logger.warning("%s is left black: %s", self._movie.ids[slices[0]], error.reason)
                self._warned.add(slices[0])
                yield None

    def _frame(self, number: int) -> np.ndarray:
        values = _known_values(frame_of(self._movie.stack, number))
        self.sizes[number] = values.shape[:2]
        return self._chosen(values)

    def _chosen(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.result_type(values.dtype, np.float32))
        if self._channel is not None:
            return values[..., self._channel, None]
        stack = self._movie.stack
        values = values[..., : stack.shape[2] - 1] if stack.alpha else values
        return values @ np.ones((values.shape[2], 1), values.dtype) if self._summed else values


def _known_values(frame: Frame) -> np.ndarray:
    """Returns [H, W, C], with NaN for no-data pixels at any depth."""
    if frame.missing is None:
        return frame.values
    return np.where(frame.missing, np.float32("nan"), frame.values)


def _reference(reference: np.ndarray | PathLike) -> np.ndarray:
    if isinstance(reference, np.ndarray):
        if reference.ndim not in (2, 3) or not reference.size:
            raise UserError(f"the reference must be [H, W, C], not {list(reference.shape)}")
        return np.atleast_3d(reference)
    if not (path := as_path(reference, "the reference")).is_file():
        raise UserError(f"--reference must be first, previous, mean or a file, not {path}")
    with open_still(path) as still:
        values = _known_values(frame_of(still))
    return values[..., : values.shape[2] - still.alpha]
