"""Checking that a match is the only one, by the peaks of the normalised cross-correlation.

Two aligned images can agree closely and still be wrongly aligned: a lattice fits one period off,
and any round blob fits any other. So the match's peak is compared with two others. The **rival** is
the best peak at another shift. The **decoy** is the best peak of the frame rotated by 180°, which
has the same kinds of features in another arrangement, and so shows what chance achieves.
`compare_peaks` measures both.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage
from scipy.special import expit

from tf_equivariant.registration.resampling import Pyramid, sample, to_level

# A rival or a decoy that reaches this share of the match's correlation is as good as the match.
_TIE = 0.9
# The confidence falls from near 1 to near 0 over a few times this change in that share.
_TIE_WIDTH = 0.015
# Below this share, a rival or a decoy is clearly worse. Peaks of noise reach 0.8 of each other.
_CLEARLY_WORSE = 0.7
# Two maxima are one peak unless the correlation dips below this share of the match's between them.
_DIP = 0.8
# A rival must explain this share of what the match explains, or a small overlap would be one.
_LEAST_EXPLAINED = 0.6
# The correlation from which noise does not decide the peaks, so that no coarser level is needed.
_ABOVE_NOISE = 0.5
# The mean side, in pixels, of the coarsest level that has enough features to compare.
_COARSEST_SIDE = 32
# Gradients with more than this multiple of the median energy are not part of the background.
_BACKGROUND_ENERGY = 4.0
_TINY = 1e-12


class Peaks(NamedTuple):
    """What the cross-correlation of two aligned images says about their alignment."""

    rival: float = 1.0  # as a share of the match's correlation
    decoy: float = 1.0  # likewise
    spread: float = 0.0  # the RMS radius of the places that agree, as a share of the side
    area: float = 0.0  # the share of the image that they cover
    # If the match is tied: whether the faint background confirms it, or None if it cannot tell.
    background_agrees: bool | None = None

    @property
    def distinct(self) -> bool:
        """Whether the match is clearly better than both the rival and the decoy."""
        return max(self.rival, self.decoy) < _CLEARLY_WORSE

    def confidence(self, nearby: bool) -> float:
        """Returns the factor in 0–1 by which the match's confidence is to be lowered.

        If the match is `nearby` to where the frame was expected, a lone symmetric feature, such as
        one bead, is taken to be the same one.
        """
        if self.background_agrees is not None:
            return float(self.background_agrees)
        strongest = self.rival if nearby else max(self.rival, self.decoy)
        return float(expit((_TIE - strongest) / _TIE_WIDTH))


def compare_peaks(reference: Pyramid, frame: Pyramid, matrix: np.ndarray, finest: int) -> Peaks:
    """Examines a match on the finest level of the reference on which it stands out from noise.

    `matrix` maps the frame's pixels to the reference's, and `finest` is the first level to try.
    """
    best = _Aligned.on_level(reference, frame, matrix, finest)
    for level in range(finest + 1, len(reference.levels)):
        if best.correlation >= _ABOVE_NOISE or reference.side(level) < _COARSEST_SIDE:
            break
        coarser = _Aligned.on_level(reference, frame, matrix, level)
        best = max(best, coarser, key=lambda each: each.correlation)
    if best.correlation <= 0:
        return Peaks()
    peaks = Peaks(*best.rival_and_decoy(), *best.extent())
    if max(peaks.rival, peaks.decoy) < _DIP:
        return peaks
    return peaks._replace(background_agrees=best.background().confirms_match())


class _Aligned:
    """Two images' gradients in one frame, as complex [C, H, W], and where the second has pixels."""

    def __init__(self, fixed: np.ndarray, moving: np.ndarray, inside: np.ndarray) -> None:
        self._fixed, self._moving, self._inside = fixed, moving * inside, inside
        self._products = (self._fixed * self._moving.conj()).real.sum(0)
        energies = (_energy(fixed) * inside).sum() * _energy(self._moving).sum()
        self.correlation = float(self._products.sum() / (np.sqrt(energies) + _TINY))
        # No rival overlaps by less than a half, so this much padding keeps them from wrapping.
        self._padded = [fft.next_fast_len(3 * side // 2, real=True) for side in inside.shape]

    @classmethod
    def on_level(
        cls, reference: Pyramid, frame: Pyramid, matrix: np.ndarray, level: int
    ) -> "_Aligned":
        size = reference.levels[level].shape[1:]
        # Sampling blurs, so the reference is sampled too.
        fixed = sample(reference.levels[level], np.eye(3), size)
        moving, inside = frame.view(to_level(level) @ matrix, size, margin=1)
        return cls(_gradients(fixed), _gradients(moving), inside[1:-1, 1:-1])

    def rival_and_decoy(self) -> tuple[float, float]:
        """Returns each one's correlation, as a share of the match's."""
        shared, decoy = self._cross_correlations()
        own = shared[0, 0] + _TINY
        covering = self._correlated(_energy(self._fixed), self._inside)
        covering *= self._correlated(np.ones_like(self._inside), _energy(self._moving))
        # The floor matters only where the images hardly overlap, and the quotient is rounding.
        shares = shared / own * np.sqrt(covering[0, 0] / covering.clip(1e-3 * covering[0, 0]))
        rivals = (shared > _LEAST_EXPLAINED * own) & ~_around_origin(shares > _DIP)
        rivals &= shares >= ndimage.maximum_filter(shares, 3, mode="wrap")
        return float(shares[rivals].max(initial=0)), float(decoy.max() / own)

    def extent(self) -> tuple[float, float]:
        """Returns the `spread` and the `area` of the places that agree."""
        side = np.sqrt(self._products.size)
        # Averaging first cancels the products of noise.
        weights = ndimage.uniform_filter(self._products, max(round(side / 16), 1)).clip(0)
        weights = weights / (weights.sum() + _TINY)
        variance = 0.0
        for profile in weights.sum(0), weights.sum(1):
            places = np.arange(len(profile))
            variance += profile @ (places - profile @ places) ** 2
        area = 1 / (np.square(weights).sum() * weights.size + _TINY)
        return float(np.sqrt(variance) / side), float(area)

    def background(self) -> "_Aligned":
        """Returns the same pair without each image's prominent features."""

        def faint(gradients: np.ndarray, inside: np.ndarray) -> np.ndarray:
            # Smoothing keeps a sensor's pixel noise from passing for a background.
            smooth = ndimage.gaussian_filter(gradients, 1, axes=(1, 2))
            energy = ndimage.uniform_filter(_energy(smooth), 5)
            prominent = energy > _BACKGROUND_ENERGY * np.median(energy[inside])
            return smooth * ~ndimage.maximum_filter(prominent, 5)

        fixed = faint(self._fixed, np.ones_like(self._inside))
        return _Aligned(fixed, faint(self._moving, self._inside), self._inside)

    def confirms_match(self) -> bool | None:
        """Returns whether the highest peak is the match's, or None if no peak stands out."""
        shared, decoy = self._cross_correlations()
        highest = np.unravel_index(shared.argmax(), shared.shape)
        centred = np.roll(shared, np.negative(highest), (0, 1))
        others = centred[~_around_origin(centred > 0.5 * centred[0, 0])]
        if max(others.max(initial=0), decoy.max()) >= _CLEARLY_WORSE * centred[0, 0]:
            return None
        return bool(shared[0, 0] > _DIP * centred[0, 0])

    def _cross_correlations(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the summed products at each shift, with the frame as it is and rotated."""
        fixed, moving = (fft.fft2(each, self._padded) for each in (self._fixed, self._moving))
        # A rotation by 180° reverses the frequencies, and the gradients' directions.
        rotated = -np.roll(moving[:, ::-1, ::-1], 1, (1, 2))
        shared, decoy = (fft.ifft2((fixed * x.conj()).sum(0)).real for x in (moving, rotated))
        return shared, decoy

    def _correlated(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        spectra = [fft.rfft2(each.astype(np.float32), self._padded) for each in (first, second)]
        return fft.irfft2(spectra[0] * spectra[1].conj(), self._padded)


def _gradients(planes: np.ndarray) -> np.ndarray:
    """Returns the central differences of [C, H, W] as x + iy, [C, H - 2, W - 2]."""
    across = planes[:, 1:-1, 2:] - planes[:, 1:-1, :-2]
    return across + 1j * (planes[:, 2:, 1:-1] - planes[:, :-2, 1:-1])


def _energy(gradients: np.ndarray) -> np.ndarray:
    return (np.square(gradients.real) + np.square(gradients.imag)).sum(0)


def subpixel_peak(line: np.ndarray, peak: int | np.integer) -> np.floating:
    """Returns the vertex of the parabola through a peak of a periodic line and its neighbours."""
    before, top, after = line.take(peak + np.arange(-1, 2), mode="wrap")
    return peak + (after - before) / (2 * (2 * top - before - after) + _TINY)


def _around_origin(selected: np.ndarray) -> np.ndarray:
    """Returns the connected part of a periodic mask [H, W] that holds its first element."""
    labels = fft.ifftshift(ndimage.label(fft.fftshift(selected), np.ones((3, 3)))[0])
    return selected & (labels == labels[0, 0])
