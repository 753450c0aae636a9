"""One optimisation step. `make_update` builds it, for any replicas, with or without XLA."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config, RunSettings
from tf_equivariant.optimizers import apply_gradients
from tf_equivariant.recipes.method import Method, Tensors


def make_update(
    model: Method, optimizer: keras.Optimizer, config: Config, replicas: int
) -> Callable[[Any], Tensors]:
    """Returns a function that trains on one replica's shard of a batch, for `strategy.run`.

    It returns the global batch's mean of each loss term, and the gradient's norm before clipping.
    """
    settings, weights = config.training, model.trainable_weights
    known = set(map(id, model.weights))

    def differentiate(batch: Any) -> tuple[Tensors, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            terms = model.objective(batch, optimizer.iterations.value)
            means = {name: tf.reduce_mean(term) / replicas for name, term in terms.items()}
        if late := [weight.path for weight in model.weights if id(weight) not in known]:
            raise UserError(
                f"{late[0]} was made in the first step, so it would be neither trained nor saved; "
                "build its layer in create_layers"
            )
        return means, tape.gradient(means["loss"], weights)

    def update(batch: Any) -> Tensors:
        means, gradients = differentiate(batch)
        if replicas > 1:
            means = tf.distribute.get_replica_context().all_reduce("SUM", means)
        norm = apply_gradients(optimizer, gradients, weights, settings)
        return {**means, "gradient_norm": norm}

    if not uses_xla(model, config.run, replicas):
        return update
    compiled = tf.function(jit_compile=True, autograph=False)
    if replicas == 1:
        return compiled(update)
    differentiate = compiled(differentiate)
    return update


def uses_xla(model: Method, settings: RunSettings, replicas: int) -> bool:
    """Returns whether to compile the step. On a CPU, XLA is several times slower than oneDNN."""
    choice = settings.xla
    # XLA has no deterministic kernel for the gradient of max pooling, which most backbones use.
    if settings.deterministic:
        if choice == "on":
            raise UserError("--xla on cannot be used with --deterministic; give --xla off")
        return False
    # A strategy cannot gather from its replicas inside a compiled function.
    possible = replicas == 1 or not model.compares_examples
    if choice == "on" and not possible:
        raise UserError(
            "--xla on cannot be used on several devices with a contrastive or slope loss, or "
            "--sync-batch-norm; give --xla off"
        )
    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    return choice == "on" or (choice == "auto" and possible and on_gpu)
