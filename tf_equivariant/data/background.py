"""Estimating an image's background as the median of its border.

An object seldom reaches the border, and the median ignores the pixels where it does.
"""

import numpy as np


def border_pixels(image: np.ndarray) -> np.ndarray:
    """Returns the top, bottom, left and right lines of [H, W, ...], joined as [2H + 2W, ...]."""
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def median_intensity(pixels: np.ndarray) -> np.ndarray:
    """Returns the median [..., C] of the finite values in pixels [..., P, C], or 0 if none is."""
    return np.ma.median(np.ma.masked_invalid(pixels), -2).filled(0)
