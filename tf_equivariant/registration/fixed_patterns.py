"""Estimating and removing fixed-pattern noise: what a camera adds to every frame of a movie.

Hot pixels, column noise, dust, a beam stop and a timestamp stay in place while the scene drifts, so
they pull a match toward no motion. `find_sensor_patterns` finds them as detail in the movie's mean
that hardly varies over time. A still scene looks the same, and `tracking` tells the two apart.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from scipy import fft, ndimage

from tf_equivariant.registration.interference import find_waves, without_waves
from tf_equivariant.registration.resampling import Pyramid, levels_of, standardised

# A hot pixel differs from its neighbours by this multiple of their range, which spares edges.
_HOT_RANGES = 2.0
# This multiple of the image's median range is added, which spares noise.
_HOT_DEVIATIONS = 5.0
# Columns or rows are striped if their offsets are this many standard errors from zero.
_STRIPE_ERRORS = 3.0
# Stripes too faint to pull a match are ignored: those below this share of the median gradient.
_STRIPE_SHARE = 0.15
# A step between two lines is an edge, and not their offsets, beyond this many median deviations.
_OUTLIER_DEVIATIONS = 6.0
# The variance of the pixels' own offsets matters from this share of the temporal noise's.
_PIXEL_NOISE_SHARE = 0.1
# A gradient is fixed if its mean's energy is this multiple of its variance over time.
_FIXED_RATIO = 6.0
# Beside a bright scene, that ratio must also be this multiple of the scene's own.
_ABOVE_SCENE = 4.0
# Beside a faint scene, this lower ratio is enough next to such places, for the soft rim of a speck.
_RIM_RATIO = 2.0
# The scene is taken to be this share of the frame, where it varies most. A few beads fill that.
_SCENE_SHARE = 0.02
# The pyramid levels that are searched: specks of up to about 30 px are found.
_LEVELS = 4
# Fixed detail that covers more of the frame than this is a scene that is still.
_MOST_MASKED = 0.6
# A timestamp's changing digits lie within this share of the side from its fixed ones.
_OVERLAY_REACH = 0.15
# They have at least this share of the fixed digits' gradient energy.
_OVERLAY_CONTRAST = 0.25
# They also have this multiple of the frame's 80th percentile of gradient energy.
_OVERLAY_PROMINENCE = 30.0
# Gradients that are even over this share of the side are light, such as a glow or vignetting.
_LIGHT_SCALE = 0.125
# The scene is hidden where the variance is below this share of what a tenth of the frame reaches.
_HIDDEN_VARIANCE = 0.03
# The side, in pixels, of the smallest hidden area, and the width of the ramp around one.
_HIDDEN_SIDE = 7
# The deviation, in pixels, of the blur that reveals a faint scene or hides pixels' offsets.
_BLUR = 1.5
_TINY = 1e-12

# Each call yields the same few frames [H, W, C] of one size, from all through a movie.
Sample = Callable[[], Iterator[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class SensorPattern:
    """What is to be removed from each frame. Arrays are [C, H, W], or None for nothing."""

    shape: tuple[int, ...]  # a frame's (H, W, C)
    hot_pixels: np.ndarray | None = None  # also dead ones
    bars: bool = False
    striped_axes: tuple[int, ...] = ()  # 1 for column noise, and 2 for row noise
    pixel_offsets: np.ndarray | None = None  # in `standardised` units
    mask: np.ndarray | None = None  # dust, the edges of a beam stop or an aperture, and overlays
    visibility: np.ndarray | None = None  # 0 where the scene is hidden, and rising to 1 around it
    blurred: bool = False

    @property
    def area(self) -> float:
        """The share of the frame that it covers."""
        if self.bars or self.striped_axes or self.pixel_offsets is not None:
            return 1.0
        return sum(float(x.mean()) for x in (self.hot_pixels, self.mask) if x is not None)

    def removed_from(self, frame: np.ndarray) -> np.ndarray:
        """Returns float32 [H, W, C], in arbitrary units. A frame of another shape is unchanged."""
        if np.atleast_3d(frame).shape != self.shape:
            return frame
        planes = standardised(self.repaired(frame))
        if self.pixel_offsets is not None:
            planes = planes - self.pixel_offsets
        if self.mask is not None:
            planes = _flattened(planes, self.mask)
        if self.blurred:
            planes = ndimage.gaussian_filter(planes, _BLUR, axes=(1, 2))
        if self.visibility is not None:
            planes *= self.visibility
        return planes.transpose(1, 2, 0)

    def repaired(self, frame: np.ndarray) -> np.ndarray:
        """Returns a frame [H, W, C] without hot pixels, bars and stripes."""
        planes = standardised(frame)
        if self.hot_pixels is not None:
            planes = np.where(self.hot_pixels, _local_mean(planes, ~self.hot_pixels, 3), planes)
        for axis in self.striped_axes:
            planes = planes - _stripes(planes, axis)
        if self.bars:
            planes = np.stack([without_waves(plane) for plane in planes])
        return planes.transpose(1, 2, 0)


def find_sensor_patterns(sample: Sample) -> list[SensorPattern]:
    """Returns up to two guesses at what is fixed to the sensor. It holds one frame at a time.

    The first suits a bright scene, and masks only what is far steadier than the scene is. The
    second suits a faint one: it masks all that is steady, and blurs the noise.
    """
    defects, typical = _find_defects(sample)
    if defects is None:
        return []
    moments = _Moments()
    for frame, is_typical in zip(sample(), typical, strict=True):
        if is_typical:
            moments.add(Pyramid(defects.repaired(frame)))
    if moments.count < 2:
        return []
    offsets, patterns = _pixel_offsets(moments), []
    for faint in False, True:
        mask = _fixed_mask(moments, offsets, faint)
        pattern = dataclasses.replace(
            defects,
            pixel_offsets=offsets,
            mask=mask,
            visibility=None if mask is None else _visibility(moments, mask),
            blurred=faint or offsets is not None,
        )
        patterns.append(pattern)
    return [pattern for pattern in patterns if pattern.area]


def _find_defects(sample: Sample) -> tuple[SensorPattern | None, np.ndarray]:
    """Returns the hot pixels, bars and stripes; and which frames are not blank or unrelated."""
    total, thumbnails, stripes, bars = np.zeros((), np.float32), [], [], []
    for frame in sample():
        pyramid = Pyramid(frame)
        planes = pyramid.levels[0]
        total = total + planes
        thumbnails.append(pyramid.levels[-1].ravel())
        stripes.append([_is_striped(planes, axis) for axis in (1, 2)])
        bars.append(any(find_waves(plane) for plane in planes))
    if len(thumbnails) < 2:
        return None, np.array([])
    similarities = np.array(thumbnails) @ np.median(thumbnails, 0)
    hot = _hot_pixels(total)
    axes = tuple((np.flatnonzero(np.mean(stripes, 0) >= 0.5) + 1).tolist())
    pattern = SensorPattern(frame.shape, hot if hot.any() else None, any(bars), axes)
    return pattern, similarities > 0.5 * np.median(similarities)


def _hot_pixels(mean: np.ndarray) -> np.ndarray:
    """Returns where single pixels, or pairs, stand far above or below their neighbours."""
    low, middle, high = (
        ndimage.rank_filter(mean, rank, 3, mode="mirror", axes=(1, 2)) for rank in (2, 4, 6)
    )
    deviation = np.median(high - low, (1, 2), keepdims=True)
    return np.abs(mean - middle) > _HOT_RANGES * (high - low) + _HOT_DEVIATIONS * deviation + 1e-3


def _is_striped(planes: np.ndarray, axis: int) -> bool:
    """Whether most lines along an axis differ from their neighbours by an offset of their own."""
    # A second difference leaves out a scene's smooth gradients.
    steps = np.diff(planes, 2, 3 - axis)
    # Medians, since a timestamp changes the mean of each column that it crosses.
    offsets = np.median(np.abs(np.median(steps, axis)), 1)
    share = max(_STRIPE_SHARE, _STRIPE_ERRORS / np.sqrt(planes.shape[axis]))
    strong = offsets > share * np.median(np.abs(steps), (1, 2)) + 1e-6
    # Differencing enlarges independent offsets, and shrinks the profile of a smooth scene.
    gradients = np.median(np.abs(np.median(np.diff(planes, 1, 3 - axis), axis)), 1)
    return bool((strong & (offsets > gradients)).any())


def _stripes(planes: np.ndarray, axis: int) -> np.ndarray:
    """Returns each line's offset, from its mean step to the line before, with outliers clipped."""
    steps = np.diff(planes, axis=3 - axis, prepend=0)
    usual = np.median(steps, axis, keepdims=True)
    limit = _OUTLIER_DEVIATIONS * np.median(np.abs(steps - usual), (1, 2), keepdims=True)
    means = usual + (steps - usual).clip(-limit, limit).mean(axis, keepdims=True)
    return np.cumsum(means, 3 - axis, np.float32)


