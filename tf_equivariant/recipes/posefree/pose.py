"""Self-supervised pose estimation, as classification over discrete rotations and reflections.

`Templates` makes the pseudo-labels by template matching, `pose_loss` trains a distribution over
poses on them, and `read_pose` finds that distribution's mode.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import Isometry
from tf_equivariant.recipes.posefree import polar
from tf_equivariant.recipes.posefree.polar import ANGLE_BINS, ANGLES

_LABEL_DEVIATION = 0.2  # radians; about as far as the augmentation rotates parts of an object
_MODE_WIDTH = 25  # degrees; the probability within this of a mode belongs to it
_MEAN_SHIFT_STEPS = 4  # trades convergence against time
_DIFFERENCES = (ANGLES - ANGLES[:, None] + 180) % 360 - 180  # [angles, angles], in degrees
_IN_MODE = (np.abs(_DIFFERENCES) < _MODE_WIDTH).astype(np.float32)
_RINGS = polar.RADIUS_BINS // 2
_RING_WEIGHTS = np.sqrt(polar.RADII.reshape(_RINGS, 2).sum(1))  # outer rings cover more area
_HIDDEN_UNITS = 44  # trades the detail of a template against how many objects share it


class Templates(keras.layers.Layer):
    """Decodes content embeddings [N, D] to polar templates [N, angles, 8]. Exports leave it out.

    Similar objects have similar contents, and so share a template. Each object is matched to it in
    every pose, and the template learns from the best match, as 2D class averages do in cryo-EM.
    """

    def __init__(self, content_size: int, flip: bool, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.flip = flip
        # All start as one tall shape that is wider at the top, or "up" would be an arbitrary angle.
        angles = np.radians(ANGLES[::2, None])
        tall = (np.cos(2 * angles) + np.cos(angles) / 3) * _RING_WEIGHTS / 2
        self.hidden = keras.layers.Dense(_HIDDEN_UNITS, "relu", dtype="float32", name="hidden")
        self.drawing = keras.layers.Dense(tall.size, dtype="float32", name="drawing")
        self.hidden.build((None, content_size))
        self.drawing.build((None, _HIDDEN_UNITS))
        self.drawing.bias.assign(tall.ravel())
        self.built = True

    def call(self, contents: tf.Tensor) -> tf.Tensor:
        decoded = self.drawing(self.hidden(4 * tf.math.l2_normalize(contents, 1)))
        # The decoder gives every other angle, and the rest are interpolated.
        even = tf.reshape(decoded, [-1, ANGLE_BINS // 2, _RINGS])
        odd = (even + tf.concat([even[:, 1:], even[:, :1]], 1)) / 2
        return tf.reshape(tf.stack([even, odd], 2), [-1, ANGLE_BINS, _RINGS])

    def match(self, contents: tf.Tensor, crops: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        """Returns the poses [N] that best fit the templates, and the mean squared errors there."""
        templates, profiles = self(contents), _angular_profiles(crops)
        bins = polar.PERMUTATIONS[:, : 1 + self.flip].reshape(-1, ANGLE_BINS)
        products = tf.reshape(tf.matmul(profiles, templates, transpose_b=True), [-1, ANGLE_BINS**2])
        # Each pose's sum is one value of the circular cross-correlation.
        terms = tf.gather(products, bins * ANGLE_BINS + np.arange(ANGLE_BINS), axis=1)
        best = tf.argmax(tf.reduce_sum(terms, 2), 1)
        upright = tf.gather(profiles, tf.gather(bins, best), batch_dims=1)
        pose = Isometry(*(tf.gather(part, best) for part in _discrete_poses(self.flip)))
        return pose, tf.reduce_mean(tf.square(templates - upright), [1, 2])


def pose_loss(logits: tf.Tensor, true: Isometry) -> tf.Tensor:
    """Returns the cross-entropy [N] of logits [N, angles, 1 or 2] with soft labels around `true`.

    The labels are Gaussian in the geodesic distance. Regression would make the network choose one
    of a symmetric object's poses, whereas a distribution can have a mode at each.
    """
    mirrors = logits.shape[2]
    distances = Isometry(*(part[:, None] for part in true)).distance(_discrete_poses(mirrors == 2))
    labels = tf.nn.softmax(-tf.square(distances / _LABEL_DEVIATION) / 2)
    log_probabilities = tf.nn.log_softmax(tf.reshape(logits, [-1, ANGLE_BINS * mirrors]))
    return -tf.reduce_sum(labels * log_probabilities, 1)


def read_pose(logits: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
    """Returns the most probable poses [N], to a fraction of a bin, and confidences [N] in them.

    The confidence is the probability of the angle's mode less that of the second mode. So it is
    about 0 for an object with rotational symmetry.
    """
    mirrors = logits.shape[2]
    flat = tf.nn.softmax(tf.reshape(logits, [-1, ANGLE_BINS * mirrors]))
    probabilities = tf.transpose(tf.reshape(flat, [-1, ANGLE_BINS, mirrors]), [0, 2, 1])
    masses = tf.reduce_sum(probabilities[:, :, None] * _IN_MODE, 3)
    best = tf.argmax(tf.reshape(masses, [-1, mirrors * ANGLE_BINS]), 1)
    mirror, peak = best // ANGLE_BINS, best % ANGLE_BINS
    density, gaps = tf.gather(probabilities, mirror, batch_dims=1), tf.gather(_DIFFERENCES, peak)
    offset = tf.zeros_like(gaps[:, :1])
    # Mean shift keeps the angle from jumping when the best bin changes.
    for _ in range(_MEAN_SHIFT_STEPS):
        weights = density * tf.exp(-tf.square((gaps - offset) / _MODE_WIDTH))
        offset = tf.reduce_sum(weights * gaps, 1, True) / tf.reduce_sum(weights, 1, True)
    marginal = tf.reduce_sum(masses, 1)
    second = tf.reduce_max(tf.where(tf.abs(gaps) > 2 * _MODE_WIDTH, marginal, 0.0), 1)
    confidence = tf.clip_by_value(tf.gather(marginal, peak, batch_dims=1) - second, 0.0, 1.0)
    return Isometry.of(tf.gather(ANGLES, peak) + offset[:, 0], mirror), confidence


def _discrete_poses(flip: bool) -> Isometry:
    """Returns a rotation for each angle, each followed by its reflection if `flip`."""
    return Isometry.of(ANGLES.repeat(1 + flip), np.tile([0, 1][: 1 + flip], ANGLE_BINS))


def _angular_profiles(crops: tf.Tensor) -> tf.Tensor:
    """Returns how contrast varies around each ring, [N, angles, 8], with a mean square of 1."""
    rings = polar.coarse_rings(polar.to_polar(crops)) * _RING_WEIGHTS
    rings -= tf.reduce_mean(rings, 1, keepdims=True)
    return rings * tf.math.rsqrt(tf.reduce_mean(rings**2, [1, 2], keepdims=True) + 1e-2)
