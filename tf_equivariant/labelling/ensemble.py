"""The classifier behind `classify`, `audit` and `suggest`: logistic regression plus LapRLS.

Logistic regression respects how common each class is, but with few labels it neglects the classes
that happen to have fewest. LapRLS learns from the unlabelled images too, but must be told the class
priors. Their logits are added, with weights and a prior that depend on how imbalanced the logistic
regression finds the whole set. `benchmarks.imbalance` measures the result. Use
`fit_classifier`, which also calibrates the sum by temperature scaling (Guo et al., 2017).
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from tf_equivariant.features.preprocessing import sample_rows
from tf_equivariant.features.rows import Rows, chunks
from tf_equivariant.labelling.laprls import KernelMap, fit_least_squares, nystroem_features
from tf_equivariant.labelling.logistic import LinearMap, LogisticProblem

# The images that give the standardisation and the predicted class shares.
_SAMPLE_SIZE = 20_000
# Least-squares scores lie near 0 and 1, and this factor makes them about as large as logits.
LEAST_SQUARES_WEIGHT = 8.0
# Imbalance is one minus the normalised entropy of the predicted classes. Thirty random labels of
# a balanced set give about 0.1, and a set that is nine tenths one class gives 0.4 or more.
_BALANCED = 0.15
_IMBALANCED = 0.4
# On a balanced set, the logistic regression reaches its full weight at this many labels.
_ENOUGH_LABELS_PER_CLASS = 20
# How much of the labels' own imbalance is taken out of the prior. At 0 rare classes lose recall,
# and at 1 they take too many images from the common ones.
_LABEL_BIAS_CORRECTION = 0.55


@dataclasses.dataclass(frozen=True)
class Logits:
    """Maps features [N, D] to logits [N, K]."""

    linear: LinearMap
    kernel: KernelMap

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self.linear(values) + self.kernel(values)


class Classifier(NamedTuple):
    """What `fit_classifier` returns."""

    logits: Logits
    classes: np.ndarray  # [K] labels
    given: np.ndarray  # [n]: each labelled image's class, from 0 to K − 1
    held_out: np.ndarray  # [n, K]: each labelled image's probabilities, from the other labels

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        """Returns class probabilities [N, K], for features [N, D]."""
        return special.softmax(self.logits(values), 1)

    def predict(self, values: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns the most probable class [N], from 0 to K − 1, and its probability [N]."""
        best = [(each.argmax(1), each.max(1)) for each in map(self.probabilities, chunks(values))]
        classes, confidence = map(np.concatenate, zip(*best, strict=True))
        return classes, confidence


def fit_classifier(values: Rows, rows: np.ndarray, labels: np.ndarray) -> Classifier:
    """Fits to all the features [N, D], of which these rows [n] have these labels [n]."""
    names, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    labelled, labels_per_class = values[rows], counts.mean()
    sample = values[sample_rows(len(values), _SAMPLE_SIZE)]
    problem = LogisticProblem(sample, labelled, classes)
    linear = problem.fit()

    predicted_shares = np.bincount(linear(sample).argmax(1), minlength=len(names)) / len(sample)
    evidence, prior = _class_prior(predicted_shares, counts / counts.sum())
    features = nystroem_features(values, labels_per_class)
    kernel, kernel_held_out = fit_least_squares(features, labelled, classes, prior)

    linear_weight = max(evidence, min(labels_per_class / _ENOUGH_LABELS_PER_CLASS, 1) ** 2)
    held_out = linear_weight * problem.out_of_fold(linear) + LEAST_SQUARES_WEIGHT * kernel_held_out
    scale = inverse_temperature(held_out, classes)
    factor = np.float32(scale * linear_weight)
    logits = Logits(
        LinearMap(linear.mean, factor * linear.weights, factor * linear.bias),
        kernel.then(scale * LEAST_SQUARES_WEIGHT * np.eye(len(names)), np.zeros(len(names))),
    )
    return Classifier(logits, names, classes, special.softmax(scale * held_out, 1))


def leave_one_out_probabilities(values: Rows, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns the LapRLS probabilities [n, K] of each of these rows, given the others' classes [n].

    This leaves out the logistic regression, which fits wrong labels as readily as right ones.
    """
    counts = np.bincount(classes)
    prior = counts / counts.sum()
    features = nystroem_features(values, counts.mean())
    scores = fit_least_squares(features, values[rows], classes, prior)[1]
    # Ridge regression shrinks towards the prior, so only the departure from it is scaled up.
    evidence = LEAST_SQUARES_WEIGHT * (scores - prior)
    scale = inverse_temperature(evidence, classes, np.log(prior))
    return special.softmax(scale * evidence + np.log(prior), 1)


def imbalance_evidence(shares: np.ndarray) -> float:
    """Returns the evidence, from 0 to 1, that a set with these class shares [K] is imbalanced."""
    imbalance = 1 - stats.entropy(shares, base=len(shares))
    return float(np.interp(imbalance, [_BALANCED, _IMBALANCED], [0, 1]))


def _class_prior(set_shares: np.ndarray, label_shares: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the evidence, from 0 to 1, that the set is imbalanced, and LapRLS's prior [K].

    It takes each class's estimated share [K] of the whole set, and its share of the labels.
    """
    evidence, uniform = imbalance_evidence(set_shares), 1 / len(set_shares)
    corrected = set_shares - _LABEL_BIAS_CORRECTION * (label_shares - uniform)
    return evidence, evidence * corrected + (1 - evidence) * uniform


def inverse_temperature(
    logits: np.ndarray, classes: np.ndarray, offset: np.ndarray | float = 0
) -> float:
    """Returns the factor that calibrates held-out logits [n, K] (temperature scaling).

    A log-normal prior keeps it near 1 when there are few labels. The `offset` [K] is added to the
    logits unscaled.
    """
    # Without its only label a class cannot be predicted, which says nothing of the calibration.
    repeated = np.bincount(classes)[classes] > 1
    logits, classes = logits[repeated], classes[repeated]

    def loss(log_factor: float) -> float:
        log_probabilities = special.log_softmax(np.exp(log_factor) * logits + offset, 1)
        return float(log_factor**2 - log_probabilities[np.arange(len(classes)), classes].sum())

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-3, 2)).x))
