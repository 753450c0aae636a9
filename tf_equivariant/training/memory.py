"""Refuses a batch that the machine's memory cannot hold, before any image is decoded.

A step's peak is estimated by a liveness analysis of its traced graph.
"""

import math

import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import dtype_policy, free_memory
from tf_equivariant.core.settings import Config
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.recipes.method import Method
from tf_equivariant.training.building import build_model

# A batch of no more pixels than the default's is not worth the seconds that tracing takes.
_SAFE_PIXELS = 128 * 64 * 64
# A factor for kernels' scratch space, copies in their own layouts, and ops that run side by side.
_OVERHEAD = 1.5
# Ops whose output shares their input's memory.
_VIEWS = {"Reshape", "Identity", "ReadVariableOp", "Squeeze", "ExpandDims", "StopGradient"}


def check_memory(config: Config, image: ImageFormat, batch_size: int) -> None:
    """Checks this machine's share of the batch. A GPU that runs out of memory says so itself."""
    small = batch_size * image.height * image.width * -(-image.channels // 16) <= _SAFE_PIXELS
    if small or tf.config.get_visible_devices("GPU"):
        return
    if config.flat().get("classes", 2) is None:
        # The classes are not counted yet, and their number matters little here.
        config = config.replace(classes=2)
    model = build_model(config, image, dtype_policy(config.training.precision))
    # The weights, their gradients, the optimiser's two slots, and two copies that are scored.
    fixed = 6 * 4 * model.count_params()
    per_image, free = _peak_bytes(model, batch_size) / batch_size, free_memory()
    if (needed := fixed + per_image * batch_size) <= free:
        return
    fits = int(0.8 * (free - fixed) / per_image) * config.training.batch_size // batch_size
    advice = f"--batch-size {2 ** int(math.log2(fits))} or " if fits >= 2 else ""
    raise UserError(
        f"a step on {batch_size} images of {image.width}×{image.height} needs about "
        f"{needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free; "
        f"give {advice}a smaller --image-size"
    )


def _peak_bytes(model: Method, batch_size: int) -> float:
    """Estimates a step's peak memory from the tensors that are alive at once in its graph."""

    @tf.function(autograph=False)
    def gradients(images: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            labels = tf.zeros([batch_size, model.target_size] if model.target_size else batch_size)
            loss = model.objective((images, labels), tf.constant(0))["loss"]
        return tape.gradient(loss, model.trainable_weights)

    spec = tf.TensorSpec([batch_size, *model.image_size, model.channels], tf.uint8)
    operations = gradients.get_concrete_function(spec).graph.get_operations()
    buffer_of: dict[str, str] = {}
    sizes, last_use = {}, dict[str, int]()
    for step, operation in enumerate(operations):
        last_use |= {buffer_of[tensor.name]: step for tensor in operation.inputs}
        for tensor in operation.outputs:
            if operation.type in _VIEWS:
                buffer_of[tensor.name] = buffer_of[operation.inputs[0].name]
            else:
                buffer_of[tensor.name], last_use[tensor.name] = tensor.name, step
                sizes[tensor.name] = step, (tensor.shape.num_elements() or 0) * tensor.dtype.size
    changes = np.zeros(len(operations) + 1)
    for name, (step, size) in sizes.items():
        changes[step] += size
        changes[last_use[name] + 1] -= size
    return _OVERHEAD * float(changes.cumsum().max())
