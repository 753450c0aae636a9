"""The polar transform, and a rotation-equivariant network of circular convolutions on it.

A polar view is [N, angles, radii, C], so a rotation of the object is a cyclic shift of axis 1, as
in polar transformer networks (Esteves et al., 2018). Angle 0 points up, and the others follow
anticlockwise. Positions are in window radii. Training takes its views from `distort` and `shade`;
inference takes them from `principal_axis_views` and `shifted_copies`.

A view has 48 angle bins and 16 radius bins, and its *detail* is the number of samples across each
bin. Functions read that from the shape of their crops or views.
"""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import Isometry
from tf_equivariant.geometry.warping import interpolate, pixel_grid
from tf_equivariant.layers import FusedBatchNormalization
from tf_equivariant.recipes.posefree.localisation import CROP_EXTENT, CROP_SIDE, magnitude

ANGLE_BINS = 48
RADIUS_BINS = 16
SECTORS = 8  # the angular size of the network's last map, so a rotation by 45° shifts it exactly
# Inference averages over these shifts, in bins, which cover the rotations within a sector.
TEST_SHIFTS = np.array([0, 2, 4])

ANGLES = np.arange(ANGLE_BINS, dtype=np.float32) * (360 / ANGLE_BINS)  # degrees
RADII = (np.arange(RADIUS_BINS, dtype=np.float32) + 0.5) / RADIUS_BINS
_BINS = np.arange(ANGLE_BINS)
# [rotations, 2, angles]: the bin in which each bin lands under a rotation, and with a reflection.
PERMUTATIONS = np.stack([_BINS[:, None] + _BINS, _BINS[:, None] - _BINS], 1) % ANGLE_BINS

# The augmentations' ranges at a strength of 1. The features learn to ignore what lies within them.
_LOG_ZOOM = 0.15
_STRETCH = 0.2  # a fraction of the length along a random axis
_SHIFT = 0.1  # window radii
_ELASTIC = 0.15  # window radii
_LOG_GAIN = 0.3
_LOG_GAMMA = 0.4
# Without a gain and an offset for each channel, a slide could be recognised by its stain.
_CHANNEL_GAIN = 0.15
_CHANNEL_OFFSET = 12.0  # grey levels, out of 255


