"""Tells a real alpha channel from a stain or a band that was saved in its place."""

import numpy as np

# A cut-out is flat inside, but for its antialiased edges; a stain saturates in few of its pixels.
_LEAST_FLAT_SHARE = 0.1
# Noise makes over half of all pixels a peak or a trough of their row. Opacity is smooth.
_LARGEST_EXTREMA_SHARE = 0.1
# The median of a gradient that reaches opaque is about 0.5; a stain is mostly dark background.
_LEAST_GRADIENT_MEDIAN = 0.4
# A picture that is nowhere as opaque as this could hardly be seen.
_LEAST_PEAK = 0.5


def is_opacity(channel: np.ndarray, white: float, tagged_by_default: bool) -> bool:
    """Returns whether a channel that its file calls alpha is opacity.

    Args:
        channel: The values, [H, W].
        white: The value of an opaque pixel.
        tagged_by_default: Whether the file's writer calls any fourth channel alpha. Then the
            values must look like opacity. Otherwise they need only be possible as opacity.
    """
    peak = np.fmax.reduce(channel, None)
    if peak > 0 and (channel == peak).all():
        return True
    is_flat = np.count_nonzero(channel == peak) >= _LEAST_FLAT_SHARE * np.count_nonzero(channel > 0)
    if not tagged_by_default:
        return bool(is_flat or peak >= _LEAST_PEAK * white)
    if peak != white or _is_noisy(channel, white):
        return False
    return bool(is_flat or np.median(channel) >= _LEAST_GRADIENT_MEDIAN * white)


def _is_noisy(channel: np.ndarray, white: float) -> bool:
    left, middle, right = channel[:, :-2], channel[:, 1:-1], channel[:, 2:]
    extrema = (middle > np.maximum(left, right)) | (middle < np.minimum(left, right))
    translucent = (middle > 0) & (middle < white)
    return bool(np.count_nonzero(extrema & translucent) > _LARGEST_EXTREMA_SHARE * channel.size)
