"""Confirming that one image is a copy of another, on every frame and channel. Use `confirm`.

Once they are aligned, their residuals must be no more than compression and resampling explain. Each
test is local, or counts area and not contrast, so an overlay that two images share cannot outweigh
a faint difference elsewhere. Intensities are in steps of 8-bit data. The limits lie just above what
JPEG of quality 60 leaves in the copies that `benchmarks/duplicates.py` plants.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from tf_equivariant.data.frames import Frame
from tf_equivariant.deduplication import alignment
from tf_equivariant.deduplication.alignment import Pair
from tf_equivariant.deduplication.originals import LUMA, Original, intensities

_COARSEST_ALIGNED = 48  # pixels on the longer side; the previews' alignment is good to one there
_COARSEST_COMPARED = 32  # pixels on the longer side; faint, broad differences show best there
_LEAST_CORRELATION = 0.93  # of the edges at the coarsest aligned scale, which JPEG barely changes
_CHROMA_FACTOR = 2  # codecs keep colour at half the resolution
# From red, green and blue to JPEG's luma and its two colour differences.
_YCBCR = np.array([LUMA, 0.564 * ([0, 0, 1] - LUMA), 0.713 * ([1, 0, 0] - LUMA)], np.float32)
_FLOAT_STEP = 1e-3  # of the median deviation: what stands for one step of floating-point data

_FLAT_ERROR = 3.0  # the residual that quantisation may leave where the image is flat
_RINGING = 5.0  # what ringing adds to that; it averages out as the planes are reduced
_CHROMA_LENIENCE = 1.75  # codecs quantise and subsample colour more than brightness
_EDGE_ERROR = 0.12  # of the local range of intensities, which resampling adds at an edge
# Simple objects, such as two rods, look alike by chance. They get that allowance only if their
# edges correlate better than look-alikes' do.
_FEW_EDGES = 1_000  # pixels
_SIMPLE_CORRELATIONS = 0.95, 0.976  # aliasing lowers it in a tiny copy
_SIMPLE_SIDES = 16, 28  # pixels on the longer side, at which those two hold
_WINDOW = 9  # pixels; a JPEG block spreads its errors this far
_NOISE_MEDIANS = 14  # a residual beyond this many of the pair's median stands out from its noise
_ROUNDING = 2.0  # what rounding may add to that, in a pair with no noise
_INTERPOLATION_ERROR = 0.05  # of the local range, which is added unless whole pixels were moved
_MOST_GAIN = 0.2  # the share by which a copy's contrast may differ
_CONTRAST_ERROR = 0.1  # the deviation that rounding adds to a flat plane, once it is blurred
_MOST_OFFSET = 40  # the change in its mean; about what that gain does to a light image
_MOST_SHARPENING = 1.5  # the weight of an unsharp mask, or if negative of a blur
_MARGIN = 1.5  # pixels at the source's edge, where interpolation mixes in what lies beyond
_FILL_REACH = 3  # pixels; the support of a resampling filter
_LEAST_OVERLAP = 9  # pixels; fewer cannot test a fit of three parameters
# Fine detail is what a blur of one pixel removes.
_LEAST_DETAIL = 0.25  # its variance; rounding alone gives 0.08
_UNRELATED = 0.25  # its local correlation, below which two images have noise of their own
_LIKE_NOISE = 3  # the ratio of its variances; compression removes noise, and a sensor does not
_MOST_UNRELATED = 0.35  # of the area with detail
_MOST_SHARPER = 1.35  # the ratio of its deviations that JPEG's artefacts can reach
_BLOCKING = 1.0  # the deviation that they add to a smooth image
# An enlargement has under this much variance in the frequencies that it added, as a share of that
# in the octave below. Upscaled photographs give up to 0.1, and real ones 0.2 or more.
_MAX_ADDED_DETAIL = 0.15
# Upscaling also weakens the original's top octave, to about 0.8. A thumbnail gives 1 or more.
_MAX_RETAINED_DETAIL = 0.95
# A lossless thumbnail that was made with another filter leaves this share of it unexplained.
_FILTER_MISMATCH = 0.05
# One made by nearest neighbours leaves about this share of its sampling noise unexplained too.
_JITTER_SHARE = 0.5


class Match(NamedTuple):
    """How a source relates to its copy."""

    score: float  # the correlation of their edges
    complete: bool  # whether the source has all of the copy's area and fine detail
    zoomed: bool  # whether the source is a part of the copy's frame, on finer pixels
    upscaled: bool  # whether the source is an enlargement of the copy


def confirm(source: Original, copy: Original, matrix: np.ndarray) -> Match | None:
    """Returns how two images match, or None if they differ anywhere that both of them show.

    The source, which has as many frames, is resampled on the copy's pixels. `matrix` is a rough
    alignment [3, 3], from the copy's preview to the source's.
    """
    previews = source.mean_preview(), copy.mean_preview()
    pair = Pair(*previews, alignment.from_unit_frames(matrix, *previews))
    coarsest, *finer = alignment.pyramid_factors(pair.target, _COARSEST_ALIGNED)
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
            exact = second.is_deep and alignment.is_lossless(pair.matrix)
            for source_plane, copy_plane, chroma in planes:
                own = Pair(source_plane, copy_plane, pair.matrix)
                if (finest := _finest_if_alike(own, chroma, exact)) is None:
                    return None
                complete &= not finest.copy_shows_more()
                complete &= chroma or not finest.copy_is_sharper()
    upscaled = _is_upscaled(pair, source.is_lossy and not copy.is_lossy)
    return Match(score, complete, alignment.is_zoomed(pair), upscaled)


def _finest_if_alike(pair: Pair, chroma: bool, exact: bool) -> "Comparison | None":
    """Compares two planes from coarse to fine; returns the last comparison, if all agree."""
    finest = _CHROMA_FACTOR if chroma and not exact else 1
    for factor in alignment.pyramid_factors(pair.target, _COARSEST_COMPARED):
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


class Comparison:
    """A copy beside its source, which is resampled on the copy's pixels, `factor` times smaller.

    A `chroma` plane is a colour difference, for which no change of gain or offset is allowed.
    """

    def __init__(self, pair: Pair, factor: int = 1, chroma: bool = False) -> None:
        pair = pair.reduced(factor)[0]
        self._chroma = chroma
        self._flat_error = (_FLAT_ERROR + _RINGING / factor) * (_CHROMA_LENIENCE if chroma else 1)
        self.source, self.copy = alignment.warp(*pair), pair.target
        self._depth = alignment.depth_inside(*pair)
        self._interpolated = not alignment.is_lossless(pair.matrix)
        self.overlap = self._depth > _MARGIN * self._interpolated
        if self._interpolated:
            # The edge of a rotation's fill rings into the picture.
            self.overlap &= ~ndimage.maximum_filter(self._depth < -0.5, 2 * _FILL_REACH + 1)
        if self._interpolated and factor > 1:
            # The reducing filter was cut short at the copy's edge, but not there in the source.
            self.overlap[[0, -1]] = self.overlap[:, [0, -1]] = False
        self.is_testable = self.overlap.sum() >= _LEAST_OVERLAP
        self._weight = ndimage.gaussian_filter(self.overlap.astype(np.float32), 1) + 1e-6
        # Each is [2, H, W]: the source's, and the copy's.
        self._smooth = np.stack([self._blur(self.source), self._blur(self.copy)])
        self._edges = np.stack([(each - self._blur(each)) * self.overlap for each in self._smooth])

    def _blur(self, plane: np.ndarray) -> np.ndarray:
        """Blurs by one pixel within the overlap, and leaves the rest as the source has it."""
        blurred = ndimage.gaussian_filter(plane * self.overlap, 1) / self._weight
        return np.where(self.overlap, blurred, self.source)

    def correlation(self) -> float:
        """Returns the correlation of their edges."""
        source, copy = self._edges.reshape(2, -1)
        return float(source @ copy / (np.linalg.norm(source) * np.linalg.norm(copy) + 1e-9))

    def agrees(self, finest: bool) -> bool:
        """Whether the whole overlap agrees. The `finest` scale is also held to its noise."""
        if not self.is_testable:
            return True
        deviations = self._smooth[:, self.overlap].std(1)
        most = (1 + _MOST_GAIN) * deviations.min() + _CONTRAST_ERROR
        if not self._chroma and deviations.max() > most:
            return False
        # Compression errs most at strong edges. Where those agree exactly, as a burnt-in scale bar
        # does between two different images, the pair has no noise to excuse a difference with.
        weights = np.square(np.abs(self._edges).min(0)[self.overlap]) + 1e-6
        difference = (self._smooth[1] - self._smooth[0])[self.overlap]
        residuals = [np.abs(difference), np.abs(difference - self._change_of_tone(difference))]
        noises = [_weighted_median(each, weights) for each in residuals]
        residual = residuals[np.argmin(noises)]
        noise_limit = _ROUNDING + _NOISE_MEDIANS * min(noises) if finest else np.inf
        if residual.max() <= min(self._flat_error, noise_limit):
            return True
        contrast = np.maximum(*map(_local_range, self._smooth))[self.overlap]
        is_simple = not self._chroma and (weights > 1).sum() < _FEW_EDGES
        least = np.interp(max(self.copy.shape), _SIMPLE_SIDES, _SIMPLE_CORRELATIONS)
        edge_error = 0 if is_simple and self.correlation() < least else _EDGE_ERROR
        limit = np.minimum(
            self._flat_error + edge_error * contrast,
            noise_limit + _INTERPOLATION_ERROR * self._interpolated * contrast,
        )
        return bool((residual <= limit).all())

    def _change_of_tone(self, difference: np.ndarray) -> np.ndarray:
        """Returns the part of a difference [n] that sharpness, contrast and brightness explain."""
        source = self._smooth[0][self.overlap]
        columns = np.stack([self._edges[0][self.overlap], source - source.mean()])
        limits = np.array([_MOST_SHARPENING, _MOST_GAIN], np.float32)
        offset = difference.mean().clip(-_MOST_OFFSET, _MOST_OFFSET)
        if self._chroma:
            columns, limits, offset = columns[:1], limits[:1], 0
        weights = np.linalg.lstsq(columns @ columns.T, columns @ (difference - offset))[0]
        return weights.clip(-limits, limits) @ columns + offset

    def _fine_detail(self) -> np.ndarray:
        return (np.stack([self.source, self.copy]) - self._smooth) * self.overlap

    def are_separate_exposures(self) -> bool:
        """Whether each has noise of its own, as two frames of a still or dark scene do."""
        source, copy = self._fine_detail()
        first, second, shared = (
            ndimage.uniform_filter(product, _WINDOW)[self.overlap]
            for product in (source * source, copy * copy, source * copy)
        )
        less, more = np.minimum(first, second), np.maximum(first, second)
        unrelated = shared < _UNRELATED * np.sqrt(np.abs(first * second))
        unrelated &= (less > _LEAST_DETAIL) & (more < _LIKE_NOISE * less)
        return bool(unrelated.sum() > _MOST_UNRELATED * (more > _LEAST_DETAIL).sum())

    def copy_is_sharper(self) -> bool:
        """Whether the copy has fine detail that the source lacks."""
        source, copy = np.square(self._fine_detail()).sum((1, 2)) / max(self.overlap.sum(), 1)
        return bool(copy > _MOST_SHARPER**2 * source + _BLOCKING**2)

    def copy_shows_more(self) -> bool:
        """Whether the copy has more than a plain fill beyond the source's frame."""
        # Colour bleeds further across the edge of a fill than brightness does.
        beyond = self._depth < -(_WINDOW / 2 if self._chroma else 1)
        if not beyond.any():
            return False
        smooth = ndimage.gaussian_filter(self.copy, 1)
        away = np.abs(smooth[beyond] - np.median(smooth[beyond]))
        allowed = self._flat_error + 2 * _EDGE_ERROR * _local_range(smooth)[beyond]
        return bool((away > allowed).any())


