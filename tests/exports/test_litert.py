from pathlib import Path

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.helpers import pictures, refusal, relative_error, result
from tf_equivariant import classify, cluster, embed, export_litert, load, load_keras
from tf_equivariant import export as export_model
from tf_equivariant.methods import AE
from tf_equivariant.recipes import RECIPES

IMAGES = pictures(4, 30, 40)


def on_device(path, prepared):
    """Runs an interpreter that has no TensorFlow ops, on each image; returns each output."""
    run = Interpreter(str(path)).get_signature_runner()
    found = [run(images=image[None]) for image in prepared]
    return {name: np.concatenate([each[name] for each in found]) for name in found[0]}


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in RECIPES if name not in ("aetv1", "dae")])
def test_every_kind_of_encoder_agrees_with_its_export(method, trained):
    model = load(trained(method) / "export")
    prepared = model.prepare(IMAGES)
    found = on_device(export_litert(model, "model.tflite")["litert"], prepared)
    np.testing.assert_allclose(found["features"], model.encode_prepared(prepared), atol=1e-3)
    assert ("probabilities" in found) == (method == "supervised")


@pytest.mark.slow
def test_a_joined_run_converts_from_the_command_and_so_does_its_classifier(joined, shapes):
    made = result("export", joined / "run", "--export-dir", "export", "--litert", "model.tflite")
    model = load(made["export"])
    found = on_device("model.tflite", model.prepare(IMAGES))
    np.testing.assert_allclose(found["features"], model.encode(IMAGES), atol=1e-3)
    assert made["shape"] == [1, *model.manifest.image.shape]
    classify(embed(model, shapes), export_dir="classifier")
    found = on_device(export_litert("classifier", "model.tflite")["litert"], model.prepare(IMAGES))
    wanted = load("classifier").run("predict", images=IMAGES)
    np.testing.assert_allclose(found["probabilities"], wanted["probabilities"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["classifier", "clusters"])
def test_a_head_gives_the_same_labels_and_shares_the_encoder(head, export, features, shapes):
    if head == "classifier":
        classify(features, export_dir=head)
    else:
        cluster(embed(export, shapes), clusters=3, export_dir=head)
    size = result("export", head, "--litert", "model.tflite")["bytes"]
    model = load(head)
    prepared = model.prepare(sorted(shapes.glob("*/*0.png")))
    found, wanted = on_device("model.tflite", prepared), model.run("predict", images=prepared)
    assert found.keys() == {"features", *wanted}
    assert found["label"].tolist() == wanted.pop("label").tolist()
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, atol=1e-3)
    operations = [op["op_name"] for op in Interpreter("model.tflite")._get_ops_details()]
    assert operations.count("CONV_2D") == 6
    assert size == Path("model.tflite").stat().st_size


@pytest.mark.slow
def test_int8_is_under_a_third_of_the_size_and_tells_the_same_images_apart(export):
    model = load(export)
    sizes = [export_litert(model, f"{int8}.tflite", int8)["bytes"] for int8 in (False, True)]
    found = on_device("True.tflite", model.prepare(IMAGES))["features"]
    assert 3 * sizes[1] < sizes[0]
    # The whitened stem amplifies the rounding of its input, which costs about a tenth of the norm.
    wanted = model.encode(IMAGES)
    assert 0 < relative_error(found, wanted) < 0.15
    assert np.linalg.norm(found[:, None] - wanted, axis=2).argmin(1).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_users_model_on_zoomed_images_takes_them_prepared():
    export_model(AE((8, 8, 3), {"hidden_sizes": [8]}, reading={"zoom": 2.0}), "base")
    mine = keras.Sequential(
        [
            keras.Input((30, 40, 3)),
            keras.layers.RandomFlip(),
            load_keras("base"),
            keras.layers.Dense(2, "softmax"),
        ]
    )
    model = load(export_model(mine, "mine", class_names=["no", "yes"]))
    found = on_device(export_litert(model, "model.tflite")["litert"], model.prepare(IMAGES))
    np.testing.assert_allclose(found["probabilities"], mine(IMAGES, training=False), atol=1e-3)


def test_mistakes_are_refused_before_any_work():
    assert "--litert NAME.tflite too" in refusal("export", "run", "--int8")
    assert "must end in .tflite" in refusal("export", "run", "--litert", "labels.csv")
    assert "not a run folder" in refusal("export", "run", "--litert", "model.tflite")
