from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import cut_short, fitted, pictures, relative_error, tiny
from tf_equivariant import UserError
from tf_equivariant.methods import AE, AET, PoseFree
from tf_equivariant.optimizers import Schedule, learning_rate
from tf_equivariant.recipes import RECIPES, TrainingSettings, preset_config

SMALL = {"hidden_sizes": (8,), "network_width": 4, "patch_size": 64, "classes": 2}


@pytest.mark.parametrize("method", RECIPES)
def test_every_method_has_its_trainers_preset(method):
    config = preset_config(method)
    changes = {name: value for name, value in SMALL.items() if name in config.flat()}
    model = RECIPES[method].model_class().from_preset("fast", (16, 16, 3), method=method, **changes)
    assert (model.settings, model.recipe) == (config.replace(**changes).model, config.training)
    assert model.image.pad == (config.data.fit == "pad")


def test_mistakes_name_the_choices():
    for arguments, cause in [
        ({"preset": "slow"}, "choose from fast"),
        ({"preset": "fast", "method": "aeae"}, "choose from aetv2, aetv1"),
        ({"preset": "fast", "minutes": 3}, "unknown setting 'minutes'"),
    ]:
        with pytest.raises(UserError, match=cause):
            AET.from_preset(input_shape=(8, 8, 1), **arguments)
    with pytest.raises(UserError, match="from_preset"):
        AE((8, 8, 1), {"hidden_sizes": [8]}).preset_optimizer(10)


@pytest.mark.parametrize("steps", [7, 50_000])
def test_a_schedule_gives_the_trainers_rates(steps):
    fields = {"schedule": "trapezoid", "warmup": 0.2}
    for step in 0, steps // 3, steps - 1, steps + 5:
        wanted = learning_rate(TrainingSettings(**fields), (min(step, steps - 1) + 0.5) / steps)
        assert float(Schedule(fields, steps)(step)) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_fit_takes_the_same_steps_as_the_trainer(replicas):
    np.savez("set.npz", images=pictures(16, 16, 16))
    changes = {**cut_short("aetv2"), "l2": 1e-3, "clip_norm": 0.5}
    config = tiny("aetv2", Path(), data="set.npz", holdout=0, steps=4, replicas=replicas, **changes)
    run = fitted(config)
    batches = [
        run.plan.examples(run.model, run.plan.training, run.plan.batch(step)) for step in range(4)
    ]

    with run.workers.strategy.scope():
        model = AET.from_preset("fast", (16, 16, 3), **changes)
        model.set_weights(run.untrained)
        model.adapt(run.plan.training.read(slice(None)))
        model.compile(model.preset_optimizer(4))
    start = np.concatenate([w.numpy().ravel() for w in model.trainable_weights])
    model.fit(tf.data.Dataset.from_tensor_slices(np.stack(batches)), verbose=0)
    found, wanted = (
        np.concatenate([w.numpy().ravel() for w in each.trainable_weights]) - start
        for each in (model, run.model)
    )
    assert relative_error(found, wanted) < 0.02
    assert model.whitening.adapted


@pytest.mark.slow
def test_fit_adapts_a_new_model_once_and_a_saved_one_goes_on():
    images = np.full((8, 24, 24, 1), 250, np.uint8)
    images[:, 8:16, 10:13] = np.arange(8).reshape(8, 1, 1, 1)
    model = PoseFree.from_preset("fast", (24, 24, 1), network_width=4, neighbours=0)
    model.compile(model.preset_optimizer(4))
    model.fit(
        tf.data.Dataset.from_tensor_slices(images).batch(4).repeat(), steps_per_epoch=2, verbose=0
    )
    radius = float(model.finder.radius.value)
    assert (model.image.background, radius < 12) == ((250,), True)

    model.save("model.keras")
    resumed = keras.saving.load_model("model.keras")
    states = ([*each.variables, *each.optimizer.variables] for each in (model, resumed))
    assert all(np.array_equal(found, wanted) for found, wanted in zip(*states, strict=True))
    resumed.fit(images // 2, batch_size=8, verbose=0)
    assert (float(resumed.finder.radius.value), int(resumed.optimizer.iterations)) == (radius, 3)
    assert (resumed.recipe, resumed.image) == (model.recipe, model.image)
