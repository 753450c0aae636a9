"""Matching two maps of descriptors [N, h, w, D]. Places are (x, y), in cells of the map."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import homography_from_points, to_pixels, transform_points
from tf_equivariant.geometry.interpolation import pixel_grid

WIDTH = 48  # of a descriptor
_TEMPERATURE = 0.05
# A quadruple with a smaller triangle, as a share of the map, is too near a pole of the loss.
_LEAST_TRIANGLE = 0.04


def queries(maps: tf.Tensor) -> tf.Tensor:
    """Returns the cells [N, Q, D] that seek a match: every other one, each way."""
    return tf.reshape(maps[:, ::2, ::2], [tf.shape(maps)[0], -1, maps.shape[-1]])


def query_places(maps: tf.Tensor) -> tf.Tensor:
    """Returns where the `queries` are, [Q, 2]."""
    return 2 * pixel_grid((tf.shape(maps)[1] + 1) // 2, (tf.shape(maps)[2] + 1) // 2)


def _logits(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    cells = tf.reshape(target, [tf.shape(target)[0], -1, target.shape[-1]])
    return tf.matmul(queries(source) / _TEMPERATURE, cells, transpose_b=True)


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


def best_matches(
    source: tf.Tensor, target: tf.Tensor, reach: float = 0
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each query's place in the target [N, Q, 2], and its probability [N, Q].

    With a `reach`, in cells, each is expected within about that of the same place.
    """
    size = tf.shape(target)[1:3]
    if reach:
        # The product of these is the logarithm of a Gaussian, but for what a query's cells share.
        places = tf.reshape(pixel_grid(size[0], size[1]), [1, size[0], size[1], 2])
        places = places * (_TEMPERATURE**0.5 / reach) + tf.zeros_like(target[..., :1])
        halves = tf.reduce_sum(tf.square(places), -1, keepdims=True) / 2
        source = tf.concat([source, places, tf.ones_like(halves)], -1)
        target = tf.concat([target, places, -halves], -1)
    # `softmax` is twice as fast as `log_softmax`; and `top_k` is faster than `argmax`.
    chances = tf.nn.softmax(_logits(source, target))
    best = tf.math.top_k(chances).indices[..., 0]
    cells, near = _around(chances, tf.gather(pixel_grid(size[0], size[1]), best), size)
    total = tf.reduce_sum(tf.nn.relu(near), -1)
    return tf.reduce_sum(cells * tf.nn.relu(near)[..., None], -2) / total[..., None], total


def true_places(maps: tf.Tensor, true: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns where unit-frame matrices take the queries, [N, Q, 2]; and [N, Q], 1 if inside."""
    last = np.float32(maps.shape[2:0:-1]) - 1
    wanted = transform_points(to_pixels(true, maps.shape[1:3]), query_places(maps))
    visible = tf.reduce_all((wanted >= 0) & (wanted <= last), -1)
    return tf.clip_by_value(wanted, 0, last), tf.cast(visible, tf.float32)


def losses(
    source: tf.Tensor,
    target: tf.Tensor,
    true: tf.Tensor,
    distance: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    degrees: Sequence[float],
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the matches' cross-entropy [N], and the error [N] of the matrices that they give.

    Args:
        source: Unit descriptors.
        target: Likewise, of the same shape.
        true: Unit-frame matrices [N, 3, 3] from the one to the other.
        distance: The error, from true and predicted matrices.
        degrees: For each, the DLT takes the four matches that lie farthest in that direction and
            at right angles to it.
    """
    size, (wanted, visible) = np.int32(source.shape[1:3]), true_places(source, true)
    cells, scores = _around(tf.nn.log_softmax(_logits(source, target)), wanted, size)
    # Bilinear labels, whose mean is the true place.
    labels = tf.reduce_prod(tf.nn.relu(1 - tf.abs(cells - wanted[..., None, :])), -1)
    entropies = -tf.reduce_sum(labels * scores, -1)

    # Around the true cell, so that a gross mismatch, which the fit drops, meets no pole.
    found = tf.reduce_sum(cells * tf.nn.softmax(scores)[..., None], -2)
    places, angles = query_places(source), np.radians(np.add.outer(degrees, [0, 90, 180, 270]))
    directions = np.stack([np.cos(angles), np.sin(angles)], -1, dtype=np.float32)
    reach = tf.einsum("kcx,qx->kcq", directions, places) + 1e4 * visible[:, None, None]
    picks = tf.argmax(reach, -1)
    starts, ends = tf.gather(places, picks), tf.gather(found, picks, batch_dims=1)
    starts, ends = in_unit_frame(starts, source), in_unit_frame(ends, target)
    errors = tf.cast(distance(true[:, None], homography_from_points(starts, ends)), tf.float32)
    sound = tf.reduce_all(_is_spread(tf.stack([starts, ends])), 0)
    sound &= tf.reduce_all(tf.gather(visible, picks, batch_dims=1) > 0, -1)
    return mean_of(entropies, visible), mean_of(errors, tf.cast(sound, tf.float32))


def in_unit_frame(places: tf.Tensor, maps: tf.Tensor) -> tf.Tensor:
    return (2 * places + 1) / np.float32(maps.shape[2:0:-1]) - 1


def mean_of(values: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    """Returns the mean [N] of the counted values [N, K], or 0 if there is none."""
    return tf.math.divide_no_nan(tf.reduce_sum(values * counted, -1), tf.reduce_sum(counted, -1))


def _is_spread(corners: tf.Tensor) -> tf.Tensor:
    """Whether unit-frame quadrilaterals [..., 4, 2] are clockwise, with no thin triangle."""
    first = tf.roll(corners, -1, -2) - corners
    second = tf.roll(first, -1, -2)
    areas = (first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]) / 2
    return tf.reduce_all(areas / 4 > _LEAST_TRIANGLE, -1)
