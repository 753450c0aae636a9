"""One update, on any number of replicas."""

import keras
import tensorflow as tf

from tf_equivariant.methods.method import Method, Tensors
from tf_equivariant.settings import TrainingSettings


def update(
    model: Method, optimizer: keras.Optimizer, settings: TrainingSettings, images: tf.Tensor
) -> Tensors:
    """Trains on this replica's share of a batch; call it through `strategy.run`.

    Returns:
        The global batch's mean of each loss term, and the gradient's norm before clipping.
    """
    context = tf.distribute.get_replica_context()
    replicas, weights = context.num_replicas_in_sync, model.trainable_weights
    with tf.GradientTape() as tape:
        terms = model.objective(images, optimizer.iterations.value)
        shares = {name: tf.reduce_mean(term) / replicas for name, term in terms.items()}
    gradients = tape.gradient(shares["loss"], weights)

    # Summed here because Keras would clip each replica's share, not the whole.
    means, gradients = context.all_reduce("SUM", (shares, gradients))
    norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(gradient) for gradient in gradients]))
    if settings.clip_norm:
        gradients, _ = tf.clip_by_global_norm(gradients, settings.clip_norm, norm)
    if settings.l2:
        gradients = [g + settings.l2 * w.value for g, w in zip(gradients, weights, strict=True)]
    if replicas > 1:
        # The optimiser sums over the replicas once more.
        gradients = [gradient / replicas for gradient in gradients]
    optimizer.apply(gradients, weights)
    return {**means, "gradient_norm": norm}
