"""The novelty of patches, from a frame's windows to the tables and the export."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image
from scipy.spatial.distance import cdist

from tests.helpers import read_csv, refusal, save
from tests.tiny_pretrained import write_dinov2
from tf_equivariant import (
    UserError,
    assign,
    classify,
    cluster,
    embed,
    explore,
    load,
    load_keras,
    predict,
)
from tf_equivariant.backbones import load_pretrained
from tf_equivariant.core.hardware import processor_has_bfloat16
from tf_equivariant.data.loading import data_settings, select
from tf_equivariant.data.regions.boxes import frames_of
from tf_equivariant.data.regions.windows import windows_of
from tf_equivariant.exports.model import Model
from tf_equivariant.features.files import read_features
from tf_equivariant.recipes.patch_novelty import PatchNovelty
from tf_equivariant.training import patch_fitting

SIDE = 32
DEFECT = "7.png#4"


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(120, 6, shape).astype(np.uint8)


def tiled(side):
    selection = select(data_settings("frames", tiles=side))
    return selection.source, selection.rows, selection.format


def test_windows_hold_their_tiles_whichever_of_those_are_asked_for():
    random = np.random.default_rng(0)
    for number, shape in enumerate([(5, 9), (10, 10), *random.integers(8, 130, (30, 2))]):
        save(f"frames/{number}.png", random.integers(256, size=shape, dtype=np.uint8))
    source, rows, _ = tiled(10)
    for across in 1, 2, 5:
        windows = windows_of(source, rows, across)
        assert sorted(np.concatenate([each.rows for each in windows])) == rows.tolist()
        for _, box, members in windows:
            tiles = source.regions.boxes[members]
            assert (tiles[:, :2].min(0) == box[:2]).all() and box[2:].max() <= 10 * across
            assert ((tiles[:, :2] + tiles[:, 2:]).max(0) == box[:2] + box[2:]).all()
            (alone,) = windows_of(source, members[-1:], across)
            assert (alone.box == box).all()


def test_a_patch_counts_for_the_tiles_that_hold_its_centre():
    save("frames/a.png", noise(0, 20, 50))
    source, rows, _ = tiled(20)  # The tiles begin at 0, 20 and 30.
    (window,) = windows_of(source, rows, 3)
    for column, wanted in {1: [1, 0, 0], 2: [0, 1, 0], 3: [0, 1, 1], 4: [0, 0, 1]}.items():
        assert window.tile_maxima(np.eye(5)[[column, column]]).tolist() == wanted
    assert window.tile_maxima(np.array([[3.0]])).tolist() == [3, 3, 3]


@pytest.mark.parametrize("size", [(8, 36), (20, 20), (44, 4)])
def test_an_image_of_any_size_gets_the_tokens_of_an_encoder_built_for_that_size(size):
    folder, image = write_dinov2(Path("encoder")), noise(0, *size, 3)
    encoder, maps = load_pretrained(folder), load_pretrained(folder, size)(image[None])
    pixels = (image - encoder.mean) / encoder.deviation
    found = encoder.patch_tokens(tf.constant(pixels), tf.constant(encoder.own_positions), 3)
    for tokens, block in zip(found, ["block1", "block2", "block3"], strict=True):
        rows = np.reshape(maps[block], tokens.shape)
        wanted = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
        np.testing.assert_allclose(tokens, wanted, atol=1e-3)


def test_a_score_is_the_product_of_both_distances_and_a_window_is_not_its_own_neighbour():
    encoder = load_pretrained(write_dinov2(Path("encoder")))
    windows = [np.float32(noise(seed, 16, 24, 3) + 9 * seed) for seed in (0, 0, 1, 2, 3, 4)]
    layer = PatchNovelty(encoder, 8)
    layer.adapt(windows, 3)
    pixels = (np.array(windows) - encoder.mean) / encoder.deviation
    tokens = np.array([encoder.patch_tokens(x, layer.positions.value, 3) for x in pixels], float)
    squares = []
    for block in tokens.transpose(1, 0, 2, 3):
        covariance = np.cov((rows := np.concatenate(block)).T, bias=True)
        inverse = np.linalg.inv(covariance + 0.01 * covariance.diagonal().mean() * np.eye(12))
        squares.append(cdist(block[0], [rows.mean(0)], "mahalanobis", VI=inverse)[:, 0] ** 2 / 12)
    nearest = cdist(tokens[0, 2], np.concatenate(tokens[2:, 2]), "cosine").min(1)
    wanted = (np.prod(squares, 0) ** (1 / 3) * nearest).reshape(1, 4, 6)
    np.testing.assert_allclose(layer(windows[0][None]), wanted, rtol=0.02, atol=1e-5)


def test_large_tiles_are_shrunk_as_the_encoder_shrinks_them_and_copies_give_finite_scores():
    layer, window = (
        PatchNovelty(load_pretrained(write_dinov2(Path("encoder"))), 64),
        noise(0, 64, 128, 1),
    )
    layer.adapt([np.float32(window)] * 3, 1)
    scores = layer(np.float32([window, 0 * window]))
    assert scores.shape == (2, 4, 8) and np.isfinite(scores).all()


def write_surface(number):
    surface = noise(number, 2 * SIDE, 3 * SIDE)
    if number == 7:
        surface[40:44, 52:56] = 0
    save(f"surfaces/{number}.png", surface)


@pytest.fixture
def settings():
    for number in range(20):
        write_surface(number)
    encoder = write_dinov2(Path("encoder"))
    return {"tiles": SIDE, "clusters": 2, "pretrained": encoder, "pretrained_size": SIDE}


def novelty_in(table):
    return {row["id"]: float(row["novelty"]) for row in read_csv(table)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{}, {"method": "aetv2", "minutes": 0.01}], ids=["frozen", "joined"]
)
def test_a_speck_makes_its_tile_the_most_novel_by_every_route(settings, more):
    most_novel = [*explore("surfaces", **settings, **more)["most_novel"]]
    assert most_novel[0] == DEFECT and len({*frames_of(most_novel)}) == 5
    wanted, features = novelty_in("explored/clusters.csv"), read_features("explored/features.npz")
    assert max(wanted, key=wanted.get) == DEFECT and wanted[DEFECT] > 1
    assert [*wanted.values()] == pytest.approx(features.patch_novelty, abs=1e-3)
    assert np.mean(features.patch_novelty > 1) < 0.1

    assign("explored", "explored/features.npz", "assigned.csv")
    classify(features, labels={"0.png#0": "good", DEFECT: "bad"}, export_dir="classifier")
    predict("classifier", "surfaces", "predicted.csv")
    shards = [
        embed("explored/model", "surfaces", f"{n}.npz", shard=f"{n}/3")["out"] for n in (1, 2, 3)
    ]
    cluster(shards, "shards", 2)
    for name in "csv", "parquet":
        cluster(embed("explored/model", "surfaces", f"f.{name}"), name, 2)
    folders = (f"{name}/clusters.csv" for name in ("shards", "csv", "parquet"))
    for table in "assigned.csv", "predicted.csv", *folders:
        assert novelty_in(table) == pytest.approx(wanted, abs=2e-3), table

    model, in_colour = load("classifier"), np.asarray(Image.open("surfaces/7.png").convert("RGB"))
    scores, again = model.patch_novelty(["surfaces/7.png", in_colour])
    np.testing.assert_allclose(again, scores, rtol=0.01, atol=1e-3)
    assert scores.max() == pytest.approx(wanted[DEFECT], abs=2e-3)
    with pytest.raises(UserError, match="192 pixels a side"):
        model.patch_novelty([np.zeros((193, 8), np.uint8)])
    assert np.unravel_index(scores.argmax(), scores.shape) == (10, 13)
    with pytest.raises(tf.errors.InvalidArgumentError, match="192 pixels a side"):
        model.run("patch_novelty", frames=np.zeros((1, 193, 8, 1)))
    assert load_keras("explored/model").output_shape[1] == features.values.shape[1]


@pytest.mark.slow
def test_a_growing_set_keeps_its_features_and_is_fitted_until_it_is_sampled(settings, monkeypatch):
    shutil.rmtree("surfaces")
    calls, run = [], Model.run
    monkeypatch.setattr(Model, "run", lambda *args, **x: calls.append(args[1]) or run(*args, **x))
    monkeypatch.setattr(patch_fitting, "_FITTED_PATCHES", 10 * 16 * 24)
    fingerprints, scored = set(), []
    for count in 5, 9, 9, 12, 13:
        for number in range(count):
            if not Path(f"surfaces/{number}.png").exists():
                write_surface(number)
        calls.clear()
        explore("surfaces", **settings)
        fingerprints.add(read_features("explored/features.npz").fingerprint)
        scored.append(calls.count("patch_novelty"))
    assert len(fingerprints) == 1 and scored == [0, 9, 0, 12, 1]
    Path("surfaces").rename("moved")
    assert "surfaces is gone" in refusal("export", "explored/run")


@pytest.mark.slow
def test_a_tile_that_is_skipped_leaves_the_others_their_scores(settings):
    explore("surfaces", **settings)
    frame = np.float32(Image.open("surfaces/7.png")) / 255
    frame[0, 0] = 7
    tifffile.imwrite("7.tif", frame)
    found = embed("explored/model", "7.tif")
    assert [*found["skipped"]] == ["7.tif#0"]
    assert found["ids"][found["patch_novelty"].argmax()] == "7.tif#4"
    if processor_has_bfloat16():
        shutil.copy("surfaces/7.png", "7.png")
        scores = embed("explored/model", "7.png", precision="bfloat16")["patch_novelty"]
        wanted = embed("explored/model", "surfaces/7.png")["patch_novelty"]
        np.testing.assert_allclose(scores, wanted, rtol=1e-5)


@pytest.mark.slow
def test_another_kind_of_surface_is_novel_to_the_model_but_not_within_its_own_clusters(settings):
    explore("surfaces", **settings)
    random = np.random.default_rng(0)
    for number in range(10):
        save(f"other/{number}.png", random.integers(256, size=(64, 96), dtype=np.uint8))
    other = embed("explored/model", "other")
    assert assign("explored", other)["outliers"] > 50
    assert cluster(other, clusters=2, export_dir="own")["outliers"] < 5
    assert predict("own", "other")["outliers"] < 5
    assert "patch_novelty" not in embed("explored/model", "other", tiles=16)
