"""Removing periodic noise: interference bars, which lie over each frame at another phase.

`find_waves` looks for isolated peaks in the power spectrum. `without_waves` fits a sinusoid with a
smooth envelope to each, by least squares, and subtracts it.
"""

import numpy as np
from numpy.polynomial import legendre
from scipy import fft, ndimage

from tf_equivariant.registration.peaks import subpixel_peak

# A wave has this multiple of the power around it in the spectrum. Noise does once in 10¹² bins.
_PROMINENCE = 50.0
# The side, in bins, of the part of the spectrum with which a peak is compared.
_NEIGHBOURHOOD = 15
# It also has this multiple of the mean power in a ring that is 3 or 4 bins away.
_ISOLATION = 20.0
# With fewer cycles across the frame, a wave cannot be told from uneven light.
_LEAST_CYCLES = 3
# The strongest wave matters from this share of the gradients' energy.
_STRONGEST_SHARE = 0.03
# Once it does, its harmonics matter from this share.
_HARMONIC_SHARE = 0.003
# This many waves cover the harmonics of a square wave that matter.
_MOST_WAVES = 8
# A wave's amplitude is measured in this many Gaussian windows each way.
_WINDOWS = 5
# The median of those amplitudes must be this share of the largest.
_LEAST_EVENNESS = 0.35
# A wave's amplitude and phase may vary over the frame as a polynomial of this degree.
_ENVELOPE_DEGREE = 3


def find_waves(plane: np.ndarray) -> list[np.ndarray]:
    """Returns the (vertical, horizontal) cycles per pixel of each isolated peak in the spectrum."""
    height, width = plane.shape
    window = np.outer(np.hanning(height), np.hanning(width)).astype(np.float32)
    power = np.square(np.abs(fft.fft2((plane - plane.mean()) * window))) + 1e-12
    down, across = np.meshgrid(fft.fftfreq(height), fft.fftfreq(width), indexing="ij", sparse=True)
    log_power = np.log(power)
    usual = ndimage.uniform_filter(log_power, _NEIGHBOURHOOD, mode="wrap")
    peaks = log_power > usual + np.log(_PROMINENCE)
    peaks &= np.hypot(down * height, across * width) >= _LEAST_CYCLES
    # The spectrum of a real image is symmetric, so one half of it has every wave.
    peaks &= (down > 0) | ((down == 0) & (across > 0))
    if not peaks.any():
        return []
    peaks &= power == ndimage.maximum_filter(power, 5, mode="wrap")
    # On a steep spectrum, the geometric mean is far below any bin near the origin.
    near, core = (side**2 * ndimage.uniform_filter(power, side, mode="wrap") for side in (9, 5))
    peaks &= power > _ISOLATION * (near - core) / (9**2 - 5**2)
    energy = power * (np.sin(np.pi * down) ** 2 + np.sin(np.pi * across) ** 2)
    # The window spreads a wave over 3 × 3 bins, in each half.
    shares = (2 * 9 * ndimage.uniform_filter(energy, 3, mode="wrap") / energy.sum())[peaks]
    if shares.max(initial=0) < _STRONGEST_SHARE:
        return []
    waves: list[np.ndarray] = []
    detail = ndimage.laplace(plane)
    for index in np.argsort(-shares)[:_MOST_WAVES]:
        row, column = np.argwhere(peaks)[index]
        place = subpixel_peak(log_power[:, column], row), subpixel_peak(log_power[row], column)
        wave = np.divide(place, plane.shape)
        least = _HARMONIC_SHARE if waves else _STRONGEST_SHARE
        if shares[index] >= least and _is_widespread(detail, wave):
            waves.append(wave)
    return waves


def without_waves(plane: np.ndarray) -> np.ndarray:
    """Returns [H, W] without its waves. Unlike a Fourier notch filter, it leaves none at edges."""
    for wave in find_waves(plane):
        down, across = map(_modulated_basis, plane.shape, wave)
        amplitudes = down.conj().T @ plane @ across.conj()
        plane = plane - 2 * (down @ amplitudes @ across.T).real
    return plane


def _is_widespread(plane: np.ndarray, wave: np.ndarray) -> bool:
    """Whether most of [H, W] has the wave. One straight bar also makes peaks in the spectrum."""

    def windows(length: int, frequency: float) -> np.ndarray:
        places = np.linspace(0, _WINDOWS, length)[:, None] - np.arange(_WINDOWS) - 0.5
        return np.exp(-2 * places**2 - 2j * np.pi * frequency * np.arange(length)[:, None])

    down, across = map(windows, plane.shape, wave)
    amplitudes = np.abs(down.T @ plane @ across)
    return bool(np.median(amplitudes) > _LEAST_EVENNESS * amplitudes.max())


def _modulated_basis(length: int, frequency: float) -> np.ndarray:
    """Returns orthonormal columns [length, K] that span the wave times any smooth envelope."""
    envelopes = np.linalg.qr(legendre.legvander(np.linspace(-1, 1, length), _ENVELOPE_DEGREE))[0]
    return (envelopes * np.exp(2j * np.pi * frequency * np.arange(length))[:, None]).astype("c8")
