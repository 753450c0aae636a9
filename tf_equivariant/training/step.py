"""One optimisation step: the gradient update, the optimisers and the learning-rate schedules.

`make_update` builds the step, for any number of replicas, with or without XLA. `make_optimizer`
builds one of `OPTIMIZERS`, which include a fused Adam (Kingma and Ba, 2015) and Muon (Jordan et
al., 2024). `learning_rate` gives a linear warm-up followed by a decay.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.settings import Config, RunSettings, TrainingSettings
from tf_equivariant.recipes.method import Method, Tensors

# Muon leaves a kernel to Adam if its fan-in or fan-out is below this. So narrow a layer is an input
# or an output, whose directions are not equally useful.
_MUON_MIN_WIDTH = 48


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
            # They are summed here, since Keras would clip each replica's gradient separately.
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


class FusedAdam(keras.optimizers.Optimizer):
    """Adam as one op for each variable. Keras's many ops are much of a small model's step."""

    beta_1, beta_2, epsilon = 0.9, 0.999, 1e-8

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.means, self.squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def index_of(self, variable: tf.Variable) -> int:
        """Returns the index of a weight, or of a replica's copy. Keras has no public way."""
        return self._get_variable_index(variable)

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: float) -> None:
        index = self.index_of(variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self.means[index].value.handle,
            v=self.squares[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.convert_to_tensor(learning_rate),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class Muon(FusedAdam):
    """Muon for hidden kernels, and Adam for the other weights.

    A kernel's update is its Nesterov momentum, orthogonalised so that rare directions are learned
    as fast as common ones. Keras's own Muon leaves convolutions to Adam.
    """

    beta_2, momentum = 0.99, 0.85

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.hidden = [
            v.ndim > 1 and min(math.prod(v.shape[:-1]), v.shape[-1]) >= _MUON_MIN_WIDTH
            for v in variables
        ]

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: float) -> None:
        index = self.index_of(variable)
        if not self.hidden[index]:
            super().update_step(gradient, variable, learning_rate)
            return
        mean = self.momentum * self.means[index].value + gradient
        self.assign(self.means[index], mean)
        matrix = tf.reshape(gradient + self.momentum * mean, [-1, variable.shape[-1]])
        # This matches the RMS of a typical Adam update, so that one learning rate serves both.
        size = 0.2 * math.sqrt(max(matrix.shape)) * learning_rate
        self.assign_sub(variable, size * tf.reshape(orthogonalise(matrix), variable.shape))


def orthogonalise(matrix: tf.Tensor) -> tf.Tensor:
    """Moves all but the smallest singular values to 0.7–1.2, by Newton–Schulz iteration."""
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(orthogonalise(tf.transpose(matrix)))
    matrix = tf.math.l2_normalize(matrix, epsilon=1e-30)
    # The iteration runs on the small Gram matrix, so the large one is multiplied only twice.
    gram, identity = tf.matmul(matrix, matrix, transpose_a=True), tf.eye(matrix.shape[1])
    # The Gram matrix's norm bounds the largest singular value more tightly than the matrix's.
    bound = tf.norm(gram) + 1e-30
    gram, product = gram / bound, None
    for _ in range(4):
        # The coefficients are those of Jordan et al.
        factor = 3.4445 * identity - 4.775 * gram + 2.0315 * (gram @ gram)
        gram, product = factor @ gram @ factor, factor if product is None else product @ factor
    return matrix @ (product * tf.math.rsqrt(bound))


OPTIMIZERS: dict[str, Callable[..., keras.Optimizer]] = {
    "adam": FusedAdam,
    "muon": Muon,
    "sgd": keras.optimizers.SGD,
    "nesterov": functools.partial(keras.optimizers.SGD, momentum=0.9, nesterov=True),
    "rmsprop": keras.optimizers.RMSprop,
    "lion": keras.optimizers.Lion,
}


def make_optimizer(
    settings: TrainingSettings, variables: Sequence[keras.Variable]
) -> keras.Optimizer:
    """Returns an optimiser whose state already exists, so that a checkpoint can be restored."""
    kind = choose(OPTIMIZERS, settings.optimizer, "optimizer")
    optimizer = kind(settings.learning_rate, weight_decay=settings.weight_decay or None)
    optimizer.exclude_from_weight_decay(var_list=[v for v in variables if v.ndim < 2])
    optimizer.build(variables)
    return optimizer


def learning_rate(settings: TrainingSettings, progress: float) -> float:
    """Returns the learning rate after the fraction `progress` of the budget."""
    if progress < settings.warmup:
        return settings.learning_rate * progress / settings.warmup
    decayed = min((progress - settings.warmup) / (1 - settings.warmup), 1.0)
    return settings.learning_rate * _SCHEDULES[settings.schedule](decayed)


def _aetv1_cifar(progress: float) -> float:
    """Follows AETv1's 1,500 epochs: four drops by a factor of 5, and then a linear decay."""
    epoch = 1_500 * progress
    stepped = 0.2 ** sum(epoch >= drop for drop in (240, 480, 640, 800))
    return stepped + (1e-4 - stepped) * max(epoch - 1_000, 0) / 500


# Each maps the fraction of the budget after the warm-up to a fraction of the peak learning rate.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "trapezoid": lambda progress: min((1 - progress) / 0.7, 1.0),
    "constant": lambda progress: 1.0,
    "aetv1-cifar": _aetv1_cifar,
    "aetv1-imagenet": lambda progress: 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
}
