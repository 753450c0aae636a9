"""Chooses a method for a set of images, from their pixels alone. Use `choose_recipe`.

Measurements of a sample decide. A shared background tells isolated objects from scenes; where its
tint varies, so does a middle that always stands out from the border in the same way. A
nearest-neighbour test of symmetry tells whether the objects have a preferred orientation: if they
have none, a rotated image is as close to the other images as the original is. Burnt-in overlays,
such as scale bars, would pass for an orientation, so they are blanked first.
"""

import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage
from sklearn.metrics import euclidean_distances

from tf_equivariant.core.pictures import median_intensity
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.loading import select
from tf_equivariant.data.regions.hints import region_hint
from tf_equivariant.exploring.state import KnownImages
from tf_equivariant.features.preprocessing import distinct_rows, sample_rows

logger = logging.getLogger(__name__)

# The most images to measure. Comparing every pair takes a time that grows as the square of this.
_SAMPLE = 800
# They are measured at this side, in pixels.
_SIDE = 32
# An image's distance to the others is the mean over this many nearest neighbours.
_NEIGHBOURS = 3
# The standard deviation, in pixels, of a blur that keeps small offsets from counting as distance.
_BLUR = 0.7
# The width, in pixels, over which a circular window fades out the corners.
_WINDOW_FADE = 4

# The share of images that must have the same background. Specimens score 0.85 and more, and
# photographs and satellite tiles 0.3 and less.
_SAME_BACKGROUND = 0.6
# Failing that, this share must have a central object. Crops of cells score 0.92 and more, and even
# photographs of one kind of flower 0.8 and less.
_CENTRAL_OBJECT = 0.85
# The middle is a disc of this radius, in pixels.
_MIDDLE_RADIUS = 9
# It holds an object if it differs from the corners by this many of the image's standard deviations.
_LEAST_CENTRAL_CONTRAST = 0.3
# Objects have a preferred orientation only if both rotations increase distances by these shares.
# A flow cell aligns objects, so that a rotation by 90° matters, and one by 180° does not.
_ORIENTED_AT_90 = 0.3
# Lighting from one side makes a rotation by 180° matter a little, and one by 90° even less.
_ORIENTED_AT_180 = 0.1
# Above this increase, mirror images are unlike the set, as letters are, and training does not flip.
_CHIRAL = 0.25
# The longest side for AEAE, in pixels. It reconstructs every pixel through a narrow code, which
# suits only glyphs and silhouettes.
_LARGEST_GLYPH = 32
# Any of these settings asks for training, which tiles otherwise go without.
_FOR_TRAINING = {"pretrained_share", "flip", "distil", "own_background"}

# Foreground differs from the background by at least this share of the image's greatest contrast.
_FOREGROUND = 0.25
# A detached mark in the margin is an overlay if more than this share of the images have one there,
_LEAST_MARKED = 0.1
# and more than this many images, so that a coincidence in a small set does not count.
_LEAST_MARKED_IMAGES = 3
# Compression and resizing change an opaque overlay's intensities by up to this much, of 255.
_STATIC_TOLERANCE = 2
# An overlay differs from the background by more than this, of 255.
_OVERLAY_CONTRAST = 8
# A static region that covers more than this share of the frame is the subject itself.
_LARGEST_OVERLAY = 0.25
# Resizing blurs an overlay, so this many pixels around it are blanked too.
_OVERLAY_HALO = 2
# If more than this share of the frame were blanked, too little would be left to judge by.
_MOST_BLANKED = 0.8
_EIGHT_CONNECTED = np.ones((3, 3), bool)


class Choice(NamedTuple):
    method: str
    settings: dict[str, Any]  # those that differ from the method's preset
    reason: str  # completes "Chose METHOD, since ..."
    isolated: bool = True  # whether the images show isolated objects, and not scenes
    trains: bool = True  # or else the pretrained encoder is used alone


class FirstLook(NamedTuple):
    choice: Choice
    sample: KnownImages
    seconds_to_read: float  # for one image


class Measurements(NamedTuple):
    """The first three are the increase in an image's distance to its nearest neighbours.

    At 0 the set is symmetric under that transformation; at 0.2 distances grow by a fifth.
    """

    rotated_90: float
    rotated_180: float
    mirrored: float
    same_background: float  # the share of the images whose border has the set's usual intensity
    central_object: float  # the share whose middle differs from the corners in the set's usual way


