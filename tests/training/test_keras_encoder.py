import shutil
import subprocess
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import pictures, python, result, tiny
from tests.tiny_pretrained import write_resnet
from tf_equivariant import UserError, classify, embed, load, load_keras, predict
from tf_equivariant import export as export_model
from tf_equivariant.core.settings import RunSettings
from tf_equivariant.exports.stored_encoder import ENCODER
from tf_equivariant.methods import AE, AET
from tf_equivariant.recipes import RECIPES
from tf_equivariant.training.trainer import train
from tf_equivariant.training.workers import Workers

pytestmark = pytest.mark.slow

IMAGES, LABELS = pictures(8, 30, 40), np.arange(8) % 2
RELOAD = """
import sys, keras, numpy as np, tf_equivariant.methods
for name in sys.argv[1:]:
    np.save(name + ".npy", keras.saving.load_model(name)(np.load("images.npy")))
"""


def classifier_on(encoder, activation=None, shape=(None, None, 3)):
    images = keras.Input(shape)
    return keras.Model(images, keras.layers.Dense(2, activation)(encoder(images)))


def fit(model, images=IMAGES, labels=LABELS):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-3), loss)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Gradients do not exist")
        model.fit(images, labels, batch_size=4, verbose=0)


def changed(model, before):
    return [
        w.path for w, old in zip(model.weights, before, strict=True) if (w.numpy() != old).any()
    ]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", RECIPES)
def test_every_method_agrees_with_its_export_and_fine_tunes(method, trained):
    served, folder = load(trained(method) / "export"), trained(method)
    images = IMAGES[..., : served.manifest.image.channels]
    assert_close(load_keras(folder / "run")(images), served.encode(images))
    encoder = load_keras(folder / "export")
    assert_close(encoder(images), served.encode(images))
    heads = RECIPES[method].model_class().heads
    assert not [w.path for w in encoder.weights if any(head in w.path for head in heads)]

    before, model = encoder.get_weights(), classifier_on(encoder, shape=images.shape[1:])
    fit(model, images)
    assert encoder.trainable_weights
    assert {w.path for w in encoder.trainable_weights} <= {*changed(encoder, before)}
    model.save("model.keras")
    assert_close(keras.saving.load_model("model.keras")(images), model(images))


