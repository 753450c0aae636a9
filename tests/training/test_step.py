import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import SHALLOW, pictures, refusal, relative_error, tiny
from tf_equivariant import UserError
from tf_equivariant.core.settings import RunSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.optimizers import make_optimizer
from tf_equivariant.training.building import build_model
from tf_equivariant.training.step import make_update, uses_xla
from tf_equivariant.training.workers import Workers

PAPER = {"preset": "paper", "backbone": "small", **SHALLOW}


def two_steps(config):
    """Returns the second step's figures, and how far the weights moved."""
    workers, images = Workers(config.run), pictures(8, 16, 16)
    with workers.strategy.scope():
        model = build_model(config, ImageFormat(16, 16, 3))
        optimizer = make_optimizer(config.training, model.trainable_weights)
    before = np.concatenate(model.get_weights(), axis=None)
    update = make_update(model, optimizer, config, workers.replicas)
    shares = np.split(images, workers.replicas)
    batch = workers.per_replica(lambda replica: shares[replica])
    step = tf.function(lambda: workers.strategy.run(update, (batch,)), autograph=False)
    step()
    figures = workers.strategy.experimental_local_results(step())[0]
    compiled = "_XlaMustCompile" in str(step.get_concrete_function().graph.as_graph_def())
    assert compiled == (config.run.xla == "on")
    return figures, np.concatenate(model.get_weights(), axis=None) - before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("aetv2", {"optimizer": "sgd", "crops": 2, **SHALLOW}),
        ("aetv1", PAPER | {"learning_rate": 1e-3}),
        ("aeae", {"optimizer": "adam"}),
        ("aeae", {"preset": "paper", "optimizer": "sgd", "replicas": 2}),
    ],
)
def test_the_compiled_step_equals_the_plain_one(method, changes, tmp_path):
    plain, moved = two_steps(tiny(method, tmp_path, xla="off", **changes))
    figures, compiled = two_steps(tiny(method, tmp_path, xla="on", **changes))
    for name, value in plain.items():
        np.testing.assert_allclose(figures[name], value, rtol=2e-3, err_msg=name)
    assert relative_error(compiled, moved) < 2e-3


@pytest.mark.slow
def test_aetv1_does_not_diverge_on_alexnet(tmp_path):
    config = tiny("aetv1", tmp_path, "imagenet", margin=4)
    model = build_model(config, ImageFormat(72, 72, 3))
    optimizer = make_optimizer(config.training, model.trainable_weights)
    update = tf.function(make_update(model, optimizer, config, 1), autograph=False)
    losses = [update(pictures(8, 72, 72))["loss"] for _ in range(4)]
    # The targets are standardised, so knowing nothing costs about 1.
    assert max(losses) < 3


def test_xla_is_chosen_on_gpus_where_it_is_possible(tmp_path, monkeypatch):
    model = build_model(tiny("aetv2", tmp_path, **SHALLOW), ImageFormat(8, 8, 1))
    assert not uses_xla(model, RunSettings(), 1)
    assert "--xla off" in refusal("trainers.aetv2", "--xla", "on", "--replicas", 2)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    assert uses_xla(model, RunSettings(), 1)
    assert not uses_xla(model, RunSettings(), 2) and not uses_xla(model, RunSettings(xla="off"), 1)
    assert not uses_xla(model, RunSettings(deterministic=True), 1)
    with pytest.raises(UserError, match="--deterministic; give --xla off"):
        uses_xla(model, RunSettings(deterministic=True, xla="on"), 1)
