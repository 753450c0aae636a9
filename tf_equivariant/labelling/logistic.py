"""Multinomial logistic regression on standardised features, with out-of-fold logits."""

import dataclasses
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from tf_equivariant.core.standardisation import deviations

# More labels are subsampled, since each iteration passes over all of them.
_MAX_EXAMPLES = 10_000
# Later iterations change hardly any prediction.
_ITERATIONS = 200
# Few labels need many folds, or the held-out accuracy is too low. Many labels cannot afford them.
_FOLDS_FOR_FEW_LABELS = 10
_FOLDS_FOR_MANY_LABELS = 4
_MANY_LABELS = 1_500
# How far below the others' the logit of a class lies, if a fold has no example of it.
_UNSEEN_CLASS_MARGIN = 1.0


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """Maps features [N, D] to logits [N, K]."""

    mean: np.ndarray  # [D]
    weights: np.ndarray  # [D, K]
    bias: np.ndarray  # [K]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values @ self.weights + (self.bias - self.mean @ self.weights)


class LogisticProblem:
    """Labelled features, prepared once for the fit to all of them and for each fold's.

    `sample` holds features [m, D] of the whole set, which give the standardisation. `values` [n, D]
    are the labelled ones, and their `classes` [n] include every number from 0 to K − 1.
    """

    def __init__(self, sample: np.ndarray, values: np.ndarray, classes: np.ndarray) -> None:
        self._mean, self._deviation = sample.mean(0), deviations(sample)
        self._values, self._count = values, classes.max() + 1
        self._rows, self._weights = _subsample(classes)
        self._classes = classes[self._rows]
        self._inputs, self._span = (values[self._rows] - self._mean) / self._deviation, None
        if len(self._inputs) < min(values.shape[1], _MANY_LABELS):
            # The solution lies in the span of the examples, which has fewer dimensions.
            self._span, triangle = np.linalg.qr(self._inputs.T)
            self._inputs = triangle.T

    def fit(self) -> LinearMap:
        weights, bias = self._solve(np.ones(len(self._rows), bool))
        if self._span is not None:
            weights = self._span @ weights
        return LinearMap(self._mean, weights / self._deviation[:, None], bias)

    def out_of_fold(self, fitted: LinearMap) -> np.ndarray:
        """Returns each labelled image's logits [n, K], from a fit that has not seen its label."""
        many = len(self._rows) > _MANY_LABELS
        count = _FOLDS_FOR_MANY_LABELS if many else _FOLDS_FOR_FEW_LABELS
        # The subsample lists each class in turn, so the folds are stratified.
        folds = np.arange(len(self._rows)) % count
        logits = fitted(self._values)
        for fold in np.unique(folds):
            held_out, seen = folds == fold, np.zeros(self._count, bool)
            seen[self._classes[~held_out]] = True
            weights, bias = self._solve(~held_out)
            found = self._inputs[held_out] @ weights + bias
            found[:, ~seen] = found[:, seen].min(1, keepdims=True) - _UNSEEN_CLASS_MARGIN
            logits[self._rows[held_out]] = found
        return logits

    def _solve(self, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns weights [d, K] and biases [K]. A class with no example gets zeros."""
        weights = np.zeros((self._inputs.shape[1], self._count), np.float32)
        bias, present = np.zeros(self._count, np.float32), np.unique(self._classes[used])
        if len(present) > 1:
            model = LogisticRegression(max_iter=_ITERATIONS)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                # scikit-learn suspects a regression if most examples have a class of their own.
                warnings.filterwarnings("ignore", "The number of unique classes")
                model.fit(self._inputs[used], self._classes[used], self._weights[used])
            # For two classes, scikit-learn gives only the difference of their logits.
            signs = np.array([-0.5, 0.5]) if len(present) == 2 else 1
            weights[:, present], bias[present] = model.coef_.T * signs, model.intercept_ * signs
        return weights, bias


def _subsample(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns rows, class by class, and weights that keep each class's share.

    Only the common classes lose examples.
    """
    random, counts = np.random.default_rng(0), np.bincount(classes)
    cap = counts.max()
    while cap > 1 and np.minimum(counts, cap).sum() > _MAX_EXAMPLES:
        cap = int(0.9 * cap)
    members = (np.flatnonzero(classes == number) for number in range(len(counts)))
    rows = np.concatenate([random.permutation(each)[:cap] for each in members])
    return rows, (counts / np.minimum(counts, cap))[classes[rows]]
