import keras
import numpy as np
import pytest

from tests.helpers import pictures, relative_error
from tf_equivariant.backbones import BACKBONES, NIN


@pytest.mark.parametrize("name", BACKBONES)
def test_contract(name):
    images = pictures(2, 20, 28)
    backbone = BACKBONES[name]()
    maps = backbone(images)
    assert list(maps) == list(backbone.blocks)
    assert all(x.shape.rank == 4 and len(x) == 2 for x in maps.values())

    backbone.save("backbone.keras")
    loaded = keras.saving.load_model("backbone.keras")(images)
    mixed = BACKBONES[name](dtype="mixed_bfloat16")
    mixed.build(images.shape)
    mixed.set_weights(backbone.get_weights())
    for block, x in mixed(images).items():
        np.testing.assert_array_equal(loaded[block], maps[block])
        assert x.dtype == "bfloat16"
        assert relative_error(np.float32(x), maps[block]) < 0.05


def test_nin_is_the_papers():
    nin = NIN()
    shapes = [tuple(x.shape[1:]) for x in nin(pictures(1, 32, 32)).values()]
    assert shapes == [(16, 16, 96), (8, 8, 192), (8, 8, 192), (8, 8, 192)]
    kernels = [(w.shape[0], w.shape[-1]) for w in nin.weights if w.ndim == 4]
    assert kernels == [(5, 192), (1, 160), (1, 96)] + [
        (k, 192) for k in (5, 1, 1, 3, 1, 1, 3, 1, 1)
    ]
