"""Random polar views of cutouts, for training."""

import math

import numpy as np
import tensorflow as tf

from tf_equivariant.draws import Draws
from tf_equivariant.geometry import Isometry
from tf_equivariant.recipes.posefree.finder import magnitude
from tf_equivariant.recipes.posefree.polar import POINTS, sample

# At a strength of 1. Lengths are in window radii, and factors are logarithms.
_ZOOM, _STRETCH, _SHIFT, _BEND = 0.15, 0.2, 0.1, 0.15
_GAIN, _GAMMA = 0.3, 0.4
# Each channel's own gain, and its offset in levels. Without them, a slide is known by its stain.
_TINT, _VEIL = 0.15, 12.0


def _bumps() -> np.ndarray:
    """Returns [16, points]: smooth hills on a 4×4 grid, whose squares sum to 1 at each point."""
    knots = np.stack(np.meshgrid(*[np.linspace(-1, 1, 4)] * 2), -1).reshape(-1, 1, 2)
    heights = np.exp(-4 * np.square(POINTS - knots).sum(2))
    return (heights / np.linalg.norm(heights, axis=0)).astype(np.float32)


def distorted(cutouts: tf.Tensor, frames: Isometry, draws: Draws, strength: float) -> tf.Tensor:
    """Returns views [N, spokes, rings, C] that are zoomed, stretched, shifted and bent.

    `frames` [N] take a view's points to the cutout's. No distortion turns it, on average.
    """

    def draw(reach: float, count: int = 1) -> tf.Tensor:
        return strength * reach * draws.uniform(count, low=-1.0)

    zoom, stretch, axis = tf.exp(draw(_ZOOM)), draw(_STRETCH), draws.uniform(1, high=2 * math.pi)
    along, across, (x, y) = stretch * tf.cos(axis), stretch * tf.sin(axis), POINTS.T
    places = [
        zoom * each + draw(_SHIFT) + draw(_BEND, 16) @ _bumps()
        for each in ((1 + along) * x + across * y, across * x + (1 - along) * y)
    ]
    return sample(cutouts, frames.apply(tf.stack(places, 2)))


def shaded(views: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
    """Changes the gain, gamma and tint of views less their background. No channels are mixed."""

    def draw(reach: float, count: int = 1) -> tf.Tensor:
        return strength * reach * draws.uniform(1, 1, count, low=-1.0)

    contrast, channels = magnitude(views)[..., None], views.shape[3]
    share = contrast / (tf.reduce_max(contrast, [1, 2], keepdims=True) + 1e-3)
    gain = tf.exp(draw(_GAIN) + (tf.exp(draw(_GAMMA)) - 1) * tf.math.log(share + 0.02))
    return views * gain * (1 + draw(_TINT, channels)) + draw(_VEIL, channels)
