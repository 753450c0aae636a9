"""The `classify` verb: semi-supervised classification, from a few labels to one for every image.

The classifier is in `ensemble`. Its cross-validated accuracy holds for the unlabelled images only
if the labelled ones are like a random sample, so the labels are first tested for selection bias.
"""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics.cluster import contingency_matrix

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike
from tf_equivariant.exports.model import Model
from tf_equivariant.features import tables
from tf_equivariant.features.cluster_file import Partition
from tf_equivariant.features.files import Features, FeatureSource, feature_files
from tf_equivariant.features.neighbours import neighbours_of
from tf_equivariant.features.novelty import Novelty
from tf_equivariant.features.preprocessing import sample_rows
from tf_equivariant.features.rows import Rows
from tf_equivariant.features.source_images import warn_of_changed_images
from tf_equivariant.features.tables import Labels
from tf_equivariant.labelling.ensemble import Classifier, fit_classifier
from tf_equivariant.labelling.predict import head_target

# Fewer unlabelled images than this cannot show how they differ from the labelled ones.
_MIN_UNLABELLED = 10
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
# The share of the labels that may have been given in bulk.
_MAX_BULK = 0.2
# Of a class's n labels in bulk, this many times √n are fitted.
_BULK_FITTED = 3
# Each gap must also pass this many standard errors, so that random labels are seldom rejected.
_STANDARD_ERRORS = 3


