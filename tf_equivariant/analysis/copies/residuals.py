"""Judges whether two aligned planes differ by no more than compression and resampling explain.

Each test is local, or counts area rather than contrast, so an overlay that two images share
cannot outweigh a faint difference elsewhere. Intensities are in steps of 8-bit data. The limits
lie just above what JPEG of quality 60 leaves in the copies that `benchmarks/duplicates.py` plants.
"""

import numpy as np
from scipy import ndimage

from tf_equivariant.analysis.copies import warping

# A residual may be this large where the image is flat. The second part is ringing, which averages
# out as the planes are reduced.
_FLAT_ERROR = 3.0
_RINGING = 5.0
_CHROMA_LENIENCE = 1.75  # codecs quantise and subsample colour more than brightness
_EDGE_ERROR = 0.12  # of the local range of intensities, which resampling adds at an edge
# Simple objects, such as two rods, look alike by chance. They get that allowance only if their
# edges correlate better than look-alikes' do.
_FEW_EDGES = 1_000  # pixels
_SIMPLE_CORRELATIONS = 0.95, 0.976  # aliasing lowers it in a tiny copy
_SIMPLE_SIDES = 16, 28  # pixels on the longer side, at which those two hold
_WINDOW = 9  # pixels; a JPEG block spreads its errors this far
# A residual may also not stand out from the pair's own noise: so many medians, plus rounding.
_NOISE_MEDIANS = 14
_ROUNDING = 2.0
_INTERPOLATION_ERROR = 0.05  # of the local range, which is added unless whole pixels were moved
_MOST_GAIN = 0.2  # the share by which a copy's contrast may differ
_CONTRAST_ERROR = 0.1  # the deviation that rounding adds to a flat plane, once it is blurred
_MOST_OFFSET = 40  # the steps by which its mean may; about what that gain does to a light image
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


class Comparison:
    """A copy beside its source, which is resampled on the copy's pixels, `factor` times smaller.

    A `chroma` plane is a colour difference, for which no change of gain or offset is allowed.
    """

    def __init__(self, pair: warping.Pair, factor: int = 1, chroma: bool = False) -> None:
        pair = pair.reduced(factor)[0]
        self._chroma = chroma
        self._flat_error = (_FLAT_ERROR + _RINGING / factor) * (_CHROMA_LENIENCE if chroma else 1)
        self.source, self.copy = warping.warp(*pair), pair.target
        self._depth = warping.depth_inside(*pair)
        self._interpolated = not warping.is_lossless(pair.matrix)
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
        if (
            not self._chroma
            and deviations.max() > (1 + _MOST_GAIN) * deviations.min() + _CONTRAST_ERROR
        ):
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


def _local_range(plane: np.ndarray) -> np.ndarray:
    return ndimage.morphological_gradient(plane, _WINDOW)


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    # An even sample is as good, and spares sorting a whole photograph.
    step = len(values) // 200_000 + 1
    return float(np.quantile(values[::step], 0.5, weights=weights[::step], method="inverted_cdf"))
