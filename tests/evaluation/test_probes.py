import dataclasses

import numpy as np
import pytest

from tests.helpers import pictures, refusal, result
from tf_equivariant import load
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.evaluation.probe_settings import PROBE_RECIPES, ProbeSettings
from tf_equivariant.evaluation.probes import FrozenLayers, make_head, pooled_side, probe
from tf_equivariant.exports.model import Model


@pytest.fixture
def pixels(export):
    """A model whose layers are the image and nothing; its `seen` are the images it was given."""
    seen = []

    def call(_, inputs):
        seen.extend(inputs["images"])
        return {
            "image": np.float32(inputs["images"] / 255),
            "blank": np.float32(0 * inputs["images"]),
        }

    model = Model(dataclasses.replace(load(export).manifest, image=ImageFormat(8, 8, 1)), call)
    model.seen = seen
    return model


def dark_and_light(swap_test_labels=False):
    labels = np.arange(48) % 2
    images = np.uint8(pictures(48, 8, 8, 1) // 4 + 180 * labels[:, None, None, None])
    test = {"x_test": images[32:], "y_test": labels[32:] ^ swap_test_labels}
    np.savez("set.npz", x_train=images[:32], y_train=labels[:32], **test)
    return load_dataset(DataSettings("set.npz", "all"))


@pytest.mark.parametrize(("stored", "swapped"), [(False, False), (True, True)])
def test_each_layer_is_fitted_on_train_and_scored_on_test_in_one_pass(pixels, stored, swapped):
    dataset = dark_and_light(swapped)
    found = probe(pixels, dataset, ProbeSettings(epochs=20, batch_size=16, stored=stored))
    scores = {each["layer"]: each["accuracy"] for each in found["probes"]}
    assert scores == {"image": float(not swapped), "blank": 0.5}
    seen = [image.tobytes() for image in pixels.seen if image.any()]
    assert len(seen) == 16 + 32 * (1 if stored else 20)
    assert (len(set(seen)) == 48) == stored


def test_ten_crops_are_the_centre_the_corners_and_their_mirror_images(pixels):
    image = pictures(1, 8, 8, 1)
    crops = np.concatenate(FrozenLayers(pixels, ["image"], False).ten_crops(image))
    np.testing.assert_array_equal(crops[0], image[0])
    np.testing.assert_array_equal(crops[4, :-1, :-1], image[0, 1:, 1:])
    np.testing.assert_array_equal(crops[5:], crops[:5, :, ::-1])
    assert len(np.unique(crops, axis=0)) == 10


def test_the_heads_and_the_rates_are_the_papers():
    alexnet = (55, 55, 64), (27, 27, 192), (13, 13, 384), (13, 13, 256)
    assert [pooled_side(shape) for shape in alexnet] == [12, 7, 5, 6]

    def kernels(head):
        made = make_head(head, "block2", (8, 8, 192), 10, "nin", "float32")
        return [tuple(weight.shape) for weight in made.weights if weight.ndim > 1]

    assert kernels("1-fc") == [(12_288, 10)]
    assert kernels("3-fc") == [(12_288, 200), (200, 200), (200, 10)]
    block = [(3, 3, 192, 192), (1, 1, 192, 192), (1, 1, 192, 192)]
    assert kernels("conv") == [*block, (192, 10)] and kernels("rest") == [*block, *block, (192, 10)]
    assert [PROBE_RECIPES["classifiers"].rate(p) for p in (0.49, 0.5, 0.99)] == [0.1, 0.01, 1e-3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "flags", "probes"),
    [
        ("aetv2", ["--protocol", "nonlinear"], ["block3 rest", "block4 rest"]),
        (
            "supervised",
            ["--protocol", "classifiers", "--crops", 10, "--stored"],
            [*(f"block2 {head}" for head in ("knn", "1-fc", "2-fc", "3-fc", "conv")), "model own"],
        ),
        (
            "aeae",
            ["--protocol", "classifiers", "--stored"],
            [f"block2 {head}" for head in ("knn", "1-fc", "2-fc", "3-fc", "conv")],
        ),
        ("ae", ["--layers", "code"], ["code linear"]),
    ],
)
def test_the_verb(method, flags, probes, trained, shapes):
    found = result("probe", trained(method) / "export", "--data", shapes, "--epochs", 2, *flags)
    assert [f"{each['layer']} {each['head']}" for each in found["probes"]] == probes
    assert found["train_rows"] + found["test_rows"] == 60


def test_mistakes_get_one_line(export, trained, shapes):
    assert "choose from block1" in refusal("probe", export, "--data", shapes, "--layers", "conv9")
    assert "1 or 10" in refusal("probe", export, "--data", shapes, "--crops", 5)
    assert "--labels" in refusal("probe", export, "--data", shapes / "bar")
    dense = trained("ae") / "export"
    assert "--protocol linear" in refusal(
        "probe", dense, "--data", shapes, "--protocol", "nonlinear"
    )
