"""Label masks, as Cellpose, StarDist and ilastik write them, and the regions of a label image."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from tf_equivariant.core.pictures import border_pixels
from tf_equivariant.data.io import UnreadableImage, open_stack
from tf_equivariant.data.regions.boxes import Found

# A mask's values are classes, and not objects, if they have this many pieces each on average.
_PIECES_OF_A_CLASS = 2
# So are this many values at most, if one has a box of this many times its pieces' boxes.
_MOST_CLASSES = 8
_LARGEST_SPREAD = 3
# A binary mask that was antialiased, or saved as JPEG, has at least this many values.
_LEAST_BLURRED_VALUES = 16


def read_mask(path: Path, number: int | None) -> np.ndarray:
    """Returns labels [H, W], with 0 for the background and each object's number from 1.

    Objects are in the order of their values. In a mask of classes, each piece is an object.
    `number` is the page to read, for the frame of a stack.
    """
    from skimage import measure

    with open_stack(path) as stack:
        if stack.count > 1 if number is None else number >= stack.count:
            raise UnreadableImage(
                path, "it has another number of pages than its image; see --frames"
            )
        values = stack.frame(number or 0)
        values = values[..., : values.shape[2] - stack.alpha]
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise UnreadableImage(path, "it holds probabilities; export a label image")
    if (values == values[..., :1]).all():
        plane = values[..., 0].astype(np.int64)
    elif values.shape[2] == 3:  # Each colour is a label.
        plane = values.astype(np.int64) @ np.array([1 << 32, 1 << 16, 1], np.int64)
    else:
        raise UnreadableImage(path, f"it has {values.shape[2]} channels; export a label image")
    present, labels, counts = np.unique(plane, return_inverse=True, return_counts=True)
    # No object's number covers as much as the white of a blurred binary mask does.
    is_mostly_white = present[-1] == 255 and counts[-1] > counts[present > 127].sum() / 4
    if is_mostly_white and len(present) >= _LEAST_BLURRED_VALUES:
        return measure.label(plane > 127)
    # ilastik numbers its classes from 1, and the background is whichever surrounds the rest.
    background = (
        np.searchsorted(present, 0) if 0 in present else np.bincount(border_pixels(labels)).argmax()
    )
    labels = np.where(labels == background, 0, labels + (labels < background))
    pieces = measure.label(labels)
    return pieces if _holds_classes(labels, pieces) else labels


def _holds_classes(labels: np.ndarray, pieces: np.ndarray) -> bool:
    """Returns whether a mask's values [H, W] are classes, given their connected pieces [H, W]."""
    if pieces.max() >= _PIECES_OF_A_CLASS * labels.max():
        return True
    if labels.max() > _MOST_CLASSES:
        return False
    # The pieces of one object lie together, so its box is little larger than theirs.
    whole, parts = (regions_of(each).boxes[:, 2:].prod(1) for each in (labels, pieces))
    owners = ndimage.maximum(labels, pieces, np.arange(len(parts)) + 1)
    return bool((whole > _LARGEST_SPREAD * np.bincount(np.array(owners, int), parts)[1:]).any())


def regions_of(labels: np.ndarray) -> Found:
    """Returns the objects of labels [H, W], in which every number up to the highest occurs."""
    windows = ndimage.find_objects(labels)
    boxes = [(x.start, y.start, x.stop - x.start, y.stop - y.start) for y, x in windows]
    size, areas = (labels.shape[1], labels.shape[0]), np.bincount(labels.ravel())[1:]
    return Found(size, np.arange(len(boxes)), np.array(boxes, int).reshape(-1, 4), areas)