class PolarNetwork(keras.layers.Layer):
    """Maps background-subtracted polar views [N, 48, 16, C] to feature maps [N, angles, radii, c].

    The four blocks' maps are 16×8, 16×4, 8×2 and 8×1. The last one's receptive field spans most of
    the circle. `widths` are their channels. Views of more `detail` first pass through a stem, which
    describes the texture in each bin.
    """

    def __init__(
        self,
        channels: int,
        widths: tuple[int, ...],
        detail: int,
        sync_batch_norm: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        options = {"use_bias": False, "dtype": self.dtype_policy}
        self.mixers = [
            keras.layers.Conv2D(widths[0], (5, 4), (3, 2), name="block1_conv", **options),
            keras.layers.Conv2D(widths[1], 3, name="block2_conv", **options),
            keras.layers.Conv2D(widths[2], 3, name="block3_conv", **options),
            # This is a convolution too, but on maps so small a matrix product is twice as fast.
            keras.layers.Dense(widths[3], name="block4_conv", **options),
        ]
        names = ["block1", "block2", "block3", "block4"]
        if detail > 1:
            stem = keras.layers.Conv2D(
                widths[0] // 2, detail + 2, detail, name="stem_conv", **options
            )
            self.mixers.append(stem)
            names.append("stem")
        self.norms = [
            FusedBatchNormalization(
                momentum=0.9,
                epsilon=1e-5,
                synchronized=sync_batch_norm,
                dtype=self.dtype_policy,
                name=f"{name}_norm",
            )
            for name in names
        ]
        self.detail, self.built = detail, True
        self.call(tf.zeros((2, ANGLE_BINS * detail, RADIUS_BINS * detail, channels)))

    def call(self, views: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        def block(index: int, x: tf.Tensor) -> tf.Tensor:
            return tf.nn.relu(self.norms[index](self.mixers[index](x), training=training))

        x = tf.cast(views / 64, self.compute_dtype)
        x = block(4, _pad_both_axes(x)) if self.detail > 1 else x
        block1 = block(0, _pad_both_axes(x))
        block2 = block(1, _pad_both_axes(tf.nn.max_pool2d(block1, (1, 2), (1, 2), "VALID")))
        block3 = block(2, _pad_circularly(tf.nn.max_pool2d(block2, (2, 1), (2, 1), "VALID")))
        x = tf.reshape(block3, [-1, SECTORS, 1, block3.shape[2] * block3.shape[3]])
        first, middle, last = _split_ends(x)
        before, after = tf.concat([last, first, middle], 1), tf.concat([middle, last, first], 1)
        block4 = block(3, tf.concat([before, x, after], 3))
        return {"block1": block1, "block2": block2, "block3": block3, "block4": block4}


def to_polar(crops: tf.Tensor, frames: Isometry | None = None) -> tf.Tensor:
    """Returns polar views of `crops`. `frames` [N] map a view's points to the crop's."""
    grid = _grid(crops.shape[1] // CROP_SIDE)
    return _sample(crops, grid[None] if frames is None else frames.apply(grid))


def from_polar(views: tf.Tensor, side: int) -> tf.Tensor:
    """Draws polar views as discs [N, side, side, C], for display."""
    x, y = tf.unstack((2 * pixel_grid(side, side) + 1) / side - 1, 2, 1)
    _, angles, radii, _ = views.shape
    radius = tf.maximum(tf.sqrt(x**2 + y**2) * radii - 0.5, 0.0)
    angle = (tf.atan2(-x, -y) * (angles / (2 * np.pi)) + (angles / ANGLE_BINS - 1) / 2) % angles
    discs = interpolate(tf.concat([views, views[:, :1]], 1), radius[None], angle[None])
    return tf.reshape(discs, [-1, side, side, views.shape[3]])


def principal_axis_views(crops: tf.Tensor) -> tuple[tf.Tensor, Isometry]:
    """Returns polar views that start on the second moments' main axis, and their rotations [N]."""
    side = crops.shape[1]
    pixels = pixel_grid(side, side) - (side - 1) / 2
    x, y = tf.unstack(pixels / (side / (2 * CROP_EXTENT)), 2, 1)
    mass = tf.reshape(magnitude(crops), [-1, side**2]) * tf.nn.relu(1 - x**2 - y**2)
    sine, cosine = (tf.reduce_sum(mass * each, 1) for each in (2 * x * y, y**2 - x**2))
    axis = Isometry.of(tf.atan2(sine, cosine) * (90 / np.pi))
    return to_polar(crops, axis), axis


def harmonics(views: tf.Tensor) -> tf.Tensor:
    """Returns the magnitudes of circular harmonics 1 to 12 on 8 rings, as unit vectors [N, 96].

    These Fourier descriptors ignore rotation and reflection, and almost ignore blur, but they
    differ between any two objects.
    """
    rings = coarse_rings(views)
    phases = np.radians(np.arange(1, 13, dtype=np.float32)[:, None] * ANGLES)
    power = sum(tf.square(tf.matmul(wave(phases) / ANGLE_BINS, rings)) for wave in (np.cos, np.sin))
    # An amplitude below half a grey level is resampling noise, which the root would amplify.
    return tf.math.l2_normalize(tf.reshape(power + 0.25, [-1, 96]) ** 0.25, 1)


def coarse_rings(views: tf.Tensor) -> tf.Tensor:
    """Returns the magnitude of polar views at half of their radial resolution, [N, angles, 8]."""
    detail = views.shape[1] // ANGLE_BINS
    bins = tf.reshape(magnitude(views), [-1, ANGLE_BINS, detail, RADIUS_BINS // 2, 2 * detail])
    return tf.reduce_mean(tf.reduce_mean(bins, 4), 2)


def shifted_copies(views: tf.Tensor, mirrors: int) -> tf.Tensor:
    """Returns each view at each of `TEST_SHIFTS`, and reflected too if `mirrors` is 2.

    This is test-time augmentation. The copies [N · copies, ...] come view by view.
    """
    detail = views.shape[1] // ANGLE_BINS
    # A reflection also reverses the samples within each bin.
    within = np.stack([np.arange(detail), np.arange(detail)[::-1]])[:mirrors, None]
    samples = PERMUTATIONS[TEST_SHIFTS, :mirrors, :, None] * detail + within
    copies = tf.gather(views, samples.ravel(), axis=1)
    return tf.reshape(copies, [-1, *views.shape[1:]])


def average_pose_logits(logits: tf.Tensor) -> tf.Tensor:
    """Undoes `shifted_copies` on pose logits [N · copies, angles, mirrors], and averages them."""
    mirrors = logits.shape[2]
    bins = PERMUTATIONS[TEST_SHIFTS, :mirrors].reshape(-1, ANGLE_BINS)
    copies = np.arange(len(bins))[:, None]
    reflections = (copies + np.arange(mirrors)) % mirrors
    poses = (bins[:, :, None] * mirrors + reflections[:, None]).reshape(len(bins), -1)
    inverse = poses.argsort(1) + copies * poses.shape[1]
    aligned = tf.gather(tf.reshape(logits, [-1, inverse.size]), inverse, axis=1)
    return tf.reshape(tf.reduce_mean(aligned, 1), [-1, ANGLE_BINS, mirrors])


def distort(crops: tf.Tensor, frames: Isometry, draws: Draws, strength: float) -> tf.Tensor:
    """Returns polar views under a random zoom, stretch, shift and elastic deformation.

    `frames` [N] map a view's points to the crop's. On average, the distortion adds no rotation.
    """

    def draw(limit: float, count: int = 1) -> tf.Tensor:
        return strength * limit * draws.uniform(count, low=-1.0)

    zoom, stretch = tf.exp(draw(_LOG_ZOOM)), draw(_STRETCH)
    axis = draws.uniform(1, high=2 * math.pi)
    grid = _grid(crops.shape[1] // CROP_SIDE)
    along, across, (x, y) = stretch * tf.cos(axis), stretch * tf.sin(axis), grid.T
    coordinates = [
        zoom * each + draw(_SHIFT) + draw(_ELASTIC, 16) @ _elastic_basis(grid)
        for each in ((1 + along) * x + across * y, across * x + (1 - along) * y)
    ]
    return _sample(crops, frames.apply(tf.stack(coordinates, 2)))


def shade(views: tf.Tensor, draws: Draws, strength: float) -> tf.Tensor:
    """Jitters the gain, gamma and tint of background-subtracted views. No channels are mixed."""

    def draw(limit: float, count: int = 1) -> tf.Tensor:
        return strength * limit * draws.uniform(1, 1, count, low=-1.0)

    contrast, channels = magnitude(views)[..., None], views.shape[3]
    relative = contrast / (tf.reduce_max(contrast, [1, 2], keepdims=True) + 1e-3)
    gain = tf.exp(draw(_LOG_GAIN) + (tf.exp(draw(_LOG_GAMMA)) - 1) * tf.math.log(relative + 0.02))
    return views * gain * (1 + draw(_CHANNEL_GAIN, channels)) + draw(_CHANNEL_OFFSET, channels)


@functools.cache
def _grid(detail: int) -> np.ndarray:
    """Returns the (x, y) of a view's samples, [angles · radii, 2], each bin's about its centre."""
    steps = np.arange(ANGLE_BINS * detail, dtype=np.float32) - (detail - 1) / 2
    angles = np.radians(steps * (360 / ANGLE_BINS / detail))
    radii = (np.arange(RADIUS_BINS * detail, dtype=np.float32) + 0.5) / (RADIUS_BINS * detail)
    directions = -np.stack([np.sin(angles), np.cos(angles)], 1)
    return (directions[:, None] * radii[:, None]).reshape(-1, 2)


def _sample(crops: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """Returns the polar views whose samples lie at `points` [N or 1, angles · radii, 2]."""
    _, side, _, channels = crops.shape
    x, y = tf.unstack(points * (side / (2 * CROP_EXTENT)) + (side - 1) / 2, axis=2)
    detail = side // CROP_SIDE
    shape = [-1, ANGLE_BINS * detail, RADIUS_BINS * detail, channels]
    return tf.reshape(interpolate(crops, x, y), shape)


def _elastic_basis(grid: np.ndarray) -> np.ndarray:
    """Returns Gaussians [16, points] on a 4×4 grid, whose squares sum to 1 at each point."""
    knots = np.stack(np.meshgrid(*[np.linspace(-1, 1, 4)] * 2), -1).reshape(-1, 1, 2)
    heights = np.exp(-4 * np.square(grid - knots).sum(2))
    return (heights / np.linalg.norm(heights, axis=0)).astype(np.float32)


def _split_ends(maps: tf.Tensor) -> list[tf.Tensor]:
    """Splits off the first and last angles. The gradients of slices would take 15% of a step."""
    return tf.split(maps, [1, maps.shape[1] - 2, 1], 1)


def _pad_circularly(maps: tf.Tensor) -> tf.Tensor:
    first, middle, last = _split_ends(maps)
    return tf.concat([last, first, middle, last, first], 1)


def _pad_both_axes(maps: tf.Tensor) -> tf.Tensor:
    return tf.pad(_pad_circularly(maps), [[0, 0], [0, 0], [1, 1], [0, 0]])
