import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from skimage import transform

from tests.helpers import cli, refusal, result, save, texture
from tf_equivariant import UserError, align, load, load_image, read_frames, register

pytestmark = pytest.mark.slow  # The aligner must be trained until it works.

SCENE = texture(150, 200)


@pytest.fixture(scope="module")
def model(aligner):
    return load(aligner)


@pytest.fixture(autouse=True)
def _loaded_once(model, aligner, monkeypatch):
    monkeypatch.setattr(
        "tf_equivariant.exports.model.load",
        lambda at: model if at == str(aligner) else load(at),
    )


def error(found, true, image):
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * image.shape[1::-1]
    return np.abs(
        transform.ProjectiveTransform(np.array(found["matrix"]))(corners) - true(corners)
    ).max()


@pytest.mark.parametrize(("degrees", "zoom", "side"), [(5, 1, 160), (135, 1, 180), (-90, 3, 500)])
def test_the_matrix_is_scikit_images_at_any_rotation_and_size(degrees, zoom, side, model):
    true = (
        transform.SimilarityTransform(translation=(-100, -75))
        + transform.ProjectiveTransform(np.array([[1, 0, 0], [0, 1, 0], [5e-4, 0, 1]]))
        + transform.SimilarityTransform(scale=zoom, rotation=np.radians(degrees))
        + transform.SimilarityTransform(translation=(side / 2, side / 2))
    )
    target = np.uint8(200 * transform.warp(SCENE, true.inverse, output_shape=(side, side)))
    found = align(model, SCENE, target[..., 0])
    assert found["confident"] and error(found, true, SCENE) < 0.3


def shifted(x, y):
    return transform.SimilarityTransform(translation=(x, y))


def test_a_fifth_of_each_image_is_enough_to_share(model):
    scene = texture(160, 360, 3)
    found = align(model, scene[:, :200], scene[:, 160:])
    assert found["confident"] and error(found, shifted(-160, 0), scene[:, :200]) < 0.3


def test_the_largest_plane_of_a_deep_scene_is_chosen(model):
    target = np.roll(SCENE, 12, 1)
    target[:, 110:160], target[:, 160:] = SCENE[::-1, :50], np.roll(SCENE, 9, 0)[:, 160:]
    found = align(model, SCENE, target)
    assert found["confident"] and error(found, shifted(12, 0), SCENE) < 0.5


def test_unrelated_and_featureless_pairs_are_not_confident(model):
    flat, edge = np.full((60, 80), 90, np.uint8), np.uint8(200 * np.tri(80))
    grain = np.random.default_rng(0).integers(120, 136, (2, 70, 70), np.uint8)
    for pair in (
        (SCENE, texture(150, 200, 1)),
        (flat, flat),
        (edge, edge),
        grain,
        (SCENE[:1, :1], SCENE),
        (SCENE[:2], SCENE[:, :3]),
    ):
        found = align(model, *pair, warped="warped.png")
        assert not found["confident"] and 0 <= found["confidence"] < 0.5
        assert np.isfinite(found["matrix"]).all()
    assert not Path("warped.png").exists()


@pytest.mark.parametrize("motion", ["homography", "translation"])
def test_a_repeating_pattern_is_not_confident(motion, model):
    tiled = np.tile(SCENE[:40, :40], (5, 5, 1))
    assert not align(model, tiled[:150, :150], tiled[45:195, 50:], motion=motion)["confident"]


def test_the_command_draws_the_source_in_the_targets_frame(aligner):
    files = save("source.png", np.rot90(SCENE)), save("target.tif", SCENE[10:130, 20:180])
    found = result("align", aligner, *files, "--warped", "w.png", "--overlay", "o.png")
    assert found["confident"] is True
    np.testing.assert_allclose(found["matrix"], [[0, -1, 179], [1, 0, -10], [0, 0, 1]], atol=0.05)
    np.testing.assert_allclose(load_image("w.png"), SCENE[10:130, 20:180].astype(int), atol=1)
    assert np.ptp(load_image("o.png"), axis=-1).max() <= 1
    assert cli("align", aligner, *files)[1].startswith("Confident")


def test_twelve_bit_files_take_a_range(aligner):
    deep = SCENE[..., 0].astype(np.uint16) * 16
    files = save("source.png", deep[4:]), save("target.png", deep)
    result("align", aligner, *files, "--intensity-range", 0, 4080, "--warped", "w.png")
    np.testing.assert_allclose(load_image("w.png")[5:-1, 1:-1, 0], deep[5:-1, 1:-1] / 16, atol=1)


