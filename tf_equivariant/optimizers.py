"""The optimisers and learning-rate schedules that the trainers and Keras's `fit` share.

`make_optimizer` builds one of `OPTIMIZERS`, which include a fused Adam (Kingma and Ba, 2015) and
Muon (Jordan et al., 2024). `learning_rate` gives a linear warm-up followed by a decay, and
`Schedule` is the same for Keras. `apply_gradients` clips, regularises and takes the step.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import choose
from tf_equivariant.core.settings import TrainingSettings

# Muon leaves a kernel to Adam if its fan-in or fan-out is below this. So narrow a layer is an input
# or an output, whose directions are not equally useful.
_MUON_MIN_WIDTH = 48
# A `Schedule` is a table of at most this many rates, which bounds the size of its constant.
_MOST_TABULATED_RATES = 10_000


@keras.saving.register_keras_serializable("tf_equivariant")
class FusedAdam(keras.optimizers.Optimizer):
    """Adam as one op for each variable. Keras's many ops are much of a small model's step."""

    beta_1, beta_2, epsilon = 0.9, 0.999, 1e-8

    def build(self, variables: Sequence[keras.Variable]) -> None:
        # A `.keras` file does not keep what `make_optimizer` excluded.
        _decay_only_kernels(self, variables)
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


@keras.saving.register_keras_serializable("tf_equivariant")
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
    settings: TrainingSettings, variables: Sequence[keras.Variable], steps: int | None = None
) -> keras.Optimizer:
    """Returns an optimiser whose state already exists, so that a checkpoint can be restored.

    With `steps`, it follows the schedule by itself. Without, the caller sets each step's rate.
    """
    kind = choose(OPTIMIZERS, settings.optimizer, "optimizer")
    rate = Schedule(dataclasses.asdict(settings), steps) if steps else settings.learning_rate
    optimizer = kind(rate, weight_decay=settings.weight_decay or None)
    _decay_only_kernels(optimizer, variables)
    optimizer.build(variables)
    return optimizer


def _decay_only_kernels(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    optimizer.exclude_from_weight_decay(var_list=[v for v in variables if v.ndim < 2])


def apply_gradients(
    optimizer: keras.Optimizer,
    gradients: list[tf.Tensor],
    weights: Sequence[keras.Variable],
    settings: TrainingSettings,
) -> tf.Tensor:
    """Takes a step with one replica's gradients; returns the global gradient's unclipped norm."""
    context = tf.distribute.get_replica_context()
    replicas = context.num_replicas_in_sync
    if replicas > 1:
        # They are summed here, since Keras would clip each replica's gradient separately.
        gradients = context.all_reduce("SUM", gradients)
    norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(gradient) for gradient in gradients]))
    # In float16, Keras scales the loss up, and so the gradients.
    scale = optimizer.scale_loss(1.0)
    if settings.clip_norm:
        gradients, _ = tf.clip_by_global_norm(gradients, scale * settings.clip_norm, norm)
    if settings.l2:
        penalty = scale * settings.l2
        gradients = [g + penalty * w.value for g, w in zip(gradients, weights, strict=True)]
    if replicas > 1:
        # The optimiser sums over the replicas once more.
        gradients = [gradient / replicas for gradient in gradients]
    optimizer.apply(gradients, weights)
    return norm


@keras.saving.register_keras_serializable("tf_equivariant")
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """The `learning_rate` of each of `steps`, for the fields of some `TrainingSettings`.

    Any further steps keep the last rate.
    """

    def __init__(self, settings: Mapping[str, Any], steps: int) -> None:
        self.settings, self.steps = dict(settings), steps
        count, checked = min(steps, _MOST_TABULATED_RATES), TrainingSettings(**settings)
        middles = (np.arange(count) + 0.5) / count
        self.rates = np.array([learning_rate(checked, each) for each in middles], np.float32)

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.minimum(tf.cast(step, tf.int64), self.steps - 1)
        return tf.gather(self.rates, step * len(self.rates) // self.steps)

    def get_config(self) -> dict[str, Any]:
        return {"settings": self.settings, "steps": self.steps}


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
