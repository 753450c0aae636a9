"""The novelty of each patch of a frame, by which a tile with a small defect stands out.

A defect hardly moves a tile's features, which are averages, and a tile's edges cut through what is
normal. So DINOv2 encodes the frame whole, or a large window of it, and each patch token is scored
by the product of two distances from the collection's other patches:

- The cosine distance to its nearest neighbour in another window, as in AnomalyDINO.
  This knows what is rare but normal, such as a part's corners.
- The Mahalanobis distance from one Gaussian, as in PaDiM. This does not excuse
  a defect for occurring twice.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.pretrained import as_rgb
from tf_equivariant.backbones.pretrained.dinov2 import MOST_PATCHES, DINOv2
from tf_equivariant.core.description import Patches
from tf_equivariant.core.errors import UserError

# The Gaussians are fitted to the encoder's first blocks, and the neighbours sought in the last of
# those. The fourth block would cost three more layers, and holds less of the texture.
_BLOCKS = 3
# The most patches among which neighbours are sought. The export stores them, in float16.
_REFERENCES = 30_000
# The patches that are compared with those at a time, which bounds the memory.
_COMPARED = 256
# This share of the mean variance is added in every direction, so that few patches suffice.
_SHRINKAGE = 0.01
# Windows whose mean tokens are within this squared distance are copies.
_SAME_WINDOW = 1e-6
# A window of several tiles has at most this many of the file's pixels a side, to bound its memory.
_LONGEST_SIDE = 2_048
_EPSILON = 1e-6


class PatchNovelty(keras.layers.Layer):
    """Maps windows [N, H, W, C], in 0–255, to scores [N, rows, columns]. `adapt` it first.

    Windows keep their own scale, unless the encoder shrinks tiles of side `tile`; then they are
    shrunk as much. Set `threshold` so that the score of an outlier is above 1.
    """

    def __init__(self, encoder: DINOv2, tile: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", autocast=False, **kwargs)
        self.encoder = encoder
        self.patch_side = encoder.patch * max(tile / min(encoder.size), 1)  # in the file's pixels
        across = int(min(MOST_PATCHES * self.patch_side, _LONGEST_SIDE) // tile)
        self.tile, self.across, self.sampled = tile, max(across, 1), False
        self.own_weights: list[keras.Variable] = []  # all but the encoder's
        self.positions = self._stored("positions", encoder.own_positions)
        self.threshold = self._stored("threshold", np.ones(()))

    def adapt(self, windows: Iterable[np.ndarray], channels: int) -> None:
        """Fits to float32 windows [H, W, `channels`] of any sizes."""
        spec = tf.TensorSpec([None, None, channels])
        encode = tf.function(self._tokens, input_signature=[spec], autograph=False)
        sums, products, last_block = np.zeros(()), np.zeros(()), []
        for window in windows:
            tokens = np.array(encode(window), np.float64)
            sums, products = sums + tokens.sum(1), products + tokens.transpose(0, 2, 1) @ tokens
            last_block.append((tokens[-1].astype(np.float16), tokens[-1].mean(0)))
        if not last_block:
            raise UserError("none of the frames can be read any more; put them back")
        patches, centroids = zip(*last_block, strict=True)
        owners = np.repeat(np.arange(len(patches)), [*map(len, patches)])
        means = sums / len(owners)
        covariances = products / len(owners) - means[:, :, None] * means[:, None]
        self.means = self._stored("means", means)
        self.kernels = self._stored("kernels", np.array([*map(_inverse_root, covariances)]))
        chosen = np.random.default_rng(0).permutation(len(owners))[:_REFERENCES]
        self.references = self._stored("references", np.concatenate(patches)[chosen], "float16")
        self.owners = self._stored("owners", owners[chosen], "int32")
        self.centroids = self._stored("centroids", np.array(centroids))
        self.built = True

    def description(self) -> Patches:
        digest = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in self.own_weights))
        return Patches(self.tile, self.across, self.sampled, digest.hexdigest()[:16])

    def call(self, frames: tf.Tensor) -> tf.Tensor:
        longest = self.tile * self.across
        message = f"frames may have {longest} pixels a side; send a larger one in windows"
        limit = tf.debugging.assert_less_equal(tf.shape(frames)[1:3], longest, message)
        with tf.control_dependencies([limit]):
            scores = tf.map_fn(self._scores, tf.identity(frames), parallel_iterations=1)
        return tf.reshape(scores, [tf.shape(frames)[0], *tf.unstack(self._grid(frames))])

    def _grid(self, images: tf.Tensor) -> tf.Tensor:
        """Returns the rows and columns of patches that images [..., H, W, C] are resized to."""
        patches = tf.round(tf.cast(tf.shape(images)[-3:-1], tf.float32) / self.patch_side)
        return tf.cast(tf.clip_by_value(patches, 1, MOST_PATCHES), tf.int32)

    def _tokens(self, window: tf.Tensor) -> list[tf.Tensor]:
        encoder, size = self.encoder, self._grid(window) * self.encoder.patch
        pixels = tf.image.resize(as_rgb(window), size, "bicubic", antialias=True)
        pixels = (tf.clip_by_value(pixels, 0, 255) - encoder.mean) / encoder.deviation
        return encoder.patch_tokens(pixels, self.positions.value, _BLOCKS)

    def _scores(self, window: tf.Tensor) -> tf.Tensor:
        tokens = tf.stack(self._tokens(window))
        squares = tf.square((tokens - self.means.value[:, None]) @ self.kernels.value)
        # The geometric mean over the blocks, so that each counts alike.
        logs = tf.reduce_mean(tf.math.log(tf.reduce_mean(squares, 2) + _EPSILON), 0)
        return tf.exp(logs) * self._neighbour_distances(tokens[-1]) / self.threshold

    def _neighbour_distances(self, tokens: tf.Tensor) -> tf.Tensor:
        """Returns the cosine distance [P] from each token [P, D] to its nearest reference.

        The references of the most similar window are left out. That is the window itself if it was
        fitted, so it is judged as a new one is, without having to say which it is.
        """
        gaps = tf.reduce_sum(tf.square(self.centroids.value - tf.reduce_mean(tokens, 0)), 1)
        is_own = tf.gather(gaps <= tf.reduce_min(gaps) + _SAME_WINDOW, self.owners.value)
        references = tf.cast(tf.boolean_mask(self.references.value, ~is_own), tf.float32)
        references, (count, width) = (
            tf.math.l2_normalize(references, 1),
            tf.unstack(tf.shape(tokens)),
        )
        padded = tf.pad(tf.math.l2_normalize(tokens, 1), [[0, -count % _COMPARED], [0, 0]])
        nearest = tf.map_fn(
            lambda some: tf.reduce_max(tf.matmul(some, references, transpose_b=True), 1),
            tf.reshape(padded, [-1, _COMPARED, width]),
            parallel_iterations=1,
        )
        # With no reference left, the maximum is −∞.
        return tf.clip_by_value(1 - tf.reshape(nearest, [-1])[:count], _EPSILON, 1)

    def _stored(self, name: str, values: np.ndarray, dtype: str = "float32") -> keras.Variable:
        weight = self.add_weight(values.shape, "zeros", dtype, trainable=False, name=name)
        weight.assign(values)
        self.own_weights.append(weight)
        return weight


def _inverse_root(covariance: np.ndarray) -> np.ndarray:
    """Returns the symmetric whitening matrix, which does not depend on the eigenvectors' signs."""
    variances, axes = np.linalg.eigh(covariance)
    variances = variances.clip(0) + _SHRINKAGE * variances.mean() + _EPSILON
    return axes / np.sqrt(variances) @ axes.T
