from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import blobs, read_csv, refusal, result
from tf_equivariant import audit


def test_changed_labels_come_first_with_the_right_suggestion():
    x, y = blobs(150, 100)
    given, wrong = y.copy(), [4, 50, 99]
    given[wrong], given[140:] = (y[wrong] + 1) % 3, -1
    found = audit(x, labels=given)
    rows = found["id"].astype(int)
    assert (found["labelled"], found["disputed"], sorted(rows[:3])) == (140, 3, wrong)
    assert (found["label"] == given[rows]).all() and (found["suggested"] == y[rows]).all()
    assert (
        found["score"][2] > 0.9 > 0.1 > found["score"][3] and (np.diff(found["score"]) <= 0).all()
    )
    assert found["confusion"] == [[46, 0, 1], [1, 46, 0], [0, 1, 45]]


def test_the_table_and_its_pictures(features):
    stored = dict(np.load(features))
    ids, values = stored["ids"], stored["features"]
    # Three steps of training do not part the shapes, so each is moved to a place of its own.
    shapes = np.unique([name.split("/")[0] for name in ids], return_inverse=True)[1]
    places = np.random.default_rng(0).normal(size=(3, values.shape[1])).astype(np.float32)
    np.savez("f.npz", **stored | {"features": values + 3 * values.std(0) * places[shapes]})
    names = {"bar": "$x^$", "disc": "猫" * 50, "wedge": "=w"}
    lines = [f"{name},{names[name.split('/')[0]]}\n" for name in ids]
    Path("l.csv").write_text("".join(["bar00.png,=w\n", *lines[1:]]), "utf-8")
    words = ["audit", "f.npz", "--labels", "l.csv", "--out", "a.csv"]
    result(*words, "--sheet", "s.png", "--confusion", "c.png")
    first, *rest = read_csv("a.csv")
    assert list(first) == ["id", "label", "suggested", "score"] and len(rest) == 59
    assert list(first.values())[:3] == ["bar/bar00.png", "'=w", "$x^$"]
    assert Image.open("s.png").width == 10 * 98 and np.asarray(Image.open("c.png")).std() > 10
    assert "two outputs" in refusal(*words, "--sheet", "s.png", "--confusion", "s.png")
