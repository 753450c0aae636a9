from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import zscore

from tests.exports.test_litert import on_device
from tests.helpers import relative_error, result, run_in_cpp
from tests.tiny_pretrained import write_dinov2
from tf_equivariant import export_litert, load, load_keras
from tf_equivariant.backbones import load_pretrained
from tf_equivariant.backbones.pretrained.tokens import MergedTokens, find_foreground, on_patches
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.recipes.joined import Frozen

PAPER = np.float32([200])


def blots(sides=(0, 5, 12, 24)):
    """Returns noisy squares of these sides on plain paper, uint8 [N, 24, 24, 1]."""
    images = np.full((len(sides), 24, 24, 1), 200, np.uint8)
    for image, side in zip(images, sides, strict=True):
        image[:side, :side] = np.random.default_rng(side).integers(0, 150, (side, side, 1))
    return images


def merged(encoder, images):
    return encoder(images, foreground=find_foreground(images, PAPER))


def test_a_patch_is_foreground_if_any_pixel_that_it_covers_stands_out():
    images = np.full((1, 10, 20, 2), 200.0)
    images[0, 3, 19, 1], images[0, 8, 0] = 100, 205
    mask = on_patches(find_foreground(images, PAPER), (12, 12), 4)
    # Row 3 of 10 lies across the first two rows of patches.
    assert np.argwhere(mask[0]).tolist() == [[0, 2], [1, 2]]
    # An object is kept however faint it is.
    assert find_foreground(200 + (images - 200) / 20, PAPER).numpy().sum() == 1


def test_an_image_pays_only_for_its_own_tokens():
    foreground = on_patches(find_foreground(blots(), PAPER), (24, 24), 4)
    layout = MergedTokens(tf.zeros((4, 37, 6)), 2, foreground)
    # Each has its class token, its foreground, and a token for each cell that has background.
    assert layout.rows.shape[1] == (1 + 9) + (1 + 4 + 8) + (1 + 9 + 8) + (1 + 36)


def test_merging_equal_tokens_changes_nothing():
    encoder = load_pretrained(write_dinov2(Path("encoder")), (24, 24))
    # Without positions the background's tokens are equal, and proportional attention is exact.
    encoder.frozen["positions"].assign(0 * encoder.frozen["positions"])
    whole, found = encoder(blots()), merged(encoder, blots())
    found["features"] = found["features"][:, :12]
    for name, wanted in whole.items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-4)


def test_a_tile_has_the_mean_of_all_its_patches_after_the_class_token():
    encoder, images = load_pretrained(str(write_dinov2(Path("e")))), blots()
    image = ImageFormat(*images.shape[1:], regions="tiles", tiles=24)
    found, whole = (Frozen(encoder, x)(images) for x in (image, ImageFormat(*image.shape)))
    patches = zscore(encoder(images)["block3"], axis=3).mean((1, 2))
    np.testing.assert_allclose(found, np.hstack([whole, patches]), atol=1e-3)


def test_the_objects_own_tokens_are_pooled_after_the_class_token():
    found = merged(load_pretrained(write_dinov2(Path("encoder")), (24, 24)), blots())
    tokens = np.reshape(found["block3"][1, :2, :2], (4, 12))
    np.testing.assert_allclose(found["features"][1, 12:], zscore(tokens, 1).mean(0), atol=1e-4)
    assert not found["features"][0, 12:].numpy().any()


def test_features_do_not_depend_on_the_batch_and_a_full_frame_is_not_merged():
    encoder, images = load_pretrained(write_dinov2(Path("encoder")), (24, 24)), blots()
    together = merged(encoder, images)["features"]
    alone = [merged(encoder, image[None])["features"][0] for image in images]
    np.testing.assert_allclose(together, alone, atol=1e-4)
    errors = np.abs(together[:, :12] - encoder(images)["features"]).max(1)
    assert errors[3] < 1e-4 < errors[1]


@pytest.mark.slow
def test_an_export_merges_in_every_runtime_and_has_its_own_fingerprint():
    images = blots([3, 5, 8, 9, 10, 11, 12, 14, 0, 24])
    np.savez("set.npz", images=images)
    words = ["trainers.ae", "--data", "set.npz", "--steps", 0, "--pretrained-size", 24]
    words += ["--pretrained", write_dinov2(Path("encoder")), "--hidden-sizes", 8]
    whole, model = (load(result(*words, *flag)["export"]) for flag in ([], ["--merge-tokens"]))
    assert model.manifest.fingerprint != whole.manifest.fingerprint
    wanted = merged(load_pretrained("encoder", (24, 24)), images)["features"]
    (served,) = run_in_cpp(model.location, [("serving_default", {"images": images})])
    lite = on_device(export_litert(model, "model.tflite")["litert"], images)
    for found in served["features"], lite["features"], load_keras(model)(images):
        assert relative_error(found, wanted) < 1e-3
    assert model.feature_maps(images)["block2"].shape == (10, 6, 6, 12)
