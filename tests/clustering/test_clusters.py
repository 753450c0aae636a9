import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import blobs, cli, read_csv, refusal, result
from tf_equivariant import assign, cluster, embed
from tf_equivariant.clustering import partition
from tf_equivariant.clustering.automatic import separate_islands
from tf_equivariant.evaluation.feature_scores import clustering_accuracy


def column(path, name):
    return np.array([float(row[name]) for row in read_csv(path)])


@pytest.mark.parametrize("width", [8, 200])
def test_auto_finds_the_groups_and_new_images_join_them(width):
    x, y = blobs(160, width, classes=4)
    stray = np.random.default_rng(1).normal(size=(1, width)) * 30
    np.savez("old.npz", features=x[:120])
    np.savez("new.npz", features=np.vstack([x[120:], stray]))
    found = cluster("old.npz", "out")
    assert (found["clusters"], found["method"]) == (4, "consensus")
    assert list(found["silhouettes"]) == list(range(2, 21))

    result("assign", "out", "new.npz", "--out", "new.csv")
    members = np.hstack([column(path, "cluster") for path in ("out/clusters.csv", "new.csv")])
    assert clustering_accuracy(y, members[:-1]) == 1
    assert column("out/clusters.csv", "confidence").min() == 1
    assert column("new.csv", "outlier")[-1] == 1 and column("new.csv", "outlier").sum() < 3
    for path in "out/clusters.csv", "new.csv":
        novelty, flagged = column(path, "novelty"), column(path, "outlier") == 1
        assert (novelty[flagged] >= 1).all() and (novelty[~flagged] <= 1).all()
    assert column("new.csv", "novelty").argmax() == len(x) - 120


@pytest.mark.parametrize("width", [8, 200])
def test_auto_finds_seven_pictures_that_have_twenty_copies_each(width):
    kinds = np.arange(140) % 7
    found = cluster(np.random.default_rng(0).normal(size=(7, width))[kinds])
    assert found["clusters"] == 7 and clustering_accuracy(kinds, found["cluster"]) == 1


@pytest.mark.parametrize("width", [16, 200])
def test_auto_keeps_small_groups_apart_from_a_large_one(width):
    random = np.random.default_rng(0)
    kinds = np.repeat(range(4), [2_400, 40, 12, 9])
    centres = 12 * np.linalg.qr(random.normal(size=(width, 4)))[0].T * (width / 16) ** 0.5
    np.savez("f.npz", features=centres[kinds] + random.normal(size=(len(kinds), width)))
    found = cluster("f.npz")
    for kind in 1, 2, 3:
        own = np.unique(found["cluster"][kinds == kind])
        assert set(kinds[np.isin(found["cluster"], own)]) == {kind}


def test_auto_says_how_many_clusters_it_made_and_why():
    np.savez("f.npz", features=np.random.default_rng(0).normal(size=(900, 20)))
    out = cli("cluster", "f.npz", "--out", "out")[1]
    assert "900 images in 30 clusters" in out and "no well separated groups" in out
    assert "30 clusters since the images form no" in Path("out/report.html").read_text("utf-8")
    assert cluster("f.npz")["method"] == "diffusion"
    assert cluster("f.npz", method="kmeans")["method"] == "kmeans"
    assert cluster("f.npz", clusters=4)["count_reason"] is None


def test_fine_clusters_persist_as_images_are_added():
    x = np.random.default_rng(0).normal(size=(1_100, 6))
    cluster(x[:900], "out")
    found = cluster(x, "out")
    assert found["clusters"] == 30 and len(found["kept"]) >= 27
    assert cluster(x, "out", previous=False)["clusters"] == 33


def test_names_that_a_finer_clustering_loses_are_reported(caplog):
    x = np.random.default_rng(0).normal(size=(900, 20))
    first = cluster(x, clusters=2)["cluster"]
    cluster(x, "out", 2, labels={str(row): "tall" for row in np.flatnonzero(first)[:3]})
    cluster(x, "out")
    assert "no cluster is named 'tall' any more" in caplog.text and "were 2 " in caplog.text


def test_auto_finds_more_separated_groups_than_it_tries():
    kinds, random = np.arange(900) % 30, np.random.default_rng(0)
    found = cluster(random.normal(0, 20, (30, 4))[kinds] + random.normal(0, 0.1, (900, 4)))
    assert found["clusters"] == 30 and clustering_accuracy(kinds, found["cluster"]) == 1


