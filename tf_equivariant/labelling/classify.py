"""The `classify` verb: semi-supervised classification, from a few labels to one for every image.

The classifier is in `ensemble`, and the estimate of its accuracy in `accuracy`.
"""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike
from tf_equivariant.exports.model import Model
from tf_equivariant.features.cluster_file import Partition
from tf_equivariant.features.files import Features, FeatureSource, feature_files
from tf_equivariant.features.novelty import Novelty
from tf_equivariant.features.source_images import warn_of_changed_images
from tf_equivariant.features.tables import (
    Labels,
    deliver,
    known_labels,
    label_values,
    table_path,
    with_labels,
)
from tf_equivariant.labelling.accuracy import estimate_accuracy
from tf_equivariant.labelling.ensemble import fit_classifier
from tf_equivariant.labelling.predict import head_target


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
        cross-validated "recall" of the given labels, which is None for a class with only one;
        "cross_validated_accuracy" and its 95% "accuracy_interval", which are None if they would
        mislead, and then "no_accuracy_because" says why; any "export"; and "out", or with no `out`
        the columns.

    Example:
        >>> import numpy as np
        >>> features = np.array([[0.0, 0.0], [0.0, 0.1], [5.0, 5.0], [5.0, 5.1]])
        >>> classify(features, labels=["cat", None, "dog", None])["label"].tolist()
        ['cat', 'cat', 'dog', 'dog']
    """
    files = feature_files(features)
    out = table_path(out, Guard(*files, labels))
    features = with_labels(features, labels, id_column, label_column)
    catalog, target = features.catalog, head_target(features, model, export_dir)
    known, given = known_labels(catalog)
    unknown = np.setdiff1d(np.arange(len(catalog)), known)
    if not len(unknown) and not target:
        raise UserError(
            "every image has a label already; `evaluate linear` scores them, `audit` checks them, "
            "and --export-dir exports a classifier"
        )
    warn_of_changed_images(features)

    classifier = fit_classifier(features.values, known, given)
    names = label_values(catalog, classifier.classes)
    probabilities = classifier.probabilities(features.values)
    classes, confidence = probabilities.argmax(1), probabilities.max(1).round(3)
    classes[known], confidence[known] = np.searchsorted(classifier.classes, given), 1
    source = np.full(len(catalog), "predicted")
    source[known] = "given"

    def counts(rows: np.ndarray | slice) -> dict[str, int]:
        return dict(Counter(map(str, names[classes[rows]])).most_common())

    clusters = _saved_clusters(Path(files[0]), features, known) if files else None
    accuracy = estimate_accuracy(
        classifier, features.values, known, classes[known], probabilities[unknown], clusters
    )
    summary = {
        "labelled": len(known),
        "given": counts(known),
        "predicted": counts(unknown),
        "total": counts(slice(None)),
        "recall": _recalls(names, classes[known], classifier.held_out.argmax(1)),
        "cross_validated_accuracy": accuracy.estimate,
        "accuracy_interval": accuracy.interval,
        "no_accuracy_because": accuracy.reason,
    }
    columns = {"id": catalog.ids, "label": names[classes], "confidence": confidence}
    summary |= deliver(columns | {"source": source}, out)
    if target:
        from tf_equivariant.labelling.heads import export_classifier

        version = export_classifier(target, classifier.logits, names, Novelty.fit(features.values))
        summary["export"] = str(version)
    return summary


def _saved_clusters(file: Path, features: Features, rows: np.ndarray) -> np.ndarray | None:
    """Returns these rows' clusters [n], if the same model's are saved beside the feature file."""
    with suppress(UserError, OSError):  # There are none, or they are another program's.
        partition = Partition.read(file.with_name("clusters.npz"))
        partition.require_same_model(features)
        return partition.place(features.values[rows]).cluster
    return None


def _recalls(names: np.ndarray, given: np.ndarray, held_out: np.ndarray) -> dict[str, float | None]:
    """Returns, by class, the share of its labels [n] that the held-out predictions [n] recover."""
    counts, right = np.bincount(given), np.bincount(given, held_out == given)
    return {
        str(name): float(hits / count) if count > 1 else None
        for name, hits, count in zip(names, right, counts, strict=True)
    }
