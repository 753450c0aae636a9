"""The geodesic and contrastive losses, which can be used without the rest of the package."""

from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.core.draws import gather_replicas
from tf_equivariant.geometry import geodesic_loss

__all__ = ["GeodesicLoss", "contrastive_loss"]


@keras.saving.register_keras_serializable("tf_equivariant")
class GeodesicLoss(keras.losses.Loss):
    """AETv2's geodesic loss (Lin et al., 2021) between unit-frame homographies [N, 3, 3].

    `residual_weight` is the paper's λ, which weighs the part that is not a scaled rotation.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.losses import GeodesicLoss
        >>> right_angle = np.array([[[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]])
        >>> round(float(GeodesicLoss()(np.eye(3)[None], right_angle)), 2)  # 2 (π/2)²
        4.93
    """

    def __init__(self, residual_weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.residual_weight = residual_weight

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return geodesic_loss(y_true, y_pred, self.residual_weight)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "residual_weight": self.residual_weight}


def contrastive_loss(views: tf.Tensor, temperature: float = 0.2) -> tf.Tensor:
    """Returns SimCLR's NT-Xent (InfoNCE) loss [N] for embeddings [N, V, D] of V ≥ 2 views.

    It is the mean over the positive pairs among an image's views (Chen et al., 2020). The negatives
    are all views of the other images; inside `strategy.run`, those of the global batch.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.losses import contrastive_loss
        >>> views = np.stack([np.eye(2), np.eye(2)], axis=1)  # two images, whose views agree
        >>> contrastive_loss(views, temperature=1.0).numpy().round(2)
        array([0.55, 0.55], dtype=float32)
    """
    views = tf.math.l2_normalize(tf.cast(views, tf.float32), -1)
    _, count, width = views.shape
    global_views, start = gather_replicas(views)
    logits = tf.matmul(
        tf.reshape(views / temperature, [-1, width]),
        tf.reshape(global_views, [-1, width]),
        transpose_b=True,
    )
    row_images = start + tf.range(tf.shape(logits)[0]) // count
    column_images = tf.range(tf.shape(logits)[1]) // count
    negatives = tf.reduce_logsumexp(tf.where(row_images[:, None] == column_images, -1e9, logits), 1)
    positives = tf.matmul(views / temperature, views, transpose_b=True)
    pairs = tf.nn.softplus(tf.reshape(negatives, [-1, count, 1]) - positives) * (1 - tf.eye(count))
    return tf.reduce_sum(pairs, [1, 2]) / (count * (count - 1))
