"""The scale by which features are standardised (z-scored): `(features - mean) / deviations`.

Each standard deviation has a floor. A unit that is nearly dead on the fitted images may fire on
others, and dividing by its own tiny deviation would then let it dominate every distance.
"""

import numpy as np

# Features of up to this many dimensions are a latent code whose Euclidean distances were trained,
# so they are scaled as a whole and not one by one.
MAX_CODE_WIDTH = 64
# The floor, as a fraction of the mean deviation. A higher one mutes more of the rarely used units.
_FLOOR = 0.05


def deviations(features: np.ndarray) -> np.ndarray:
    """Returns the floored standard deviation [D] of each column of `features` [N, D]."""
    return with_floor(features.std(0))


def with_floor(deviation: np.ndarray, floor: float = _FLOOR) -> np.ndarray:
    """Raises deviations [D] to at least `floor` times their mean, or to 1 if all are 0."""
    return np.maximum(deviation, floor * deviation.mean() or 1)
