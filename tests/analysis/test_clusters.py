import html
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import blobs, cli, picture, read_csv, refusal, result, save
from tf_equivariant import assign, cluster, embed
from tf_equivariant.analysis import partition
from tf_equivariant.evaluation.clustering import clustering_accuracy


def column(path, name):
    return np.array([float(row[name]) for row in read_csv(path)])


@pytest.mark.parametrize(("width", "method"), [(8, "spectral"), (200, "kmeans")])
def test_auto_finds_the_groups_and_new_images_join_them(width, method):
    x, y = blobs(160, width, classes=4)
    stray = np.random.default_rng(1).normal(size=(1, width)) * 30
    np.savez("old.npz", features=x[:120])
    np.savez("new.npz", features=np.vstack([x[120:], stray]))
    found = cluster("old.npz", "out")
    assert (found["clusters"], found["method"]) == (4, method)
    assert list(found["silhouettes"]) == list(range(2, 21))

    result("assign", "out", "new.npz", "--out", "new.csv")
    members = np.hstack([column(path, "cluster") for path in ("out/clusters.csv", "new.csv")])
    assert clustering_accuracy(y, members[:-1]) == 1
    assert column("out/clusters.csv", "confidence").min() == 1
    assert column("new.csv", "outlier")[-1] == 1 and column("new.csv", "outlier").sum() < 3


def test_a_graph_follows_curved_groups_that_k_means_would_cut():
    shell = np.arange(900) % 2
    directions = np.random.default_rng(0).normal(size=(900, 3))
    radii = (1 + shell) / np.linalg.norm(directions, axis=1)
    np.savez("f.npz", features=directions * radii[:, None])
    assert cluster("f.npz", "out", 2)["method"] == "spectral"
    assert clustering_accuracy(shell, column("out/clusters.csv", "cluster")) == 1


def test_an_island_does_not_cost_clear_groups_a_cluster():
    random, side = np.random.default_rng(0), np.arange(600) % 2
    groups = random.normal(size=(600, 2)) + np.outer(side, [4.5, 0])
    np.savez("f.npz", features=np.vstack([groups, random.normal([0, 5], 0.01, (12, 2))]))
    for method, right in (None, True), ("spectral", False):
        cluster("f.npz", "out", 2, method=method)
        found = column("out/clusters.csv", "cluster")[:600]
        assert (clustering_accuracy(side, found) > 0.95) == right


def test_rows_past_the_fitted_sample_are_placed(monkeypatch):
    monkeypatch.setattr(partition, "_MOST_FITTED", 60)
    x, y = blobs(150)
    np.savez("f.npz", features=x)
    cluster("f.npz", "out", 3)
    assert clustering_accuracy(y, column("out/clusters.csv", "cluster")) == 1


@pytest.mark.parametrize("width", [1, 8, 200])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_very_few_images(count, width):
    np.savez("f.npz", features=blobs(count, width)[0])
    assert sum(cluster("f.npz", "out")["sizes"]) == count


def test_new_images_are_outliers_no_more_often_than_fitted_ones():
    x = np.random.default_rng(0).normal(size=(212, 60))
    np.savez("old.npz", features=x[:12])
    np.savez("new.npz", features=x[12:])
    cluster("old.npz", "out", 2)
    assert assign("out", "new.npz", "new.csv")["outliers"] < 20


def test_assigning_the_same_images_gives_the_same_table(features):
    cluster(features, "out", 3)
    assign("out", features, "again.csv")
    assert read_csv("again.csv") == read_csv("out/clusters.csv")


def test_mistakes_get_one_line_and_write_nothing(features):
    np.savez("equal.npz", features=np.ones((30, 4)))
    for words, cause in {
        (features, "--clusters", 61): "fewer --clusters",
        (features, "--clusters", 1): "at least 2",
        (features, "--clusters", "many"): "whole number",
        (features, "--clusters", 501): "limited to 500",
        ("equal.npz",): "different rows",
    }.items():
        assert cause in refusal("cluster", *words, "--out", "out")
    assert not Path("out").exists()
    cluster(features, "out", 2)
    assert "not from the same model" in refusal("assign", "out", "equal.npz", "--out", "x.csv")


def test_moved_images_are_found_with_data(export, shapes):
    shutil.copytree(shapes, "here")
    embed(export, "here", "f.npz")
    Path("here").rename("there")
    assert "give --data" in cli("cluster", "f.npz", "--out", "out", "--clusters", 2)[2]
    assert not cli("cluster", "f.npz", "--out", "out", "--clusters", 2, "--data", "there")[2]
    assert "<img" in Path("out/report.html").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_report_in_a_browser(export, network):
    names = ["<b>x</b>.png", '"><img src=x onerror=alert(1)>.png', "=1+1.png", "a,'b' & 猫.png"]
    for seed, name in enumerate([*names, "{{ 7 * 7 }}.png", "plain.png"]):
        save(Path("photos", name), np.full_like(picture(), [250, 40 * seed, 250]))
    embed(export, "photos", "f.npz")
    cluster("f.npz", "out", 2)
    shutil.rmtree("photos")
    assert "'=1+1.png" in [row["id"] for row in read_csv("out/clusters.csv")]

    browser = [*network, "chromium", "--headless", "--disable-gpu", "--no-sandbox"]
    browser += [f"--user-data-dir={Path.cwd()}/profile", "--window-size=1100,1800"]
    browser += ["--dump-dom", "--screenshot=shot.png", Path("out/report.html").resolve().as_uri()]
    environment = {**os.environ, "HOME": str(Path.cwd())}
    page = subprocess.check_output(browser, encoding="utf-8", env=environment, timeout=120)
    captions = {html.unescape(text) for text in re.findall(r"<bdi>([^<]*)</bdi>", page)}
    assert captions == {*names, "{{ 7 * 7 }}.png", "plain.png"}
    assert all(source.startswith("data:") for source in re.findall(r'<img src="?([^" ]*)', page))
    shot = np.asarray(Image.open("shot.png").convert("RGB")).astype(int)
    assert (shot[..., 0] + shot[..., 2] - 2 * shot[..., 1] > 80).sum() >= 6 * 96 * 70
