import re

import numpy as np
import pytest
from sklearn.cluster import SpectralClustering
from sklearn.datasets import load_digits, make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score

from tests.helpers import blobs, cli, refusal, result
from tf_equivariant import evaluate
from tf_equivariant.evaluation.feature_scores import (
    CLASSIFIERS,
    SPACES,
    clustering_accuracy,
    fit_svm,
    k_means,
    spectral_embedding,
)

PROTOCOLS = [*CLASSIFIERS, *SPACES]
X, Y = blobs()


def write(**arrays):
    np.savez("f.npz", **arrays)
    return "f.npz"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_contract(protocol):
    found = result("evaluate", protocol, write(features=X, labels=Y), "--repeats", 2)
    assert (found["accuracy"], found["accuracy_std"], found["repeats"]) == (1, 0, 2)
    assert ("nmi" in found) == (protocol in SPACES)
    assert cli("evaluate", protocol, "f.npz")[1].startswith(f"{protocol}: accuracy 1.0000")

    noise = np.random.default_rng(0).normal(size=(90, 2))
    write(features=np.hstack([noise, X]), labels=np.where(np.arange(90) < 6, -1, Y))
    assert evaluate(protocol, "f.npz")["accuracy"] == 1
    assert evaluate(protocol, "f.npz", dimensions=2)["accuracy"] < 0.7


@pytest.mark.parametrize("protocol", CLASSIFIERS)
def test_classifiers_never_fit_on_the_test_rows(protocol):
    test = np.arange(90) >= 30
    write(features=X, labels=(Y + test) % 3, splits=np.where(test, "test", "train"))
    assert evaluate(protocol, "f.npz")["accuracy"] == 0
    found = evaluate(protocol, "f.npz", resplit=True)
    assert (found["train_rows"], found["test_rows"]) == (78, 12)


def test_knn_is_ten_cosine_neighbours_on_features_standardised_by_the_training_rows():
    x, y = load_digits(return_X_y=True)
    x = x + np.random.default_rng(0).normal(size=x.shape) * 4
    units = (x - x[:300].mean(0)) / x[:300].std(0)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    votes = y[np.argsort(-units[300:] @ units[:300].T)[:, :10]]
    wanted = np.mean([np.bincount(row).argmax() for row in votes] == y[300:])
    write(features=x, labels=y, splits=["train"] * 300 + ["test"] * (len(x) - 300))
    assert evaluate("knn", "f.npz")["accuracy"] == pytest.approx(wanted)


def test_the_svm_chooses_its_penalty():
    x = np.random.default_rng(0).uniform(size=(400, 1))
    assert fit_svm(x, (x[:, 0] * 8).astype(int) % 2)[-1].C > 16


def test_accuracy_takes_the_best_one_to_one_matching():
    # A greedy matching would give 3, and a majority vote 5.
    assert clustering_accuracy([0, 0, 0, 1, 1, 0, 0], [5, 5, 5, 5, 5, 7, 7]) == 4 / 7


@pytest.mark.filterwarnings("ignore:Graph is not fully connected")
def test_spectral_clustering_equals_scikit_learns():
    x, _ = load_digits(return_X_y=True)
    x = x + np.random.default_rng(0).normal(size=x.shape) * 1e-3
    theirs = SpectralClustering(10, affinity="nearest_neighbors", random_state=0).fit_predict(x)
    assert adjusted_rand_score(k_means(spectral_embedding(x, 10), 10, 0), theirs) > 0.99

    rings, ring = make_circles(300, noise=0.03, factor=0.4, random_state=0)
    assert clustering_accuracy(ring, k_means(spectral_embedding(rings, 2), 2, 0)) == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"features": X}, "no labels"),
        ({"features": np.where(X > 15, np.nan, X), "labels": Y}, "NaN"),
        ({"features": X, "labels": 0 * Y}, "one class"),
        ({"features": X, "labels": Y[:5]}, "one label each"),
        ({"labels": Y}, "no 'features'"),
    ],
)
def test_a_bad_file_gets_one_line(protocol, arrays, cause):
    assert cause in refusal("evaluate", protocol, write(**arrays))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_too_few_rows_get_one_line(protocol):
    line = refusal("evaluate", protocol, write(features=X[:4], labels=Y[:4]), "--clusters", 10)
    assert "too few" in line or "fewer --clusters" in line


def test_a_seed_past_the_limit_gets_one_line():
    write(features=X, labels=Y)
    assert "--seed must be" in refusal("evaluate", "kmeans", "f.npz", "--seed", 99_999_999_999)
    assert evaluate("kmeans", "f.npz", seed=2**32 - 1)["accuracy"] == 1


def test_a_fit_that_does_not_converge_says_so(monkeypatch):
    monkeypatch.setitem(
        CLASSIFIERS, "linear", lambda x, y: LogisticRegression(max_iter=1).fit(x, y)
    )
    status, _, err = cli("evaluate", "linear", write(features=X, labels=Y))
    assert status == 0 and re.fullmatch(r"warning: .*failed to converge.*\n", err)
