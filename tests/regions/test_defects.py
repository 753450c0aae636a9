"""The patch contrast, from the layer to a served novelty score."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import mahalanobis

from tests.helpers import read_csv, relative_error, result, save
from tests.tiny_pretrained import write_dinov2
from tf_equivariant import assign, classify, cluster, embed, explore, load, load_keras, predict
from tf_equivariant.features.files import read_features
from tf_equivariant.features.novelty import Novelty
from tf_equivariant.recipes.patch_contrast import BLOCKS, PatchDistances, patch_contrast

SIDE = 32
DEFECT = "7.png#4"


def test_a_distance_is_the_mahalanobis_distance_however_the_batches_are_cut():
    random = np.random.default_rng(0)
    tokens = np.float32(random.normal(size=(60, 3, 3, 6)) @ random.normal(size=(6, 6)))
    layer = PatchDistances(6)
    layer.adapt(dict.fromkeys(BLOCKS, part) for part in np.split(tokens, [1, 25]))
    rows = tokens.reshape(-1, 6)
    rows = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
    covariance = np.cov(rows.T, bias=True)
    inverse = np.linalg.inv(covariance + 0.01 * covariance.diagonal().mean() * np.eye(6))
    wanted = [mahalanobis(row, rows.mean(0), inverse) ** 2 / 6 for row in rows]
    np.testing.assert_allclose(np.ravel(layer(dict.fromkeys(BLOCKS, tokens))), wanted, rtol=2e-3)


def test_equal_patches_have_no_contrast():
    layer, maps = PatchDistances(6), dict.fromkeys(BLOCKS, np.ones((2, 3, 3, 6), np.float32))
    layer.adapt([maps])
    np.testing.assert_allclose(patch_contrast(layer(maps)), 0, atol=1e-6)


def test_contrast_raises_novelty_and_a_lack_of_it_does_not_hide_a_strange_tile():
    values = np.random.default_rng(0).normal(size=(400, 100)).astype(np.float32)
    values[:, -1] = 1 + 0.1 * values[:, -1]
    speck, strange = values[:2].copy()
    speck[-1], strange[:-1], strange[-1] = 1.6, 2 * strange[:-1], 0.6
    queries = np.array([speck, strange])
    assert (Novelty.fit(values, patch_contrast=True)(queries) > 1).tolist() == [True, True]
    assert (Novelty.fit(values)(queries) > 1).tolist() == [False, True]


def write_surface(number):
    noise = np.random.default_rng(number).normal(120, 5, (2 * SIDE, 3 * SIDE))
    if number == 7:
        noise[40:44, 52:56] = 0
    save(f"surfaces/{number}.png", noise.astype(np.uint8))


@pytest.fixture(params=[{}, {"method": "aetv2", "minutes": 0.01}], ids=["frozen", "joined"])
def settings(request):
    for number in range(20):
        write_surface(number)
    encoder = write_dinov2(Path("encoder"))
    return {"tiles": SIDE, "pretrained": encoder, "pretrained_size": SIDE, **request.param}


def novelty_in(table):
    return {row["id"]: float(row["novelty"]) for row in read_csv(table)}


@pytest.mark.slow
def test_a_speck_makes_its_tile_the_most_novel_by_every_route(settings):
    explore("surfaces", clusters=2, **settings)
    wanted, features = novelty_in("explored/clusters.csv"), read_features("explored/features.npz")
    assert max(wanted, key=wanted.get) == DEFECT and wanted[DEFECT] > 1
    assert features.catalog.ids[features.values[:, -1].argmax()] == DEFECT

    assign("explored", "explored/features.npz", "assigned.csv")
    classify(features, labels={"0.png#0": "good", DEFECT: "bad"}, export_dir="classifier")
    predict("classifier", "surfaces", "predicted.csv")
    for name in "csv", "parquet":
        embed("explored/model", "surfaces", f"f.{name}")
        cluster(f"f.{name}", name, 2)
    for table in "assigned.csv", "predicted.csv", "csv/clusters.csv", "parquet/clusters.csv":
        assert novelty_in(table) == pytest.approx(wanted, rel=0.02), table

    model, tile = (
        load("explored/model"),
        np.asarray(Image.open("surfaces/7.png"))[None, 32:, 32:64, None],
    )
    prefix = "pretrained_" * ("method" in settings)
    distances = model.run("feature_maps", images=tile)[f"{prefix}patch_distances"][0, ..., 0]
    assert np.unravel_index(distances.argmax(), distances.shape) == (2, 5)
    for source in "explored/model", "explored/run":
        assert relative_error(load_keras(source)(tile), model.encode(tile)) < 1e-3
    result("export", "explored/run", "--litert", "m.tflite")


@pytest.mark.slow
def test_added_frames_keep_the_model_and_the_other_tiles_features(settings):
    explore("surfaces", clusters=2, **settings)
    shutil.copy("explored/features.npz", "before.npz")
    write_surface(99)
    assert explore("surfaces", clusters=2, **settings)["images"] == 21 * 6
    before, after = map(read_features, ["before.npz", "explored/features.npz"])
    assert after.fingerprint == before.fingerprint
    np.testing.assert_array_equal(after.values[: 20 * 6], before.values)
