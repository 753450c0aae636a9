"""The standard protocols for scoring frozen features against labels. Use `evaluate`.

A kNN classifier, a linear probe (logistic regression) and an RBF SVM are scored by test accuracy.
k-means and spectral clustering (Shi and Malik, 2000) are scored by ACC and by normalised mutual
information (NMI). Each classifier standardises the features by its own training rows, with no
floor on the deviations, so that its scores compare with published ones.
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
from tf_equivariant.data.dataset import Catalog, count_classes
from tf_equivariant.features.files import FeatureSource
from tf_equivariant.features.tables import Labels, with_labels

_KNN_NEIGHBOURS = 10  # as in the AET papers
_GRAPH_NEIGHBOURS = 10  # scikit-learn's default for spectral clustering, counting the point itself
# The linear probe's inverse L2 penalty. It is fixed, so that scores are quick and comparable.
_LINEAR_C = 0.05
_SVM_PENALTIES = [2.0**power for power in range(10)]
# An SVM's cost grows faster than its rows, and the search fits thirty of them.
_SVM_SEARCH_ROWS = 6_000


def evaluate(
    protocol: str,
    features: FeatureSource,
    *,
    labels: Labels | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    dimensions: int | None = None,
    repeats: int | None = None,
    clusters: int | None = None,
    resplit: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Scores features against their labels, by classification or by clustering.

    Args:
        protocol: "knn", "linear" or "svm", which fit on the train rows and score the test rows;
            or "kmeans" or "spectral", which cluster every row.
        features: What `embed` returned, or the path of a feature file.
        labels: In place of the features' own: a table of file name and label, a mapping from id
            to label, or a label for each row, with None or -1 where there is none.
        id_column: The heading of the table's file names, if it is not a usual one.
        label_column: The heading of its labels, likewise.
        dimensions: Use only this many leading dimensions.
        repeats: How many seeds to average over: by default 5 for clustering, and 1 otherwise.
        clusters: How many to find; by default, the number of classes.
        resplit: Whether classifiers use a random 6:1 split even if the data has its own.
        seed: The first seed.

    Returns:
        "accuracy" and "accuracy_std", in [0, 1]; for clustering also "nmi" and "nmi_std".

    Example:
        >>> scores = evaluate("knn", "features.npz")
        >>> scores["split"], scores["train_rows"], scores["test_rows"]
        ('random 6:1', 52, 8)
    """
    choose({**CLASSIFIERS, **SPACES}, protocol, "protocol")
    features = with_labels(features, labels, id_column, label_column)
    catalog, width = features.catalog, features.values.shape[1]
    if dimensions is not None and not 1 <= dimensions <= width:
        raise UserError(f"--dimensions must be from 1 to {width}, not {dimensions}")
    if repeats is not None and repeats < 1:
        raise UserError(f"--repeats must be at least 1, not {repeats}")
    check_seed(seed)
    values, labelled = features.values[:][:, :dimensions], catalog.labelled()
    if catalog.labels is None or not len(labelled):
        raise UserError("the features have no labels to score against; give --labels FILE.csv")
    truth = catalog.labels
    classes = count_classes(truth[labelled], "the features")

    report: dict[str, Any] = {"protocol": protocol, "dimensions": values.shape[1]}
    scores: dict[str, list[float]] = {"accuracy": []}
    if protocol in SPACES:
        clusters = classes if clusters is None else clusters
        check_clusterable(values, clusters)
        space = SPACES[protocol](values, clusters)
        seeds = [(seed + repeat) % 2**32 for repeat in range(repeats or 5)]
        found = [k_means(space, clusters, each)[labelled] for each in seeds]
        scores["accuracy"] = [clustering_accuracy(truth[labelled], each) for each in found]
        scores["nmi"] = [normalized_mutual_info_score(truth[labelled], each) for each in found]
        report |= {"rows": len(values), "clusters": clusters}
    else:
        for split, train, test in splits(catalog, resplit, range(seed, seed + (repeats or 1))):
            count_classes(truth[train], "the training rows")
            if len(train) < 6 or not len(test):
                raise UserError(
                    f"{len(labelled)} labelled rows are too few to fit and to score; label more"
                )
            classifier = CLASSIFIERS[protocol](values[train], truth[train])
            scores["accuracy"].append(classifier.score(values[test], truth[test]))
            report |= {"split": split, "train_rows": len(train), "test_rows": len(test)}
    for name, runs in scores.items():
        report |= {name: float(np.mean(runs)), f"{name}_std": float(np.std(runs))}
    return report | {"repeats": len(scores["accuracy"])}


