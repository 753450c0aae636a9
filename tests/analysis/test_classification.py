from pathlib import Path

import numpy as np

from tests.helpers import blobs, read_csv, refusal, result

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
