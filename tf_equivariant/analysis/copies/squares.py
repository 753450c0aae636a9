"""Images on squares of one size, and sampling them."""

import functools

import numpy as np
from PIL import Image

_ALIKE = 24  # levels


def square(picture: Image.Image, side: int) -> np.ndarray:
    """Centres a picture on its background. Returns uint8 [side, side] or [..., 3]."""
    (width, height), longer = picture.size, max(picture.size)
    if width != height:
        levels = np.asarray(picture)
        border = np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
        # A cut into a round object fills the border with it, but leaves the corners.
        corners = levels[[0, 0, -1, -1], [0, -1, 0, -1]]
        border = corners if np.ptp(corners, axis=0).max() < _ALIKE else border
        fill = np.atleast_1d(np.sort(border, 0)[len(border) // 2]).tolist()
        padded = Image.new(picture.mode, (longer + 2, longer + 2), tuple(fill))
        left, top = (longer - width) // 2 + 1, (longer - height) // 2 + 1
        padded.paste(picture, (left, top))
        x, y = left - (longer - width) / 2, top - (longer - height) / 2
        picture, box = padded, (x, y, x + longer, y + longer)
    else:
        box = (0, 0, longer, longer)
    return np.asarray(picture.resize((side, side), Image.Resampling.BICUBIC, box))


@functools.cache
def unit_grid(side: int) -> np.ndarray:
    """Returns the pixels' centres as rows of x, y and 1: float32 [3, side²]."""
    y, x = (2 * np.indices((side, side), np.float32).reshape(2, -1) + 1) / side - 1
    return np.stack([x, y, np.ones_like(x)])


def sample(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolates float32 [n, side, side] at as many points, [n, 2, side²]."""
    count, side, _ = images.shape
    places = (points * (side / 2) + (side - 1) / 2).clip(0, side - 1.001)
    corner = np.floor(places)
    right, down = (places - corner).swapaxes(0, 1)
    at = (corner[:, 1] * side + corner[:, 0]).astype(np.intp)
    at += np.arange(count)[:, None] * side**2
    a, b, c, d = (images.ravel()[step:].take(at) for step in (0, 1, side, side + 1))
    upper = a + right * (b - a)
    return (upper + down * (c + right * (d - c) - upper)).reshape(images.shape)


def blur(images: np.ndarray, sigma: float) -> np.ndarray:
    """Blurs [..., side, side] by a Gaussian, in pixels. On small images a product is quickest."""
    weights = _gaussian(images.shape[-1], sigma)
    return weights @ images @ weights.T


@functools.cache
def _gaussian(side: int, sigma: float) -> np.ndarray:
    places = np.arange(side, dtype=np.float32)
    squares = np.square((places[:, None] - places) / sigma)
    # The far tails would become subnormal numbers, which are slow.
    weights = np.exp(-squares / 2) * (squares < 25)
    return weights / weights.sum(1, keepdims=True)
