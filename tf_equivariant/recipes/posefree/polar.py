"""Windows in polar form, [N, spokes, rings, C], in which a turn is a roll of the spokes.

Spoke 0 points up, and the others follow anticlockwise. Places are in window radii.

Random polar views of cutouts, for training.

Convolutions that wrap round a polar view, so that their maps turn as it does.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import Isometry
from tf_equivariant.geometry.warping import interpolate, pixel_grid
from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.recipes.posefree.localisation import CUTOUT_REACH, CUTOUT_SIDE, magnitude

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


# The last map has this many places round the circle, so turns by 45° roll it exactly.
SECTORS = 8


class PolarNetwork(keras.layers.Layer):
    """From polar views [N, 48, 16, C], in levels about 0, to maps [N, sectors, rings, c] by name.

    The blocks have 16×8, 16×4, 8×2 and 8×1 places. Each of the last sees most of the circle.

    Args:
        channels: C.
        widths: The four blocks' channels.
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.
    """

    def __init__(
        self, channels: int, widths: tuple[int, ...], sync_batch_norm: bool, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        dtype, plain = self.dtype_policy, {"use_bias": False, "dtype": self.dtype_policy}
        self.mixers = [
            keras.layers.Conv2D(widths[0], (5, 4), (3, 2), name="block1_conv", **plain),
            keras.layers.Conv2D(widths[1], 3, name="block2_conv", **plain),
            keras.layers.Conv2D(widths[2], 3, name="block3_conv", **plain),
            # A convolution too, but on maps this small a product is twice as fast.
            keras.layers.Dense(widths[3], name="block4_conv", **plain),
        ]
        self.norms = [
            FusedBatchNormalization(
                momentum=0.9,
                epsilon=1e-5,
                synchronized=sync_batch_norm,
                dtype=dtype,
                name=f"block{number}_norm",
            )
            for number in range(1, 5)
        ]
        self.built = True
        self.call(tf.zeros((1, SPOKES, RINGS, channels)))

    def call(self, views: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        maps: dict[str, tf.Tensor] = {}

        def block(x: tf.Tensor) -> tf.Tensor:
            index = len(maps)
            x = tf.nn.relu(self.norms[index](self.mixers[index](x), training=training))
            return maps.setdefault(f"block{index + 1}", x)

        x = block(_padded(tf.cast(views / 64, self.compute_dtype)))
        x = block(_padded(tf.nn.max_pool2d(x, (1, 2), (1, 2), "VALID")))
        x = block(_wrapped(tf.nn.max_pool2d(x, (2, 1), (2, 1), "VALID")))
        x = tf.reshape(x, [-1, SECTORS, 1, x.shape[2] * x.shape[3]])
        first, middle, last = _ends(x)
        before, after = tf.concat([last, first, middle], 1), tf.concat([middle, last, first], 1)
        block(tf.concat([before, x, after], 3))
        return maps


def _ends(maps: tf.Tensor) -> list[tf.Tensor]:
    """Splits off the first and last sectors. The gradients of slices would take 15% of a step."""
    return tf.split(maps, [1, maps.shape[1] - 2, 1], 1)


def _wrapped(maps: tf.Tensor) -> tf.Tensor:
    first, middle, last = _ends(maps)
    return tf.concat([last, first, middle, last, first], 1)


def _padded(maps: tf.Tensor) -> tf.Tensor:
    return tf.pad(_wrapped(maps), [[0, 0], [0, 0], [1, 1], [0, 0]])
