"""Matching two maps of descriptors [N, h, w, D]. Places are (x, y), in cells of the map."""

import tensorflow as tf

from tf_equivariant.geometry.interpolation import pixel_grid

STRIDE = 4  # pixels in a cell's side
WIDTH = 48  # of a descriptor
_TEMPERATURE = 0.05


def queries(maps: tf.Tensor) -> tf.Tensor:
    """Returns the cells [N, Q, D] that seek a match: every other one, each way."""
    return tf.reshape(maps[:, ::2, ::2], [tf.shape(maps)[0], -1, maps.shape[-1]])


def query_places(maps: tf.Tensor) -> tf.Tensor:
    """Returns where the `queries` are, [Q, 2]."""
    return 2 * pixel_grid(tf.shape(maps)[1] // 2, tf.shape(maps)[2] // 2)


def correlate(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Returns the log probability [N, Q, h · w] that each query lies in each cell of the target."""
    return tf.nn.log_softmax(_logits(source, target))


def _logits(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    cells = tf.reshape(target, [tf.shape(target)[0], -1, target.shape[-1]])
    return tf.matmul(queries(source) / _TEMPERATURE, cells, transpose_b=True)


def around(scores: tf.Tensor, centres: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the 3×3 cells [N, Q, 9, 2] nearest to `centres` [N, Q, 2], and their scores.

    `scores` are `correlate`'s, for a target of `size` cells. A cell beyond it scores very low.
    """
    cells = tf.round(centres)[..., None, :] + pixel_grid(3, 3) - 1
    within = tf.clip_by_value(cells, 0.0, tf.cast(tf.reverse(size, [0]) - 1, tf.float32))
    column, row = tf.unstack(tf.cast(within, tf.int32), 2, axis=-1)
    count, each, area = tf.unstack(tf.shape(scores), 3)
    starts = tf.reshape(tf.range(count * each) * area, [count, each, 1])
    found = tf.gather(tf.reshape(scores, [-1]), starts + row * size[1] + column)
    return cells, tf.where(tf.reduce_all(cells == within, -1), found, -1e4)


def expected_places(cells: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """Returns the mean place [N, Q, 2] among the cells from `around`."""
    return tf.reduce_sum(cells * tf.nn.softmax(scores)[..., None], -2)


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
        places *= _TEMPERATURE**0.5 / reach
        halves = tf.reduce_sum(tf.square(places), -1, keepdims=True) / 2
        source = tf.concat([source, places, tf.ones_like(halves)], -1)
        target = tf.concat([target, places, -halves], -1)
    # Twice as fast as `correlate`; and `top_k` is faster than `argmax`.
    chances = tf.nn.softmax(_logits(source, target))
    best = tf.math.top_k(chances).indices[..., 0]
    cells, near = around(chances, tf.gather(pixel_grid(size[0], size[1]), best), size)
    total = tf.reduce_sum(tf.nn.relu(near), -1)
    return tf.reduce_sum(cells * tf.nn.relu(near)[..., None], -2) / total[..., None], total
