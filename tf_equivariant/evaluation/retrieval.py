"""A score of features that needs no labels."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from sklearn.preprocessing import StandardScaler, normalize

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.geometry.homography import draw_crops
from tf_equivariant.geometry.warping import to_uint8
from tf_equivariant.layers.augmentation import jitter_bands, jitter_colour


def retrieval_score(
    encode: Callable[[np.ndarray], np.ndarray], images: np.ndarray, colour: bool = True
) -> float:
    """Returns the mean reciprocal rank at which one view of an image finds another, in (0, 1].

    The views are crops, mirrored at random and recoloured, and are the same for every model. Ties
    count as losses, so a collapsed model scores 1 / N.

    Args:
        encode: From uint8 images to features [N, D].
        images: Levels [N, H, W, C] that the model did not train on.
        colour: Whether they are pictures, and not stains or bands.
    """
    draws, size = Draws(len(images)), images.shape[1:3]
    jitter = jitter_colour if colour else jitter_bands

    def view() -> np.ndarray:
        crops = to_pixels(draw_crops(draws, size, areas=(0.4, 1.0), shift=0.0, flip=True), size)
        cropped = warp(tf.cast(images, tf.float32), crops, fill="reflect")
        # Stronger changes favour models that ignore colour, whether or not they see shapes.
        return encode(to_uint8(jitter(cropped, draws, 0.2)).numpy())

    features = StandardScaler().fit_transform(np.concatenate([view(), view()]).astype(float))
    first, second = np.split(normalize(features), 2)
    similarity = first @ second.T
    ranks = (similarity >= np.diag(similarity)[:, None] - 1e-9).sum(1)
    return float(np.mean(1 / ranks))
