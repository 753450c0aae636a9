"""Builds a run's model from its settings, and for `--init-from` copies another run's weights in."""

import hashlib
import logging
import math
from pathlib import Path

import keras
import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.recipes import find_recipe
from tf_equivariant.recipes.method import Method
from tf_equivariant.training.checkpoints import named_variables
from tf_equivariant.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

# Two backbones are one network if this share of the smaller one's values have matching weights.
_MIN_MATCHING_SHARE = 0.5


def model_class(config: Config) -> type[Method]:
    return find_recipe(config.method).model_class()


def build_model(config: Config, image: ImageFormat, policy: str = "float32") -> Method:
    """Returns the untrained model; its weights depend on the seed alone."""
    keras.utils.set_random_seed(config.training.seed)
    return unseeded_model(config, image, policy)


def unseeded_model(config: Config, image: ImageFormat, policy: str = "float32") -> Method:
    """Returns a model for stored weights to replace, and leaves the process's seeds alone."""
    return model_class(config)(
        image.shape, config.model, config.training.seed, reading=image.non_defaults(), dtype=policy
    )


def resolve_classes(config: Config, dataset: Dataset) -> tuple[Config, Dataset, str]:
    """Returns the settings with their classes counted, the images to use, and their fingerprint.

    Only a supervised method uses labels, and this is the one place where they affect a run.
    """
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


def warm_start(model: Method, origin: Path) -> None:
    """Copies the backbone of the run in `origin`, and any other part whose weights all match."""
    source, target = _stored_weights(RunFolder(origin)), named_variables(model)
    matching = {k for k, v in target.items() if k in source and source[k].shape == tuple(v.shape)}
    sizes = {name: math.prod(weight.shape) for name, weight in (source | target).items()}

    def count(names: set[str]) -> int:
        return sum(sizes[name] for name in names)

    copied: set[str] = set()
    left_out = []
    for part in dict.fromkeys(map(_part, [*target, *source])):
        own, other = ({name for name in each if _part(name) == part} for each in (target, source))
        # A backbone may be truncated, or have a stem for other channels, and still be the same.
        if part == "backbone" and own and other:
            if count(own & matching) < _MIN_MATCHING_SHARE * min(count(own), count(other)):
                raise UserError(
                    f"{origin} is of another network: its backbone does not fit this one; "
                    "give that run's --backbone"
                )
            copied |= own & matching
            if unmatched := (own | other) - matching:
                layers = {name.split("/")[2] for name in unmatched}
                left_out.append(f"the backbone's {', '.join(sorted(layers)[:6])}")
        # The whitening was fitted to the other run's images, and is fitted again at the end.
        elif own == other and own <= matching and part != "whitening":
            copied |= own
        else:
            left_out.append(f"the {part}")
    if not copied:
        raise UserError(
            f"{origin} is of another network: no part of it fits this one; "
            "use that run's method, preset and image size"
        )
    for name in copied:
        target[name].assign(source[name])
    parts = " and ".join(f"the {part}" for part in sorted(set(map(_part, copied))))
    logger.info("Took %s from %s. Left out: %s.", parts, origin, "; ".join(left_out) or "nothing")


def _stored_weights(folder: RunFolder) -> dict[str, np.ndarray]:
    def weight_names() -> list[str]:
        record = folder.record()
        return list(named_variables(build_model(record.config, record.image)))

    arrays = folder.checkpoint().named_arrays(weight_names)
    return {name: array for name, array in arrays.items() if name.startswith("model/")}


def _part(name: str) -> str:
    """Returns the model's attribute that holds a weight named "model/PART/..."."""
    return name.split("/")[1]
