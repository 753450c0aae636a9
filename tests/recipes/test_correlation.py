import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import SHALLOW, fitted, pictures, refusal, stop_at, texture, tiny
from tf_equivariant import UserError, load
from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import corner_error, geodesic_loss, to_pixels, warp
from tf_equivariant.geometry.homography import draw_homographies
from tf_equivariant.geometry.matrices import adjugate
from tf_equivariant.geometry.warping import pixel_grid
from tf_equivariant.methods import AET
from tf_equivariant.recipes import preset_config
from tf_equivariant.recipes.matching import Matcher
from tf_equivariant.training.run_folder import binding_settings
from tf_equivariant.training.tuning import as_searched, default_space

RELEASED = {
    "feature_layers": ("block2", "block3"),
    "decoder": "turns",
    "view_scale": 0.5,
    "crop_area": 0.15,
    "largest_crop": 0.7,
}


def fast(shape=(32, 32, 3), **changes):
    keras.utils.set_random_seed(0)
    return AET(shape, preset_config("aetv2").replace(**changes).model)


def test_crops_come_image_by_image_with_the_matrices_between_them():
    model, images = fast(colour_jitter=0), tf.constant(pictures(8, 32, 32), tf.float32)
    views, unit = model.task.crops(images, Draws(8))
    moves = to_pixels(unit[1::3] @ adjugate(unit[::3]), model.view_size)
    moved, inside = (warp(x, moves) for x in (views[::3], tf.ones_like(views[::3])))
    assert np.abs(moved - views[1::3])[inside > 0.999].mean() < 1
    assert np.abs(views[::3] - views[1::3]).mean() > 10


def test_a_rotated_view_is_rotated_as_its_label_says():
    downward = tf.broadcast_to(tf.range(32.0)[:, None, None], (40, 32, 32, 1))
    views, turns = fast((32, 32, 1), colour_jitter=0).task.rotated(downward, Draws(40))
    back = np.stack([np.rot90(view, turn) for view, turn in zip(views, turns, strict=True)])
    assert set(turns.numpy()) == {0, 1, 2, 3} and (np.diff(back, axis=1) > 0).all()


@pytest.mark.parametrize("mirror", [1, -1])
def test_right_matches_cost_nothing_and_wrong_ones_do(mirror):
    source = tf.reshape(tf.eye(24), [1, 4, 6, 24])
    target, true = source[:, :, ::mirror], tf.constant([np.diag([mirror, 1, 1])], tf.float32)
    right = Matcher(1, 0.05).compare(source, target, true)
    np.testing.assert_allclose(right.queries, pixel_grid(4, 6))
    assert right.cross_entropy() < 1e-3 and right.homography_loss(geodesic_loss, [45]) < 1e-6
    wrong = Matcher(1, 0.05).compare(source, tf.roll(target, 1, 2), true)
    assert wrong.cross_entropy() > 10 and wrong.homography_loss(geodesic_loss, [45]) > 0.01


@pytest.mark.parametrize("loss", ["geodesic", "corners", "matrix"])
def test_each_transformation_term_trains_the_backbone(loss):
    model = fast(loss=loss, last_block="block2", feature_layers=["block2"])
    with tf.GradientTape(persistent=True) as tape:
        terms = model.objective(pictures(6, 32, 32), 0)
    for name in "matching", "turn", loss:
        gradients = tape.gradient(terms[name], model.backbone.trainable_weights)
        assert all(0 < np.abs(gradient).max() < np.inf for gradient in gradients)


def test_the_contrastive_term_alone_spends_nothing_on_the_decoder(tmp_path):
    run = fitted(
        tiny("aetv2", tmp_path, geodesic_weight=0, matching_weight=0, turn_weight=0, **SHALLOW)
    )
    assert [*run.model.term_weights()] == [
        "contrastive"
    ] and not run.model.decoder.trainable_weights
    weights = ["--geodesic-weight", 0, "--matching-weight", 0, "--contrastive-weight", 0]
    weights += ["--turn-weight", 0]
    assert "nothing to learn" in refusal("trainers.aetv2", *weights)


@pytest.mark.slow
def test_the_export_decodes_every_rotation_and_doubts_unrelated_images(export):
    scenes = np.stack([texture(96, 96, seed) for seed in range(24)])
    true, turns = draw_homographies(Draws(24), 0.2, 0.125)
    middle = np.diag(np.float32([2, 2, 1]))
    source = warp(scenes, to_pixels(middle, (96, 96), (40, 48)), (40, 48)).numpy()
    target = warp(scenes, to_pixels(true @ middle, (96, 96), (48, 48)), (48, 48)).numpy()
    model = load(export)
    found, wanted = model.decode_transformation(source, target), to_pixels(true, (40, 48), (48, 48))
    errors, rough = (
        corner_error(wanted, found[k], (40, 48)).numpy() for k in ("matrix", "unrefined")
    )
    sure = found["confidence"] > 0.5
    assert set(turns.numpy()[sure]) == {0, 1, 2, 3} and errors[sure].max() < 1
    assert np.median(errors) < 0.5 < np.median(rough)
    for others in np.roll(target, 1, 0), np.zeros_like(target):
        found = model.decode_transformation(source, others)
        assert found["confidence"].max() < 0.5 and np.isfinite(found["matrix"]).all()


@pytest.mark.slow
def test_a_run_of_the_former_preset_resumes_with_the_same_command(tmp_path):
    config = tiny("aetv2", tmp_path, checkpoint_seconds=0, last_block="block3")
    with pytest.raises(SystemExit):
        fitted(config.replace(**RELEASED), stop_at(2))
    record = json.loads(Path("run/config.json").read_text())
    del record["settings"]["matching_weight"]
    Path("run/config.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="--decoder was"):
        fitted(config.replace(decoder="corners"))
    run = fitted(config)
    assert (run.resumed_from_step, run.position.step, run.config.model.decoder) == (2, 3, "turns")


def test_a_search_of_the_former_preset_keeps_it():
    config = preset_config("aetv2")
    assert as_searched(config, Path()) == config
    Path("search.json").write_text(json.dumps(binding_settings(config.replace(**RELEASED))))
    assert as_searched(config, Path()) == config.replace(**RELEASED)
    assert default_space(config.replace(**RELEASED))["crop_area"] == "0.1:0.7"


@pytest.mark.parametrize(
    ("backbone", "width"),
    [("quick", 128 + 256 + 256), ("wide", 256 + 512 + 512), ("tiny", 64 + 128)],
)
def test_the_features_end_with_the_backbones_last_block(backbone, width):
    assert fast(backbone=backbone)(pictures(2, 32, 32)).shape == (2, 4 * width)
