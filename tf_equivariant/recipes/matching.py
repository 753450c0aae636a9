"""Matching two maps of unit descriptors [N, h, w, D]. Places are (x, y), in cells of the map."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import homography_from_points, to_pixels, transform_points
from tf_equivariant.geometry.warping import pixel_grid

# A quadruple with a smaller triangle, as a share of the map, is too near a pole of the loss.
_LEAST_TRIANGLE = 0.03


@dataclasses.dataclass(frozen=True)
class Matcher:
    """The cells that seek a match, the **queries**, are `spacing` apart each way."""

    spacing: int
    temperature: float

    def places(self, maps: tf.Tensor) -> tf.Tensor:
        """Returns where the queries are, [Q, 2]."""
        rows, columns = (-(-(maps.shape[k] or tf.shape(maps)[k]) // self.spacing) for k in (1, 2))
        return self.spacing * pixel_grid(rows, columns)

    def best(
        self, source: tf.Tensor, target: tf.Tensor, reach: float = 0
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each query's place in the target [N, Q, 2], and its probability [N, Q].

        With a `reach`, in cells, each is expected within about that of the same place.
        """
        size = tf.shape(target)[1:3]
        if reach:
            # Their product is the logarithm of a Gaussian, but for what a query's cells share.
            places = tf.reshape(pixel_grid(size[0], size[1]), [1, size[0], size[1], 2])
            places = places * (self.temperature**0.5 / reach) + tf.zeros_like(target[..., :1])
            halves = tf.reduce_sum(tf.square(places), -1, keepdims=True) / 2
            source = tf.concat([source, places, tf.ones_like(halves)], -1)
            target = tf.concat([target, places, -halves], -1)
        # `softmax` is twice as fast as `log_softmax`; and `top_k` is faster than `argmax`.
        chances = tf.nn.softmax(self._logits(source, target))
        best = tf.math.top_k(chances).indices[..., 0]
        cells, near = _around(chances, tf.gather(pixel_grid(size[0], size[1]), best), size)
        total = tf.reduce_sum(tf.nn.relu(near), -1)
        return tf.reduce_sum(cells * tf.nn.relu(near)[..., None], -2) / total[..., None], total

    def compare(self, source: tf.Tensor, target: tf.Tensor, true: tf.Tensor) -> "Comparison":
        """Takes maps of one known shape, and the unit-frame matrices [N, 3, 3] between them."""
        size, starts = np.array(source.shape[1:3], np.int32), self.places(source)
        exact = transform_points(to_pixels(true, source.shape[1:3]), starts)
        wanted = tf.clip_by_value(exact, 0, np.float32(size[::-1] - 1))
        beyond = tf.reduce_max(tf.abs(exact - wanted), -1)
        cells, scores = _around(tf.nn.log_softmax(self._logits(source, target)), wanted, size)
        return Comparison(size, true, starts, wanted, beyond, cells, scores)

    def _logits(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        queries = source[:, :: self.spacing, :: self.spacing] if self.spacing > 1 else source
        queries, cells = (
            tf.reshape(each, [tf.shape(each)[0], -1, each.shape[-1]]) for each in (queries, target)
        )
        return tf.matmul(queries / self.temperature, cells, transpose_b=True)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Where each query should be found, and how likely the cells around that place are."""

    size: np.ndarray
    true: tf.Tensor
    starts: tf.Tensor  # [Q, 2]
    wanted: tf.Tensor  # [N, Q, 2], kept between the centres of the outer cells
    beyond: tf.Tensor  # [N, Q]: how far that has moved it
    cells: tf.Tensor  # [N, Q, 9, 2]
    scores: tf.Tensor  # [N, Q, 9]: their log probabilities

    def every(self, step: int) -> "Comparison":
        """Returns that of pairs 0, `step`, 2 · `step`, and so on."""
        rows = tf.range(0, tf.shape(self.true)[0], step)
        kept = "true", "wanted", "beyond", "cells", "scores"
        return dataclasses.replace(self, **{k: tf.gather(getattr(self, k), rows) for k in kept})

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the mean [N] of values [N, Q], over the queries that the target shows."""
        return _mean_where(values, self.beyond < 0.5)

    def entropy(self) -> tf.Tensor:
        """Returns the cross-entropy [N] with bilinear labels, whose mean is the true place."""
        labels = tf.reduce_prod(tf.nn.relu(1 - tf.abs(self.cells - self.wanted[..., None, :])), -1)
        return self.mean(-tf.reduce_sum(labels * self.scores, -1))

    def error(
        self, distance: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], degrees: Sequence[float]
    ) -> tf.Tensor:
        """Returns the mean `distance` [N] from the true matrix to those that the DLT finds.

        For each of the `degrees`, it is given the four matches that lie farthest in that direction
        and at right angles to it.
        """
        # Around the true cell, so that a gross mismatch, which a fit drops, meets no pole.
        found = tf.reduce_sum(self.cells * tf.nn.softmax(self.scores)[..., None], -2)
        angles = np.radians(np.add.outer(degrees, [0, 90, 180, 270]))
        directions = np.stack([np.cos(angles), np.sin(angles)], -1, dtype=np.float32)
        hidden = tf.cast(self.beyond > 0, tf.float32)
        reach = tf.einsum("kcx,qx->kcq", directions, self.starts) - 1e4 * hidden[:, None, None]
        picks = tf.argmax(reach, -1)
        points = tf.stack([tf.gather(self.starts, picks), tf.gather(found, picks, batch_dims=1)])
        points = in_unit_frame(points, self.size)
        sound = tf.reduce_all(_is_spread(points), 0)
        sound &= tf.reduce_all(tf.gather(hidden, picks, batch_dims=1) == 0, -1)
        predicted = tf.reshape(homography_from_points(*tf.unstack(points, 2)), [-1, 3, 3])
        errors = distance(tf.repeat(self.true, len(degrees), 0), predicted)
        return _mean_where(tf.reshape(tf.cast(errors, tf.float32), [-1, len(degrees)]), sound)