class _Moments:
    """Running sums over frames, from which the mean and the variance over time follow."""

    def __init__(self) -> None:
        self.count = 0
        self._planes = self._fine_power = np.zeros((), np.float32)
        self._energies: list[np.ndarray] = []

    def add(self, frame: Pyramid) -> None:
        energies = [_gradient_energy(planes) for planes in frame.levels[:_LEVELS]]
        for total, each in zip(energies, self._energies, strict=False):
            total += each
        self._energies = energies
        self._planes = self._planes + frame.levels[0]
        self._fine_power = self._fine_power + _fine_power(frame.levels[0])
        self.count += 1

    @property
    def mean(self) -> np.ndarray:
        return self._planes / self.count

    def fine_variance(self) -> np.ndarray:
        """Returns each channel's variance over time at the highest frequencies, [C]."""
        return self._unbiased(self._fine_power / self.count - _fine_power(self.mean))

    def gradient_variances(self) -> Iterator[np.ndarray]:
        """Yields the variance over time of the gradients on each level, [C, h, w]."""
        means = levels_of(self.mean)
        for energy, mean in zip(self._energies, means, strict=False):
            yield self._unbiased(energy / self.count - _gradient_energy(mean))

    def _unbiased(self, variance: np.ndarray) -> np.ndarray:
        return variance.clip(0) * self.count / (self.count - 1)


