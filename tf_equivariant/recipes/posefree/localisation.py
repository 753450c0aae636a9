"""Finds the thing in each image by its moments, and cuts it out. Nothing here is trained."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.initializers import Constant

from tf_equivariant.geometry.warping import pixel_grid

# A cutout's side in pixels; and half of it in window radii, which leaves room for distortions.
CUTOUT_SIDE, CUTOUT_REACH = 48, 1.25
_GRID, _PASSES = 32, 4
# A window's radius over the fourth root of the mean r⁴: a disc just fits, and so does a rod.
_SPREAD = 1.5
# Where sizes are real, every window has the radius that suits this share of the things,
# with room for their tails.
_FITTING, _ROOM = 0.8, 1.1
# Things that fill this share of their images were cropped to fit, so their sizes mean nothing,
# and each gets a window of its own size.
_FILLING = 0.7


class Windows(NamedTuple):
    """The discs that the network looks at, in pixels."""

    centre: tf.Tensor  # [N, 2], as (x, y)
    radius: tf.Tensor  # [N]


class Finder(keras.layers.Layer):
    """A thing is what differs from the background by more than the images' corners do.

    Its methods take float32 images [N, H, W, C], less their background.

    Args:
        size: The images' (height, width).
        search: Whether to look at all. If not, a window is the largest disc in the image.
    """

    def __init__(self, size: tuple[int, int], search: bool, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.search = search
        self.half = np.array(size[::-1], np.float32) / 2
        self.clutter, self.radius = (
            self.add_weight(shape=(), initializer=start, trainable=False, autocast=False, name=name)
            for name, start in [("clutter", "zeros"), ("radius", Constant(min(size) / 2))]
        )
        self.built = True

    def adapt(self, images: tf.Tensor) -> None:
        """Fits the level of the clutter, and the radius that all windows share."""
        if not self.search:
            return
        contrast = self._contrast(images).numpy()
        corners = contrast[:, np.hypot(*_cell_centres(_GRID).numpy().T) > 1.2]
        # The limit is for things that reach the corners themselves.
        self.clutter.assign(min(np.quantile(corners, 0.99), np.median(contrast.max(1)) / 2))
        self.radius.assign(_ROOM * np.quantile(self._settle(contrast, True).radius, _FITTING))

    def find(self, images: tf.Tensor) -> Windows:
        if self.search:
            cropped = self.radius.value > _FILLING * self.half.min()
            return self._settle(self._contrast(images), cropped)
        ones = tf.ones(tf.shape(images)[:1])
        return Windows(ones[:, None] * (self.half - 0.5), ones * self.half.min())

    def _contrast(self, images: tf.Tensor) -> tf.Tensor:
        """Returns [N, cells] on a coarse grid, which averages noise away."""
        coarse = _resample(images, self.half[None] - 0.5, self.half[None], _GRID)
        return tf.reshape(magnitude(coarse), [-1, _GRID**2])

    def _settle(self, contrast: tf.Tensor, own_radius: Any) -> Windows:
        """Moves each window to the centre of the mass near it, which leaves other things out."""
        excess = tf.nn.relu(contrast - self.clutter.value)
        # Faint parts count nearly as much as bold ones, and a blank image has even mass.
        mass = excess / (excess + tf.reduce_max(excess, 1, keepdims=True) / 4 + 1e-3) + 1e-4
        x, y = tf.unstack(_cell_centres(_GRID) * self.half, axis=1)
        # Of several things, the one nearest the middle is meant.
        nearness = tf.exp(-2 * (x**2 + y**2) / self.half.max() ** 2)
        for _ in range(_PASSES + 1):
            shares = mass * (nearness + 1e-12)
            shares /= tf.reduce_sum(shares, 1, keepdims=True)
            centre = [tf.reduce_sum(shares * each, 1, keepdims=True) for each in (x, y)]
            squares = (x - centre[0]) ** 2 + (y - centre[1]) ** 2
            radius = _SPREAD * tf.reduce_sum(shares * squares**2, 1, keepdims=True) ** 0.25
            radius = tf.where(own_radius, tf.maximum(radius, 2.0), self.radius.value)
            nearness = tf.exp(-tf.square(squares / (1.5 * radius) ** 2))
        return Windows(tf.concat(centre, 1) + (self.half - 0.5), radius[:, 0])


def cut_out(images: tf.Tensor, windows: Windows) -> tf.Tensor:
    """Returns the squares [N, 48, 48, C] around the windows. What lies beyond an image is 0."""
    reach = CUTOUT_REACH * tf.stack([windows.radius] * 2, 1)
    return _resample(images, windows.centre, reach, CUTOUT_SIDE)


def magnitude(images: tf.Tensor) -> tf.Tensor:
    """Returns the root mean square [...] over the channels of [..., C]."""
    return tf.sqrt(tf.reduce_mean(tf.square(images), -1))


def _cell_centres(side: int) -> tf.Tensor:
    """Returns the (x, y) of a grid's cells, row by row, in the unit frame: [side², 2]."""
    return (pixel_grid(side, side) + 0.5) * (2 / side) - 1


def _resample(images: tf.Tensor, centre: Any, reach: Any, side: int) -> tf.Tensor:
    """Returns [N, side, side, C] of boxes that span `centre` ± `reach`, both [N or 1, 2] as (x, y).

    TensorFlow's own crop has no antialiasing, without which thin lines would flicker as they turn.
    """
    _, height, width, channels = images.shape
    places = centre[..., None] + reach[..., None] * np.float32((2 * np.arange(side) + 1) / side - 1)
    step = tf.maximum(2 * reach[..., None, None] / side, 1.0)

    def weights(axis: int, length: int) -> tf.Tensor:
        place = places[:, axis, :, None]
        taps = tf.nn.relu(step[:, axis] - tf.abs(place - tf.range(length, dtype=tf.float32)))
        inside = tf.clip_by_value(tf.minimum(place + 1, length - place), 0.0, 1.0)
        return taps * tf.math.divide_no_nan(inside, tf.reduce_sum(taps, 2, keepdims=True))

    rows = weights(1, height) @ tf.reshape(images, [-1, height, width * channels])
    turned = tf.transpose(tf.reshape(rows, [-1, side, width, channels]), [0, 2, 1, 3])
    columns = weights(0, width) @ tf.reshape(turned, [-1, width, side * channels])
    return tf.transpose(tf.reshape(columns, [-1, side, side, channels]), [0, 2, 1, 3])
