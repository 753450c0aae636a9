"""What makes a training step the same on any number of replicas.

`Draws` gives stateless random numbers, from the counter-based Philox generator (Salmon et al.,
2011), that depend only on the seed, the step and the example. `gather_replicas` lets a loss see the
global batch.
"""

import copy
import math

import tensorflow as tf


class Draws:
    """A source of per-example random numbers for one batch.

    Inside `strategy.run`, each replica draws for the global batch and keeps its own rows, so an
    example gets the same numbers however many replicas share the batch.

    Args:
        count: Examples on this replica.
        seed: Any integer.
        step: Any integer; a new step gives new numbers.

    Example:
        >>> from tf_equivariant.methods import Draws
        >>> Draws(count=4, seed=0, step=7).uniform(2, low=-1.0).shape
        TensorShape([4, 2])
    """

    def __init__(self, count: int | tf.Tensor, seed: int = 0, step: int | tf.Tensor = 0) -> None:
        self.count = count
        self._key = tf.stack([tf.constant(seed, tf.int64), tf.cast(step, tf.int64)])
        self._calls = 0

    def uniform(
        self, *shape: int, low: float | tf.Tensor = 0.0, high: float | tf.Tensor = 1.0
    ) -> tf.Tensor:
        """Returns float32 [count, *shape] in [low, high). Each call gives new numbers."""
        context = tf.distribute.get_replica_context()
        replicas = context.num_replicas_in_sync if context else 1
        self._calls += 1
        size = tf.cast(self.count, tf.int32) * math.prod(shape)
        unit = _unit_uniform(self._key, tf.constant(self._calls), replicas * size)
        if replicas > 1:
            start = tf.cast(context.replica_id_in_sync_group, tf.int32) * size
            unit = unit[start : start + size]
        return low + (high - low) * tf.reshape(unit, [self.count, *shape])

    def apart(self, count: int | tf.Tensor) -> "Draws":
        """Returns an independent source, for `count` rows that follow the examples' order."""
        self._calls += 1
        other = copy.copy(self)
        other.count, other._calls = count, self._calls * 1_000
        return other

    def chance(self, probability: float, *shape: int) -> tf.Tensor:
        """Returns bool [count, *shape], true with the given probability."""
        return self.uniform(*shape) < probability


def gather_replicas(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | int]:
    """Returns all replicas' rows, concatenated, and this one's offset. It is differentiable."""
    context = tf.distribute.get_replica_context()
    if not context or context.num_replicas_in_sync == 1:
        return rows, 0
    counts = context.all_gather(tf.shape(rows)[:1], axis=0)
    joined = tf.ensure_shape(context.all_gather(rows, axis=0), [None, *rows.shape[1:]])
    return joined, tf.reduce_sum(counts[: context.replica_id_in_sync_group])


# It is traced only once: a step draws dozens of times, and these lines make about fifty ops.
@tf.function(
    input_signature=[tf.TensorSpec([2], tf.int64), *[tf.TensorSpec([], tf.int32)] * 2],
    autograph=False,
)
def _unit_uniform(key: tf.Tensor, call: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns float32 [count] in [0, 1)."""
    key = tf.random.fold_in(key, call, alg="philox")
    # These are made from integers, because XLA draws the same bits but converts them differently.
    bits = tf.random.stateless_uniform([count], key, None, None, tf.int32, alg="philox")
    return tf.cast(tf.bitwise.bitwise_and(bits, 2**23 - 1), tf.float32) * 2.0**-23
