import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_equivariant.core.settings import RunSettings, TrainingSettings
from tf_equivariant.optimizers import (
    OPTIMIZERS,
    FusedAdam,
    learning_rate,
    make_optimizer,
    orthogonalise,
)
from tf_equivariant.training.workers import Workers


@pytest.mark.parametrize("shape", [(200, 30), (30, 200)])
@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_orthogonalise_evens_the_values_and_keeps_the_directions(shape, scale):
    u, _, v = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    found = u.T @ orthogonalise(tf.constant(scale * u / np.arange(1, 31) @ v, "float32")).numpy()
    values = np.diag(found @ v.T)
    np.testing.assert_allclose(found @ v.T, np.diag(values), atol=1e-3)
    assert values.min() > 0.65 and values.max() < 1.25


def test_muon_evens_hidden_kernels_and_leaves_the_rest_to_adam():
    shapes = [(3, 3, 16, 64), (64, 4), (64,), (64, 64)]
    weights = [keras.Variable(np.zeros(shape, "float32")) for shape in shapes]
    gradients = [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in shapes]
    gradients[-1] *= 0
    optimizer = make_optimizer(TrainingSettings(optimizer="muon", learning_rate=1), weights)
    optimizer.apply(list(map(tf.constant, gradients)), weights)
    values = np.linalg.svd(weights[0].numpy().reshape(144, 64), compute_uv=False) / (0.2 * 12)
    assert values.min() > 0.65 and values.max() < 1.25
    assert np.vdot(weights[0].numpy(), gradients[0]) < 0
    for weight, gradient in zip(weights[1:], gradients[1:], strict=True):
        np.testing.assert_allclose(weight.numpy(), -np.sign(gradient), atol=1e-3)


def test_the_trapezoid_rises_holds_and_falls():
    settings = TrainingSettings(learning_rate=2, schedule="trapezoid", warmup=0.2)
    rates = [learning_rate(settings, progress) for progress in (0.1, 0.2, 0.44, 0.72, 1)]
    assert rates == pytest.approx([1, 2, 2, 1, 0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_descends(name):
    x = keras.Variable([3.0, -2.0])
    optimizer = make_optimizer(TrainingSettings(optimizer=name), [x])
    for step in range(200):
        optimizer.learning_rate = 0.1 * (1 - step / 200)
        optimizer.apply([2 * x.value], [x])
    assert np.abs(x.numpy()).max() < 0.3


def test_fused_adam_equals_keras():
    ends = []
    for optimizer in FusedAdam(0.1), keras.optimizers.Adam(0.1, epsilon=1e-8):
        x = keras.Variable([3.0, -2.0])
        for _ in range(5):
            optimizer.apply([tf.sin(x.value)], [x])
        ends.append(x.numpy())
    np.testing.assert_allclose(*ends, rtol=1e-5)


def test_the_schedule():
    settings = TrainingSettings(learning_rate=2.0, warmup=0.2)
    assert [learning_rate(settings, p) for p in (0.1, 0.2, 0.6, 1)] == pytest.approx([1, 2, 1, 0])


@pytest.mark.parametrize(
    ("schedule", "epochs", "rates"),
    [
        ("aetv1-cifar", 1_500, {239: 0.1, 241: 0.02, 481: 4e-3, 999: 1.6e-4, 1_500: 1e-5}),
        ("aetv1-imagenet", 200, {99: 0.1, 101: 0.01, 151: 1e-3}),
    ],
)
def test_aetv1s_schedules_are_its_authors(schedule, epochs, rates):
    settings = TrainingSettings(learning_rate=0.1, warmup=0, schedule=schedule)
    assert {at: learning_rate(settings, at / epochs) for at in rates} == pytest.approx(rates)


def test_a_replicas_copy_of_a_weight_has_that_weights_index():
    strategy = Workers(RunSettings(replicas=2)).strategy
    with strategy.scope():
        weights = [keras.Variable([1.0]), keras.Variable([2.0])]
        optimizer = make_optimizer(TrainingSettings(), weights)
    copies = [copy for each in weights for copy in strategy.experimental_local_results(each.value)]
    assert [optimizer.index_of(copy) for copy in copies] == [0, 0, 1, 1]
