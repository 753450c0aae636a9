"""The aligner's training data: pairs of patches related by a random homography.

As in DeTone et al. (2016), both come from inside one image, so that no border reveals the answer.
Each patch gets its own blur, gain, gamma and noise.
"""

import math

import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import homography_from_points, to_pixels, warp
from tf_equivariant.geometry.matrices import UNIT_CORNERS
from tf_equivariant.recipes.aligner import AlignerSettings

# The descriptors learn to tolerate half of each step, and the search covers wider ranges in steps.
ROTATION_STEP = 45.0  # degrees
ZOOM_STEP = 2.0  # a factor
_MIN_SCALE = 0.4  # a pair's smallest size over the largest that fits; trades variety against blur


def draw_pairs(
    images: tf.Tensor, draws: Draws, settings: AlignerSettings
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Cuts M = N · `pairs_per_image` pairs from grey float32 images [N, H, W, 1].

    Returns:
        Sources and targets [M, side, side, 1], and the unit-frame matrices [M, 3, 3] between them.
    """
    pairs, side, size = settings.pairs_per_image, settings.patch_size, images.shape[1:3]

    def uniform(*shape: int) -> tf.Tensor:
        return tf.reshape(draws.uniform(pairs, *shape, low=-1.0), [-1, *shape])

    # These are the target's corners, in the source's unit frame.
    corners = UNIT_CORNERS + 2 * settings.perspective_range * uniform(4, 2)
    corners *= min(settings.zoom_range, math.sqrt(ZOOM_STEP)) ** uniform(1, 1)
    corners = _rotate(corners, min(settings.rotation_range, ROTATION_STEP / 2) * uniform(1))
    corners += 2 * settings.shift_range * uniform(1, 2)
    true = homography_from_points(corners, UNIT_CORNERS)

    # Both quadrilaterals are rotated, reflected, scaled and shifted together into the image.
    both = tf.concat([tf.zeros_like(corners) + UNIT_CORNERS, corners], 1)
    both = _rotate(both, 180 * uniform(1)) * tf.where(uniform(1, 2) < 0, -1.0, 1.0)
    both *= np.array([size[0] / size[1], 1], np.float32)
    low, high = tf.reduce_min(both, 1, keepdims=True), tf.reduce_max(both, 1, keepdims=True)
    room = 1 - 1 / np.float32(size[::-1])
    scale = tf.reduce_min(2 * room / (high - low), 2, keepdims=True)
    scale *= _MIN_SCALE ** tf.square(uniform(1, 1))
    both = scale * (both - (low + high) / 2) + (room - scale * (high - low) / 2) * uniform(1, 2)

    images, patches = tf.repeat(images, pairs, 0), []
    for quadrilateral in tf.split(both, 2, axis=1):
        unit = homography_from_points(quadrilateral, UNIT_CORNERS)
        patch = warp(images, to_pixels(unit, size, (side, side)), (side, side))
        patch += tf.abs(uniform(1, 1, 1)) * (_gaussian_blur(patch, settings.blur) - patch)
        gain, gamma = (1 + settings.brightness_range * uniform(1, 1, 1) for _ in range(2))
        patch = 255 * gain * tf.exp(gamma * tf.math.log(patch / 255 + 1e-6))
        patch += settings.noise * math.sqrt(3) * uniform(1, 1, 1) * uniform(side, side, 1)
        patches.append(tf.clip_by_value(patch, 0, 255))
    return patches[0], patches[1], true


def _rotate(points: tf.Tensor, degrees: tf.Tensor) -> tf.Tensor:
    x, y = tf.unstack(points, 2, axis=-1)
    cosine, sine = tf.cos(degrees * (math.pi / 180)), tf.sin(degrees * (math.pi / 180))
    return tf.stack([cosine * x - sine * y, sine * x + cosine * y], -1)


def _gaussian_blur(patches: tf.Tensor, deviation: float) -> tf.Tensor:
    pixels = np.arange(patches.shape[1])
    weights = np.exp(-np.square((pixels[:, None] - pixels) / max(deviation, 1e-3)) / 2)
    weights = np.float32(np.where(weights > 1e-6, weights, 0) / weights.sum(0))
    return (tf.matmul(weights, patches[..., 0], transpose_a=True) @ weights)[..., None]