def test_dim_frames_need_no_range_and_keep_their_values(aligner):
    dim = 100 + SCENE[..., 0].astype(np.uint16) // 4
    dim[70, 90] = 60_000  # a hot pixel
    files = save("source.tif", dim[:-2, :-3]), save("target.tif", dim[2:, 3:])
    for name in "w.png", "w.tif":
        found = result("align", aligner, *files, "--warped", name)
        np.testing.assert_allclose(np.array(found["matrix"])[:2, 2], [-3, -2], atol=0.05)
        moved = read_frames(name)[0, :60, :-4, 0]
        assert moved.dtype == np.uint16
        np.testing.assert_allclose(moved, dim[2:62, 3:-4].astype(int), atol=1)


def test_a_simpler_motion_and_any_channels(model):
    bands = np.float32(SCENE[..., [0, 1, 2, 0, 1]]) / 1e4
    found = align(model, np.rot90(bands), bands[5:], motion="rigid", warped="w.tif")
    matrix = np.array(found["matrix"])
    np.testing.assert_allclose(matrix, [[0, -1, 199], [1, 0, -5], [0, 0, 1]], atol=0.02)
    np.testing.assert_allclose(matrix[:, :2].T @ matrix[:, :2], np.eye(2), atol=1e-12)
    np.testing.assert_allclose(read_frames("w.tif")[0], bands[5:], atol=2e-5)
    assert not align(model, np.rot90(bands), bands, motion="translation")["confident"]


def test_a_model_lets_a_stack_rotate_any_way(model):
    frames = np.uint16([np.rot90(SCENE[:, :150, :2], turns) for turns in (0, 1, 2)]) + 900
    assert not register(frames, motion="rigid")["frames"][1]["confident"]
    found = register(frames, motion="rigid", model=model)
    np.testing.assert_allclose(found["registered"], [frames[0].astype(int)] * 3, atol=1)


def test_a_stack_is_not_taken_for_one_picture(aligner):
    tifffile.imwrite("stack.tif", np.stack([SCENE[..., 0]] * 5))
    for pair in ("stack.tif", save("one.png", SCENE)), ("one.png", "stack.tif"):
        assert "a stack of 5 frames" in refusal("align", aligner, *pair)


def test_a_folder_of_frames(aligner):
    save("frames/a.png", SCENE[3:, 7:])
    save("frames/a.bmp", SCENE[:-5])
    save("frames/later/b.png", np.zeros((40, 40), np.uint8))
    Path("frames/broken.jpg").write_bytes(b"")
    words = "align", aligner, "frames", "frames/a.bmp"
    found = result(*words, "--warped", "steady")
    verdicts = [(frame["id"], frame["confident"]) for frame in found["frames"]]
    assert verdicts == [("a.bmp", True), ("a.png", True), ("later/b.png", False)]
    np.testing.assert_allclose(np.array(found["frames"][1]["matrix"])[:2, 2], [7, 3], atol=0.05)
    assert list(found["skipped"]) == ["broken.jpg"]
    assert sorted(path.name for path in Path("steady").iterdir()) == ["a.bmp.png", "a.png.png"]
    assert "later/b.png: Not confident" in cli(*words)[1]
    assert "among the images" in refusal(*words, "--overlay", "frames/new")
    assert "two outputs" in refusal(*words, "--warped", "out", "--overlay", "out")


def test_mistakes_are_named_and_no_input_is_replaced(aligner, export, model):
    files = save("source.png", SCENE), save("target.png", SCENE[5:])
    assert "not trained for alignment" in refusal("align", export, *files)
    assert "one of the inputs" in refusal("align", aligner, *files, "--warped", "./source.png")
    assert "must end in" in refusal("align", aligner, *files, "--overlay", "overlay.txt")
    assert "cannot read" in refusal("align", aligner, "absent.png", files[1])
    np.testing.assert_array_equal(load_image("source.png"), SCENE)
    for wrong in SCENE[None], SCENE[:0], SCENE.transpose(2, 0, 1), SCENE.astype(complex):
        with pytest.raises(UserError):
            align(model, wrong, SCENE)


def test_the_command_leaves_onednn_to_tensorflow(monkeypatch):
    # Forced on without AVX-512, it costs an aligner of format 1 ten seconds a frame.
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    assert "cannot read" in refusal("align", "model", "absent.png", "absent.png")
    assert "TF_ENABLE_ONEDNN_OPTS" not in os.environ
