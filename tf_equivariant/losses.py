"""Losses that can be used alone."""

from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.geometry import geodesic_loss

__all__ = ["GeodesicLoss", "contrastive_loss"]


@keras.saving.register_keras_serializable("tf_equivariant")
class GeodesicLoss(keras.losses.Loss):
    """AETv2's loss (9) between unit-frame matrices [N, 3, 3]; `residual_weight` is λ."""

    def __init__(self, residual_weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.residual_weight = residual_weight

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return geodesic_loss(y_true, y_pred, self.residual_weight)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "residual_weight": self.residual_weight}


def contrastive_loss(first: tf.Tensor, second: tf.Tensor, temperature: float = 0.2) -> tf.Tensor:
    """Returns SimCLR's NT-Xent loss [N] for two views [N, D] of N images.

    Inside `strategy.run`, each view is compared with those of the global batch.
    """
    views = tf.math.l2_normalize(tf.cast(tf.stack([first, second], 1), tf.float32), -1)
    count, others, start = tf.shape(views)[0], views, 0
    context = tf.distribute.get_replica_context()
    if context and context.num_replicas_in_sync > 1:
        others = context.all_gather(views, axis=0)
        counts = context.all_gather(count[None], axis=0)
        start = tf.reduce_sum(counts[: context.replica_id_in_sync_group])

    width = views.shape[-1]
    views, others = tf.reshape(views, [-1, width]), tf.reshape(others, [-1, width])
    logits = tf.matmul(views, others, transpose_b=True) / temperature
    own = 2 * start + tf.range(2 * count)
    logits -= 1e9 * tf.one_hot(own, tf.shape(others)[0])
    # An image's two views are neighbours, so they differ in the last bit of their index.
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.bitwise.bitwise_xor(own, 1), logits)
    return tf.reduce_mean(tf.reshape(losses, [-1, 2]), 1)
