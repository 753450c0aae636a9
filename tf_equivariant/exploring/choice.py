"""From what the images show to a method and its settings.

What a sample of images shows of its kind, with no labels and no names.

Finds burnt-in overlays, such as scale bars, date strips and logos, that many images share.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage
from scipy.ndimage import gaussian_filter, shift
from sklearn.metrics import euclidean_distances

from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.loading import select
from tf_equivariant.exploring.state import KnownImages
from tf_equivariant.features.preprocessing import distinct_rows, sample_rows

# Foreground differs from the background by at least this share of the image's greatest contrast.
_FOREGROUND = 0.25
# A detached mark in the margin is an overlay if this share of the images have one in that place.
_LEAST_MARKED = 0.1
# Compression and resizing change an opaque overlay's intensities by up to this much, of 255.
_STATIC_TOLERANCE = 2
# An overlay differs from the background by more than this, of 255.
_LEAST_CONTRAST = 8
# A static region that covers more of the frame than this is the subject itself.
_LARGEST_AREA = 0.25
# Pixels of blur around an overlay.
_HALO = 2
_DIAGONALS_TOO = np.ones((3, 3), bool)


def find_overlay(images: np.ndarray, backgrounds: np.ndarray) -> np.ndarray:
    """Returns a mask [S, S] of the pixels that overlays cover.

    Args:
        images: Distinct square images [N, S, S, C], with intensities from 0 to 255.
        backgrounds: Each one's background intensity [N, C].
    """
    contrast = np.abs(images - backgrounds[:, None, None]).max(3)
    mask = _static_marks(images, contrast) | _marginal_marks(contrast)
    return ndimage.binary_dilation(mask, _DIAGONALS_TOO, _HALO)


def dihedral_copies(square: np.ndarray) -> np.ndarray:
    """Returns the eight rotations and reflections [8, S, S, ...] of an array [S, S, ...]."""
    return np.array(
        [np.rot90(each, k) for each in (square, square.swapaxes(0, 1)) for k in range(4)]
    )


def _static_marks(images: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Finds small regions that stand out, and are the same in most images, whatever lies below."""
    usual = np.median(images, 0)
    is_usual = np.abs(images - usual).max(3) <= _STATIC_TOLERANCE
    static = (is_usual & (contrast > _LEAST_CONTRAST)).mean(0) > 0.5
    # What is the same on every side, such as a wafer's disc, shows no orientation, and may stay.
    static &= np.abs(usual - np.median(dihedral_copies(usual), 0)).max(2) > _LEAST_CONTRAST
    regions = ndimage.label(static, _DIAGONALS_TOO)[0]
    return static & (np.bincount(regions.ravel())[regions] <= _LARGEST_AREA * static.size)


def _marginal_marks(contrast: np.ndarray) -> np.ndarray:
    """Finds where marks recur that do not reach the middle. Their length and text may vary."""
    side = contrast.shape[1]
    middle = slice(side // 4, side - side // 4)
    marked = np.zeros((side, side))
    for each in contrast:
        foreground = each > _FOREGROUND * each.max()
        regions = ndimage.label(foreground, _DIAGONALS_TOO)[0]
        marked += foreground & ~np.isin(regions, regions[middle, middle])
    # Clutter, such as the red cells around a white one, is as common on every side.
    excess = marked - np.median(dihedral_copies(marked), 0)
    return excess > max(_LEAST_MARKED * len(contrast), 3)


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


_SAMPLE = 800
# Specimens score 0.85 and more, and photographs and satellite tiles 0.3 and less.
_SAME_GROUND = 0.6
# Objects have a preferred orientation only if both rotations matter. A flow cell aligns objects,
# so that a rotation by 90° matters, and one by 180° does not.
_QUARTER_TURN = 0.3
# Lighting from one side makes a rotation by 180° matter a little, and one by 90° even less.
_HALF_TURN = 0.1
# Above this, mirror images are unlike the set, as letters are, so training does not flip them.
_HANDED = 0.25
# AEAE reconstructs every pixel through a narrow code, which suits only glyphs and silhouettes.
_LARGEST_GLYPH = 32


class Choice(NamedTuple):
    method: str
    settings: dict[str, Any]
    reason: str


def choose_recipe(data: DataSettings) -> tuple[Choice, KnownImages]:
    """Looks at a sample of the images; returns the choice, and a record of that sample."""
    selection = select(dataclasses.replace(data, image_size=(SIDE, SIDE)))
    rows = selection.rows[sample_rows(len(selection.rows), _SAMPLE)]
    sample = dataclasses.replace(selection, rows=rows, labelled=None).load()
    sides = sample.survey.tally(lambda form: max(form.height, form.width))
    glyphs = max(sides) <= _LARGEST_GLYPH and sample.format.channels == 1
    choice = _from_signs(read_signs(sample.read(slice(None))), glyphs)
    return choice, KnownImages.of(sample, len(selection.rows))


def _from_signs(signs: Signs, glyphs: bool) -> Choice:
    ground = f"{signs.same_ground:.0%} of the images have the same background"
    if signs.same_ground < _SAME_GROUND:
        reason = f"only {ground}, which suggests photographs or scenes, not isolated objects"
        return Choice("aetv2", {"pretrained_share": 0.9}, reason)
    evidence = (
        "(rotation increases an image's distance to its nearest neighbours by "
        f"{max(signs.quarter_turn, 0):.0%} at 90° and {max(signs.half_turn, 0):.0%} at 180°)"
    )
    if signs.quarter_turn < _QUARTER_TURN or signs.half_turn < _HALF_TURN:
        reason = f"{ground}, and the objects have no preferred orientation {evidence}"
        return Choice("posefree", {}, reason)
    oriented = f"the objects have a preferred orientation {evidence}"
    if glyphs:
        return Choice("aeae", {}, f"{ground}, the images are small and greyscale, and {oriented}")
    return Choice("aetv2", {"flip": signs.mirror < _HANDED}, f"{ground}, and {oriented}")