def splits(
    catalog: Catalog, resplit: bool, seeds: range
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields a description, train rows and test rows: the data's split, or one for each seed."""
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


def fit_knn(features: np.ndarray, labels: np.ndarray) -> Pipeline:
    """Fits a kNN classifier, with cosine distance, to features [N, D] and labels [N]."""
    knn = KNeighborsClassifier(min(_KNN_NEIGHBOURS, len(labels)), metric="cosine")
    return make_pipeline(StandardScaler(), knn).fit(features, labels)


def fit_linear(features: np.ndarray, labels: np.ndarray) -> Pipeline:
    """Fits a linear probe: multinomial logistic regression."""
    regression = LogisticRegression(C=_LINEAR_C, max_iter=1_000)
    return make_pipeline(StandardScaler(), regression).fit(features, labels)


def fit_svm(features: np.ndarray, labels: np.ndarray) -> Pipeline:
    """Fits an RBF SVM, with C chosen from 2⁰…2⁹ by three-fold cross-validation on these rows."""
    model = make_pipeline(StandardScaler(), SVC(cache_size=1_000))
    rows = np.random.default_rng(0).permutation(len(labels))[:_SVM_SEARCH_ROWS]
    # The folds are stratified by hand, since `StratifiedKFold` objects to classes of under 3 rows.
    fold = np.argsort(np.argsort(labels[rows], kind="stable")) % 3
    search = GridSearchCV(model, {"svc__C": _SVM_PENALTIES}, cv=PredefinedSplit(fold), refit=False)
    search.fit(features[rows], labels[rows])
    return model.set_params(**search.best_params_).fit(features, labels)


CLASSIFIERS = {"knn": fit_knn, "linear": fit_linear, "svm": fit_svm}


def spectral_embedding(points: np.ndarray, dimensions: int) -> np.ndarray:
    """Returns the Laplacian eigenmap [N, dimensions] of the kNN graph of points [N, D].

    The result is scikit-learn's, but its solver factorises the Laplacian, which takes many minutes
    and gigabytes for 70,000 points. Lanczos iteration on the sparse graph takes seconds.
    """
    index = NearestNeighbors(n_neighbors=min(_GRAPH_NEIGHBOURS, len(points)) - 1, algorithm="brute")
    graph = index.fit(points).kneighbors_graph()
    return graph_embedding((graph + graph.T) / 2, dimensions)


def graph_embedding(graph: sparse.sparray, dimensions: int) -> np.ndarray:
    """Returns the leading random-walk eigenvectors [N, dimensions] of a symmetric graph [N, N]."""
    count, graph = graph.shape[0], graph.astype(float)
    root_degree = np.sqrt(np.asarray(graph.sum(1)).ravel())
    walk = sparse.diags(1 / root_degree) @ graph @ sparse.diags(1 / root_degree)

    # Each connected component has an eigenvalue of 1. Lanczos can miss repeated eigenvalues, so
    # those eigenvectors are built directly, and deflated.
    _, component = connected_components(graph, directed=False)
    largest = np.argsort(-np.bincount(component), kind="stable")[:dimensions]
    vectors = known = (component[:, None] == largest) * root_degree[:, None]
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
    """Returns each point's cluster [N], from the best of ten k-means++ starts."""
    return KMeans(clusters, n_init=10, random_state=seed).fit_predict(points)


def check_clusterable(points: np.ndarray, clusters: int) -> None:
    """Raises `UserError` unless `points` [N, D] can be split into that many clusters."""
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
    """Returns ACC: the accuracy once clusters are matched to classes by the Hungarian method."""
    counts = contingency_matrix(labels, clusters)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels))
