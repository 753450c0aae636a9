"""Asking a trained aligner for the homography between two images of any depth."""

import numpy as np

from tf_equivariant.analysis.registration.estimation import Match
from tf_equivariant.analysis.registration.pyramid import Pyramid
from tf_equivariant.artifacts.model import Model, loaded
from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike

# The percentage of pixels that is clipped at each end: hot ones must not set the range.
_CLIPPED = 0.05


def load_aligner(model: Model | PathLike) -> Model:
    model = loaded(model)
    if model.manifest.description.decodes != "registration":
        raise UserError(
            f"this {model.manifest.method} model was not trained for alignment; "
            "train one with python -m trainers.aligner --data DATA"
        )
    return model


def searched(model: Model, source: np.ndarray, target: np.ndarray) -> Match:
    """Returns the model's match of two images [H, W, C]."""
    found = model.decode_transformation([as_picture(source)], [as_picture(target)])
    return Match(found["matrix"][0].astype(np.float64), float(found["confidence"][0]))


def as_picture(image: np.ndarray) -> np.ndarray:
    """Returns uint8 [H, W, 1 or 3]: such an image itself, or else its channels' mean, stretched."""
    if image.dtype == np.uint8 and image.shape[2] in (1, 3):
        return image
    grey = Pyramid(image).levels[0].mean(0)
    black, white = np.percentile(grey, [_CLIPPED, 100 - _CLIPPED])
    if white <= black:
        black, white = grey.min(), max(grey.max(), grey.min() + 1)
    levels = (grey - black) * (255 / (white - black))
    return levels.round().clip(0, 255).astype(np.uint8)[..., None]
