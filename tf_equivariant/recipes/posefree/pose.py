"""The pose, as chances over `grid_poses`: how it is taught, and how it is read."""

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import Isometry
from tf_equivariant.recipes.posefree.polar import ANGLES, SPOKES, grid_poses

# The width of a target, in radians: about as far as a distortion turns parts of a thing.
_WIDTH = 0.2
# [spokes, spokes]: the degrees from each to each.
_GAPS = (ANGLES - ANGLES[:, None] + 180) % 360 - 180
_NEAR = (np.abs(_GAPS) < 25).astype(np.float32)


def pose_loss(logits: tf.Tensor, true: Isometry) -> tf.Tensor:
    """Returns the cross-entropy [N] with a Gaussian in the geodesic distance from `true` [N].

    `logits` are [N, spokes, 1 or 2]. A squared distance alone would make the network choose one
    of a symmetric thing's poses, where this lets it name them all.
    """
    mirrors = logits.shape[2]
    distances = Isometry(*(part[:, None] for part in true)).distance(grid_poses(mirrors == 2))
    wanted = tf.nn.softmax(-tf.square(distances / _WIDTH) / 2)
    found = tf.nn.log_softmax(tf.reshape(logits, [-1, SPOKES * mirrors]))
    return -tf.reduce_sum(wanted * found, 1)


def read_pose(logits: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
    """Returns the likeliest pose [N], between the spokes, and the confidence [N] in its angle.

    That is the chance of the angles near it, less that of the best rival. So it is about 0 for a
    thing that looks the same after some turn.
    """
    mirrors = logits.shape[2]
    flat = tf.nn.softmax(tf.reshape(logits, [-1, SPOKES * mirrors]))
    chances = tf.transpose(tf.reshape(flat, [-1, SPOKES, mirrors]), [0, 2, 1])
    masses = tf.reduce_sum(chances[:, :, None] * _NEAR, 3)
    best = tf.argmax(tf.reshape(masses, [-1, mirrors * SPOKES]), 1)
    mirror, spoke = best // SPOKES, best % SPOKES
    own, gaps = tf.gather(chances, mirror, batch_dims=1), tf.gather(_GAPS, spoke)
    offset = tf.zeros_like(gaps[:, :1])
    # A mean shift, so that the angle does not jump when the best spoke changes.
    for _ in range(4):
        weights = own * tf.exp(-tf.square((gaps - offset) / 25))
        offset = tf.reduce_sum(weights * gaps, 1, True) / tf.reduce_sum(weights, 1, True)
    either = tf.reduce_sum(masses, 1)
    rival = tf.reduce_max(tf.where(tf.abs(gaps) > 50, either, 0.0), 1)
    confidence = tf.clip_by_value(tf.gather(either, spoke, batch_dims=1) - rival, 0.0, 1.0)
    return Isometry.of(tf.gather(ANGLES, spoke) + offset[:, 0], mirror), confidence
