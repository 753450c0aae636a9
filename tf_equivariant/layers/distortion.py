"""Random changes that leave a drawing or an object what it is."""

import tensorflow as tf

from tf_equivariant.draws import Draws
from tf_equivariant.geometry.interpolation import interpolate, pixel_grid

_KNOTS = 5


def bend(images: tf.Tensor, draws: Draws, reach: float) -> tf.Tensor:
    """Moves each pixel of float32 [N, H, W, C] smoothly, by up to `reach` pixels on each axis."""
    _, height, width, channels = images.shape
    field = tf.image.resize(draws.uniform(_KNOTS, _KNOTS, 2, low=-1.0), (height, width))
    places = pixel_grid(height, width) + reach * tf.reshape(field, [-1, height * width, 2])
    bent = interpolate(images, places[..., 0], places[..., 1])
    return tf.reshape(bent, [-1, height, width, channels])


def vary_brightness(images: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
    """Gives [N, H, W, C] in 0–1 a gain of 1 ± `strength`, and a gamma of exp(± 2 `strength`).

    Black stays black, so the padding does not show.
    """
    gamma, gain = (strength * draws.uniform(1, 1, 1, low=-1.0) for _ in range(2))
    return tf.minimum((1 + gain) * tf.maximum(images, 0.0) ** tf.exp(2 * gamma), 1.0)
