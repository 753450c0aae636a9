import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import pictures, relative_error
from tf_equivariant import UserError
from tf_equivariant.backbones import BACKBONES, NIN, AlexNet, make_backbone
from tf_equivariant.backbones.base import folded
from tf_equivariant.methods import AET


@pytest.mark.parametrize("name", BACKBONES)
def test_contract(name):
    side = max(BACKBONES[name].least_side, 20)
    # AlexNet's dense layers would take 220 MB.
    make = functools.partial(BACKBONES[name], last_block={"alexnet": "conv5"}.get(name))
    images, backbone = pictures(2, side, side + 8), make()
    maps = backbone(images)
    assert list(maps) == list(backbone.blocks)
    assert all(x.shape.rank == 4 and len(x) == 2 for x in maps.values())

    backbone.save("backbone.keras")
    loaded = keras.saving.load_model("backbone.keras")(images)
    mixed = make(dtype="mixed_bfloat16")
    mixed.build(images.shape)
    mixed.set_weights(backbone.get_weights())
    for block, x in mixed(images).items():
        np.testing.assert_array_equal(loaded[block], maps[block])
        assert x.dtype == "bfloat16"
        assert relative_error(np.float32(x), maps[block]) < 0.05


@pytest.mark.slow
def test_alexnet_is_the_papers():
    maps = AlexNet()(keras.Input((224, 224, 3)))
    assert {name: x.shape[2:] for name, x in maps.items()} == {
        **{"conv1": (55, 64), "conv2": (27, 192), "conv3": (13, 384), "conv4": (13, 256)},
        **{"conv5": (13, 256), "fc6": (1, 4_096), "fc7": (1, 4_096)},
    }
    assert list(AlexNet(last_block="conv2").blocks) == ["conv1", "conv2"]
    with pytest.raises(UserError, match="at least 63 px"):
        AlexNet().check_size(62, 100)


@pytest.mark.slow
def test_a_keras_application_has_maps_at_four_strides_and_round_trips():
    backbone, images = make_backbone("MobileNet"), pictures(2, 64, 32, 1)
    maps = backbone(images, training=True)
    assert [x.shape[1] for x in maps.values()] == [16, 8, 4, 2]
    backbone.save("backbone.keras")
    loaded = keras.saving.load_model("backbone.keras")
    np.testing.assert_array_equal(loaded(images)["block4"], backbone(images)["block4"])
    settings = {"backbone": "MobileNetV3Small", "view_scale": 1}
    assert list(AET((32, 32, 1), settings).named_weights()) == list(
        AET((32, 32, 1), settings).named_weights()
    )


def test_nin_is_the_papers():
    nin = NIN()
    shapes = [tuple(x.shape[1:]) for x in nin(pictures(2, 32, 32)).values()]
    assert shapes == [(16, 16, 96), (8, 8, 192), (8, 8, 192), (8, 8, 192)]
    kernels = [(w.shape[0], w.shape[-1]) for w in nin.weights if w.ndim == 4]
    assert kernels == [(5, 192), (1, 160), (1, 96)] + [
        (k, 192) for k in (5, 1, 1, 3, 1, 1, 3, 1, 1)
    ]


@pytest.mark.parametrize("kind", ["quick", "slim", "nin"])
def test_a_folded_backbone_gives_the_same_maps_from_constants(kind):
    backbone, images = make_backbone(kind, "block2"), np.float32(pictures(2, 16, 24))
    backbone(images, training=True)
    backbone.adapt(images)
    random = np.random.default_rng(0)
    backbone.set_weights([w * random.uniform(0.5, 1.5, w.shape) for w in backbone.get_weights()])
    with folded(backbone):
        traced = tf.function(lambda x: backbone(x), autograph=False).get_concrete_function(images)
    assert not traced.variables
    for name, wanted in backbone(images).items():
        assert relative_error(traced(images)[name], wanted) < 1e-5
    backbone.set_weights([2 * w for w in backbone.get_weights()])
    assert relative_error(traced(images)["block2"], backbone(images)["block2"]) > 0.1