def classify(
    features: FeatureSource,
    out: PathLike | None = None,
    *,
    labels: Labels | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    model: Model | PathLike | None = None,
    export_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Predicts a label for each image that has none, by semi-supervised learning.

    Args:
        features: A feature file, what `embed` returned, or an array [N, D].
        out: A CSV with a row for every image: `id`, `label`, `confidence`, and `source`, which is
            "given" or "predicted". A given label is kept, with a confidence of 1.
        labels: In place of the features' own: a table of file name and label, a mapping from id
            to label, or a label for each row, with None or -1 where there is none.
        id_column: The heading of the table's file names, if it is not a usual one.
        label_column: The heading of its labels, likewise.
        model: The export that made the features; by default the one that `embed` recorded.
        export_dir: Where to export that model with the classifier on top, for `predict`.

    Returns:
        "labelled", a count; by class, the counts "given", "predicted" and "total", and the
        cross-validated "recall" of the given labels, less any given in bulk, or None without two;
        "cross_validated_accuracy" and its 95% Wilson "accuracy_interval", which are None if they
        would mislead, and then "no_accuracy_because" says why; any "export"; and "out", or with no
        `out` the columns.

    Example:
        >>> import numpy as np
        >>> features = np.array([[0.0, 0.0], [0.0, 0.1], [5.0, 5.0], [5.0, 5.1]])
        >>> classify(features, labels=["cat", None, "dog", None])["label"].tolist()
        ['cat', 'cat', 'dog', 'dog']
    """
    files = feature_files(features)
    out = tables.table_path(out, Guard(*files, labels))
    features = tables.with_labels(features, labels, id_column, label_column)
    catalog, target = features.catalog, head_target(features, model, export_dir)
    known, given = tables.known_labels(catalog)
    unknown = np.setdiff1d(np.arange(len(catalog)), known)
    if not len(unknown) and not target:
        raise UserError(
            "every image has a label already; `evaluate linear` scores them, `audit` checks them, "
            "and --export-dir exports a classifier"
        )
    warn_of_changed_images(features)

    in_bulk = np.zeros(len(known), bool) if catalog.in_bulk is None else catalog.in_bulk[known]
    is_fitted = _fitted(given, in_bulk)
    classifier = fit_classifier(features.values, known[is_fitted], given[is_fitted])
    names = tables.label_values(catalog, classifier.classes)
    classes, confidence = classifier.predict(features.values)
    classes[known], confidence[known] = np.searchsorted(classifier.classes, given), 1
    source = np.full(len(catalog), "predicted")
    source[known] = "given"

    def counts(rows: np.ndarray | slice) -> dict[str, int]:
        return dict(Counter(map(str, names[classes[rows]])).most_common())

    correct = classifier.held_out.argmax(1) == classifier.given
    fitted, is_trusted = known[is_fitted], ~in_bulk[is_fitted]
    clusters = _saved_clusters(Path(files[0]), features, fitted) if files else None
    bias = _selection_bias(
        classifier, features.values, fitted, classes[unknown], confidence[unknown], clusters
    )
    if in_bulk.mean() > _MAX_BULK:
        bias = "many labels were given in bulk, so their mistakes count as right"
    low, high = stats.binomtest(int(correct.sum()), len(correct)).proportion_ci(method="wilson")
    summary = {
        "labelled": len(known),
        "given": counts(known),
        "predicted": counts(unknown),
        "total": counts(slice(None)),
        "recall": _recalls(names, classifier.given[is_trusted], correct[is_trusted]),
        "cross_validated_accuracy": None if bias else float(correct.mean()),
        "accuracy_interval": None if bias else (float(low), float(high)),
        "no_accuracy_because": bias,
    }
    columns = {"id": catalog.ids, "label": names[classes], "confidence": confidence.round(3)}
    summary |= tables.write_or_return(columns | {"source": source}, out, catalog)
    if target:
        from tf_equivariant.labelling.heads import export_classifier

        novelty = Novelty.fit(features.values, features.patch_novelty)
        summary["export"] = str(export_classifier(target, classifier.logits, names, novelty))
    return summary


def _saved_clusters(file: Path, features: Features, rows: np.ndarray) -> np.ndarray | None:
    """Returns these rows' clusters [n], if the same model's are saved beside the feature file."""
    with suppress(UserError, OSError):  # There are none, or they are another program's.
        partition = Partition.read(file.with_name("clusters.npz"))
        partition.require_same_model(features)
        return partition.place(features.values[rows]).cluster
    return None


def _recalls(names: np.ndarray, given: np.ndarray, correct: np.ndarray) -> dict[str, float | None]:
    """Returns, by class, the share of its labels [n] whose held-out prediction is `correct` [n]."""
    counts, right = (
        np.bincount(given, minlength=len(names)),
        np.bincount(given, correct, len(names)),
    )
    return {
        str(name): float(hits / count) if count > 1 else None
        for name, hits, count in zip(names, right, counts, strict=True)
    }


def _fitted(classes: np.ndarray, in_bulk: np.ndarray) -> np.ndarray:
    """Returns which of the labels [n] to fit: all but most of those that were given in bulk.

    One named cluster can outnumber all the other labels, and its class would then take too much.
    """
    random, is_fitted = np.random.default_rng(0), ~in_bulk
    for label in np.unique(classes[in_bulk]):
        members = random.permutation(np.flatnonzero(in_bulk & (classes == label)))
        is_fitted[members[: int(_BULK_FITTED * len(members) ** 0.5)]] = True
    return is_fitted


def _selection_bias(
    classifier: Classifier,
    values: Rows,
    rows: np.ndarray,
    predicted: np.ndarray,
    confidence: np.ndarray,
    clusters: np.ndarray | None,
) -> str | None:
    """Returns why cross-validation on the labelled `rows` [n] of features [N, D] misleads, if so.

    `predicted` and `confidence` are the unlabelled rows' classes and their probabilities [N − n].
    `clusters` are the labelled rows' saved clusters [n], if there are any.
    """
    classes, held_out = classifier.given, classifier.held_out
    if np.mean(np.bincount(classes)[classes] == 1) >= 0.5:
        return "most labels are the only one of their class"
    if clusters is not None and _follow_clusters(classes, held_out.argmax(1) == classes, clusters):
        return "clusters were named whole, so their mistakes count as right"
    if len(predicted) < _MIN_UNLABELLED:
        return None
    if _labelled_in_groups(classifier, values, rows):
        return "whole groups of similar images were labelled together"
    if _class_shares_differ(classes, predicted):
        return "the labels have another mix of classes than the other images"
    if _difficulty_differs(held_out.max(1), confidence):
        return "the labelled images are harder or easier than the others"
    return None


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


def _labelled_in_groups(classifier: Classifier, values: Rows, rows: np.ndarray) -> bool:
    sample = sample_rows(len(values), _GRAPH_SIZE)
    labelled = np.isin(sample, rows)
    if min(labelled.sum(), (~labelled).sum()) < _NEIGHBOURS:
        return False
    points = classifier.logits.kernel.space.project(values[sample])
    labelled_neighbours = labelled[neighbours_of(points, _NEIGHBOURS)].mean(1)
    correlation = labelled_neighbours[labelled].mean() - labelled_neighbours[~labelled].mean()
    return bool(correlation > _MAX_CORRELATION)


def _class_shares_differ(classes: np.ndarray, predicted: np.ndarray) -> bool:
    given = np.bincount(classes) / len(classes)
    others = np.bincount(predicted, minlength=len(given)) / len(predicted)
    # The distance that chance alone gives, on average, between two samples of these sizes.
    variances = given * (1 - given) * (1 / len(classes) + 1 / len(predicted))
    by_chance = np.sqrt(variances / (2 * np.pi)).sum()
    # The standard error of a share of the unlabelled images is at most this.
    standard_error = 0.5 / np.sqrt(len(predicted))
    gap = np.abs(given - others).sum() / 2 - by_chance
    return bool(gap > max(_MAX_SHARE_GAP, _STANDARD_ERRORS * standard_error))


def _difficulty_differs(labelled: np.ndarray, unlabelled: np.ndarray) -> bool:
    """Compares the classifier's confidences in the two groups of images."""
    spread = np.concatenate([labelled, unlabelled]).std()
    standard_error = max(spread, labelled.std()) * np.sqrt(1 / len(labelled) + 1 / len(unlabelled))
    gap = abs(labelled.mean() - unlabelled.mean())
    return bool(gap > max(_MAX_CONFIDENCE_GAP, _STANDARD_ERRORS * standard_error))
