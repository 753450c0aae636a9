import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_equivariant.settings import TrainingSettings
from tf_equivariant.training.optimizers import learning_rate, make_optimizer, orthogonalise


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
