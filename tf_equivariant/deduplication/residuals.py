"""Judges whether two aligned planes differ by no more than compression and resampling explain.

Each test is local, or counts area rather than contrast, so an overlay that two images share
cannot outweigh a faint difference elsewhere. Intensities are in steps of 8-bit data. The limits
lie just above what JPEG of quality 60 leaves in the copies that `benchmarks/duplicates.py` plants.

Aligns one image to another by Lucas–Kanade steps, and resamples it on the other's pixels.

Matrices [3, 3] here are in pixels. They take (x, y, 1) in the target to the same point in the
source, measured from the outer corner of the first pixel, so that they scale with the image.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

SAME_SCALE = 1.1  # the ratio of pixel sizes up to which two images count as equally fine
_STEPS = 3  # Gauss–Newton steps at each scale; the coarser scale has left under a pixel to go
_MOST_POINTS = 5_000  # the steepest pixels, which are ample for six parameters
_SMOOTHING = 0.8  # pixels; it keeps aliasing and compression noise out of the gradients
_SNAP = 0.15  # pixels; a transformation this close to a lossless one is taken to be that one


def from_unit_frames(matrix: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Converts a matrix between two images' square previews to one between their pixels."""

    def to_pixels(image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        longer = max(height, width)
        return np.array([[longer, 0, width], [0, longer, height], [0, 0, 2]]) / 2

    return to_pixels(source) @ matrix @ np.linalg.inv(to_pixels(target))


def magnification(matrix: np.ndarray) -> float:
    """Returns how many of the source's pixels span one of the target's."""
    return float(np.sqrt(abs(np.linalg.det(matrix))))


def _shrink(plane: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 [H, W] made `factor` times smaller, and the matrix back to its old pixels."""
    height, width = plane.shape
    size = max(round(width / factor), 1), max(round(height / factor), 1)
    if size[0] >= width and size[1] >= height:
        return plane, np.eye(3)
    smaller = Image.fromarray(plane).resize(size, Image.Resampling.LANCZOS)
    return np.asarray(smaller), np.diag([width / size[0], height / size[1], 1])


def pyramid_factors(plane: np.ndarray, coarsest: int) -> list[int]:
    """Returns the powers of two, down to 1, that leave [H, W] at least `coarsest` pixels long."""
    halvings = int(np.log2(max(max(plane.shape) / coarsest, 1)))
    return [2**power for power in range(halvings, -1, -1)]


class Pair(NamedTuple):
    """Two planes, float32 [H, W], and the matrix from the target's pixels to the source's."""

    source: np.ndarray
    target: np.ndarray
    matrix: np.ndarray

    def reduced(self, factor: int) -> tuple["Pair", np.ndarray, np.ndarray]:
        """Shrinks the target, and the source to match. Also returns each one's matrix back."""
        target, to_target = _shrink(self.target, factor)
        scale = factor * magnification(self.matrix)
        source, to_source = _shrink(self.source, scale if scale > SAME_SCALE else 1)
        matrix = np.linalg.solve(to_source, self.matrix @ to_target)
        return Pair(source, target, matrix), to_source, to_target

    def aligned(self, factor: int) -> "Pair":
        """Returns the pair with a better matrix, found on planes `factor` times smaller."""
        small, to_source, to_target = self.reduced(factor)
        return self._replace(matrix=to_source @ _refine(*small) @ np.linalg.inv(to_target))


def corners(plane: np.ndarray) -> np.ndarray:
    """Returns the four corners of [H, W] as columns of x, y and 1."""
    height, width = plane.shape
    return np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]], float)


