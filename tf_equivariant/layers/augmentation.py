"""Data augmentation for a whole batch at once, with separate random values for each image.

Use `jitter_colour` for photographs, and `jitter_bands` for stains and spectral bands. The others
vary a drawing or a single object without changing its class.
"""

import math

import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry.warping import interpolate, luma, pixel_grid

_GREY_PROBABILITY = 0.2  # of converting an image to greyscale, as in SimCLR (Chen et al., 2020)
# Control points along each side of an elastic deformation. More make it less smooth.
_CONTROL_POINTS = 5


def jitter_colour(images: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
    """Applies colour jitter and random greyscale to float32 images [N, H, W, 1 or 3] in 0–255.

    Brightness, contrast and saturation are scaled by 1 ± `strength`, and hue is rotated by up to
    `strength` × 90°. A strength of 0 changes nothing.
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
        # Rodrigues' formula, for a rotation about the grey axis.
        rotation = tf.cos(hue) * tf.eye(3) + tf.sin(hue) * about_grey + (1 - tf.cos(hue)) / 3
        saturation = tf.where(draws.chance(_GREY_PROBABILITY, 1, 1), 0.0, saturation)
        mix *= to_grey + saturation * ((tf.eye(3) - to_grey) @ rotation)

    count = tf.shape(images)[0]
    mean = tf.reduce_mean(tf.reshape(images, [count, 1, -1]), -1, keepdims=True)
    mixed = tf.reshape(images, [count, -1, channels]) @ mix
    flat = tf.reshape(mixed, [count, 1, -1]) + brightness * (1 - contrast) * mean
    return tf.reshape(tf.clip_by_value(flat, 0.0, 255.0), [count, *images.shape[1:]])


def jitter_bands(images: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
    """Gives each channel of float32 [N, H, W, C], in 0–255, a gain of 1 ± `strength` / 4.

    The channels are never mixed, and change little, since their intensities are measurements.
    """
    gains = 1 + strength / 4 * draws.uniform(1, 1, images.shape[-1], low=-1.0)
    return tf.minimum(images * gains, 255.0)


def elastic_deform(images: tf.Tensor, draws: Draws, max_shift: float) -> tf.Tensor:
    """Applies elastic augmentation (Simard et al., 2003) to float32 images [N, H, W, C].

    A smooth random field displaces each pixel by up to `max_shift` pixels along each axis.
    """
    _, height, width, channels = images.shape
    field = tf.image.resize(
        draws.uniform(_CONTROL_POINTS, _CONTROL_POINTS, 2, low=-1.0), (height, width)
    )
    positions = pixel_grid(height, width) + max_shift * tf.reshape(field, [-1, height * width, 2])
    deformed = interpolate(images, positions[..., 0], positions[..., 1])
    return tf.reshape(deformed, [-1, height, width, channels])


def scribble(images: tf.Tensor, draws: Draws, probability: float) -> tf.Tensor:
    """Draws a stray straight stroke near the middle of float32 [N, H, W, C], with a `probability`.

    Its length is 14% to 45% of the shorter side, and it has the image's highest intensity.
    """
    _, height, width, _ = images.shape
    side = min(height, width)
    centre = draws.uniform(1, 2, low=0.3, high=0.7) * [width - 1, height - 1]
    angle = draws.uniform(1, high=math.pi)
    half_length = side * draws.uniform(1, low=0.07, high=0.225)
    half_width = side * draws.uniform(1, low=0.02, high=0.045)
    x, y = tf.unstack(pixel_grid(height, width) - centre, axis=2)
    along, across = x * tf.cos(angle) + y * tf.sin(angle), y * tf.cos(angle) - x * tf.sin(angle)
    distance = tf.sqrt(tf.nn.relu(tf.abs(along) - half_length) ** 2 + across**2)
    cover = tf.clip_by_value(half_width + 0.5 - distance, 0.0, 1.0)
    cover = tf.reshape(tf.where(draws.chance(probability, 1), cover, 0.0), [-1, height, width, 1])
    return tf.maximum(images, cover * tf.reduce_max(images, [1, 2], keepdims=True))


def vary_brightness(images: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
    """Gives [N, H, W, C] in 0–1 a gain of 1 ± `strength`, and a gamma of exp(± 2 `strength`).

    Black stays black, so that the padding does not show.
    """
    gamma, gain = (strength * draws.uniform(1, 1, 1, low=-1.0) for _ in range(2))
    return tf.minimum((1 + gain) * tf.maximum(images, 0.0) ** tf.exp(2 * gamma), 1.0)
