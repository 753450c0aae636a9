"""Object localisation by image moments, and cropping around the object. Nothing here is trained.

Mean shift moves a circular window to the centroid of whatever differs from the background, and the
fourth radial moment gives the window's radius. Use `ObjectLocaliser.find`, and then `crop_windows`.
"""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.initializers import Constant

from tf_equivariant.geometry.warping import pixel_grid

CROP_SIDE = 48  # pixels, at a detail of 1
CROP_EXTENT = 1.25  # half of a crop's side, in window radii, which leaves room for augmentation
_GRID_SIDE = 32  # cells; moments are taken on a coarse grid, which averages noise away
_MEAN_SHIFT_STEPS = 5  # trades convergence against time
_CORNER_DISTANCE = 1.2  # from the centre, in the unit frame; cells beyond it count as background
# A window's radius over the fourth root of the mean r⁴. A disc just fits, and so does a rod.
_RADIUS_PER_MOMENT = 1.5
_RADIUS_QUANTILE = 0.8  # the shared radius is large enough for this fraction of the objects
_RADIUS_MARGIN = 1.1  # a factor on the shared radius, which leaves room for the objects' tails
# Objects that fill this fraction of their images were cropped to fit, so their sizes mean nothing.
_TIGHT_CROP = 0.7


class Windows(NamedTuple):
    """The circular windows that the network sees, in pixels."""

    centre: tf.Tensor  # [N, 2], as (x, y)
    radius: tf.Tensor  # [N]


class ObjectLocaliser(keras.layers.Layer):
    """Finds one object in each background-subtracted float32 image [N, H, W, C].

    The object is what differs from the background by more than the images' corners do. All windows
    share one radius, so that size counts, unless the images are tight crops.

    `size` is the images' (height, width). Without `search`, a window is the image's largest disc.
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
        """Fits the threshold for background clutter, and the radius that all windows share."""
        if not self.search:
            return
        contrast = self._contrast(images).numpy()
        corners = contrast[:, np.hypot(*_cell_centres().numpy().T) > _CORNER_DISTANCE]
        # The upper limit is for objects that reach into the corners themselves.
        self.clutter.assign(min(np.quantile(corners, 0.99), np.median(contrast.max(1)) / 2))
        radii = self._mean_shift(contrast, own_radius=True).radius
        self.radius.assign(_RADIUS_MARGIN * np.quantile(radii, _RADIUS_QUANTILE))

    def find(self, images: tf.Tensor) -> Windows:
        if self.search:
            tightly_cropped = self.radius.value > _TIGHT_CROP * self.half.min()
            return self._mean_shift(self._contrast(images), own_radius=tightly_cropped)
        ones = tf.ones(tf.shape(images)[:1])
        return Windows(ones[:, None] * (self.half - 0.5), ones * self.half.min())

    def _contrast(self, images: tf.Tensor) -> tf.Tensor:
        """Returns the difference from the background in each cell of the grid, [N, cells]."""
        coarse = _crop_and_resize(images, self.half[None] - 0.5, self.half[None], _GRID_SIDE)
        return tf.reshape(magnitude(coarse), [-1, _GRID_SIDE**2])

    def _mean_shift(self, contrast: tf.Tensor, own_radius: Any) -> Windows:
        """Moves each window to the centroid of the mass near it, which leaves other objects out."""
        excess = tf.nn.relu(contrast - self.clutter.value)
        # The mass saturates, so that faint parts count too. A blank image has uniform mass.
        mass = excess / (excess + tf.reduce_max(excess, 1, keepdims=True) / 4 + 1e-3) + 1e-4
        x, y = tf.unstack(_cell_centres() * self.half, axis=1)
        # Of several objects, the one nearest to the middle is taken.
        kernel = tf.exp(-2 * (x**2 + y**2) / self.half.max() ** 2)
        for _ in range(_MEAN_SHIFT_STEPS):
            weights = mass * (kernel + 1e-12)
            weights /= tf.reduce_sum(weights, 1, keepdims=True)
            centre = [tf.reduce_sum(weights * each, 1, keepdims=True) for each in (x, y)]
            squares = (x - centre[0]) ** 2 + (y - centre[1]) ** 2
            moment = tf.reduce_sum(weights * squares**2, 1, keepdims=True)
            radius = tf.maximum(_RADIUS_PER_MOMENT * moment**0.25, 2.0)
            radius = tf.where(own_radius, radius, self.radius.value)
            kernel = tf.exp(-tf.square(squares / (1.5 * radius) ** 2))
        return Windows(tf.concat(centre, 1) + (self.half - 0.5), radius[:, 0])


def crop_windows(images: tf.Tensor, windows: Windows, detail: int) -> tf.Tensor:
    """Returns crops [N, S, S, C] around the windows, with S = 48 · `detail` and 0 past an image."""
    extent = CROP_EXTENT * tf.stack([windows.radius] * 2, 1)
    return _crop_and_resize(images, windows.centre, extent, CROP_SIDE * detail)


def magnitude(images: tf.Tensor) -> tf.Tensor:
    """Returns the root mean square [...] over the channels of [..., C]."""
    return tf.sqrt(tf.reduce_mean(tf.square(images), -1))


def _cell_centres() -> tf.Tensor:
    """Returns the (x, y) of the grid's cells, row by row, in the unit frame: [cells, 2]."""
    return (pixel_grid(_GRID_SIDE, _GRID_SIDE) + 0.5) * (2 / _GRID_SIDE) - 1


def _crop_and_resize(images: tf.Tensor, centre: Any, extent: Any, side: int) -> tf.Tensor:
    """Returns [N, side, side, C] of the boxes `centre` ± `extent`, both [N or 1, 2] as (x, y).

    TensorFlow's own op has no antialiasing, without which thin lines would flicker as they rotate.
    """
    _, height, width, channels = images.shape
    offsets = np.float32((2 * np.arange(side) + 1) / side - 1)
    positions = centre[..., None] + extent[..., None] * offsets
    step = tf.maximum(2 * extent[..., None, None] / side, 1.0)

    def triangle_filter(axis: int, length: int) -> tf.Tensor:
        position = positions[:, axis, :, None]
        taps = tf.nn.relu(step[:, axis] - tf.abs(position - tf.range(length, dtype=tf.float32)))
        inside = tf.clip_by_value(tf.minimum(position + 1, length - position), 0.0, 1.0)
        return taps * tf.math.divide_no_nan(inside, tf.reduce_sum(taps, 2, keepdims=True))

    rows = triangle_filter(1, height) @ tf.reshape(images, [-1, height, width * channels])
    transposed = tf.transpose(tf.reshape(rows, [-1, side, width, channels]), [0, 2, 1, 3])
    columns = triangle_filter(0, width) @ tf.reshape(transposed, [-1, width, side * channels])
    return tf.transpose(tf.reshape(columns, [-1, side, side, channels]), [0, 2, 1, 3])
