import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.preprocessing import StandardScaler

from tests.helpers import blobs, cli, read_csv, refusal, result
from tf_equivariant import UserError, audit, classify, cluster, suggest
from tf_equivariant.labelling import laprls, logistic

X, Y = blobs(30)
NAMES = ["cat", "=dog", "猫"]


def test_a_few_labels_predict_the_rest():
    np.savez("f.npz", features=X, ids=[f"{row}.png" for row in range(30)])
    lines = [f"{row}.png;{NAMES[Y[row]]}\n" for row in range(6)]
    Path("labels.csv").write_text("".join(lines), "utf-8")
    done = result("classify", "f.npz", "--labels", "labels.csv", "--out", "rest.csv")
    assert (done["labelled"], done["cross_validated_accuracy"]) == (6, 1)
    table = read_csv("rest.csv")
    assert [*table[0]] == ["id", "label", "confidence", "source"]
    found = [(row["id"], row["label"].lstrip("'"), row["source"]) for row in table]
    sources = ["given"] * 6 + ["predicted"] * 24
    assert found == [(f"{row}.png", NAMES[Y[row]], sources[row]) for row in range(30)]
    counts = [done[name] for name in ("given", "predicted", "total", "recall")]
    assert counts == [dict.fromkeys(NAMES, each) for each in (2, 8, 10, 1)]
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
    assert first["cross_validated_accuracy"] is None and again["label"].tolist() == NAMES * 10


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
    assert classify(X, labels=labels)["label"].tolist() == wanted * 10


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
    assert (nearest_label == y).mean() < 0.8 and (found == y).mean() > 0.9


def test_leave_one_out_scores_are_those_of_a_fit_without_that_label():
    x, prior = np.random.default_rng(0).normal(size=(30, 5)).astype("f4"), np.array([0.6, 0.3, 0.1])
    features = laprls.nystroem_features(x, 0)
    without = laprls.fit_least_squares(features, x[1:], Y[1:], prior)[0](x)
    left_out = laprls.fit_least_squares(features, x, Y, prior)[1]
    np.testing.assert_allclose(left_out[0], without[0], atol=1e-3)


@pytest.mark.parametrize("shares", [(0.8, 0.2), (0.6, 0.3, 0.1)])
@pytest.mark.parametrize("width", [10, 200])
def test_the_logistic_part_is_plain_logistic_regression(shares, width):
    x, y = overlapping(100, shares, width)
    found = logistic.LogisticProblem(x, x, y).fit()(x)
    wanted = LogisticRegression().fit(scale(x), y).predict_proba(scale(x))
    np.testing.assert_allclose(softmax(found, 1), wanted, atol=0.02)


def test_subsampled_labels_keep_the_rare_class_and_the_priors(monkeypatch):
    x, y = overlapping(3_000, (0.95, 0.05), 4)
    whole = logistic.LogisticProblem(x, x, y).fit()(x)
    monkeypatch.setattr(logistic, "_MAX_EXAMPLES", 600)
    part = logistic.LogisticProblem(x, x, y).fit()(x)
    np.testing.assert_allclose(softmax(part, 1).mean(0), softmax(whole, 1).mean(0), atol=0.01)


def scale(x):
    return StandardScaler().fit_transform(x)


def overlapping(count, shares, width=100, seed=0, gap=3.0):
    """Returns features of classes that touch, with shared directions of nuisance, and labels."""
    random = np.random.default_rng(seed)
    y = random.choice(len(shares), count, p=shares)
    codes = gap * np.eye(len(shares), 12)[y] + random.normal(size=(count, 12))
    x = codes @ random.normal(size=(12, width)) + random.normal(size=(count, width))
    return x.astype(np.float32), y


def only(y, rows):
    return np.where(np.isin(np.arange(len(y)), rows), y, -1)


