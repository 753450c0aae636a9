import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import cli, read_csv, refusal, result, run_in_cpp, texture
from tf_equivariant import assign, classify, cluster, embed, load, predict
from tf_equivariant.features.novelty import Novelty

LABELS = {
    f"{kind}/{kind}0{number}.png": name
    for kind, name in {"bar": "bar", "disc": "円", "wedge": "a, wedge"}.items()
    for number in range(3)
}


@pytest.fixture(scope="module")
def headed(once, trained, shapes):
    """A folder of features, a classifier's predictions for them, and its export."""

    def fill(path):
        embed(trained("ae") / "export", shapes, path / "f.npz")
        classify(path / "f.npz", path / "p.csv", labels=LABELS, export_dir=path / "export")

    return once("headed", fill)


def predictions(headed):
    return [row for row in read_csv(headed / "p.csv") if row["source"] == "predicted"]


@pytest.mark.slow
def test_an_exported_classifier_answers_as_classify_did(headed, shapes):
    assert result("predict", headed / "export", "--data", shapes, "--out", "p.csv")["images"] == 60
    found = {row["id"]: row for row in read_csv("p.csv")}
    assert list(found["bar/bar00.png"]) == ["id", "label", "confidence", "outlier", "novelty"]
    wanted = predictions(headed)
    assert [found[row["id"]]["label"] for row in wanted] == [row["label"] for row in wanted]
    for row in wanted:
        assert abs(float(found[row["id"]]["confidence"]) - float(row["confidence"])) < 0.002


@pytest.mark.slow
def test_the_cpp_loader_answers_a_file_with_a_label(headed, shapes):
    wanted = predictions(headed)
    files = np.array([(shapes / row["id"]).read_bytes() for row in wanted], object)
    (found,) = run_in_cpp(headed / "export/1", [("predict_bytes", {"image_bytes": files})])
    assert [label.decode() for label in found["label"]] == [row["label"] for row in wanted]
    assert found["probabilities"].shape == (51, 3) and found["outlier"].sum() <= 2


@pytest.mark.slow
def test_a_head_keeps_the_features_and_a_later_one_replaces_it(headed, trained, shapes):
    base = load(trained("ae") / "export")
    labels = {name: label for name, label in LABELS.items() if label != "bar"}
    options = {"labels": labels, "model": headed / "export", "export_dir": "two"}
    for _ in range(2):
        assert classify(headed / "f.npz", **options)["export"] == str(Path("two", "1"))
    model, image = load("two"), [shapes / "bar/bar00.png"]
    assert model.manifest.description.head.labels == ("a, wedge", "円")
    assert model.manifest.fingerprint == base.manifest.fingerprint
    assert set(model.manifest.signatures) > set(base.manifest.signatures)
    np.testing.assert_array_equal(model.encode(image), base.encode(image))


@pytest.mark.slow
def test_exported_clusters_answer_as_assign_does(export, features, shapes):
    labels = {f"disc/disc{number:02d}.png": "disc" for number in range(20)}
    done = cluster(features, "c", 3, labels=labels, export_dir="headed")
    model = load(done["export"])
    images = np.concatenate([model.prepare(sorted(shapes.glob("*/*"))), texture(12, 16)[None]])
    new = embed(model, images)
    found, wanted = predict(model, images), assign("c", new)
    names = [done["names"][number] or str(number) for number in wanted["cluster"]]
    assert found["label"].tolist() == names and "disc" in names
    np.testing.assert_allclose(found["confidence"], wanted["confidence"], atol=1e-3)
    assert (found["outlier"] == wanted["outlier"]).all() and found["outlier"][-1]
    np.testing.assert_allclose(found["novelty"], wanted["novelty"], rtol=0.01, atol=1e-3)
    scores = Novelty.fit(np.load(features)["features"])(new["features"])
    np.testing.assert_allclose(model.run("predict", images=images)["novelty"], scores, rtol=0.01)


def test_a_supervised_model_predicts_by_name_and_says_that_it_flags_nothing(trained, shapes):
    folder = trained("supervised") / "export"
    assert "flags no outliers" in cli("predict", folder, "--data", shapes, "--out", "p.csv")[2]
    model, rows = load(folder), read_csv("p.csv")
    assert {row["novelty"] for row in rows} == {""}
    images = model.prepare([shapes / row["id"] for row in rows])
    probabilities = model.run("class_probabilities", images=images)["probabilities"]
    assert [row["label"] for row in rows] == [
        ("bar", "disc", "wedge")[n] for n in probabilities.argmax(1)
    ]
    np.testing.assert_allclose(
        [float(row["confidence"]) for row in rows], probabilities.max(1), atol=1e-3
    )


def test_mistakes_come_before_the_work(headed, export, trained, shapes):
    shutil.copytree(trained("ae") / "export", "base")
    np.savez("bare.npz", features=np.eye(4), labels=[0, 1, 0, 1])
    words = ["classify", headed / "f.npz", "--out", "p.csv", "--model"]
    assert "fingerprint" in refusal(*words, export, "--export-dir", "e")
    assert "outside" in refusal(*words, "base", "--export-dir", "base/1/e")
    assert "needs --model" in refusal("classify", "bare.npz", "--out", "p.csv", "--export-dir", "e")
    assert "no classifier" in refusal("predict", "base", "--data", shapes, "--out", "p.csv")
    assert sorted(path.name for path in Path().iterdir()) == ["bare.npz", "base"]
