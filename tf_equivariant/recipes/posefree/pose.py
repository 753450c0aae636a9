"""The pose, as chances over `grid_poses`: how it is taught, and how it is read.

The decoder: it draws a typical upright thing from a content, and so says which way is up.

The export's `pose`, `upright` and `decode_transformation`, in the pixels of the images given.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.geometry import Isometry, warp
from tf_equivariant.geometry.isometry import before_fitting, upright_matrix, upright_side
from tf_equivariant.geometry.warping import to_uint8
from tf_equivariant.recipes.method import Tensors
from tf_equivariant.recipes.posefree.localisation import magnitude
from tf_equivariant.recipes.posefree.polar import (
    ANGLES,
    POINTS,
    POSED_SPOKES,
    RADII,
    RINGS,
    SPOKES,
    grid_poses,
    sample,
)

if TYPE_CHECKING:
    from tf_equivariant.recipes.posefree.model import PoseFree

# The width of a target, in radians: about as far as a distortion turns parts of a thing.
_WIDTH = 0.2
# [spokes, spokes]: the degrees from each to each.
_GAPS = (ANGLES - ANGLES[:, None] + 180) % 360 - 180
_NEAR = (np.abs(_GAPS) < 25).astype(np.float32)


def pose_loss(logits: tf.Tensor, true: Isometry) -> tf.Tensor:
    """Returns the cross-entropy [N] with a Gaussian in the geodesic distance from `true` [N].

    `logits` are [N, spokes, 1 or 2]. A squared distance alone would make the network choose one
    of a symmetric thing's poses, where this lets it name them all.
    """
    mirrors = logits.shape[2]
    distances = Isometry(*(part[:, None] for part in true)).distance(grid_poses(mirrors == 2))
    wanted = tf.nn.softmax(-tf.square(distances / _WIDTH) / 2)
    found = tf.nn.log_softmax(tf.reshape(logits, [-1, SPOKES * mirrors]))
    return -tf.reduce_sum(wanted * found, 1)


def read_pose(logits: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
    """Returns the likeliest pose [N], between the spokes, and the confidence [N] in its angle.

    That is the chance of the angles near it, less that of the best rival. So it is about 0 for a
    thing that looks the same after some turn.
    """
    mirrors = logits.shape[2]
    flat = tf.nn.softmax(tf.reshape(logits, [-1, SPOKES * mirrors]))
    chances = tf.transpose(tf.reshape(flat, [-1, SPOKES, mirrors]), [0, 2, 1])
    masses = tf.reduce_sum(chances[:, :, None] * _NEAR, 3)
    best = tf.argmax(tf.reshape(masses, [-1, mirrors * SPOKES]), 1)
    mirror, spoke = best // SPOKES, best % SPOKES
    own, gaps = tf.gather(chances, mirror, batch_dims=1), tf.gather(_GAPS, spoke)
    offset = tf.zeros_like(gaps[:, :1])
    # A mean shift, so that the angle does not jump when the best spoke changes.
    for _ in range(4):
        weights = own * tf.exp(-tf.square((gaps - offset) / 25))
        offset = tf.reduce_sum(weights * gaps, 1, True) / tf.reduce_sum(weights, 1, True)
    either = tf.reduce_sum(masses, 1)
    rival = tf.reduce_max(tf.where(tf.abs(gaps) > 50, either, 0.0), 1)
    confidence = tf.clip_by_value(tf.gather(either, spoke, batch_dims=1) - rival, 0.0, 1.0)
    return Isometry.of(tf.gather(ANGLES, spoke) + offset[:, 0], mirror), confidence


_RINGS, _HIDDEN = RINGS // 2, 44
# Outer rings stand for more of the picture.
_WEIGHTS = np.sqrt(RADII.reshape(_RINGS, 2).sum(1))


class Templates(keras.layers.Layer):
    """From contents [N, D] to outlines [N, spokes, 8]. Exports leave it out.

    Like things have like contents, and so one template. Each is matched to it in every pose, and
    the template learns from the best match, as class averages do in cryo-EM.
    """

    def __init__(self, content_size: int, flip: bool, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.flip = flip
        # All start as one tall shape that is wider at the top, or "up" would be a chance angle.
        turns = np.radians(ANGLES[::2, None])
        tall = (np.cos(2 * turns) + np.cos(turns) / 3) * _WEIGHTS / 2
        self.hidden = keras.layers.Dense(_HIDDEN, "relu", dtype="float32", name="hidden")
        self.drawing = keras.layers.Dense(tall.size, dtype="float32", name="drawing")
        self.hidden.build((None, content_size))
        self.drawing.build((None, _HIDDEN))
        self.drawing.bias.assign(tall.ravel())
        self.built = True

    def call(self, contents: tf.Tensor) -> tf.Tensor:
        drawn = self.drawing(self.hidden(4 * tf.math.l2_normalize(contents, 1)))
        even = tf.reshape(drawn, [-1, SPOKES // 2, _RINGS])
        odd = (even + tf.concat([even[:, 1:], even[:, :1]], 1)) / 2
        return tf.reshape(tf.stack([even, odd], 2), [-1, SPOKES, _RINGS])

    def match(self, contents: tf.Tensor, cutouts: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        """Returns each thing's pose [N] against its template, and the mean squared error there."""
        templates, outlines = self(contents), _outlines(cutouts)
        spokes = POSED_SPOKES[:, : 1 + self.flip].reshape(-1, SPOKES)
        products = tf.reshape(tf.matmul(outlines, templates, transpose_b=True), [-1, SPOKES**2])
        fits = tf.reduce_sum(tf.gather(products, spokes * SPOKES + np.arange(SPOKES), axis=1), 2)
        best = tf.argmax(fits, 1)
        upright = tf.gather(outlines, tf.gather(spokes, best), batch_dims=1)
        pose = Isometry(*(tf.gather(part, best) for part in grid_poses(self.flip)))
        return pose, tf.reduce_mean(tf.square(templates - upright), [1, 2])


def _outlines(cutouts: tf.Tensor) -> tf.Tensor:
    """Returns how contrast varies round each ring, [N, spokes, 8], with a mean square of 1."""
    contrast = magnitude(sample(cutouts, POINTS[None]))
    rings = tf.reduce_mean(tf.reshape(contrast, [-1, SPOKES, _RINGS, 2]), 3) * _WEIGHTS
    rings -= tf.reduce_mean(rings, 1, keepdims=True)
    return rings * tf.math.rsqrt(tf.reduce_mean(rings**2, [1, 2], keepdims=True) + 1e-2)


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
