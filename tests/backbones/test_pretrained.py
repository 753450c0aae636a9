import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.tiny_pretrained import write_dinov2, write_resnet
from tf_equivariant import UserError
from tf_equivariant.backbones import load_pretrained


def pattern(height, width):
    y, x, c = np.indices((height, width, 3))
    return np.uint8(128 + 127 * np.sin(x * (c + 1) / 5 + y * y / (9 * height) + c))[None]


# Each list is the start of `pooler_output` under transformers 5.27.
@pytest.mark.parametrize(
    ("write", "variant", "size", "wanted"),
    [
        (write_dinov2, False, (16, 28), [-0.7189, -0.5536, 1.6385, -2.2322, 0.5203, -0.2119]),
        (write_dinov2, True, (16, 28), [0.0436, -1.0823, 0.3158, 0.0574, -0.1536, 0.6321]),
        (write_resnet, "bottleneck", (45, 64), [0, 2.635, 1.3949, 0, 7.4104, 0]),
        (write_resnet, "basic", (45, 64), [0, 6.5271, 0.3288, 1.7129, 0, 0.5881]),
    ],
)
def test_features_are_the_reference_implementations(write, variant, size, wanted):
    encoder = load_pretrained(write(Path("model"), variant), size)
    found = encoder(pattern(*size))
    np.testing.assert_allclose(found["features"][0, :6], wanted, atol=2e-4)
    assert [*found] == ["block1", "block2", "block3", "block4", "features"]
    assert not encoder.trainable_weights


@pytest.mark.slow
def test_the_real_dinov2_gives_the_reference_implementations_features():
    try:
        encoder = load_pretrained("facebook/dinov2-small")
    except UserError as error:
        if "Hugging Face" not in str(error):
            raise
        pytest.skip(str(error))
    wanted = [-1.8801, 1.7269, -0.6406, -0.5379, -1.1363, -0.4594]
    np.testing.assert_allclose(encoder(pattern(224, 224))["features"][0, :6], wanted, atol=1e-3)


def test_it_takes_any_size_and_channels():
    encoder, image = load_pretrained(write_dinov2(Path("model"))), pattern(23, 9)

    def same(first, second):
        np.testing.assert_allclose(*(encoder(x)["features"] for x in (first, second)), atol=1e-4)

    assert encoder.size == (16, 16)
    same(image[..., :1], image[..., :1].repeat(3, 3))
    same(image.repeat(4, 3), image)
    same(image[..., :2], np.float32(image[..., :2]) @ np.float32([[1, 0.5, 0], [0, 0.5, 1]]))


@pytest.mark.parametrize(
    ("changes", "side", "mean", "deviation"),
    [
        ({}, 16, 127.5, 51),
        ({"crop_size": None}, 18, 127.5, 51),
        ({"do_center_crop": False, "size": {"height": 20, "width": 20, "x": None}}, 20, 127.5, 51),
        ({"do_normalize": False}, 16, 0, 255),
        ({"do_rescale": False}, 16, 0.5, 0.2),
        ({"rescale_factor": 1 / 100, "image_mean": 0.5, "crop_size": 12}, 12, 50, 20),
    ],
)
def test_the_preprocessing_is_the_models_own(changes, side, mean, deviation):
    file = write_dinov2(Path("model")) / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    encoder = load_pretrained("model")
    assert encoder.size == (side, side)
    red = np.ravel(encoder.mean)[0], np.ravel(encoder.deviation)[0]
    assert red == pytest.approx((mean, deviation))


def test_sharded_weights_give_the_same_features():
    folder, image = write_dinov2(Path("model")), pattern(16, 16)
    wanted = load_pretrained(folder)(image)["features"]
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({k: v for k, v in weights.items() if places[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_array_equal(load_pretrained(folder)(image)["features"], wanted)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(UserError, match="lacks model-1"):
        load_pretrained(folder)


def test_what_cannot_be_loaded_is_named():
    def refused(cause, name="model", size=None):
        with pytest.raises(UserError, match=cause):
            load_pretrained(name, size)

    weights = write_dinov2(Path("model")) / "model.safetensors"
    refused("no such folder", "./models/mine/new")
    refused("at least 4 px", size=(3, 3))
    save_file({k: v for k, v in load_file(weights).items() if "cls" not in k}, weights)
    refused("lacks 'embeddings.cls_token'")
    weights.write_bytes(weights.read_bytes()[:-9])
    refused("damaged")
    Path("model/config.json").write_text('{"model_type": "bert"}')
    refused("dinov2 or a resnet .* is bert")
    Path("model/config.json").write_text('{"model_type": "dinov2_with_registers"}')
    refused("register tokens, which are not supported")
    weights.rename("model/pytorch_model.bin")
    refused("pickled weights")