def test_an_island_leaves_the_cluster_that_it_shared():
    random = np.random.default_rng(0)
    points = np.vstack([random.normal(size=(200, 3)), random.normal(30, 1, (22, 3))])
    points[210:] *= -1
    # The first island is a minority of cluster 0, and the second leads cluster 2.
    clusters = np.hstack([[2] * 3, np.arange(197) % 2, [0] * 10, [2] * 12])
    found = separate_islands(points, clusters)
    assert set(found[:200]) == {0, 1} and found[200:].tolist() == [3] * 10 + [2] * 12
    assert (found[3:200] == clusters[3:200]).all()


def test_blank_frames_cost_one_cluster_at_most():
    x, y = blobs(200, 100, classes=5)
    found = cluster(np.vstack([x, np.zeros((800, 100), np.float32)]))
    assert clustering_accuracy(y, found["cluster"][:200]) == 1 and found["clusters"] <= 6


def test_a_graph_follows_curved_groups_that_k_means_would_cut():
    shell = np.arange(900) % 2
    directions = np.random.default_rng(0).normal(size=(900, 3))
    radii = (1 + shell) / np.linalg.norm(directions, axis=1)
    np.savez("f.npz", features=directions * radii[:, None])
    cluster("f.npz", "out", 2)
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
    monkeypatch.setattr(partition, "_MAX_FITTED", 60)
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


@pytest.mark.slow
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
    assert "do not say whether they are from the same model" in refusal(
        "assign", "out", "equal.npz", "--out", "x.csv"
    )


def test_moved_images_are_found_with_data(export, shapes):
    shutil.copytree(shapes, "here")
    embed(export, "here", "f.npz")
    Path("here").rename("there")
    assert "give --data" in cli("cluster", "f.npz", "--out", "out", "--clusters", 2)[2]
    assert not cli("cluster", "f.npz", "--out", "out", "--clusters", 2, "--data", "there")[2]
    assert '"plain":["/9j/' in Path("out/report.html").read_text("utf-8")


def test_strangers_are_outliers_though_they_lie_along_the_sets_main_axes():
    random = np.random.default_rng(0)
    axes = random.normal(size=(6, 120))

    def drawn(count, off_the_axes):
        return random.normal(size=(count, 6)) @ axes + random.normal(0, off_the_axes, (count, 120))

    cluster(drawn(600, 0.2), "out", 3)
    assert assign("out", drawn(400, 0.2))["outlier"].mean() < 0.03
    assert assign("out", drawn(100, 1.2))["outlier"].mean() > 0.9


def test_equal_blank_frames_do_not_vouch_for_each_other():
    x = np.vstack([blobs(300, 100)[0], np.zeros((60, 100))])
    flagged = cluster(x, clusters=3)["outlier"]
    assert flagged[300:].all() and flagged[:300].mean() < 0.03


@pytest.mark.parametrize("model", ["the same", "another"])
def test_groups_that_persist_keep_their_numbers_and_names(model):
    x, y = blobs(400, 12, classes=4)
    ids = np.array([f"={row}.png" for row in range(400)])
    # Next week the smallest group is the largest, one has gone, and one is new.
    old = np.hstack([np.flatnonzero(y == kind)[: 60 - 15 * kind] for kind in range(3)])
    new = np.hstack([np.flatnonzero(y == kind)[: 25 * kind] for kind in (3, 2, 1)])
    labels = {name: "abc"[kind] for name, kind in zip(ids[old][::4], y[old][::4], strict=True)}
    first = cluster({"features": x[old], "ids": ids[old]}, "out", 3, labels=labels)
    assert (first["sizes"], first["names"]) == ([60, 45, 30], ["a", "b", "c"])

    later = (
        {"features": x[new]} if model == "the same" else {"features": -x[new], "fingerprint": "2"}
    )
    np.savez("f.npz", ids=ids[new], **later)
    words = ["cluster", "f.npz", "--clusters", 3, "--out"]
    for place in ["other", "--previous", "out"], ["out"]:
        found = result(*words, *place)
        assert (found["kept"], found["names"]) == ([1, 2], ["", "b", "c", ""])
        assert column(f"{place[0]}/clusters.csv", "cluster").tolist() == y[new].tolist()
    assert assign("out", "f.npz")["label"].tolist() == [["", "b", "c", ""][kind] for kind in y[new]]
    assert result(*words, "out", "--renumber")["sizes"] == [75, 50, 25]


def test_values_in_and_values_out():
    x, y = blobs(60)
    found = cluster(x, clusters=3)
    assert clustering_accuracy(y, found["cluster"]) == 1 and found["id"][59] == "59"
    assert not list(Path().iterdir())
