"""Decides whether one image is a copy of another, on every frame and channel at full resolution."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from tf_equivariant.analysis.copies import warping
from tf_equivariant.analysis.copies.originals import LUMA, Original, intensities
from tf_equivariant.analysis.copies.residuals import Comparison
from tf_equivariant.data.frames import Frame

_COARSEST_ALIGNED = 48  # pixels on the longer side; the previews' alignment is good to one there
_COARSEST_COMPARED = 32  # pixels on the longer side; faint, broad differences show best there
_LEAST_CORRELATION = 0.93  # of the edges at the coarsest aligned scale, which JPEG barely changes
_CHROMA_FACTOR = 2  # codecs keep colour at half the resolution
# From red, green and blue to JPEG's luma and its two colour differences.
_YCBCR = np.array([LUMA, 0.564 * ([0, 0, 1] - LUMA), 0.713 * ([1, 0, 0] - LUMA)], np.float32)
_FLOAT_STEP = 1e-3  # of the median deviation: what stands for one step of floating-point data


class Match(NamedTuple):
    """How a source relates to its copy."""

    score: float  # the correlation of their edges
    complete: bool  # whether the source has all of the copy's area and fine detail
    zoomed: bool  # whether the source is a part of the copy's frame, on finer pixels


def confirm(source: Original, copy: Original, matrix: np.ndarray) -> Match | None:
    """Returns how two images match, or None if they differ anywhere that both of them show.

    Args:
        source: The image that is resampled. It has as many frames as the copy.
        copy: The image on whose pixels they are compared.
        matrix: A rough alignment [3, 3], from the copy's preview to the source's.
    """
    previews = source.mean_preview(), copy.mean_preview()
    pair = warping.Pair(*previews, warping.from_unit_frames(matrix, *previews))
    coarsest, *finer = warping.pyramid_factors(pair.target, _COARSEST_ALIGNED)
    pair = pair.aligned(coarsest)
    rough = Comparison(pair, coarsest)
    if not rough.is_testable or (score := rough.correlation()) < _LEAST_CORRELATION:
        return None
    for factor in finer:
        pair = pair.aligned(factor)

    complete = True
    with closing(source.frames()) as sources, closing(copy.frames()) as copies:
        for first, second in zip(sources, copies, strict=True):
            if not (planes := _planes(first, second)):
                return None
            # Nothing compresses measurements lossily, so unless resampled they must be equal.
            exact = second.is_deep and warping.is_lossless(pair.matrix)
            for source_plane, copy_plane, chroma in planes:
                own = warping.Pair(source_plane, copy_plane, pair.matrix)
                if (finest := _finest_if_alike(own, chroma, exact)) is None:
                    return None
                complete &= not finest.copy_shows_more()
                complete &= chroma or not finest.copy_is_sharper()
    return Match(score, complete, _is_zoomed(pair))


def _finest_if_alike(pair: warping.Pair, chroma: bool, exact: bool) -> Comparison | None:
    """Compares two planes from coarse to fine; returns the last comparison, if all agree."""
    finest = _CHROMA_FACTOR if chroma and not exact else 1
    for factor in warping.pyramid_factors(pair.target, _COARSEST_COMPARED):
        if factor > finest and not Comparison(pair, factor, chroma).agrees(finest=False):
            return None
    last = Comparison(pair, finest, chroma)
    if exact:
        return last if np.array_equal(last.source[last.overlap], last.copy[last.overlap]) else None
    if not last.agrees(finest=True) or (not chroma and last.are_separate_exposures()):
        return None
    return last


def _planes(source: Frame, copy: Frame) -> list[tuple[np.ndarray, np.ndarray, bool]]:
    """Pairs two frames' channels, in steps of the copy's values, and says which pairs are chroma.

    The list is empty if the source cannot have given the copy.
    """
    first, second = intensities(source), intensities(copy)
    if copy.is_deep and not source.is_deep:
        return []
    if source.is_deep and not copy.is_deep:
        # An 8-bit export may have had any linear scale.
        gain = second.std() / (first.std() + np.finfo(np.float32).tiny)
        first = (first - first.mean()) * gain + second.mean()
    elif copy.values.dtype.kind == "f":
        deviation = np.median(np.abs(second - np.median(second))) or second.std() or 1
        first, second = first / (_FLOAT_STEP * deviation), second / (_FLOAT_STEP * deviation)

    if not (source.is_picture and copy.is_picture):
        if first.shape[2] != second.shape[2]:
            return []
        return [(first[..., at], second[..., at], False) for at in range(first.shape[2])]
    pairs = zip(_picture_planes(first), _picture_planes(second), strict=False)
    planes = [(a, b, number in (1, 2)) for number, (a, b) in enumerate(pairs)]
    return [(a, b, chroma) for a, b, chroma in planes if not chroma or a.any() or b.any()]


def _picture_planes(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the luma and two chromas of a grey or RGB picture [H, W, C], and any opacity."""
    colours = values[..., : 3 if values.shape[2] >= 3 else 1]
    if (colours == colours[..., :1]).all():
        yield from (colours[..., 0], *[np.zeros_like(colours[..., 0])] * 2)
    else:
        yield from (colours @ weights for weights in _YCBCR)
    if values.shape[2] > colours.shape[2]:
        yield values[..., -1]


def _is_zoomed(pair: warping.Pair) -> bool:
    if warping.magnification(pair.matrix) < warping.SAME_SCALE:
        return False
    corners = np.linalg.solve(pair.matrix, warping.corners(pair.source))[:2]
    size = np.array(pair.target.shape[::-1])[:, None]
    within = (corners > -1).all() and (corners < size + 1).all()
    return bool(within and (warping.depth_inside(*pair) < -1).any())