def _pixel_offsets(moments: _Moments) -> np.ndarray | None:
    """Returns the Wiener estimate of white fixed-pattern noise, if there is enough to matter."""
    noise = moments.fine_variance()
    variances = _fine_power(moments.mean) - noise / moments.count
    variances *= variances > _PIXEL_NOISE_SHARE * noise + 1e-6
    if not variances.any():
        return None
    spectrum = fft.dctn(moments.mean, axes=(1, 2), norm="ortho")
    power = ndimage.uniform_filter(np.square(spectrum), 9, axes=(1, 2))
    gains = np.minimum(variances[:, None, None] / (power.clip(0) + _TINY), 1)
    return fft.idctn(gains * spectrum, axes=(1, 2), norm="ortho")


def _fine_power(planes: np.ndarray) -> np.ndarray:
    """Returns the variance [C] of white noise that has the planes' power at high frequencies."""
    # Second differences both ways leave little of a scene, and multiply the variance by 36.
    detail = np.abs(np.diff(np.diff(planes, 2, 1), 2, 2)) / 6
    # A median, so that a few sharp edges do not count. A normal variable's is 0.6745 deviations.
    return np.square(np.median(detail, (1, 2)) / 0.6745)


def _fixed_mask(
    moments: _Moments, pixel_offsets: np.ndarray | None, faint: bool
) -> np.ndarray | None:
    """Returns where the mean has gradients that hardly vary over time, or None if nowhere."""
    mean = moments.mean if pixel_offsets is None else moments.mean - pixel_offsets
    mask = np.zeros(mean.shape, bool)
    for level, variance in enumerate(moments.gradient_variances()):
        # What a finer level has found would otherwise be found again, with a wider margin.
        fixed = _gradient_energy(levels_of(_flattened(mean, mask))[level])
        known = levels_of(mask.astype(np.float32))[level] > 0
        found = np.stack(
            [_fixed_places(*x, faint) for x in zip(fixed, variance, known, strict=True)]
        )
        rows, columns = (
            np.minimum(np.arange(mean.shape[axis]) >> level, found.shape[axis] - 1)
            for axis in (1, 2)
        )
        wider = mask | found[:, rows][:, :, columns]
        if wider.mean((1, 2)).max() > _MOST_MASKED:
            break
        mask = wider
    return mask if mask.any() else None


