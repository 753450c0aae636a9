"""Instance retrieval between augmented views: a score of features that needs no labels."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from sklearn.preprocessing import StandardScaler, normalize

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.geometry.homography import draw_crops
from tf_equivariant.geometry.warping import to_uint8
from tf_equivariant.layers.augmentation import jitter_bands, jitter_colour

# Stronger colour jitter would favour models that ignore colour, whether or not they see shapes.
_JITTER = 0.2


def retrieval_score(
    encode: Callable[[np.ndarray], np.ndarray], images: np.ndarray, colour: bool = True
) -> float:
    """Returns the mean reciprocal rank, in (0, 1], at which one view of an image finds the other.

    The views are random crops with flips and colour jitter, and are the same for every model. Ties
    are ranked last, so a collapsed model scores 1 / N.

    Args:
        encode: Maps uint8 images to features [N, D].
        images: Images [N, H, W, C] in 0–255 that the model did not train on.
        colour: Whether the channels are colours, and not stains or spectral bands.
    """
    draws, size = Draws(len(images)), images.shape[1:3]
    jitter = jitter_colour if colour else jitter_bands

    def view() -> np.ndarray:
        crops = to_pixels(draw_crops(draws, size, areas=(0.4, 1.0), shift=0.0, flip=True), size)
        cropped = warp(tf.cast(images, tf.float32), crops, fill="reflect")
        return encode(to_uint8(jitter(cropped, draws, _JITTER)).numpy())

    features = StandardScaler().fit_transform(np.concatenate([view(), view()]).astype(float))
    first, second = np.split(normalize(features), 2)
    similarity = first @ second.T
    ranks = (similarity >= np.diag(similarity)[:, None] - 1e-9).sum(1)
    return float(np.mean(1 / ranks))
