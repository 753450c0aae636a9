"""Resampling images: by a homography, and to a model's size."""

from typing import Any

import tensorflow as tf

from tf_equivariant.geometry.coordinates import Size
from tf_equivariant.geometry.matrices import adjugate, unit_corner, widen

_FILLS = ("constant", "reflect", "nearest", "wrap")
_LUMA = (0.299, 0.587, 0.114)


def warp(
    images: Any, matrices: Any, size: Size = None, fill: str = "constant", fill_value: float = 0.0
) -> tf.Tensor:
    """Moves each image by its matrix, with bilinear interpolation.

    Args:
        images: [N, H, W, C], integers or floats.
        matrices: [N, 3, 3], or [3, 3] for all, from source pixels to target pixels.
        size: The result's (height, width); by default the images'.
        fill: What lies beyond the image: "constant", "reflect", "nearest" or "wrap".
        fill_value: The constant, in the images' units.

    Returns:
        [N, height, width, C] of the images' type; integers are rounded. No gradient reaches
        `matrices`, and XLA cannot compile the op.
    """
    images = tf.convert_to_tensor(images)
    if images.shape.rank != 4:
        raise ValueError(f"images must have shape [N, H, W, C]; received {images.shape}")
    if fill not in _FILLS:
        raise ValueError(f"fill must be one of {_FILLS}; received {fill!r}")
    matrices, _ = widen(matrices, (3, 3), "matrices")
    # The op maps output to input, and takes the last entry to be 1.
    inverses = tf.reshape(unit_corner(adjugate(matrices)), [-1, 9])[:, :8]
    warped = tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.cast(images, tf.float32),
        transforms=tf.cast(inverses, tf.float32),
        output_shape=tf.shape(images)[1:3] if size is None else list(tf.unstack(size, 2)),
        fill_value=float(fill_value),
        interpolation="BILINEAR",
        fill_mode=fill.upper(),
    )
    if size is None:
        warped.set_shape(images.shape)
    return tf.cast(tf.round(warped) if images.dtype.is_integer else warped, images.dtype)


def conform(images: tf.Tensor, size: Size, channels: int) -> tf.Tensor:
    """Brings uint8 [N, H, W, 1 or 3] to uint8 [N, height, width, channels].

    The whole image is kept, stretched if need be. The training cache and the export both call
    this, so a model sees the same pixels in both.
    """
    resized = tf.cond(
        tf.reduce_all(tf.shape(images)[1:3] == size),
        lambda: tf.cast(images, tf.float32),
        lambda: tf.image.resize(images, size, antialias=True),
    )
    if images.shape[-1] != channels:
        resized = luma(resized) if channels == 1 else tf.tile(resized, [1, 1, 1, 3])
    return to_uint8(tf.ensure_shape(resized, [None, *size, channels]))


def luma(images: tf.Tensor) -> tf.Tensor:
    """Returns the ITU-R 601 grey [..., 1] of float32 RGB [..., 3]."""
    return tf.reduce_sum(images * _LUMA, -1, keepdims=True)


def to_uint8(levels: tf.Tensor) -> tf.Tensor:
    """Rounds and clips floats in 0–255."""
    return tf.cast(tf.clip_by_value(tf.round(levels), 0, 255), tf.uint8)
