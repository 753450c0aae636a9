from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import make_moons

from tests.helpers import blobs, read_csv, refusal, result
from tf_equivariant import UserError, classify
from tf_equivariant.analysis import classifier

X, Y = blobs(30)
NAMES = ["cat", "=dog", "猫"]


def test_a_few_labels_predict_the_rest():
    np.savez("f.npz", features=X, ids=[f"{row}.png" for row in range(30)])
    lines = [f"{row}.png;{NAMES[Y[row]]}\n" for row in range(6)]
    Path("labels.csv").write_text("".join(lines), "utf-8")
    done = result("classify", "f.npz", "--labels", "labels.csv", "--out", "rest.csv")
    assert (done["labelled"], done["cross_validated_accuracy"]) == (6, 1)
    found = [(row["id"], row["label"].lstrip("'")) for row in read_csv("rest.csv")]
    assert found == [(f"{row}.png", NAMES[Y[row]]) for row in range(6, 30)]
    assert "one of the inputs" in refusal(
        "classify", "f.npz", "--labels", "labels.csv", "--out", "labels.csv"
    )


def test_with_nothing_to_learn_or_to_predict():
    for labels, cause in (Y, "already"), (0 * Y - 1, "--labels"), (-np.sign(Y), "one class"):
        np.savez("f.npz", features=X, labels=labels)
        assert cause in refusal("classify", "f.npz", "--out", "rest.csv")


def test_predictions_read_back_as_the_same_labels():
    np.savez("f.npz", features=X, ids=[f"-{row}.png" for row in range(30)])
    first = classify("f.npz", "all.csv", labels=[*NAMES, *[None] * 27])
    again = classify("f.npz", labels="all.csv")
    assert first["cross_validated_accuracy"] is None and again["label"].tolist() == NAMES


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        ([0, 1, 2, *[-1] * 27], [0, 1, 2]),
        ([5, 7, 9, *[np.nan] * 27], [5, 7, 9]),
        ([*NAMES, *[np.nan] * 27], NAMES),
        (np.array([*NAMES, *[""] * 27]), NAMES),
        (dict(enumerate(NAMES)), NAMES),
    ],
)
def test_labels_as_python_holds_them(labels, wanted):
    assert classify(X, labels=labels)["label"].tolist() == wanted * 9


def test_labels_that_do_not_fit_the_rows():
    with pytest.raises(UserError, match="30 rows need one label each"):
        classify(X, labels=[0, 1])
    with pytest.raises(UserError, match="no image has the id 'x'"):
        classify(X, labels={"x": "cat"})


def test_unlabelled_images_draw_the_border():
    x, y = make_moons(600, noise=0.05, random_state=0)
    tips = [np.argmin(np.where(y == 0, x[:, 0], 9)), np.argmax(np.where(y == 1, x[:, 0], -9))]
    nearest_label = np.linalg.norm(x[:, None] - x[tips], axis=2).argmin(1)
    found = classify(x, labels=dict(zip(tips, (0, 1), strict=True)))["label"]
    assert (nearest_label == y).mean() < 0.8 and (found == np.delete(y, tips)).mean() > 0.9


def test_left_out_answers_are_those_of_a_fit_without_that_label(monkeypatch):
    monkeypatch.setattr(classifier, "_sharpness", lambda *_: 3.0)
    x = np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32)
    basis = classifier.smooth_basis(x)
    without = classifier.fit_on_basis(basis, x[1:], Y[1:]).probabilities(x[:1])
    np.testing.assert_allclose(
        classifier.fit_on_basis(basis, x, Y).left_out[:1], without, atol=1e-3
    )