def choose_recipe(data: DataSettings) -> FirstLook:
    """Measures a sample of the images, and returns the choice and a record of that sample."""
    # Objects are padded unless a fit is given, and the padding would pass for their background.
    fit = "stretch" if data.objects and not (data.fit or data.keep_size) else data.fit
    selection = select(dataclasses.replace(data, image_size=(_SIDE, _SIDE), fit=fit))
    if hint := region_hint(selection.source):
        logger.warning("%s", hint)
    rows = selection.rows[sample_rows(len(selection.rows), _SAMPLE)]
    began = time.perf_counter()
    sample = dataclasses.replace(selection, rows=rows, labelled=None).load()
    seconds = (time.perf_counter() - began) / len(rows)
    sides = sample.survey.tally(lambda form: max(form.height, form.width))
    glyphs = max(sides) <= _LARGEST_GLYPH and sample.format.channels == 1
    choice = _choose(measure(sample.read(slice(None))), glyphs)
    return FirstLook(choice, KnownImages.of(sample, len(selection.rows)), seconds)


def as_asked(choice: Choice, method: str | None, given: Mapping[str, Any]) -> Choice:
    """Returns the images' own choice, unless a `method` or the `given` settings overrule it."""
    if given.get("tiles") and given.get("pretrained") and not (method or _FOR_TRAINING & {*given}):
        # Minutes of training add nothing to textures, and novelty comes from the encoder's patches.
        reason = "its trainer can export the pretrained encoder alone, which suits tiles best"
        return Choice("aetv2", {}, reason, choice.isolated, trains=False)
    if method is None or method == choice.method:
        return choice
    # Images that were taken for scenes have no background in common.
    settings = {} if choice.isolated else {"own_background": True}
    return Choice(method, settings, "you gave it as --method", choice.isolated)


def measure(images: np.ndarray) -> Measurements:
    """Measures images [N, 32, 32, C], with intensities from 0 to 255, ignoring their overlays."""
    images = images[distinct_rows(images)[0]].astype(np.float32)
    border = np.pad(np.zeros((_SIDE - 2, _SIDE - 2), bool), 1, constant_values=True)
    overlay = _find_overlay(images, median_intensity(images[:, border]))
    if overlay.mean() > _MOST_BLANKED or overlay[border].all():
        overlay[:] = False
    # The same places are blanked on every side, or the gap itself would show an orientation.
    blanked = _dihedral_copies(overlay).max(0)
    blanked = overlay if blanked.mean() > _MOST_BLANKED else blanked

    # The opposite pixel stands in for a covered one, so that corners and sides keep their weights.
    uncovered = np.where(overlay[..., None], images[:, ::-1, ::-1], images)
    backgrounds = median_intensity(uncovered[:, border & ~(overlay & overlay[::-1, ::-1])])
    deviations = np.sqrt(np.square(backgrounds - np.median(backgrounds, 0)).mean(1))
    contrast = np.median(np.sqrt(images[:, ~overlay].var(1).mean(1)))
    objects = _centred((images - backgrounds[:, None, None]) * ~blanked[..., None])
    return Measurements(
        rotated_90=_distance_increase(objects, np.rot90(objects, 1, (1, 2))),
        rotated_180=_distance_increase(objects, np.rot90(objects, 2, (1, 2))),
        mirrored=_distance_increase(objects, np.flip(objects, 2)),
        same_background=float((deviations <= contrast / 2).mean()),
        central_object=_central_share(images, ~blanked),
    )


def _choose(found: Measurements, glyphs: bool) -> Choice:
    background = f"{found.same_background:.0%} of the images have the same background"
    is_tinted = found.same_background < _SAME_BACKGROUND
    is_oriented = found.rotated_90 >= _ORIENTED_AT_90 and found.rotated_180 >= _ORIENTED_AT_180
    # Portraits and products have a central object too, but they are upright.
    if is_tinted and (is_oriented or found.central_object < _CENTRAL_OBJECT):
        reason = f"only {background}, which suggests photographs or scenes, not isolated objects"
        return Choice("aetv2", {"pretrained_share": 0.9}, reason, isolated=False)
    if not is_oriented:
        if is_tinted:
            background = (
                f"{found.central_object:.0%} of the images have a central object, on a background "
                "that varies"
            )
        angle = 90 if found.rotated_90 < _ORIENTED_AT_90 else 180
        reason = (
            f"{background}, and the objects have no preferred orientation: "
            f"an image that is rotated by {angle}° still looks like the others"
        )
        return Choice("posefree", {"own_background": True} if is_tinted else {}, reason)
    oriented = (
        "the objects have a preferred orientation: "
        "an image that is rotated by 90° or 180° looks less like the others"
    )
    if glyphs:
        reason = f"{background}, the images are small and greyscale, and {oriented}"
        return Choice("aeae", {}, reason)
    return Choice("aetv2", {"flip": found.mirrored < _CHIRAL}, f"{background}, and {oriented}")


