"""Random colour changes, for a whole batch at once."""

import math

import tensorflow as tf

from tf_equivariant.draws import Draws
from tf_equivariant.geometry.warping import luma

_GREY_CHANCE = 0.2


def jitter_colour(images: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
    """Changes float32 images [N, H, W, 1 or 3], in 0–255, each in its own way.

    Brightness, contrast and saturation are scaled by 1 ± `strength`; hue turns by up to
    `strength` × 90°; and a fifth of the images become grey. A strength of 0 changes nothing.
    """
    if strength == 0:
        return images
    brightness, contrast, saturation = (
        draws.uniform(1, 1, low=1 - strength, high=1 + strength) for _ in range(3)
    )
    # All four changes are affine in the colour, so one pass over the pixels applies them.
    channels = images.shape[-1]
    mix = brightness * contrast
    if channels == 3:
        to_grey = tf.tile(luma(tf.eye(3)), [1, 3])
        hue = draws.uniform(1, 1, low=-1.0) * (strength * math.pi / 2)
        about_grey = tf.constant([[0.0, 1, -1], [-1, 0, 1], [1, -1, 0]]) / math.sqrt(3)
        turn = tf.cos(hue) * tf.eye(3) + tf.sin(hue) * about_grey + (1 - tf.cos(hue)) / 3
        saturation = tf.where(draws.chance(_GREY_CHANCE, 1, 1), 0.0, saturation)
        mix *= to_grey + saturation * ((tf.eye(3) - to_grey) @ turn)

    count = tf.shape(images)[0]
    mean = tf.reduce_mean(tf.reshape(images, [count, 1, -1]), -1, keepdims=True)
    mixed = tf.reshape(images, [count, -1, channels]) @ mix
    flat = tf.reshape(mixed, [count, 1, -1]) + brightness * (1 - contrast) * mean
    return tf.reshape(tf.clip_by_value(flat, 0.0, 255.0), [count, *images.shape[1:]])


def jitter_bands(images: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
    """Gives each channel of float32 [N, H, W, C], in 0–255, a gain of 1 ± `strength` / 4.

    Stains and bands are never mixed, and change little, since their brightness is a measurement.
    """
    gains = 1 + strength / 4 * draws.uniform(1, 1, images.shape[-1], low=-1.0)
    return tf.minimum(images * gains, 255.0)
