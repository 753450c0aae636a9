"""Classifiers on frozen features. Each standardises by its training rows."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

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