def depth_inside(source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns how far each target pixel's centre is inside the source, in the source's pixels."""
    rows, columns = (np.arange(side, dtype=np.float32) + 0.5 for side in target.shape)
    x, y = (a * columns + b * rows[:, None] + c for a, b, c in matrix[:2].astype(np.float32))
    height, width = source.shape
    return np.minimum(np.minimum(x, width - x), np.minimum(y, height - y))


def is_lossless(matrix: np.ndarray) -> bool:
    """Whether it only moves whole pixels, as a crop, a reflection or a quarter rotation does."""
    return bool((matrix == matrix.round()).all() and np.abs(matrix[:2, :2]).sum() == 2)


def warp(source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns the source [H, W] on the target's pixels, by cubic splines."""
    linear = matrix[1::-1, 1::-1]
    offset = matrix[1::-1, 2] + linear.sum(1) / 2 - 0.5
    order = 0 if is_lossless(matrix) else 3
    return ndimage.affine_transform(
        source, linear, offset, target.shape, order=order, mode="mirror"
    )


def _refine(source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns a better affine matrix between two planes [H, W], whatever their gain and offset."""
    rows, columns = np.nonzero(depth_inside(source, target, matrix)[1:-1, 1:-1] > 1)
    if not len(rows):
        return matrix
    source = ndimage.gaussian_filter(source, _SMOOTHING * magnification(matrix))
    target = ndimage.gaussian_filter(target, _SMOOTHING)
    down, right = (slope[rows + 1, columns + 1] for slope in np.gradient(target))
    steepest = np.argpartition(-np.hypot(down, right), min(_MOST_POINTS, len(rows) - 1))
    down, right, rows, columns = (x[steepest[:_MOST_POINTS]] for x in (down, right, rows, columns))
    points = np.stack([columns + 1.5, rows + 1.5, np.ones(len(rows))])
    wanted = target[rows + 1, columns + 1].astype(float)
    # The inverse compositional form: the Jacobian is the target's, so it is inverted only once.
    solver = np.linalg.pinv(np.vstack([right * points, down * points, wanted, points[2]]).T)
    coefficients = ndimage.spline_filter(source, output=np.float32)
    # Resizing rounds each side to whole pixels. More stretch would let one object pass for another.
    most_stretch = 1 + 1 / min(*source.shape, *target.shape)
    for _ in range(_STEPS):
        places = (matrix @ points)[1::-1] - 0.5
        found = ndimage.map_coordinates(coefficients, places, prefilter=False, mode="mirror")
        *change, gain, _ = solver @ found
        if gain <= 0:
            break
        step = np.eye(3) + np.pad(np.reshape(change, (2, 3)) / gain, [(0, 1), (0, 0)])
        if np.linalg.det(step) < 0.5:  # The images are unrelated, and the fit has diverged.
            break
        matrix = _unstretched(matrix @ np.linalg.inv(step), points.mean(1), most_stretch)
    return _snapped(matrix, points)


def _unstretched(matrix: np.ndarray, centre: np.ndarray, most: float) -> np.ndarray:
    """Limits the ratio of the matrix's two scales to `most`, and keeps `centre` [3] in place."""
    left, scales, right = np.linalg.svd(matrix[:2, :2])
    mean, limited = np.sqrt(scales.prod()), matrix.copy()
    limited[:2, :2] = left * scales.clip(mean / np.sqrt(most), mean * np.sqrt(most)) @ right
    limited[:, 2] += (matrix - limited) @ centre
    return limited


def _snapped(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the lossless matrix that moves the points [3, n] as this one does, if any does."""
    centre, whole = points.mean(1), matrix.round()
    whole[:, 2] += ((matrix - whole) @ centre).round()
    error = np.sqrt(np.square((matrix - whole) @ points).sum(0).mean())
    return whole if is_lossless(whole) and error < _SNAP else matrix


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
# An enlargement has under this much variance in the frequencies that it added, as a share of that
# in the octave below. Upscaled photographs give up to 0.1, and real ones 0.2 or more.
_MAX_ADDED_DETAIL = 0.15
# Upscaling also weakens the original's top octave, to about 0.8. Beside a thumbnail it is 1 or more.
_MAX_RETAINED_DETAIL = 0.95
# Reducing an original and its lossless thumbnail by different filters leaves this share unexplained.
_FILTER_MISMATCH = 0.05


class Comparison:
    """A copy beside its source, which is resampled on the copy's pixels, `factor` times smaller.

    A `chroma` plane is a colour difference, for which no change of gain or offset is allowed.
    """

    def __init__(self, pair: Pair, factor: int = 1, chroma: bool = False) -> None:
        pair = pair.reduced(factor)[0]
        self._chroma = chroma
        self._flat_error = (_FLAT_ERROR + _RINGING / factor) * (_CHROMA_LENIENCE if chroma else 1)
        self.source, self.copy = warp(*pair), pair.target
        self._depth = depth_inside(*pair)
        self._interpolated = not is_lossless(pair.matrix)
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


def is_upscaled(pair: Pair, only_source_is_lossy: bool) -> bool:
    """Returns whether the source is an enlargement of the target, and not its original.

    An enlargement has next to no detail that is finer than the target's pixels. Neither has a
    soft original, so the source must also be the worse of the two on the target's pixels: blurred
    by interpolation, or marked by compression artefacts that the target lacks.
    """
    if (scale := magnification(pair.matrix)) < SAME_SCALE:
        return False
    added, below = _high_pass(pair.source, scale), _high_pass(_shrink(pair.source, scale)[0], 2)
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
    return only_source_is_lossy and bool(artefacts > _FILTER_MISMATCH * large.var() + _LEAST_DETAIL)


def _high_pass(plane: np.ndarray, factor: float) -> np.ndarray:
    """Returns the detail of [H, W] that is lost when it is made `factor` times smaller."""
    smaller = Image.fromarray(_shrink(plane, factor)[0])
    return plane - np.asarray(smaller.resize(plane.shape[::-1], Image.Resampling.LANCZOS))


def _local_range(plane: np.ndarray) -> np.ndarray:
    return ndimage.morphological_gradient(plane, _WINDOW)


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    # An even sample is as good, and spares sorting a whole photograph.
    step = len(values) // 200_000 + 1
    return float(np.quantile(values[::step], 0.5, weights=weights[::step], method="inverted_cdf"))
