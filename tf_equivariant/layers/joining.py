"""Makes one set of features from a pretrained encoder's and a trained one's."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy.fft import dct

# Features up to this wide are a code whose own distances were trained.
_NARROW = 64
# In units of one feature's variance, as in `FeatureWhitening`.
_CEILING = 10.0
# The axes of fewer images would be the images themselves.
_LEAST_ROWS = 40


class Joining(keras.layers.Layer):
    """Takes [N, frozen] and [N, trained] to [N, frozen + trained].

    Each side is standardised, and brought to a length that gives it its share. One rotation then
    spreads both over all the outputs, so that standardising those again keeps the shares.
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
        """Fits to a sample of its inputs.

        Args:
            frozen: The pretrained encoder's features.
            trained: The other's, of the same images.
            share: The first's share of the squared length.
            posed: The first's again, with each image in another pose. The directions in which
                that moves them are damped, which makes the frozen side nearly pose-free.
        """
        width = frozen.shape[1] + trained.shape[1]
        rotation = dct(np.diag(np.random.RandomState(0).choice([-1.0, 1.0], width)), norm="ortho")
        first, second = np.split(rotation, [frozen.shape[1]])
        scales = [_deviations(each) for each in (frozen, trained)]
        if posed is not None:
            moves = (posed - frozen) / scales[0]
            first = _damped(first, moves, np.square(moves).mean())
        if trained.shape[1] <= _NARROW:
            scales[1] = np.ones_like(scales[1])
        elif len(trained) >= _LEAST_ROWS:
            second = _damped(second, (trained - trained.mean(0)) / scales[1], _CEILING)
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


def _deviations(features: np.ndarray) -> np.ndarray:
    """A unit that is nearly dead here may wake on other images."""
    own = features.std(0)
    return np.maximum(own, 0.05 * own.mean() or 1)


def _damped(kernel: np.ndarray, rows: np.ndarray, ceiling: float) -> np.ndarray:
    """Puts before `kernel` a map that damps the axes of `rows`: v becomes v / (1 + v / ceiling)."""
    _, values, axes = np.linalg.svd(rows, full_matrices=False)
    removed = 1 - (1 + np.square(values) / len(rows) / (ceiling or 1)) ** -0.5
    return kernel - axes.T * removed @ (axes @ kernel)
