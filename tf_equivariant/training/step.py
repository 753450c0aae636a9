"""One update, on any number of replicas, compiled by XLA or not."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.errors import UserError
from tf_equivariant.recipes.method import Method, Tensors
from tf_equivariant.settings import Config, RunSettings


def make_update(
    model: Method, optimizer: keras.Optimizer, config: Config, replicas: int
) -> Callable[[Any], Tensors]:
    """Returns a function that trains on one replica's share of a batch, for `strategy.run`.

    It gives the global batch's mean of each loss term, and the gradient's norm before clipping.
    """
    settings, weights = config.training, model.trainable_weights
    known = set(map(id, model.weights))

    def differentiate(batch: Any) -> tuple[Tensors, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            terms = model.objective(batch, optimizer.iterations.value)
            shares = {name: tf.reduce_mean(term) / replicas for name, term in terms.items()}
        if late := [weight.path for weight in model.weights if id(weight) not in known]:
            raise UserError(
                f"{late[0]} was made in the first step, so it would be neither trained nor saved; "
                "build its layer in create_layers"
            )
        return shares, tape.gradient(shares["loss"], weights)

    def update(batch: Any) -> Tensors:
        means, gradients = differentiate(batch)
        if replicas > 1:
            # Summed here because Keras would clip each replica's share, not the whole.
            context = tf.distribute.get_replica_context()
            means, gradients = context.all_reduce("SUM", (means, gradients))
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

    if not uses_xla(model, config.run, replicas):
        return update
    compiled = tf.function(jit_compile=True, autograph=False)
    if replicas == 1:
        return compiled(update)
    differentiate = compiled(differentiate)
    return update


def uses_xla(model: Method, settings: RunSettings, replicas: int) -> bool:
    """Decides `--xla`. On a CPU, XLA is several times slower than oneDNN."""
    choice = settings.xla
    # XLA has no deterministic kernel for the gradient of max pooling, which most backbones use.
    if settings.deterministic:
        if choice == "on":
            raise UserError("--xla on cannot be used with --deterministic; give --xla off")
        return False
    # A strategy cannot join its replicas from inside a compiled function.
    possible = replicas == 1 or not model.compares_examples
    if choice == "on" and not possible:
        raise UserError(
            "--xla on cannot be used on several devices with a contrastive or slope term, or "
            "--sync-batch-norm; give --xla off"
        )
    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    return choice == "on" or (choice == "auto" and possible and on_gpu)