@pytest.mark.parametrize("budget", [30, 100, 300])
@pytest.mark.parametrize("shares", [(0.9, 0.05, 0.05), (0.9, 0.1), (0.25,) * 4])
def test_it_is_never_clearly_worse_than_logistic_regression(shares, budget):
    gains, errors = [], []
    for seed in range(5):
        x, y = overlapping(600, shares, seed=seed)
        rest, truth = slice(budget, None), y[budget:]
        found = classify(x, labels=only(y, range(budget)))
        theirs = LogisticRegression().fit(scale(x)[:budget], y[:budget]).predict(scale(x)[rest])
        scores = [
            [np.mean(each == truth), recall_score(truth, each, average="macro")]
            for each in (found["label"][rest], theirs)
        ]
        gains.append(np.subtract(*scores))
        errors.append(abs(found["cross_validated_accuracy"] - scores[0][0]))
    assert (np.mean(gains, 0) > -0.02).all()
    assert budget < 100 or np.mean(errors) < 0.05


def test_equal_numbers_of_labels_do_not_make_the_classes_equally_common():
    x, y = overlapping(600, (0.9, 0.05, 0.05), gap=5)
    rows = np.concatenate([np.flatnonzero(y == label)[:10] for label in range(3)])
    found = classify(x, labels=only(y, rows))
    assert found["total"]["0"] > 0.95 * np.sum(y == 0)
    assert found["cross_validated_accuracy"] is None and "mix" in found["no_accuracy_because"]


def test_clusters_that_were_named_whole_give_no_accuracy():
    x, y = overlapping(600, (0.25,) * 4, gap=2)
    clusters, labels = cluster(x, clusters=8)["cluster"], np.full(600, -1)
    for number in range(6):
        labels[clusters == number] = np.bincount(y[clusters == number]).argmax()
    np.savez("f.npz", features=x, labels=labels)
    printed = cli("classify", "f.npz", "--out", "p.csv")[1]
    assert "No accuracy is given, since whole groups" in printed and "accuracy:" not in printed

    # Labels on a random third of every cluster are told by the clusters that lie beside them.
    cluster("f.npz", ".", 4)
    clusters = [row["cluster"] for row in read_csv("clusters.csv")]
    assert (
        "named whole"
        in classify("f.npz", labels=only(np.int_(clusters), range(200)))["no_accuracy_because"]
    )
    assert classify("f.npz", labels=only(y, range(200)))["cross_validated_accuracy"] > 0.6


def test_a_rare_class_that_is_missed_shows_beside_the_accuracy():
    x, y = overlapping(600, (0.5, 0.5), gap=6)
    y[:4] = 2
    np.savez("f.npz", features=x, labels=only(y, range(300)), class_names=["a", "b", "rare"])
    *_, row, _, accuracy, warning = cli("classify", "f.npz", "--out", "p.csv")[1].splitlines()
    assert row.split()[3:] == ["0%", "rare"] and warning.endswith(": rare")
    assert re.search(r"accuracy: 9\d\..*mean recall: 6\d\.", accuracy)


def test_audit_and_suggest_respect_a_dominant_class():
    x, y = overlapping(500, (0.9, 0.05, 0.05), gap=5)
    assert audit(x, labels=only(y, range(120)))["disputed"] <= 2
    picked = suggest(x, labels=only(y, range(40)), count=20)["id"].astype(int)
    assert np.mean(y[picked] > 0) >= 0.25


@pytest.mark.parametrize(
    ("unlabelled", "withheld"),
    [((3, 0), False), ((9, 0, 0), False), ((8, 2), False), ((30, 0), True)],
)
def test_only_enough_unlabelled_images_can_show_another_mix_of_classes(unlabelled, withheld):
    x, y = overlapping(300, (1 / len(unlabelled),) * len(unlabelled), gap=8)
    rows = [np.flatnonzero(y == label)[count:] for label, count in enumerate(unlabelled)]
    found = classify(x, labels=only(y, np.concatenate(rows)))
    assert (found["cross_validated_accuracy"] is None) == withheld
    assert ("mix" in (found["no_accuracy_because"] or "")) == withheld