def in_unit_frame(places: tf.Tensor, size: Sequence[int] | np.ndarray) -> tf.Tensor:
    """`size` is the map's (height, width)."""
    return (2 * places + 1) / np.array(size, np.float32)[::-1] - 1


def _around(scores: tf.Tensor, centres: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the 3×3 cells [N, Q, 9, 2] nearest to `centres` [N, Q, 2], and their scores.

    `scores` [N, Q, h · w] are for a target of `size` cells. A cell beyond it scores very low.
    """
    cells = tf.round(centres)[..., None, :] + pixel_grid(3, 3) - 1
    within = tf.clip_by_value(cells, 0.0, tf.cast(tf.reverse(size, [0]) - 1, tf.float32))
    column, row = tf.unstack(tf.cast(within, tf.int32), 2, axis=-1)
    count, each, area = tf.unstack(tf.shape(scores), 3)
    starts = tf.reshape(tf.range(count * each) * area, [count, each, 1])
    found = tf.gather(tf.reshape(scores, [-1]), starts + row * size[1] + column)
    return cells, tf.where(tf.reduce_all(cells == within, -1), found, -1e4)


def _mean_where(values: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    """Returns the mean [N] of the counted values [N, K], or 0 if there is none."""
    total = tf.reduce_sum(tf.where(counted, values, 0.0), -1)
    return total / tf.maximum(tf.reduce_sum(tf.cast(counted, tf.float32), -1), 1)


def _is_spread(corners: tf.Tensor) -> tf.Tensor:
    """Whether unit-frame quadrilaterals [..., 4, 2] are convex, with no thin triangle."""
    first = tf.roll(corners, -1, -2) - corners
    second = tf.roll(first, -1, -2)
    shares = (first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]) / 8
    return tf.reduce_all(shares * tf.sign(shares[..., :1]) > _LEAST_TRIANGLE, -1)
