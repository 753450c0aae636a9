"""The decoder: it draws a typical upright thing from a content, and so says which way is up."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import Isometry
from tf_equivariant.recipes.posefree.finder import magnitude
from tf_equivariant.recipes.posefree.polar import (
    ANGLES,
    POINTS,
    POSED_SPOKES,
    RADII,
    RINGS,
    SPOKES,
    grid_poses,
    sample,
)

_RINGS, _HIDDEN = RINGS // 2, 44
# Outer rings stand for more of the picture.
_WEIGHTS = np.sqrt(RADII.reshape(_RINGS, 2).sum(1))


class Templates(keras.layers.Layer):
    """From contents [N, D] to outlines [N, spokes, 8]. Exports leave it out.

    Like things have like contents, and so one template. Each is matched to it in every pose, and
    the template learns from the best match, as class averages do in cryo-EM.
    """

    def __init__(self, content_size: int, flip: bool, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.flip = flip
        # All start as one tall shape that is wider at the top, or "up" would be a chance angle.
        turns = np.radians(ANGLES[::2, None])
        tall = (np.cos(2 * turns) + np.cos(turns) / 3) * _WEIGHTS / 2
        self.hidden = keras.layers.Dense(_HIDDEN, "relu", dtype="float32", name="hidden")
        self.drawing = keras.layers.Dense(tall.size, dtype="float32", name="drawing")
        self.hidden.build((None, content_size))
        self.drawing.build((None, _HIDDEN))
        self.drawing.bias.assign(tall.ravel())
        self.built = True

    def call(self, contents: tf.Tensor) -> tf.Tensor:
        drawn = self.drawing(self.hidden(4 * tf.math.l2_normalize(contents, 1)))
        even = tf.reshape(drawn, [-1, SPOKES // 2, _RINGS])
        odd = (even + tf.concat([even[:, 1:], even[:, :1]], 1)) / 2
        return tf.reshape(tf.stack([even, odd], 2), [-1, SPOKES, _RINGS])

    def match(self, contents: tf.Tensor, cutouts: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        """Returns each thing's pose [N] against its template, and the mean squared error there."""
        templates, outlines = self(contents), _outlines(cutouts)
        spokes = POSED_SPOKES[:, : 1 + self.flip].reshape(-1, SPOKES)
        products = tf.reshape(tf.matmul(outlines, templates, transpose_b=True), [-1, SPOKES**2])
        fits = tf.reduce_sum(tf.gather(products, spokes * SPOKES + np.arange(SPOKES), axis=1), 2)
        best = tf.argmax(fits, 1)
        upright = tf.gather(outlines, tf.gather(spokes, best), batch_dims=1)
        pose = Isometry(*(tf.gather(part, best) for part in grid_poses(self.flip)))
        return pose, tf.reduce_mean(tf.square(templates - upright), [1, 2])


def _outlines(cutouts: tf.Tensor) -> tf.Tensor:
    """Returns how contrast varies round each ring, [N, spokes, 8], with a mean square of 1."""
    contrast = magnitude(sample(cutouts, POINTS[None]))
    rings = tf.reduce_mean(tf.reshape(contrast, [-1, SPOKES, _RINGS, 2]), 3) * _WEIGHTS
    rings -= tf.reduce_mean(rings, 1, keepdims=True)
    return rings * tf.math.rsqrt(tf.reduce_mean(rings**2, [1, 2], keepdims=True) + 1e-2)
