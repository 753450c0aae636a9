"""Windows in polar form, [N, spokes, rings, C], in which a turn is a roll of the spokes.

Spoke 0 points up, and the others follow anticlockwise. Places are in window radii.
"""

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import Isometry
from tf_equivariant.geometry.interpolation import interpolate, pixel_grid
from tf_equivariant.recipes.posefree.finder import CUTOUT_REACH, CUTOUT_SIDE, magnitude

SPOKES, RINGS = 48, 16
ANGLES = np.arange(SPOKES, dtype=np.float32) * (360 / SPOKES)
RADII = (np.arange(RINGS, dtype=np.float32) + 0.5) / RINGS
_DIRECTIONS = -np.stack([np.sin(np.radians(ANGLES)), np.cos(np.radians(ANGLES))], 1)
POINTS = (_DIRECTIONS[:, None] * RADII[:, None]).reshape(-1, 2)  # [spokes · rings, 2]
# [spokes, 2, spokes]: where each spoke of a thing lies, at each turn, plain or mirrored.
POSED_SPOKES = np.stack([np.arange(SPOKES)[:, None] + s * np.arange(SPOKES) for s in (1, -1)], 1)
POSED_SPOKES %= SPOKES
# The network rolls with turns by six spokes. These rolls of its input cover the turns between.
LOOKS = np.array([0, 2, 4])
_PIXELS = CUTOUT_SIDE / (2 * CUTOUT_REACH)


def sample(cutouts: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Reads cutouts at what `POINTS` have been moved to, [N, spokes · rings, 2]."""
    x, y = tf.unstack(places * _PIXELS + (CUTOUT_SIDE - 1) / 2, axis=2)
    return tf.reshape(interpolate(cutouts, x, y), [-1, SPOKES, RINGS, cutouts.shape[-1]])


def along_axis(cutouts: tf.Tensor) -> tuple[tf.Tensor, Isometry]:
    """Returns views whose first spoke is on the main axis, at either end; and their turns [N]."""
    x, y = tf.unstack(
        (pixel_grid(CUTOUT_SIDE, CUTOUT_SIDE) - (CUTOUT_SIDE - 1) / 2) / _PIXELS, 2, 1
    )
    mass = tf.reshape(magnitude(cutouts), [-1, CUTOUT_SIDE**2]) * tf.nn.relu(1 - x**2 - y**2)
    sine, cosine = (tf.reduce_sum(mass * each, 1) for each in (2 * x * y, y**2 - x**2))
    axis = Isometry.of(tf.atan2(sine, cosine) * (90 / np.pi))
    return sample(cutouts, axis.apply(POINTS)), axis


def harmonics(views: tf.Tensor) -> tf.Tensor:
    """Returns how strongly 1 to 12 waves go round each of 8 bands: [N, 96], of unit length.

    No turn or mirror changes them, and blur hardly does, but they differ between any two things.
    """
    bands = tf.reduce_mean(tf.reshape(magnitude(views), [-1, SPOKES, RINGS // 2, 2]), 3)
    phases = np.radians(np.arange(1, 13, dtype=np.float32)[:, None] * ANGLES)
    powers = sum(tf.square(tf.matmul(wave(phases) / SPOKES, bands)) for wave in (np.cos, np.sin))
    # Below half a level is the noise of resampling, which the root would lift.
    return tf.math.l2_normalize(tf.reshape(powers + 0.25, [-1, 96]) ** 0.25, 1)


def looks(views: tf.Tensor, mirrors: int) -> tf.Tensor:
    """Returns each view at each of `LOOKS`, mirrored too if `mirrors` is 2: [N · looks, ...]."""
    rolled = tf.gather(views, POSED_SPOKES[LOOKS, :mirrors].ravel(), axis=1)
    return tf.reshape(rolled, [-1, *views.shape[1:]])


def join_looks(logits: tf.Tensor) -> tf.Tensor:
    """Averages what `looks` say of the pose, [N · looks, spokes, mirrors], in the views' frame."""
    mirrors = logits.shape[2]
    spokes = POSED_SPOKES[LOOKS, :mirrors].reshape(-1, SPOKES)
    sides = (np.arange(len(spokes))[:, None] + np.arange(mirrors)) % mirrors
    places = (spokes[:, :, None] * mirrors + sides[:, None]).reshape(len(spokes), -1)
    back = places.argsort(1) + np.arange(len(spokes))[:, None] * places.shape[1]
    each = tf.gather(tf.reshape(logits, [-1, back.size]), back, axis=1)
    return tf.reshape(tf.reduce_mean(each, 1), [-1, SPOKES, mirrors])


def grid_poses(flip: bool) -> Isometry:
    """Returns a pose for each spoke, and with `flip` its mirror: [spokes · (1 or 2)]."""
    return Isometry.of(ANGLES.repeat(1 + flip), np.tile([0, 1][: 1 + flip], SPOKES))


def unwrap(views: tf.Tensor, side: int) -> tf.Tensor:
    """Draws polar [N, spokes, rings, C] as discs [N, side, side, C], for people to look at."""
    _, spokes, rings, channels = views.shape
    x, y = tf.unstack((2 * pixel_grid(side, side) + 1) / side - 1, 2, 1)
    ring = tf.maximum(tf.sqrt(x**2 + y**2) * rings - 0.5, 0.0)
    spoke = tf.atan2(-x, -y) * (spokes / (2 * np.pi)) % spokes
    discs = interpolate(tf.concat([views, views[:, :1]], 1), ring[None], spoke[None])
    return tf.reshape(discs, [-1, side, side, channels])