def _is_upscaled(pair: Pair, only_source_is_lossy: bool) -> bool:
    """Returns whether the source is an enlargement of the target, and not its original.

    An enlargement has next to no detail that is finer than the target's pixels. Neither has a
    soft original, so the source must also be the worse of the two on the target's pixels: blurred
    by interpolation, or marked by compression artefacts that the target lacks.
    """
    if (scale := alignment.magnification(pair.matrix)) < alignment.SAME_SCALE:
        return False
    added = _high_pass(pair.source, scale)
    below = _high_pass(alignment.shrink(pair.source, scale)[0], 2)
    if added.var() > _MAX_ADDED_DETAIL * below.var() + _BLOCKING**2:
        return False
    aligned = Comparison(pair)
    inside = aligned.overlap
    gain = aligned.copy[inside].std() / (aligned.source[inside].std() + 1e-6)
    large, small = (_high_pass(x, 2)[inside] for x in (gain * aligned.source, aligned.copy))
    shared = np.mean(large * small)
    if large.var() < _MAX_RETAINED_DETAIL * shared - _LEAST_DETAIL:
        return True
    artefacts = large.var() - shared**2 / (small.var() + 1e-6)
    # A nearest-neighbour thumbnail rounds its sampling positions, with a variance of 1/12.
    jitter = np.square(np.gradient(aligned.source)).sum(0)[inside].mean() / (12 * scale**2)
    allowed = _FILTER_MISMATCH * large.var() + _JITTER_SHARE * jitter + _LEAST_DETAIL
    return only_source_is_lossy and bool(artefacts > allowed)


def _high_pass(plane: np.ndarray, factor: float) -> np.ndarray:
    """Returns the detail of [H, W] that is lost when it is made `factor` times smaller."""
    smaller = Image.fromarray(alignment.shrink(plane, factor)[0])
    return plane - np.asarray(smaller.resize(plane.shape[::-1], Image.Resampling.LANCZOS))


def _local_range(plane: np.ndarray) -> np.ndarray:
    return ndimage.morphological_gradient(plane, _WINDOW)


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    # An even sample is as good, and spares sorting a whole photograph.
    step = len(values) // 200_000 + 1
    return float(np.quantile(values[::step], 0.5, weights=weights[::step], method="inverted_cdf"))
