"""The one place where labels shape a run, and only that of a method that uses them."""

import hashlib

from tf_equivariant.data.dataset import Dataset
from tf_equivariant.errors import UserError
from tf_equivariant.settings import Config
from tf_equivariant.training.building import model_class


def fit_to_labels(config: Config, dataset: Dataset) -> tuple[Config, Dataset, str]:
    """Returns the settings with their classes counted, the images to use, and their fingerprint."""
    if not model_class(config).uses_labels:
        return config, dataset, dataset.fingerprint()
    dataset = dataset.take(dataset.catalog.labelled())
    labels = dataset.catalog.labels
    if labels is None or len(set(labels)) < 2:
        raise UserError(
            "supervised training needs images of at least two classes; "
            "sort them into a folder for each, or give --labels FILE.csv"
        )
    needed = max(int(labels.max()) + 1, len(dataset.catalog.class_names))
    classes = config.flat()["classes"] or needed
    if classes < needed:
        raise UserError(f"--classes {classes} is fewer than the data's {needed}; leave it out")
    digest = hashlib.sha256(dataset.fingerprint().encode() + labels.tobytes())
    return config.replace(classes=classes), dataset, digest.hexdigest()[:16]
