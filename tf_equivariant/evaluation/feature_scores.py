"""The protocols that score a feature file against its labels.

Classifiers on frozen features. Each standardises by its training rows.

Clustering of features, and its scores.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from tf_equivariant.core.errors import UserError, check_seed, choose
from tf_equivariant.core.paths import PathLike
from tf_equivariant.data.dataset import Catalog, count_classes
from tf_equivariant.features.files import Features, read_features

NEIGHBOURS = 10
_SVM_PENALTIES = [2.0**power for power in range(10)]
# An SVM's cost grows faster than its rows, and the search fits thirty of them.
_SVM_SEARCH_ROWS = 6_000


def fit_knn(features: np.ndarray, labels: np.ndarray) -> Pipeline:
    """A vote of the 10 nearest rows, by cosine."""
    vote = KNeighborsClassifier(min(NEIGHBOURS, len(labels)), metric="cosine")
    return make_pipeline(StandardScaler(), vote).fit(features, labels)


def fit_linear(features: np.ndarray, labels: np.ndarray) -> Pipeline:
    """Logistic regression with C = 0.05."""
    regression = LogisticRegression(C=0.05, max_iter=1_000)
    return make_pipeline(StandardScaler(), regression).fit(features, labels)


def fit_svm(features: np.ndarray, labels: np.ndarray) -> Pipeline:
    """An RBF SVM, with C chosen from 2⁰…2⁹ by three-fold cross-validation on these rows."""
    model = make_pipeline(StandardScaler(), SVC(cache_size=1_000))
    rows = np.random.default_rng(0).permutation(len(labels))[:_SVM_SEARCH_ROWS]
    # Dealt out class by class: stratified, but a class may have fewer rows than there are folds.
    fold = np.argsort(np.argsort(labels[rows], kind="stable")) % 3
    search = GridSearchCV(model, {"svc__C": _SVM_PENALTIES}, cv=PredefinedSplit(fold), refit=False)
    search.fit(features[rows], labels[rows])
    return model.set_params(**search.best_params_).fit(features, labels)


CLASSIFIERS = {"knn": fit_knn, "linear": fit_linear, "svm": fit_svm}


_NEIGHBOURS = 10


def spectral_embedding(points: np.ndarray, dimensions: int) -> np.ndarray:
    """Returns the leading eigenvectors [N, dimensions] of a walk on the 10-neighbour graph.

    This is scikit-learn's embedding. Its solver factorises the Laplacian, though, which takes
    many minutes and gigabytes for 70,000 points; Lanczos on the sparse graph takes seconds.
    """
    finder = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(points)) - 1, algorithm="brute")
    graph = finder.fit(points).kneighbors_graph()
    return graph_embedding((graph + graph.T) / 2, dimensions)


def graph_embedding(graph: sparse.sparray, dimensions: int) -> np.ndarray:
    """The same, for symmetric links [N, N]."""
    count, graph = graph.shape[0], graph.astype(float)
    root_degree = np.sqrt(np.asarray(graph.sum(1)).ravel())
    walk = sparse.diags(1 / root_degree) @ graph @ sparse.diags(1 / root_degree)

    # Each separate piece has eigenvalue 1. Lanczos can miss repeats, so those are written down.
    _, piece = connected_components(graph, directed=False)
    largest = np.argsort(-np.bincount(piece), kind="stable")[:dimensions]
    vectors = known = (piece[:, None] == largest) * root_degree[:, None]
    known /= np.linalg.norm(known, axis=0)
    if rest := dimensions - len(largest):
        deflated = LinearOperator(walk.shape, lambda v: walk @ v - 3 * known @ (known.T @ v))
        start = np.random.default_rng(0).normal(size=count)
        _, found = eigsh(
            deflated, rest, which="LA", v0=start, ncv=min(2 * rest + 40, count), tol=1e-7
        )
        vectors = np.hstack([known, found[:, ::-1]])
    return vectors / root_degree[:, None]


# Each method is k-means in a space of its own, made from the features and the number of clusters.
SPACES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "kmeans": lambda points, clusters: points,
    "spectral": spectral_embedding,
}


def k_means(points: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    """Returns each point's cluster [N], from the tightest of ten starts."""
    return KMeans(clusters, n_init=10, random_state=seed).fit_predict(points)


def check_clusterable(points: np.ndarray, clusters: int) -> None:
    if clusters < 2:
        raise UserError(f"--clusters must be at least 2, not {clusters}")
    distinct: set[bytes] = set()
    for point in points:
        distinct.add(point.tobytes())
        if len(distinct) >= clusters:
            return
    if len(distinct) == 1:
        raise UserError("all the images have the same features, and clusters need different rows")
    raise UserError(
        f"{clusters} clusters need at least as many different rows, and there are "
        f"{len(distinct)}; give fewer --clusters"
    )


def clustering_accuracy(labels: np.ndarray, clusters: np.ndarray) -> float:
    """Returns ACC: the share of rows that are right under the best one-to-one matching."""
    counts = contingency_matrix(labels, clusters)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels))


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
