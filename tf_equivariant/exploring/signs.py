"""What a sample of images shows of its kind, with no labels and no names."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, shift
from sklearn.metrics import euclidean_distances

from tf_equivariant.analysis.space import distinct_rows
from tf_equivariant.exploring.overlays import dihedral_copies, find_overlay

SIDE = 32
_NEIGHBOURS = 3
# If more of the frame than this were blanked, too little would be left to judge by.
_MOST_BLANKED = 0.8


class Signs(NamedTuple):
    """The first three say how much farther from the others an image lies after that change.

    At 0 it is as much at home as before; at 0.2 it lies a fifth farther away.
    """

    quarter_turn: float
    half_turn: float
    mirror: float
    same_ground: float  # the share of the images whose edge has the set's usual level


def read_signs(images: np.ndarray) -> Signs:
    """Measures images [N, SIDE, SIDE, C], with intensities from 0 to 255, apart from overlays."""
    images = images[distinct_rows(images)[0]].astype(np.float32)
    border = np.pad(np.zeros((SIDE - 2, SIDE - 2), bool), 1, constant_values=True)
    overlay = find_overlay(images, np.median(images[:, border], 1))
    if overlay.mean() > _MOST_BLANKED or overlay[border].all():
        overlay[:] = False
    # The same places are blanked on every side, or the gap itself would show an orientation.
    blanked = dihedral_copies(overlay).max(0)
    blanked = overlay if blanked.mean() > _MOST_BLANKED else blanked

    # The opposite pixel stands in for a covered one, so that corners and sides keep their weights.
    uncovered = np.where(overlay[..., None], images[:, ::-1, ::-1], images)
    grounds = np.median(uncovered[:, border & ~(overlay & overlay[::-1, ::-1])], 1)
    gaps = np.sqrt(np.square(grounds - np.median(grounds, 0)).mean(1))
    contrast = np.median(np.sqrt(images[:, ~overlay].var(1).mean(1)))
    objects = _centred((images - grounds[:, None, None]) * ~blanked[..., None])
    changed = np.rot90(objects, 1, (1, 2)), np.rot90(objects, 2, (1, 2)), np.flip(objects, 2)
    quarter, half, mirror = (_distance_increase(objects, each) for each in changed)
    return Signs(quarter, half, mirror, float((gaps <= contrast / 2).mean()))


def _centred(contrasts: np.ndarray) -> np.ndarray:
    """Centres, blurs and windows each object, so that an offset does not pass for orientation."""
    places = np.indices((SIDE, SIDE)) - (SIDE - 1) / 2
    window = np.clip((SIDE / 2 - np.hypot(*places)) / 4, 0, 1).astype(np.float32)
    mass = np.abs(contrasts).sum(3) * window + 1e-6
    centres = np.einsum("nyx,ayx->na", mass, places) / mass.sum((1, 2))[:, None]
    moved = [shift(x, [*-centre, 0], order=1) for x, centre in zip(contrasts, centres, strict=True)]
    return gaussian_filter(np.array(moved), (0, 0.7, 0.7, 0)) * window[..., None]


def _distance_increase(images: np.ndarray, changed: np.ndarray) -> float:
    """Returns the relative increase in the distance to the nearest other images, on average."""
    if len(images) <= _NEIGHBOURS:
        return 0.0

    def nearest(queries: np.ndarray) -> np.ndarray:
        gaps = euclidean_distances(*(x.reshape(len(x), -1) for x in (queries, images)))
        np.fill_diagonal(gaps, np.inf)
        return np.sort(gaps, 1)[:, :_NEIGHBOURS].mean(1) + 1

    return float(np.expm1(np.log(nearest(changed) / nearest(images)).mean()))
