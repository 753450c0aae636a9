"""Estimates a classifier's accuracy by cross-validation, unless the labels show selection bias.

Cross-validation scores the labelled images. That predicts the accuracy on the others only if the
labelled ones are like a random sample, so the usual departures from one are looked for first.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats
from sklearn.metrics.cluster import contingency_matrix

from tf_equivariant.features.neighbours import neighbours_of
from tf_equivariant.features.preprocessing import sample_rows
from tf_equivariant.labelling.ensemble import Classifier

# The test for labels in groups uses a kNN graph of a sample, which bounds its time.
_GRAPH_SIZE = 10_000
# The k of that graph. A larger one is less noisy, and misses smaller groups.
_NEIGHBOURS = 10
# A cluster with fewer labels may be of one class by chance.
_MIN_LABELS_PER_CLUSTER = 20
# Fewer cross-validated mistakes than this cannot show that labels follow the clusters.
_MIN_MISTAKES = 5
# The correlation between an image's having a label and its neighbour's having one. Random labels
# give 0, and whole clusters 0.6 or more.
_MAX_CORRELATION = 0.3
# The total variation distance between the class shares of the labels and of the predictions.
_MAX_SHARE_GAP = 0.15
# The difference between the mean confidence in labelled images, held out, and in the others.
_MAX_CONFIDENCE_GAP = 0.05
# Each gap must also pass this many standard errors, so that random labels are seldom turned down.
_STANDARD_ERRORS = 3


class Accuracy(NamedTuple):
    """Either `reason` is None, or the other fields are."""

    estimate: float | None = None
    interval: tuple[float, float] | None = None  # Wilson's, at 95%
    reason: str | None = None


def estimate_accuracy(
    classifier: Classifier,
    values: np.ndarray,
    rows: np.ndarray,
    classes: np.ndarray,
    probabilities: np.ndarray,
    clusters: np.ndarray | None,
) -> Accuracy:
    """Returns the accuracy to expect on the unlabelled images, or why it cannot be known.

    Args:
        classifier: The fitted classifier.
        values: All the features [N, D].
        rows: The labelled rows [n].
        classes: Their classes [n], from 0 to K − 1.
        probabilities: The classifier's predictions [N − n, K] for the other rows.
        clusters: The labelled rows' saved clusters [n], if there are any.
    """
    if np.mean(np.bincount(classes)[classes] == 1) >= 0.5:
        return Accuracy(reason="most labels are the only one of their class")
    correct = classifier.held_out.argmax(1) == classes
    if clusters is not None and _follow_clusters(classes, correct, clusters):
        return Accuracy(reason="clusters were named whole, so their mistakes count as right")
    if len(probabilities):
        if _labelled_in_groups(classifier, values, rows):
            return Accuracy(reason="whole groups of similar images were labelled together")
        if _class_shares_differ(classes, probabilities):
            return Accuracy(reason="the labels have another mix of classes than the other images")
        if _difficulty_differs(classifier.held_out.max(1), probabilities.max(1)):
            return Accuracy(reason="the labelled images are harder or easier than the others")
    right = int(correct.sum())
    low, high = stats.binomtest(right, len(classes)).proportion_ci(method="wilson")
    return Accuracy(right / len(classes), (float(low), float(high)))


def _follow_clusters(classes: np.ndarray, correct: np.ndarray, clusters: np.ndarray) -> bool:
    """Returns whether the clusters explain most labels better than the classifier does.

    Labels that were given by eye cross the clusters' boundaries more often than the classifier's.
    """
    table = contingency_matrix(clusters, classes)
    large = table.sum(1) >= _MIN_LABELS_PER_CLUSTER
    judged = np.isin(clusters, np.unique(clusters)[large])
    if judged.mean() < 0.5:
        return False
    exceptions = judged.sum() - table[large].max(1).sum()
    return bool(np.sum(~correct[judged]) >= max(3 * exceptions, _MIN_MISTAKES))


def _labelled_in_groups(classifier: Classifier, values: np.ndarray, rows: np.ndarray) -> bool:
    sample = sample_rows(len(values), _GRAPH_SIZE)
    labelled = np.isin(sample, rows)
    if min(labelled.sum(), (~labelled).sum()) < _NEIGHBOURS:
        return False
    points = classifier.logits.kernel.space.project(values[sample])
    labelled_neighbours = labelled[neighbours_of(points, _NEIGHBOURS)].mean(1)
    correlation = labelled_neighbours[labelled].mean() - labelled_neighbours[~labelled].mean()
    return bool(correlation > _MAX_CORRELATION)


def _class_shares_differ(classes: np.ndarray, probabilities: np.ndarray) -> bool:
    given = np.bincount(classes) / len(classes)
    predicted = np.bincount(probabilities.argmax(1), minlength=len(given)) / len(probabilities)
    # The distance that chance alone gives, on average, between two samples of these sizes.
    variances = given * (1 - given) * (1 / len(classes) + 1 / len(probabilities))
    by_chance = np.sqrt(variances / (2 * np.pi)).sum()
    return bool(np.abs(given - predicted).sum() / 2 > _MAX_SHARE_GAP + by_chance)


def _difficulty_differs(labelled: np.ndarray, unlabelled: np.ndarray) -> bool:
    """Compares the classifier's confidences in the two groups of images."""
    spread = np.concatenate([labelled, unlabelled]).std()
    standard_error = max(spread, labelled.std()) * np.sqrt(1 / len(labelled) + 1 / len(unlabelled))
    gap = abs(labelled.mean() - unlabelled.mean())
    return bool(gap > max(_MAX_CONFIDENCE_GAP, _STANDARD_ERRORS * standard_error))
