"""The protocols that score a feature file against its labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.metrics import normalized_mutual_info_score

from tf_equivariant.artifacts.features import Features, read_features
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.errors import UserError, check_seed, choose
from tf_equivariant.evaluation.classifiers import CLASSIFIERS
from tf_equivariant.evaluation.clustering import (
    SPACES,
    check_clusterable,
    clustering_accuracy,
    k_means,
)
from tf_equivariant.paths import PathLike


def evaluate(
    protocol: str,
    features: Features | PathLike,
    *,
    dimensions: int | None = None,
    repeats: int | None = None,
    clusters: int | None = None,
    resplit: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Scores features.

    Args:
        protocol: "knn", "linear" or "svm", which fit on the train rows and score the test rows;
            or "kmeans" or "spectral", which cluster every row.
        features: A feature file.
        dimensions: Use only this many leading dimensions.
        repeats: Seeds to average over: by default 5 for clustering, and 1 for classifiers.
        clusters: By default, the number of classes.
        resplit: Whether classifiers use a random 6:1 split, as they do where there is no other.
        seed: The first seed.

    Returns:
        "accuracy" and "accuracy_std", in [0, 1]; for clustering also "nmi" and "nmi_std".
    """
    choose({**CLASSIFIERS, **SPACES}, protocol, "protocol")
    features = read_features(features)
    catalog, width = features.catalog, features.values.shape[1]
    if dimensions is not None and not 1 <= dimensions <= width:
        raise UserError(f"--dimensions must be from 1 to {width}, not {dimensions}")
    if repeats is not None and repeats < 1:
        raise UserError(f"--repeats must be at least 1, not {repeats}")
    check_seed(seed)
    values, labelled = features.values[:, :dimensions], catalog.labelled()
    if catalog.labels is None or not len(labelled):
        raise UserError(
            "the features have no labels to score against; embed with --labels FILE.csv"
        )
    labels = catalog.labels
    classes = count_classes(labels[labelled], "the features")

    report: dict[str, Any] = {"protocol": protocol, "dimensions": values.shape[1]}
    scores: dict[str, list[float]] = {"accuracy": []}
    if protocol in SPACES:
        clusters = classes if clusters is None else clusters
        check_clusterable(values, clusters)
        space = SPACES[protocol](values, clusters)
        seeds = [(seed + repeat) % 2**32 for repeat in range(repeats or 5)]
        found = [k_means(space, clusters, each)[labelled] for each in seeds]
        scores["accuracy"] = [clustering_accuracy(labels[labelled], each) for each in found]
        scores["nmi"] = [normalized_mutual_info_score(labels[labelled], each) for each in found]
        report |= {"rows": len(values), "clusters": clusters}
    else:
        for split, train, test in splits(catalog, resplit, range(seed, seed + (repeats or 1))):
            count_classes(labels[train], "the training rows")
            if len(train) < 6 or not len(test):
                raise UserError(f"{len(labelled)} labelled rows are too few to fit and to score")
            classifier = CLASSIFIERS[protocol](values[train], labels[train])
            scores["accuracy"].append(classifier.score(values[test], labels[test]))
            report |= {"split": split, "train_rows": len(train), "test_rows": len(test)}
    for name, runs in scores.items():
        report |= {name: float(np.mean(runs)), f"{name}_std": float(np.std(runs))}
    return report | {"repeats": len(scores["accuracy"])}


def count_classes(labels: np.ndarray, whose: str) -> int:
    """Returns the number of classes, which must be at least two."""
    if (classes := len(np.unique(labels))) < 2:
        raise UserError(f"{whose} have only one class; label images of at least two")
    return classes


def splits(
    catalog: Catalog, resplit: bool, seeds: range
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields a split's description and its train and test rows; a random one for each seed."""
    rows = catalog.labelled()
    if catalog.splits is not None and not resplit:
        train = rows[catalog.splits[rows] == "train"]
        for name in ("test", "validation"):
            if len(train) and len(test := rows[catalog.splits[rows] == name]):
                yield f"train against {name}", train, test
                return
    for seed in seeds:
        test, train = np.split(np.random.default_rng(seed).permutation(rows), [len(rows) // 7])
        yield "random 6:1", train, test
