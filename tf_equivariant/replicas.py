"""Seeing the global batch from one replica."""

import tensorflow as tf


def gather_replicas(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | int]:
    """Returns every replica's rows, joined, and where this one's begin. Gradients flow back."""
    context = tf.distribute.get_replica_context()
    if not context or context.num_replicas_in_sync == 1:
        return rows, 0
    counts = context.all_gather(tf.shape(rows)[:1], axis=0)
    joined = tf.ensure_shape(context.all_gather(rows, axis=0), [None, *rows.shape[1:]])
    return joined, tf.reduce_sum(counts[: context.replica_id_in_sync_group])
