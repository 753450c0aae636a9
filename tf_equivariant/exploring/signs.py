"""What a sample of images shows of its kind, with no labels and no names."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, shift
from sklearn.metrics import euclidean_distances

from tf_equivariant.analysis.space import distinct_rows

SIDE = 32
_NEIGHBOURS = 3


class Signs(NamedTuple):
    """The first three say how much farther from the others an image lies after that change.

    At 0 it is as much at home as before; at 0.2 it lies a fifth farther away.
    """

    quarter_turn: float
    half_turn: float
    mirror: float
    same_ground: float  # the share of the images whose edge has the set's usual level


def read_signs(images: np.ndarray) -> Signs:
    """Takes levels [N, SIDE, SIDE, C]."""
    images = images[distinct_rows(images)[0]].astype(np.float32)
    edges = np.concatenate([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], 1)
    grounds = np.median(edges, 1)
    gaps = np.sqrt(np.square(grounds - np.median(grounds, 0)).mean(1))
    contrast = np.median(np.sqrt(images.var((1, 2)).mean(1)))
    things = _centred(images - grounds[:, None, None])
    changed = np.rot90(things, 1, (1, 2)), np.rot90(things, 2, (1, 2)), np.flip(things, 2)
    quarter, half, mirror = (_strangeness(things, each) for each in changed)
    return Signs(quarter, half, mirror, float((gaps <= contrast / 2).mean()))


def _centred(contrasts: np.ndarray) -> np.ndarray:
    """Centres and softens each thing, so that a camera's offset or frame passes for no "up"."""
    places = np.indices((SIDE, SIDE)) - (SIDE - 1) / 2
    window = np.clip((SIDE / 2 - np.hypot(*places)) / 4, 0, 1).astype(np.float32)
    mass = np.abs(contrasts).sum(3) * window + 1e-6
    centres = np.einsum("nyx,ayx->na", mass, places) / mass.sum((1, 2))[:, None]
    moved = [shift(x, [*-centre, 0], order=1) for x, centre in zip(contrasts, centres, strict=True)]
    return gaussian_filter(np.array(moved), (0, 0.7, 0.7, 0)) * window[..., None]


def _strangeness(images: np.ndarray, changed: np.ndarray) -> float:
    if len(images) <= _NEIGHBOURS:
        return 0.0

    def nearest(queries: np.ndarray) -> np.ndarray:
        gaps = euclidean_distances(*(x.reshape(len(x), -1) for x in (queries, images)))
        np.fill_diagonal(gaps, np.inf)
        return np.sort(gaps, 1)[:, :_NEIGHBOURS].mean(1) + 1

    return float(np.expm1(np.log(nearest(changed) / nearest(images)).mean()))
