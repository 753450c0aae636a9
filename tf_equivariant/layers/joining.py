"""Feature fusion: a weighted concatenation of a pretrained encoder's and a trained one's."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy.fft import dct

from tf_equivariant.core.standardisation import MAX_CODE_WIDTH, deviations
from tf_equivariant.layers.whitening import VARIANCE_CEILING

# With fewer images than this, the principal components would be the images themselves.
_MIN_ROWS = 40


class Joining(keras.layers.Layer):
    """Fuses features [N, frozen] and [N, trained] into [N, frozen + trained].

    Each input is standardised, L2-normalised and weighted. An orthogonal matrix (random signs and
    a DCT) then spreads both over all the outputs, so that the weights survive standardisation.
    """

    def __init__(self, frozen: int, trained: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        shapes: dict[str, tuple[int, ...]] = {"lengths": (2,)}
        for side, width in {"frozen": frozen, "trained": trained}.items():
            shapes |= {f"{side}_mean": (width,), f"{side}_kernel": (width, frozen + trained)}
        self.parts = {
            name: self.add_weight(shape, "zeros", trainable=False, name=name)
            for name, shape in shapes.items()
        }
        self.built = True

    def adapt(
        self, frozen: np.ndarray, trained: np.ndarray, share: float, posed: np.ndarray | None = None
    ) -> None:
        """Fits the layer to a sample of its inputs.

        Args:
            frozen: The pretrained encoder's features.
            trained: The trained encoder's features of the same images.
            share: The fraction of the output's squared norm that `frozen` gets.
            posed: The pretrained features of each image in another pose. The directions in which
                they differ from `frozen` are shrunk, which makes that side nearly pose-invariant.
        """
        width = frozen.shape[1] + trained.shape[1]
        rotation = dct(np.diag(np.random.RandomState(0).choice([-1.0, 1.0], width)), norm="ortho")
        first, second = np.split(rotation, [frozen.shape[1]])
        scales = [deviations(each) for each in (frozen, trained)]
        if posed is not None:
            differences = (posed - frozen) / scales[0]
            first = _whitened(first, differences, np.square(differences).mean())
        if trained.shape[1] <= MAX_CODE_WIDTH:
            scales[1] = np.ones_like(scales[1])
        elif len(trained) >= _MIN_ROWS:
            second = _whitened(second, (trained - trained.mean(0)) / scales[1], VARIANCE_CEILING)
        lengths = np.sqrt([share, 1 - share])
        first, second = first / scales[0][:, None], second / scales[1][:, None]
        self.set_weights([lengths, frozen.mean(0), first, trained.mean(0), second])

    def call(self, frozen: tf.Tensor, trained: tf.Tensor) -> tf.Tensor:
        first, second = (
            tf.math.l2_normalize(
                (x - self.parts[f"{side}_mean"]) @ self.parts[f"{side}_kernel"].value, 1
            )
            for side, x in {"frozen": frozen, "trained": trained}.items()
        )
        return self.parts["lengths"][0] * first + self.parts["lengths"][1] * second


def _whitened(kernel: np.ndarray, rows: np.ndarray, ceiling: float) -> np.ndarray:
    """Returns `kernel` preceded by a partial whitening of `rows`.

    A principal component of variance v ends with v / (1 + v / `ceiling`).
    """
    _, values, axes = np.linalg.svd(rows, full_matrices=False)
    removed = 1 - (1 + np.square(values) / len(rows) / (ceiling or 1)) ** -0.5
    return kernel - axes.T * removed @ (axes @ kernel)
