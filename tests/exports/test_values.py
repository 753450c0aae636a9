"""Deep data of many channels, from training to the export."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.exports.test_export import run_in_cpp
from tests.helpers import SHALLOW, pictures, relative_error, result, tiny
from tf_equivariant import UserError, embed, load
from tf_equivariant.backbones import make_backbone
from tf_equivariant.core.draws import Draws
from tf_equivariant.features.files import read_features
from tf_equivariant.methods import AEAE, AET
from tf_equivariant.training.trainer import train


@pytest.mark.slow
def test_encode_values_in_the_cpp_loader_gives_what_embed_gives(tmp_path):
    values = np.float32(pictures(12, 20, 30, 6)) * np.float32([9, 9, 0.02, 9, 9, 900]) - 50
    values[0, 9, 9], values[1, 10, 14] = np.nan, -9_999
    Path("set").mkdir()
    for number, image in enumerate(values):
        np.save(f"set/{number:02d}.npy", image)
    reading = {"fit": "pad", "zoom": 1.5, "no_data": -9_999, "intensity_curve": "asinh"}
    reading |= {"data": "set", "pick_channels": [5, 0, 1, 2], "image_size": 12}
    version = Path(train(tiny("aetv2", tmp_path, **reading, **SHALLOW))["export"])

    model = load(version)
    embed(model, "set", "features.npz", projector="projector")
    wanted = read_features("features.npz").values
    (served,) = run_in_cpp(version, [("encode_values", {"values": values})])
    for found in (
        served["features"],
        model.encode(values),
        model.encode(sorted(Path("set").iterdir())),
    ):
        assert max(map(relative_error, found, wanted)) < 1e-3
    assert relative_error(wanted[1], wanted[0]) > 0.01
    assert "encode_bytes" not in model.manifest.signatures
    with pytest.raises(UserError, match=r"numbers \[N, H, W, 6\]"):
        model.encode(values[..., :4])

    found = result("inspect", "set", "--crop-area", 0.9, "--pick-channels", 2, 5)
    assert (found["channels"], found["types"]) == ({"6": 12}, {"float32": 12})
    np.testing.assert_allclose(found["ranges"][1][1], np.nanmax(values[..., 5]))
    assert Image.open(found["picture"]).height > 7 * 96


def test_encode_values_of_an_8_bit_model(export):
    model, images = load(export), pictures(2, 30, 21)
    found = model.run("encode_values", values=np.float32(images))["features"]
    np.testing.assert_allclose(found, model.encode(images), atol=1e-5)


def test_stains_are_never_mixed():
    model = AET((8, 8, 3), SHALLOW, reading={"colour": False})
    images = tf.ones((64, 8, 8, 1)) * [100.0, 0, 20]
    gains = model.jitter(images, Draws(64), 0.4).numpy()
    assert not gains[..., 1].any() and (np.abs(gains[..., 2] - 20) <= 2).all()


def test_no_view_of_a_blank_image_gives_its_pose_away():
    ground = {"background": [255, 240, 30], "pad": True}
    images = tf.ones((6, 12, 12, 1)) * tf.constant(ground["background"], tf.float32)
    settings = {"hidden_sizes": [8], "contrastive_weight": 1}
    aet = AET((12, 12, 3), {**SHALLOW, "fill": "grey", "crop_shift": 0.3}, reading=ground)
    for model in AEAE((12, 12, 3), settings, reading=ground), aet:
        for views in model.pictures(images, Draws(6))["views"]:
            assert np.ptp(views, axis=(1, 2)).max() < 0.5


def test_an_application_takes_any_channels():
    backbone = make_backbone("MobileNetV3Small", channels=5)
    assert backbone.compute_output_spec(tf.zeros((1, 32, 32, 5)))["block1"].shape[1:3] == (8, 8)
