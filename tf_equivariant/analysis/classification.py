"""From a few labels to a prediction for every other image."""

from collections import Counter
from typing import Any

import numpy as np
from sklearn.model_selection import cross_val_score

from tf_equivariant.artifacts.features import Features, read_features
from tf_equivariant.data.dataset import UNLABELLED
from tf_equivariant.data.label_files import with_label_file
from tf_equivariant.errors import UserError
from tf_equivariant.evaluation.classifiers import fit_linear
from tf_equivariant.evaluation.protocols import count_classes
from tf_equivariant.paths import Guard, PathLike, as_path
from tf_equivariant.storage import write_csv


def classify(
    features: Features | PathLike, out: PathLike, *, labels: PathLike | None = None
) -> dict[str, Any]:
    """Fits logistic regression on the labelled rows, and writes a CSV for the others.

    Args:
        features: A feature file.
        out: The CSV, with columns id, label and confidence.
        labels: A table of file name and label, in place of the feature file's own labels.

    Returns:
        "labelled", "predicted" (counts by class), "out", and "cross_validated_accuracy" on the
        labelled rows, which is None if a class has only one.
    """
    out = Guard(features, labels).named(as_path(out, "out"))
    if out.suffix != ".csv":
        raise UserError(f"--out must be a .csv file, and {out} is not")
    features = read_features(features, labelled=labels is None)
    catalog = features.catalog
    if labels is not None:
        catalog = with_label_file(catalog, as_path(labels, "labels"))
    if catalog.labels is None:
        raise UserError("no image has a label; give --labels FILE.csv")
    known, unknown = catalog.labelled(), np.flatnonzero(catalog.labels == UNLABELLED)
    if not len(unknown):
        raise UserError("every image has a label already; `evaluate linear` scores them")
    x, y = features.values[known], catalog.labels[known]
    count_classes(y, "the labelled images")

    classifier = fit_linear(x, y)
    folds = min(np.unique(y, return_counts=True)[1].min(), 5)
    accuracy = float(cross_val_score(classifier, x, y, cv=folds).mean()) if folds > 1 else None
    chunks = np.array_split(unknown, len(unknown) // 10_000 + 1)
    chances = np.concatenate([classifier.predict_proba(features.values[rows]) for rows in chunks])
    names = [catalog.class_name(label) for label in classifier.classes_[chances.argmax(1)]]
    write_csv(
        out, {"id": catalog.ids[unknown], "label": names, "confidence": chances.max(1).round(3)}
    )
    return {
        "labelled": len(known),
        "predicted": dict(Counter(names).most_common()),
        "cross_validated_accuracy": accuracy,
        "out": str(out),
    }