def test_saved_models_reload_in_a_new_process(trained, joined):
    folders = {"plain.keras": trained("posefree"), "joined.keras": joined}
    models = {name: classifier_on(load_keras(path / "export")) for name, path in folders.items()}
    for name, model in models.items():
        model.save(name)
    np.save("images.npy", IMAGES)
    done = subprocess.run(python("-c", RELOAD, *models), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, model in models.items():
        assert_close(np.load(f"{name}.npy"), model(IMAGES))


def test_frozen_layers_stay_as_they_are_also_after_saving(export):
    encoder = load_keras(export)
    encoder.trainable = False
    before, model = encoder.get_weights(), classifier_on(encoder)
    fit(model)
    assert not changed(encoder, before)
    model.save("frozen.keras")
    assert len(keras.saving.load_model("frozen.keras").trainable_weights) == 2

    encoder.trainable = True
    for layer in encoder.get_layer("network").get_layer("backbone").blocks["block1"]:
        layer.trainable = False
    fit(model)
    assert {path.split("/")[-2][:6] for path in changed(encoder, before)} == {
        "block2",
        "block3",
        "block4",
    }
    model.save("partly.keras")
    reloaded = keras.saving.load_model("partly.keras")
    assert len(reloaded.trainable_weights) == len(model.trainable_weights)


def test_feature_maps_train_only_the_blocks_before_them(export):
    encoder, wanted = load_keras(export, ["block1", "block2"]), load(export).feature_maps(IMAGES)
    for name, found in encoder(IMAGES).items():
        assert_close(found, wanted[name])
    encoder.trainable = False
    encoder.trainable = True
    assert {w.path.split("/")[-2][:6] for w in encoder.trainable_weights} == {"block1", "block2"}
    assert load_keras(export, "block1", image_size=(30, 40))(IMAGES).shape == (8, 15, 20, 64)
    with pytest.raises(UserError, match="choose from features, block1"):
        load_keras(export, "block9")


def test_gradients_reach_the_images(export):
    images = tf.constant(IMAGES, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(images)
        features = load_keras(export)(images)
    assert np.abs(tape.gradient(features, images)).max() > 0


def test_a_pretrained_side_is_frozen_unless_asked_for(joined):
    served = load(joined / "export")
    assert_close(load_keras(joined / "run")(IMAGES), served.encode(IMAGES))
    for asked in False, True:
        encoder = load_keras(served, train_pretrained=asked)
        assert_close(encoder(IMAGES), served.encode(IMAGES))
        encoder.trainable, before = True, encoder.get_weights()
        fit(classifier_on(encoder))
        paths = changed(encoder, before)
        assert any("block1" in path for path in paths)
        assert any("patches" in path for path in paths) == asked
    stored = np.load(served.location / ENCODER)
    assert not [name for name in stored.files if name.startswith("pretrained/")]


def test_a_pretrained_encoder_alone_can_be_fine_tuned(shapes):
    pretrained = str(write_resnet(Path("encoder")))
    version = train(tiny("ae", Path(), data=str(shapes), steps=0, pretrained=pretrained))["export"]
    assert not load_keras(version).trainable_weights
    encoder = load_keras(version, train_pretrained=True)
    assert_close(encoder(IMAGES), load(version).encode(IMAGES))
    before = encoder.get_weights()
    fit(classifier_on(encoder))
    assert changed(encoder, before)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_it_trains_on_two_devices_and_exports_in_float32(policy, export, request):
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    keras.config.set_dtype_policy(policy)
    with Workers(RunSettings(replicas=2)).strategy.scope():
        encoder = load_keras(export)
        before, model = encoder.get_weights(), classifier_on(encoder)
        fit(model)
    assert {w.path for w in encoder.trainable_weights} <= {*changed(encoder, before)}
    assert encoder.get_layer("network").get_layer("backbone").dtype_policy.name == policy
    served = load(export_model(model, "mine"))
    wanted = tf.cast(model(IMAGES), tf.float32)
    np.testing.assert_allclose(
        served.encode(IMAGES), wanted, atol=1e-3 if policy == "float32" else 0.3
    )


def test_loading_leaves_the_random_seed_alone(trained):
    keras.utils.set_random_seed(5)
    wanted = np.random.random()
    keras.utils.set_random_seed(5)
    load_keras(trained("ae") / "run")
    assert np.random.random() == wanted


def test_an_export_without_the_weights_names_the_command_that_mends_it(trained):
    shutil.copytree(trained("ae") / "export", "old")
    Path("old/1", ENCODER).unlink()
    with pytest.raises(UserError, match=r"`tf-equivariant export RUN_DIR --export-dir old`"):
        load_keras("old")
    assert result("export", trained("ae") / "run", "--export-dir", "old")["export"].endswith("2")
    assert_close(load_keras("old")(IMAGES), load("old").encode(IMAGES))


def test_an_export_with_a_head_keeps_its_encoder(joined, shapes):
    classify(embed(joined / "export", shapes), export_dir="classifier")
    assert_close(load_keras("classifier")(IMAGES), load("classifier").encode(IMAGES))


def test_a_users_classifier_serves_the_verbs(export, shapes):
    encoder = load_keras(export)
    for activation in None, "softmax":
        model = keras.Sequential([keras.layers.RandomFlip(), classifier_on(encoder, activation)])
        outputs = model(IMAGES, training=False)
        served = load(export_model(model, "mine", class_names=["no", "yes"]))
        found = served.run("class_probabilities", images=IMAGES)["probabilities"]
        assert_close(found, outputs if activation else tf.nn.softmax(outputs))
    assert_close(served.encode(IMAGES), encoder(IMAGES))
    assert_close(load_keras("mine")(IMAGES), encoder(IMAGES))
    assert predict("mine", shapes)["predicted"].keys() <= {"no", "yes"}
    with pytest.raises(UserError, match="3 class_names"):
        export_model(model, "mine", class_names="abc")


@pytest.mark.parametrize("shape", [(None, None, 3), (30, 40, 3)])
def test_a_users_own_features_are_zoomed_only_once(shape):
    export_model(AE((8, 8, 3), {"hidden_sizes": [8]}, reading={"zoom": 2.0}), "base")
    model = classifier_on(load_keras("base"), shape=shape)
    assert_close(load(export_model(model, "mine")).encode(IMAGES), model(IMAGES))
    with pytest.raises(UserError, match="layers of your own"):
        load_keras("mine")
    # A layer without weights makes another model.
    longer = keras.Sequential([model, keras.layers.UnitNormalization()])
    assert [export_model(model, "mine").name, export_model(longer, "mine").name] == ["1", "2"]


def test_layers_before_the_encoder_are_part_of_the_export():
    export_model(AE((8, 8, 3), {"hidden_sizes": [8]}), "base")
    layers = [keras.Input((30, 40, 3)), keras.layers.CenterCrop(20, 20), load_keras("base")]
    model = keras.Sequential(layers)
    assert_close(load(export_model(model, "mine")).encode(IMAGES), model(IMAGES))


def test_tensorflow_saves_it_by_itself(export):
    encoder = load_keras(export)
    call = tf.function(encoder, input_signature=[tf.TensorSpec([None, 30, 40, 3])])
    tf.saved_model.save(encoder, "saved", call.get_concrete_function())
    (found,) = (
        tf.saved_model.load("saved")
        .signatures["serving_default"](tf.cast(IMAGES, "float32"))
        .values()
    )
    assert_close(found, encoder(IMAGES))


def test_other_keras_models_are_refused():
    with pytest.raises(UserError, match="around one encoder from load_keras"):
        export_model(keras.Sequential([keras.layers.Dense(1)]), "mine")
    export_model(AET((16, 16, 3), {"backbone": "tiny", "feature_layers": ["block3"]}), "base")
    with pytest.raises(UserError, match=r"gives \[N, 8, 8, 32\]"):
        export_model(load_keras("base", "block1"), "mine")
