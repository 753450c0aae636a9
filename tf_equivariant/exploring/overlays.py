"""Finds burnt-in overlays, such as scale bars, date strips and logos, that many images share."""

import numpy as np
from scipy import ndimage

# Foreground differs from the background by at least this share of the image's greatest contrast.
_FOREGROUND = 0.25
# A detached mark in the margin is an overlay if this share of the images have one in that place.
_LEAST_MARKED = 0.1
# Compression and resizing change an opaque overlay's intensities by up to this much, of 255.
_STATIC_TOLERANCE = 2
# An overlay differs from the background by more than this, of 255.
_LEAST_CONTRAST = 8
# A static region that covers more of the frame than this is the subject itself.
_LARGEST_AREA = 0.25
# Pixels of blur around an overlay.
_HALO = 2
_DIAGONALS_TOO = np.ones((3, 3), bool)


def find_overlay(images: np.ndarray, backgrounds: np.ndarray) -> np.ndarray:
    """Returns a mask [S, S] of the pixels that overlays cover.

    Args:
        images: Distinct square images [N, S, S, C], with intensities from 0 to 255.
        backgrounds: Each one's background intensity [N, C].
    """
    contrast = np.abs(images - backgrounds[:, None, None]).max(3)
    mask = _static_marks(images, contrast) | _marginal_marks(contrast)
    return ndimage.binary_dilation(mask, _DIAGONALS_TOO, _HALO)


def dihedral_copies(square: np.ndarray) -> np.ndarray:
    """Returns the eight rotations and reflections [8, S, S, ...] of an array [S, S, ...]."""
    return np.array(
        [np.rot90(each, k) for each in (square, square.swapaxes(0, 1)) for k in range(4)]
    )


def _static_marks(images: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Finds small regions that stand out, and are the same in most images, whatever lies below."""
    usual = np.median(images, 0)
    is_usual = np.abs(images - usual).max(3) <= _STATIC_TOLERANCE
    static = (is_usual & (contrast > _LEAST_CONTRAST)).mean(0) > 0.5
    # What is the same on every side, such as a wafer's disc, shows no orientation, and may stay.
    static &= np.abs(usual - np.median(dihedral_copies(usual), 0)).max(2) > _LEAST_CONTRAST
    regions = ndimage.label(static, _DIAGONALS_TOO)[0]
    return static & (np.bincount(regions.ravel())[regions] <= _LARGEST_AREA * static.size)


def _marginal_marks(contrast: np.ndarray) -> np.ndarray:
    """Finds where marks recur that do not reach the middle. Their length and text may vary."""
    side = contrast.shape[1]
    middle = slice(side // 4, side - side // 4)
    marked = np.zeros((side, side))
    for each in contrast:
        foreground = each > _FOREGROUND * each.max()
        regions = ndimage.label(foreground, _DIAGONALS_TOO)[0]
        marked += foreground & ~np.isin(regions, regions[middle, middle])
    # Clutter, such as the red cells around a white one, is as common on every side.
    excess = marked - np.median(dihedral_copies(marked), 0)
    return excess > max(_LEAST_MARKED * len(contrast), 3)