def _central_share(images: np.ndarray, visible: np.ndarray) -> float:
    """Returns the `central_object` of images [N, S, S, C], from their `visible` pixels [S, S]."""
    radii = np.hypot(*np.indices((_SIDE, _SIDE)) - (_SIDE - 1) / 2)
    middle, corners = visible & (radii < _MIDDLE_RADIUS), visible & (radii > _SIDE / 2)
    if not (middle.any() and corners.any()):
        return 0.0
    differences = images[:, middle].mean(1) - np.median(images[:, corners], 1)
    usual = np.median(differences, 0)
    least = _LEAST_CENTRAL_CONTRAST * np.sqrt(images[:, visible].var(1).sum(1))
    return float((differences @ usual > least * np.linalg.norm(usual)).mean())


def _centred(objects: np.ndarray) -> np.ndarray:
    """Centres, blurs and windows each object, so that an offset does not pass for orientation."""
    offsets = np.indices((_SIDE, _SIDE)) - (_SIDE - 1) / 2
    window = np.clip((_SIDE / 2 - np.hypot(*offsets)) / _WINDOW_FADE, 0, 1).astype(np.float32)
    mass = np.abs(objects).sum(3) * window + 1e-6
    centres = np.einsum("nyx,ayx->na", mass, offsets) / mass.sum((1, 2))[:, None]
    moved = [
        ndimage.shift(x, [*-centre, 0], order=1) for x, centre in zip(objects, centres, strict=True)
    ]
    return ndimage.gaussian_filter(np.array(moved), (0, _BLUR, _BLUR, 0)) * window[..., None]


def _distance_increase(images: np.ndarray, changed: np.ndarray) -> float:
    """Returns the geometric mean of the relative increase in distance to the nearest images."""
    if len(images) <= _NEIGHBOURS:
        return 0.0

    def nearest(queries: np.ndarray) -> np.ndarray:
        distances = euclidean_distances(*(x.reshape(len(x), -1) for x in (queries, images)))
        np.fill_diagonal(distances, np.inf)
        return np.sort(distances, 1)[:, :_NEIGHBOURS].mean(1) + 1

    return float(np.expm1(np.log(nearest(changed) / nearest(images)).mean()))


def _find_overlay(images: np.ndarray, backgrounds: np.ndarray) -> np.ndarray:
    """Returns a mask [S, S] of the overlays in images [N, S, S, C], with backgrounds [N, C]."""
    contrast = np.abs(images - backgrounds[:, None, None]).max(3)
    mask = _static_marks(images, contrast) | _marginal_marks(contrast)
    return ndimage.binary_dilation(mask, _EIGHT_CONNECTED, _OVERLAY_HALO)


def _dihedral_copies(square: np.ndarray) -> np.ndarray:
    """Returns the eight rotations and reflections [8, S, S, ...] of an array [S, S, ...]."""
    reflections = square, square.swapaxes(0, 1)
    return np.array([np.rot90(each, k) for each in reflections for k in range(4)])


def _static_marks(images: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Finds small regions that stand out, and are the same in most images, whatever they cover."""
    median = np.median(images, 0)
    matches_median = np.abs(images - median).max(3) <= _STATIC_TOLERANCE
    static = (matches_median & (contrast > _OVERLAY_CONTRAST)).mean(0) > 0.5
    # What is the same on every side, such as a wafer's disc, shows no orientation, and may stay.
    static &= np.abs(median - np.median(_dihedral_copies(median), 0)).max(2) > _OVERLAY_CONTRAST
    regions = ndimage.label(static, _EIGHT_CONNECTED)[0]
    return static & (np.bincount(regions.ravel())[regions] <= _LARGEST_OVERLAY * static.size)


def _marginal_marks(contrast: np.ndarray) -> np.ndarray:
    """Finds where marks recur that do not reach the middle, even if their length or text varies."""
    side = contrast.shape[1]
    middle = slice(side // 4, side - side // 4)
    marked = np.zeros((side, side))
    for each in contrast:
        foreground = each > _FOREGROUND * each.max()
        regions = ndimage.label(foreground, _EIGHT_CONNECTED)[0]
        marked += foreground & ~np.isin(regions, regions[middle, middle])
    # Clutter, such as the red cells around a white one, is as common on every side.
    excess = marked - np.median(_dihedral_copies(marked), 0)
    return excess > max(_LEAST_MARKED * len(contrast), _LEAST_MARKED_IMAGES)
