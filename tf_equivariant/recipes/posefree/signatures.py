"""The export's `pose`, `upright` and `decode_transformation`, in the pixels of the images given."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import tensorflow as tf

from tf_equivariant.geometry import Isometry, warp
from tf_equivariant.geometry.uprighting import before_fitting, upright_matrix, upright_side
from tf_equivariant.geometry.warping import to_uint8
from tf_equivariant.recipes.method import Tensors

if TYPE_CHECKING:
    from tf_equivariant.recipes.posefree.model import PoseFree


def pose_signatures(model: "PoseFree") -> dict[str, Callable[..., Tensors]]:
    spec = tf.TensorSpec([None, *model.image.shape], model.image.dtype)
    # Traced and stored once for all three.
    fitted_pose = tf.function(model.pose, input_signature=[spec], autograph=False)

    def locate(images: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        found, confidence = fitted_pose(model.resize(images))
        return before_fitting(found, model.resizing_matrix(images)), confidence

    def pose(images: tf.Tensor) -> Tensors:
        found, confidence = locate(images)
        return {
            "angle": found.angle,
            "mirrored": found.mirrored,
            "centre": found.shift,
            "matrix": upright_matrix(found, upright_side(tf.shape(images)[1:3])),
            "confidence": confidence,
        }

    def upright(images: tf.Tensor) -> Tensors:
        side, levels = upright_side(tf.shape(images)[1:3]), tf.cast(images, tf.float32)
        moved = warp(levels - model.background, pose(images)["matrix"], tf.stack([side, side]))
        return {"images": to_uint8(moved + model.background)}

    def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
        (start, first), (end, second) = locate(source), locate(target)
        matrix = end.compose(start.inverse()).matrix()
        return {"matrix": matrix, "confidence": tf.minimum(first, second)}

    return {"pose": pose, "upright": upright, "decode_transformation": decode_transformation}
