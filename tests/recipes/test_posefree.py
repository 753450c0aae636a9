import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageDraw

from tests.helpers import files, read_csv, refusal, result, save, tiny
from tf_equivariant import load, upright
from tf_equivariant.core.migrations import former_settings
from tf_equivariant.geometry import Isometry, transform_points, warp
from tf_equivariant.methods import PoseFree
from tf_equivariant.recipes import preset_config
from tf_equivariant.recipes.posefree.background import subtract_own
from tf_equivariant.recipes.posefree.localisation import ObjectLocaliser, Windows, crop_windows
from tf_equivariant.recipes.posefree.polar import ANGLES, harmonics, to_polar
from tf_equivariant.recipes.posefree.pose import pose_loss, read_pose
from tf_equivariant.training.trainer import train

# Strokes within ±1. The first two have no symmetry, and the bar looks the same rotated by 180°.
STROKES = {
    "F": [(-0.4, 0.9), (-0.4, 0), (0.3, 0), (-0.4, 0), (-0.4, -0.8), (0.7, -0.8)],
    "L": [(-0.3, -0.9), (-0.3, 0.6), (0.6, 0.6)],
    "bar": [(0, -0.9), (0, 0.9)],
    "ring": [(0.7 * np.cos(t), 0.7 * np.sin(t)) for t in np.linspace(0, 2 * np.pi, 40)],
}
PAPER = 230


def drawn(kinds, seed=0, size=(40, 40), wobble=0.04):
    """Returns dark strokes on light paper, uint8 [N, H, W, 1], and their poses."""
    random, count = np.random.default_rng(seed), len(kinds)
    centres = (np.array(size[::-1]) - 1) / 2 + random.uniform(-4, 4, (count, 2))
    poses = Isometry.of(random.uniform(-180, 180, count), random.random(count) < 0.5, centres)
    images = []
    for kind, matrix in zip(kinds, poses.matrix().numpy(), strict=True):
        points = np.array(STROKES[kind])
        points = 10 * (points + random.normal(0, wobble * (kind != "ring"), points.shape))
        points = 4 * (points @ matrix[:2, :2].T + matrix[:2, 2] + 0.5)
        canvas = Image.new("L", (4 * size[1], 4 * size[0]), PAPER)
        ImageDraw.Draw(canvas).line([*map(tuple, points)], 30, 12, "curve")
        images.append(np.asarray(canvas.reduce(4))[..., None])
    return np.stack(images), poses


@pytest.fixture(scope="module")
def folder(once):
    def fill(path):
        np.savez(path / "strokes.npz", images=drawn([*STROKES] * 64)[0])
        changes = {"steps": 200, "batch_size": 16, "network_width": 8, "neighbours": 0}
        train(tiny("posefree", path, data=str(path / "strokes.npz"), **changes))

    return once("strokes", fill)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder / "export")


@pytest.mark.parametrize(("flip", "detail"), [(True, 1), (False, 1), (True, 2), (True, 3)])
def test_even_untrained_it_is_exact_under_right_angles_shifts_and_reflections(flip, detail):
    model = PoseFree((32, 32, 1), {"flip": flip, "detail": detail})
    image, _ = drawn(["F"], size=(32, 32))
    image = PAPER - np.float32(image)
    rotated, mirrored = np.rot90(image, 1, (1, 2)), image[:, :, ::-1]
    images = np.concatenate([image, rotated, np.roll(image, 1, 2), mirrored])
    features, (poses, _) = model(images).numpy(), model.pose(images)
    changes = np.linalg.norm(features - features[0], axis=1) / np.linalg.norm(features[0])
    assert (changes < 1e-3).tolist() == [True, True, True, flip]
    first, second, third, last = (Isometry(*(part[row] for part in poses)) for row in range(4))
    assert Isometry.of(90, shift=[0, 31]).compose(first).distance(second) < 0.01
    assert Isometry.of(shift=[1, 0]).compose(first).distance(third) < 0.01
    assert (Isometry.of(0, True, [31, 0]).compose(first).distance(last) < 0.01) == flip


def test_more_detail_sees_stripes_that_the_coarse_view_averages_away():
    x = np.indices((96, 96))[1]
    stripes = np.float32(100 + 50 * np.sin(x * 2 * np.pi / 4.5))[None, ..., None]
    window = Windows(tf.constant([[47.5, 47.5]]), tf.constant([40.0]))
    coarse, fine = (to_polar(crop_windows(tf.constant(stripes), window, n)) for n in (1, 2))
    assert (coarse.shape, fine.shape) == ((1, 48, 16, 1), (1, 96, 32, 1))
    assert np.std(fine) > 1.8 * np.std(coarse)


