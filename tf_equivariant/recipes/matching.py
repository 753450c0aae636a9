"""Dense matching through a correlation volume between two maps of unit descriptors [N, h, w, D].

A softmax over the target's cells gives each query a distribution, and a local soft-argmax gives its
match to a fraction of a cell. Positions are (x, y), in cells. Inference uses `Matcher.match`, and
training uses the losses of `Matcher.compare`.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import homography_from_points, to_pixels, transform_points
from tf_equivariant.geometry.warping import pixel_grid

# A fraction of the map's area. Points that span a smaller triangle are so nearly collinear that the
# DLT's homography lies close to a singularity of the geodesic loss.
_MIN_TRIANGLE = 0.03


@dataclasses.dataclass(frozen=True)
class Matcher:
    """Matches **queries**, which are the source's cells at a stride of `spacing`."""

    spacing: int
    temperature: float

    def queries(self, maps: tf.Tensor) -> tf.Tensor:
        """Returns the queries' positions, [Q, 2]."""
        rows, columns = (-(-(maps.shape[k] or tf.shape(maps)[k]) // self.spacing) for k in (1, 2))
        return self.spacing * pixel_grid(rows, columns)

    def match(
        self, source: tf.Tensor, target: tf.Tensor, radius: float = 0
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each query's position in the target [N, Q, 2], and its probability [N, Q].

        A `radius`, in cells, is the standard deviation of a Gaussian prior on the displacement.
        """
        size = tf.shape(target)[1:3]
        if radius:
            # These channels' product is the log prior, up to a constant for each query.
            grid = tf.reshape(pixel_grid(size[0], size[1]), [1, size[0], size[1], 2])
            grid = grid * (self.temperature**0.5 / radius) + tf.zeros_like(target[..., :1])
            half_squares = tf.reduce_sum(tf.square(grid), -1, keepdims=True) / 2
            source = tf.concat([source, grid, tf.ones_like(half_squares)], -1)
            target = tf.concat([target, grid, -half_squares], -1)
        # `softmax` is twice as fast as `log_softmax`; and `top_k` is faster than `argmax`.
        volume = tf.nn.softmax(self._correlation_volume(source, target))
        peaks = tf.gather(pixel_grid(size[0], size[1]), tf.math.top_k(volume).indices[..., 0])
        cells, probabilities = _neighbourhoods(volume, peaks, size)
        probabilities = tf.nn.relu(probabilities)
        total = tf.reduce_sum(probabilities, -1)
        return tf.reduce_sum(cells * probabilities[..., None], -2) / total[..., None], total

    def compare(self, source: tf.Tensor, target: tf.Tensor, true: tf.Tensor) -> "Correspondences":
        """Takes maps of one static shape, and the unit-frame matrices [N, 3, 3] between them."""
        size, queries = np.array(source.shape[1:3], np.int32), self.queries(source)
        exact = transform_points(to_pixels(true, source.shape[1:3]), queries)
        targets = tf.clip_by_value(exact, 0, np.float32(size[::-1] - 1))
        outside = tf.reduce_max(tf.abs(exact - targets), -1)
        volume = tf.nn.log_softmax(self._correlation_volume(source, target))
        cells, scores = _neighbourhoods(volume, targets, size)
        return Correspondences(size, true, queries, targets, outside, cells, scores)

    def _correlation_volume(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """Returns logits [N, Q, h · w]: the cosine similarities, over the temperature."""
        queries = source[:, :: self.spacing, :: self.spacing] if self.spacing > 1 else source
        queries, cells = (
            tf.reshape(each, [tf.shape(each)[0], -1, each.shape[-1]]) for each in (queries, target)
        )
        return tf.matmul(queries / self.temperature, cells, transpose_b=True)


@dataclasses.dataclass(frozen=True)
class Correspondences:
    """The queries' true positions in the target, and the predictions around those positions."""

    size: np.ndarray  # the maps' (height, width)
    true: tf.Tensor  # [N, 3, 3]
    queries: tf.Tensor  # [Q, 2]
    targets: tf.Tensor  # [N, Q, 2]: the true positions, clipped to the outer cells' centres
    outside: tf.Tensor  # [N, Q]: how far the clipping moved them
    cells: tf.Tensor  # [N, Q, 9, 2]: the cells around them
    scores: tf.Tensor  # [N, Q, 9]: those cells' log probabilities

    def every(self, step: int) -> "Correspondences":
        """Keeps pairs 0, `step`, 2 · `step`, and so on."""
        rows = tf.range(0, tf.shape(self.true)[0], step)
        kept = "true", "targets", "outside", "cells", "scores"
        return dataclasses.replace(self, **{k: tf.gather(getattr(self, k), rows) for k in kept})

    def visible_mean(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the mean [N] of values [N, Q], over the queries that the target shows."""
        return _masked_mean(values, self.outside < 0.5)

    def cross_entropy(self) -> tf.Tensor:
        """Returns a dense InfoNCE loss [N], whose labels are bilinear around the true position."""
        labels = tf.reduce_prod(tf.nn.relu(1 - tf.abs(self.cells - self.targets[..., None, :])), -1)
        return self.visible_mean(-tf.reduce_sum(labels * self.scores, -1))

    def homography_loss(
        self, distance: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], degrees: Sequence[float]
    ) -> tf.Tensor:
        """Returns the mean `distance` [N] from the true matrix to those of the four-point DLT.

        Each of the `degrees` gives one homography, from the four matches that lie farthest in that
        direction and at right angles to it.
        """
        # The soft-argmax is around the true cell, so that an outlier cannot reach a singularity.
        matches = tf.reduce_sum(self.cells * tf.nn.softmax(self.scores)[..., None], -2)
        angles = np.radians(np.add.outer(degrees, [0, 90, 180, 270]))
        directions = np.stack([np.cos(angles), np.sin(angles)], -1, dtype=np.float32)
        hidden = tf.cast(self.outside > 0, tf.float32)
        extents = tf.einsum("kcx,qx->kcq", directions, self.queries) - 1e4 * hidden[:, None, None]
        picks = tf.argmax(extents, -1)
        points = tf.stack([tf.gather(self.queries, picks), tf.gather(matches, picks, batch_dims=1)])
        points = in_unit_frame(points, self.size)
        valid = tf.reduce_all(_is_well_conditioned(points), 0)
        valid &= tf.reduce_all(tf.gather(hidden, picks, batch_dims=1) == 0, -1)
        predicted = tf.reshape(homography_from_points(*tf.unstack(points, 2)), [-1, 3, 3])
        errors = distance(tf.repeat(self.true, len(degrees), 0), predicted)
        return _masked_mean(tf.reshape(tf.cast(errors, tf.float32), [-1, len(degrees)]), valid)


def in_unit_frame(positions: tf.Tensor, size: Sequence[int] | np.ndarray) -> tf.Tensor:
    """Scales positions [..., 2] in a map of (height, width) `size`, so that its edges are at ±1."""
    return (2 * positions + 1) / np.array(size, np.float32)[::-1] - 1


def _neighbourhoods(
    volume: tf.Tensor, centres: tf.Tensor, size: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the 3×3 cells [N, Q, 9, 2] nearest to `centres` [N, Q, 2], and their values.

    The `volume` [N, Q, h · w] is for a target of `size` cells. A cell outside it gets −10,000.
    """
    cells = tf.round(centres)[..., None, :] + pixel_grid(3, 3) - 1
    clipped = tf.clip_by_value(cells, 0.0, tf.cast(tf.reverse(size, [0]) - 1, tf.float32))
    column, row = tf.unstack(tf.cast(clipped, tf.int32), 2, axis=-1)
    pairs, queries, area = tf.unstack(tf.shape(volume), 3)
    starts = tf.reshape(tf.range(pairs * queries) * area, [pairs, queries, 1])
    values = tf.gather(tf.reshape(volume, [-1]), starts + row * size[1] + column)
    return cells, tf.where(tf.reduce_all(cells == clipped, -1), values, -1e4)


def _masked_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns the mean [N] of the values [N, K] that `mask` selects, or 0 if there is none."""
    total = tf.reduce_sum(tf.where(mask, values, 0.0), -1)
    return total / tf.maximum(tf.reduce_sum(tf.cast(mask, tf.float32), -1), 1)


def _is_well_conditioned(corners: tf.Tensor) -> tf.Tensor:
    """Returns whether unit-frame quadrilaterals [..., 4, 2] are convex, with no thin triangle."""
    edges = tf.roll(corners, -1, -2) - corners
    following = tf.roll(edges, -1, -2)
    areas = (edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]) / 8
    return tf.reduce_all(areas * tf.sign(areas[..., :1]) > _MIN_TRIANGLE, -1)
