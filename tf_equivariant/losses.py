"""Losses that can be used alone."""

from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.core.draws import gather_replicas
from tf_equivariant.geometry import geodesic_loss

__all__ = ["GeodesicLoss", "contrastive_loss"]


@keras.saving.register_keras_serializable("tf_equivariant")
class GeodesicLoss(keras.losses.Loss):
    """AETv2's geodesic loss between unit-frame matrices [N, 3, 3]; `residual_weight` is λ."""

    def __init__(self, residual_weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.residual_weight = residual_weight

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return geodesic_loss(y_true, y_pred, self.residual_weight)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "residual_weight": self.residual_weight}


def contrastive_loss(views: tf.Tensor, temperature: float = 0.2) -> tf.Tensor:
    """Returns SimCLR's NT-Xent loss [N] for V ≥ 2 views [N, V, D] of each of N images.

    It is the mean over each pair of an image's views, which must stand out from all views of the
    other images. Inside `strategy.run`, those are the images of the global batch.
    """
    views = tf.math.l2_normalize(tf.cast(views, tf.float32), -1)
    (_, each, width), (others, start) = views.shape, gather_replicas(views)
    logits = tf.matmul(
        tf.reshape(views / temperature, [-1, width]),
        tf.reshape(others, [-1, width]),
        transpose_b=True,
    )
    rows, columns = start + tf.range(tf.shape(logits)[0]) // each, tf.range(tf.shape(logits)[1])
    rivals = tf.reduce_logsumexp(tf.where(rows[:, None] == columns // each, -1e9, logits), 1)
    own = tf.matmul(views / temperature, views, transpose_b=True)
    pairs = tf.nn.softplus(tf.reshape(rivals, [-1, each, 1]) - own) * (1 - tf.eye(each))
    return tf.reduce_sum(pairs, [1, 2]) / (each * (each - 1))
