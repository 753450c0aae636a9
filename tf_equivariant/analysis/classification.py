"""The `classify` job: from a few labels to a prediction for every other image."""

from collections import Counter
from typing import Any

import numpy as np

from tf_equivariant.analysis.classifier import fit_classifier
from tf_equivariant.analysis.heads import head_target
from tf_equivariant.analysis.inputs import (
    Labels,
    deliver,
    known_labels,
    label_values,
    table_path,
    with_labels,
)
from tf_equivariant.analysis.novelty import Novelty
from tf_equivariant.artifacts.features import FeatureSource, feature_files
from tf_equivariant.artifacts.model import Model
from tf_equivariant.errors import UserError
from tf_equivariant.paths import Guard, PathLike


def classify(
    features: FeatureSource,
    out: PathLike | None = None,
    *,
    labels: Labels | None = None,
    model: Model | PathLike | None = None,
    export_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Predicts a label for each image that has none. Those images help to draw the borders.

    Args:
        features: A feature file, what `embed` returned, or an array [N, D].
        out: A CSV for the columns `id`, `label` and `confidence`.
        labels: In place of the features' own: a table of file name and label, a mapping from id
            to label, or a label for each row, with None or -1 where there is none.
        model: The export that made the features; by default the one that `embed` recorded.
        export_dir: Where to export that model with the classifier on top, for `predict`.

    Returns:
        "labelled"; "predicted" (counts by class); "cross_validated_accuracy", leaving out one label
        at a time, which is None if a class has only one; any "export"; and "out", or with no `out`
        the columns.
    """
    out = table_path(out, Guard(*feature_files(features), labels))
    features = with_labels(features, labels)
    catalog, target = features.catalog, head_target(features, model, export_dir)
    known, given = known_labels(catalog)
    unknown = np.setdiff1d(np.arange(len(catalog)), known)
    if not len(unknown) and not target:
        raise UserError(
            "every image has a label already; `evaluate linear` scores them, `audit` checks them, "
            "and --export-dir exports a classifier"
        )

    classifier = fit_classifier(features.values, known, given)
    names = label_values(catalog, classifier.classes)
    chances = classifier.probabilities(features.values)[unknown]
    predicted = names[chances.argmax(1)]
    right = classifier.classes[classifier.left_out.argmax(1)] == given
    summary = {
        "labelled": len(known),
        "predicted": dict(Counter(map(str, predicted)).most_common()),
        "cross_validated_accuracy": float(right.mean())
        if min(Counter(given).values()) > 1
        else None,
    }
    columns = {
        "id": catalog.ids[unknown],
        "label": predicted,
        "confidence": chances.max(1).round(3),
    }
    summary |= deliver(columns, out)
    if target:
        from tf_equivariant.analysis.head_export import export_classifier

        version = export_classifier(target, classifier.logits, names, Novelty.of(features.values))
        summary["export"] = str(version)
    return summary
