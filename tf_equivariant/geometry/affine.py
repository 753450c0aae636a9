"""The five-parameter affine transformation of the AEAE paper, as a pixel matrix."""

import math
from typing import Any

import tensorflow as tf

from tf_equivariant.geometry.matrices import Size, from_rows, widen

PARAMETER_NAMES = ("rotation", "translation_x", "translation_y", "scale", "shear")
IDENTITY = (0.0, 0.0, 0.0, 1.0, 0.0)
# Equation (10): the change in each parameter that moves its unit of the code by 1.
CODE_UNITS = (100.0, 10.0, 10.0, 1.0, 100.0)


def affine_matrices(parameters: Any, size: Size) -> tf.Tensor:
    """Returns pixel matrices [..., 3, 3]: shear, scale and rotate about the centre, then shift.

    Args:
        parameters: [..., 5]: rotation in degrees, anticlockwise; pixels rightward; pixels
            downward; scale factor; and shear in degrees, which leans the top to the right.
        size: The image's (height, width).

    Example:
        >>> affine_matrices([0, 3, 5, 1, 0], (28, 28))[:2, 2].numpy().tolist()
        [3.0, 5.0]
    """
    parameters, dtype = widen(parameters, (5,), "parameters")
    rotation, right, down, scale, shear = tf.unstack(parameters, 5, axis=-1)
    cosine = scale * tf.cos(rotation * (math.pi / 180))
    sine = scale * tf.sin(rotation * (math.pi / 180))
    lean = tf.tan(shear * (math.pi / 180))
    a, b, c, d = cosine, sine - cosine * lean, -sine, cosine + sine * lean
    y, x = tf.unstack((tf.cast(size, tf.float64) - 1) / 2, 2)
    rows = [a, b, x + right - a * x - b * y], [c, d, y + down - c * x - d * y], [0, 0, 1]
    return tf.cast(from_rows(*rows), dtype)