@pytest.mark.parametrize(
    ("given", "detail"),
    [({}, 1), ({"minutes": 9}, 1), ({"minutes": 10}, 2), ({"minutes": 10, "detail": 1}, 1)],
)
def test_a_long_budget_has_more_detail(given, detail):
    assert preset_config("posefree", **given).model.detail == detail


def test_a_long_run_from_before_there_was_detail_keeps_its_network():
    asked = preset_config("posefree", minutes=20)
    older = {name: value for name, value in asked.flat().items() if name != "detail"}
    assert former_settings(asked, older) == {"detail": 1}
    assert not former_settings(asked, asked.flat())


@pytest.mark.parametrize("padded", [0, 9])
def test_an_own_background_removes_the_tint_despite_padding_and_a_neighbour(padded):
    strokes = np.float32(drawn(["F"] * 3, size=(40, 40))[0][:1]).repeat(3, 0).repeat(3, 3) - PAPER
    strokes[:, :7, :7] = -150
    tints = np.float32([[-20, 5, 10], [15, -30, 4], [8, 8, -25]])[:, None, None]
    margins = [(0, 0), (padded, padded), (0, 0), (0, 0)]
    found = subtract_own(tf.constant(np.pad(strokes + tints, margins)), 1).numpy()
    inner = slice(padded + 1, -padded - 1)
    np.testing.assert_allclose(found[:, inner], np.pad(strokes, margins)[:, inner], atol=0.5)
    assert not found[:, :padded].any()


@pytest.mark.parametrize("padded_axes", [0, 1])
def test_a_background_of_the_sets_own_intensity_is_not_taken_for_padding(padded_axes):
    images = np.zeros((2, 20, 20, 1), np.float32)
    images[0, 5:15, 4:12] = 90
    np.testing.assert_allclose(subtract_own(tf.constant(images), padded_axes), images, atol=0.01)


def test_localisation_takes_the_bold_object_among_clutter_and_hides_only_cropped_sizes():
    y, x = np.mgrid[:64, :64]
    clutter = 30 * np.random.default_rng(0).random((20, 64, 64, 1), np.float32)
    images = tf.constant(clutter + np.float32(150 * (np.hypot(x - 40, y - 25) < 8))[..., None])
    localiser = ObjectLocaliser((64, 64), True)
    localiser.adapt(images)
    centres, radii = localiser.find(images)
    np.testing.assert_allclose(centres, [[40, 25]] * 20, atol=0.5)
    assert 8 < localiser.radius.numpy() == radii[0] < 12

    discs = np.float32(np.hypot(x - 31.5, y - 31.5) < [[[32]], [[24]]])[..., None]
    localiser.adapt(tf.constant(200 * discs))
    large, small = localiser.find(tf.constant(200 * discs)).radius
    assert float(small / large) == pytest.approx(0.75, abs=0.02)


def test_a_pose_is_read_between_bins_across_the_wrap_and_a_second_mode_ends_the_confidence():
    def peak(angle):
        return np.exp(-np.square(np.radians((ANGLES - angle + 180) % 360 - 180) / 0.2) / 2)

    probabilities = np.full((3, len(ANGLES), 2), 1e-9, np.float32)
    probabilities[0, :, 1] += peak(-2)
    probabilities[1, :, 0] += peak(40) + peak(220)
    poses, confidence = read_pose(tf.math.log(probabilities))
    assert float(poses.angle[0]) == pytest.approx(-2, abs=0.1) and poses.mirrored[0]
    assert confidence[0] > 0.9 and max(confidence[1:]) < 0.01
    losses = pose_loss(tf.math.log(probabilities[[0] * 3]), Isometry.of([358, 10, 358], [1, 1, 0]))
    assert losses[0] < losses[1] < losses[2]


@pytest.mark.slow
def test_similar_objects_have_similar_features_and_come_out_the_same_way_up(model):
    images, true = drawn(["F", "L"] * 20, seed=1)
    features, found = model.encode(images), model.run("pose", images=images)
    distances = np.linalg.norm(features[:, None] - features, axis=2) + 1e9 * np.eye(40)
    assert (distances.argmin(1) % 2 == np.arange(40) % 2).all()
    # Whichever way up it chose for a kind, that is the same for all.
    ups = true.inverse().compose(Isometry.of(found["angle"], found["mirrored"]))
    for kind in 0, 1:
        assert abs(np.exp(1j * np.radians(ups.angle[kind::2])).mean()) > 0.95
        assert len(set(ups.mirrored[kind::2].numpy())) == 1


@pytest.mark.slow
def test_symmetric_objects_get_a_low_confidence(model):
    images, _ = drawn(["F", "bar", "ring"] * 8, seed=2, wobble=0)
    confidence = model.run("pose", images=images)["confidence"].reshape(8, 3)
    assert confidence[:, 0].min() > 0.5 and confidence[:, 1:].max() < 0.2