def _fixed_places(
    fixed: np.ndarray, variance: np.ndarray, known: np.ndarray, faint: bool
) -> np.ndarray:
    """Returns a mask [h, w] for one channel on one level.

    Args:
        fixed: The energy of the mean's gradients.
        variance: The gradients' variance over time.
        known: What is masked already. It is not the scene, though a timestamp varies much.
        faint: Whether to take the scene for too faint to be mistaken for fixed detail.
    """
    fixed, variance = (ndimage.uniform_filter(each, 3).clip(0) for each in (fixed, variance))
    ratios = fixed / (np.maximum(variance, np.median(variance)) + 1e-4 * fixed.mean() + _TINY)
    found = ratios > _FIXED_RATIO
    if faint:
        found |= (ratios > _RIM_RATIO) & ndimage.maximum_filter(found | known, 5)
    else:
        # Against the surroundings, since shot noise also varies most where the light is brightest.
        usual = ndimage.uniform_filter(variance, max(min(variance.shape) // 4, 1))
        varying = variance * ~known / (np.maximum(usual, variance.mean()) + _TINY)
        scene = np.median(ratios[varying >= np.quantile(varying, 1 - _SCENE_SHARE)])
        found &= ratios > _ABOVE_SCENE * scene
    if not found.any():
        return found
    total, reach = fixed + variance, 2 * round(_OVERLAY_REACH * np.sqrt(fixed.size)) + 1
    beside = ndimage.maximum_filter(fixed * found, reach)
    least = _OVERLAY_PROMINENCE * np.quantile(total, 0.8)
    found |= (beside > least) & (total > np.maximum(_OVERLAY_CONTRAST * beside, least))
    return ndimage.maximum_filter(found, 3)


def _visibility(moments: _Moments, mask: np.ndarray) -> np.ndarray:
    """Returns weights [C, H, W] that blank what lies behind a beam stop or outside an aperture.

    Such places have little noise, so whatever flattening leaves in them would count for much.
    """
    variance = next(moments.gradient_variances()) * ~mask
    variance = ndimage.uniform_filter(variance, _HIDDEN_SIDE, axes=(1, 2))
    most = np.quantile(variance, 0.9, (1, 2), keepdims=True)
    visible = np.float32(variance >= _HIDDEN_VARIANCE * most)
    return ndimage.uniform_filter(visible, _HIDDEN_SIDE, axes=(1, 2))


def _flattened(planes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns [C, H, W] with no gradients inside the mask, and without its smooth light.

    The gradients are edited and then integrated by solving Poisson's equation. Unlike filling the
    mask in, that also removes the step across an edge, such as an aperture's.
    """
    window = 2 * round(_LIGHT_SCALE * np.sqrt(planes[0].size) / 2) + 3
    divergence = np.zeros_like(planes)
    for axis in 1, 2:
        kept = ~(np.delete(mask, 0, axis) | np.delete(mask, -1, axis))
        gradients = np.diff(planes, axis=axis)
        gradients = (gradients - _local_mean(gradients, kept, window)) * kept
        divergence += np.diff(gradients, axis=axis, prepend=0, append=0)
    down, across = (2 * np.cos(np.pi * np.arange(side) / side) - 2 for side in planes.shape[1:])
    # The last term damps what the mask's borders add at the scale of the light.
    eigenvalues = np.float32(down[:, None] + across - 4 / window**2)
    return fft.idctn(fft.dctn(divergence, axes=(1, 2)) / eigenvalues, axes=(1, 2))


def _local_mean(planes: np.ndarray, kept: np.ndarray, window: int) -> np.ndarray:
    """Returns the mean of the kept values in a square around each of [C, H, W]."""
    total = ndimage.uniform_filter(planes * kept, window, axes=(1, 2))
    return total / ndimage.uniform_filter(kept.astype(np.float32), window, axes=(1, 2)).clip(1e-3)


def _gradient_energy(planes: np.ndarray) -> np.ndarray:
    down, across = np.gradient(planes, axis=(1, 2))
    return np.square(down) + np.square(across)
