"""From settings to an untrained model.

The one place where labels shape a run, and only that of a method that uses them.

Refuses a batch that the machine cannot hold, before any image is decoded.

`--init-from`: starting a run from another's weights.
"""

import hashlib
import logging
import math
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import dtype_policy, free_memory
from tf_equivariant.core.settings import Config
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.recipes import find_preset, find_recipe
from tf_equivariant.recipes.method import Method
from tf_equivariant.training.checkpoints import named_variables
from tf_equivariant.training.run_folder import RunFolder, Stored


def model_class(config: Config) -> type[Method]:
    return find_recipe(config.method, config.preset).model_class()


def build_model(config: Config, image: ImageFormat, policy: str = "float32") -> Method:
    """Returns the untrained model; its weights depend on the seed alone."""
    keras.utils.set_random_seed(config.training.seed)
    return model_class(config)(
        image.shape, config.model, config.training.seed, reading=image.particulars(), dtype=policy
    )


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


# A batch of no more pixels than the default's is not worth the seconds that tracing takes.
_SAFE_PIXELS = 128 * 64 * 64
# Kernels' scratch space, copies in their own layouts, and ops that run side by side.
_OVERHEAD = 1.5
# These give another name to their input's memory.
_VIEWS = {"Reshape", "Identity", "ReadVariableOp", "Squeeze", "ExpandDims", "StopGradient"}


def check_memory(config: Config, image: ImageFormat, batch_size: int) -> None:
    """`batch_size` is this machine's share. A GPU that runs out says so itself."""
    small = batch_size * image.height * image.width * -(-image.channels // 16) <= _SAFE_PIXELS
    if small or tf.config.get_visible_devices("GPU"):
        return
    if config.flat().get("classes", 2) is None:
        config = config.replace(classes=2)
    model = build_model(config, image, dtype_policy(config.training.precision))
    # The weights, their gradients, the optimiser's two slots, and two copies that are scored.
    fixed = 6 * 4 * model.count_params()
    each, free = step_bytes(model, batch_size) / batch_size, free_memory()
    if (needed := fixed + each * batch_size) <= free:
        return
    fits = int(0.8 * (free - fixed) / each) * config.training.batch_size // batch_size
    advice = f"--batch-size {2 ** int(math.log2(fits))} or " if fits >= 2 else ""
    raise UserError(
        f"a step on {batch_size} images of {image.width}×{image.height} needs about "
        f"{needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free; "
        f"give {advice}a smaller --image-size"
    )


def step_bytes(model: Method, batch_size: int) -> float:
    """Estimates a step's peak, from the tensors that are alive at once in its graph."""

    @tf.function(autograph=False)
    def gradients(images: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = model.objective((images, tf.zeros(batch_size)), tf.constant(0))["loss"]
        return tape.gradient(loss, model.trainable_weights)

    spec = tf.TensorSpec([batch_size, *model.image_size, model.channels], tf.uint8)
    operations = gradients.get_concrete_function(spec).graph.get_operations()
    home: dict[str, str] = {}
    sizes, last_use = {}, dict[str, int]()
    for step, operation in enumerate(operations):
        last_use |= {home[tensor.name]: step for tensor in operation.inputs}
        for tensor in operation.outputs:
            if operation.type in _VIEWS:
                home[tensor.name] = home[operation.inputs[0].name]
            else:
                home[tensor.name], last_use[tensor.name] = tensor.name, step
                sizes[tensor.name] = step, (tensor.shape.num_elements() or 0) * tensor.dtype.size
    changes = np.zeros(len(operations) + 1)
    for name, (step, size) in sizes.items():
        changes[step] += size
        changes[last_use[name] + 1] -= size
    return _OVERHEAD * float(changes.cumsum().max())


logger = logging.getLogger(__name__)

_BACKBONE = "backbone"
# It belongs to the other run's last weights and its images, and is fitted again at the end.
_NEVER = "whitening"


def with_backbone_of(config: Config, origin: Stored) -> Config:
    """Puts the other run's backbone in place of the preset's."""
    usual = getattr(find_preset(config.method, config.preset).model, _BACKBONE, None)
    theirs = origin.settings.get(_BACKBONE)
    if usual and theirs and config.flat()[_BACKBONE] == usual != theirs:
        return config.replace(backbone=theirs)
    return config


def inherit(model: Method, origin: Path) -> None:
    """Takes the backbone and any other part that fits whole, and says what it left out."""
    arrays = RunFolder(origin).checkpoint().arrays
    theirs = {name: array for name, array in arrays.items() if name.startswith("model/")}
    ours = named_variables(model)
    fitting = {k for k, v in ours.items() if k in theirs and theirs[k].shape == tuple(v.shape)}
    every = theirs | ours

    def count(names: set[str]) -> int:
        return sum(math.prod(every[name].shape) for name in names)

    taken: set[str] = set()
    notes = []
    for part in dict.fromkeys(map(_part, [*ours, *theirs])):
        own, other = ({name for name in each if _part(name) == part} for each in (ours, theirs))
        # A backbone may be cut short, or have a stem for other channels, and still be the same.
        if part == _BACKBONE and own and other:
            if 2 * count(own & fitting) < min(count(own), count(other)):
                raise UserError(
                    f"{origin} is of another network: its backbone does not fit this one; "
                    "give that run's --backbone"
                )
            taken |= own & fitting
            if own - fitting or other - fitting:
                layers = {name.split("/")[2] for name in (own | other) - fitting}
                notes.append(f"the backbone's {', '.join(sorted(layers)[:6])}")
        elif own == other and own <= fitting and part != _NEVER:
            taken |= own
        else:
            notes.append(f"the {part}")
    if not taken:
        raise UserError(
            f"{origin} is of another network: no part of it fits this one; "
            "use that run's method, preset and image size"
        )
    for name in taken:
        ours[name].assign(theirs[name])
    parts = " and ".join(f"the {part}" for part in sorted(set(map(_part, taken))))
    logger.info("Took %s from %s. Left out: %s.", parts, origin, "; ".join(notes) or "nothing")


def _part(name: str) -> str:
    return name.split("/")[1]