@pytest.mark.slow
def test_the_signatures_agree_in_the_pixels_of_any_size(model):
    (source, start), (target, end) = (drawn(["F"] * 4, seed, (40, 44), 0) for seed in (3, 4))
    found, shown = (model.run(name, images=source) for name in ("pose", "upright"))
    assert shown["images"].shape == (4, 60, 60, 1)
    moved = warp(source, found["matrix"], (60, 60), fill_value=PAPER)
    np.testing.assert_allclose(shown["images"], moved, atol=1)
    assert shown["images"].std(0).mean() < 0.1 * shown["images"].std()

    points = start.apply(10 * np.array(STROKES["F"]))
    placed = transform_points(model.decode_transformation(source, target)["matrix"], points)
    np.testing.assert_allclose(placed, end.apply(10 * np.array(STROKES["F"])), atol=1)


@pytest.mark.slow
def test_the_upright_verb_writes_what_the_signatures_give_and_replaces_only_its_own(model):
    images, _ = drawn(["F", "ring", "F"], seed=5, size=(44, 50))
    for name, image in zip(["a.png", "a.tif", "sub/b.png"], images, strict=True):
        save(f"in/{name}", image[..., 0])
    Path("in/empty.png").touch()
    done = upright(model, "in", "out")
    assert (done["images"], done["unsure"], [*done["skipped"]]) == (3, 1, ["empty.png"])
    rows, found = read_csv("out/poses.csv"), model.run("pose", images=images)
    assert [row["file"] for row in rows] == ["a.png", "a_.png", "sub/b.png"]
    table = np.float32([[row[k] for k in ("angle", "mirrored", "x", "y")] for row in rows])
    wanted = np.column_stack([found["angle"], found["mirrored"], found["centre"]])
    np.testing.assert_allclose(table[::2], wanted[::2], atol=0.01)
    shown = model.run("upright", images=images[2:])["images"][0, ..., 0]
    np.testing.assert_allclose(Image.open("out/sub/b.png"), shown, atol=1)

    assert upright(model, "in", "out") == done
    save("out/a.png", images[0, ..., 0])
    before = files(".")
    for out, reason in {"out": "not replaced", "in": "among the images"}.items():
        with pytest.raises(ValueError, match=reason):
            upright(model, "in", out)
    assert files(".") == before


@pytest.mark.slow
def test_high_bit_depth_bands_come_out_upright_in_their_own_units(tmp_path):
    ink = PAPER - drawn(["F"] * 8, size=(32, 32))[0].astype(np.uint16)
    np.savez("bands.npz", images=1_000 + ink * np.uint16([50, 100]))
    train(tiny("posefree", tmp_path, data="bands.npz", steps=0))
    assert result("upright", "export", "--data", "bands.npz", "--out", "out")["images"] == 8
    planes = tifffile.imread("out/0.tif")
    assert (planes.shape, planes.dtype, planes.min()) == ((2, 32, 32), np.uint16, 1_000)
    assert (planes - 1_000.0).sum((1, 2)) == pytest.approx(ink[0].sum() * np.array([50, 100]), 0.02)


def test_upright_needs_a_pose_free_model(export, shapes):
    assert "trainers.posefree" in refusal("upright", export, "--data", shapes, "--out", "out")


@pytest.mark.slow
def test_equivariance_measures_and_draws_it(folder):
    np.savez("set.npz", images=drawn(["F", "L"] * 8, seed=6, wobble=0.08)[0])
    found = result("equivariance", folder / "export", "--data", "set.npz")
    assert found == json.loads(Path("equivariance/equivariance.json").read_text())
    assert found["error"] < 3 and found["centre_error_px"] < 0.3
    assert found["finds_original"] > 0.9 and found["feature_change"] < 0.1
    assert all(Image.open(f"equivariance/{name}.png").width > 500 for name in ("curves", "sweeps"))


def test_harmonics_ignore_rotation_gain_and_reflection_and_peak_at_the_frequency():
    waves = [100 + 50 * np.cos(np.radians(n * (ANGLES - turn))) for n, turn in [(3, 0), (3, 17)]]
    views = np.float32([waves[0], 2 * waves[1][::-1]])[..., None, None] * np.ones((16, 1), "f4")
    first, second = harmonics(views).numpy().reshape(2, 12, 8)
    assert (first.argmax(0) == 2).all() and (first * second).sum() > 0.98


def test_cropping_takes_the_place_of_the_presets_padding():
    assert preset_config("posefree").replace(fit="crop").data.fit == "crop"
