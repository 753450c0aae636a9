"""Finds the segmentation masks among a folder's files, by their names and then their pixels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tf_equivariant.data.readers import UnreadableImage, open_stack
from tf_equivariant.data.source import spread
from tf_equivariant.wording import counted

# What Cellpose, ilastik, MVTec AD, ISIC, VOC and others call a mask, or a folder of masks.
_WORDS = (
    r"(?:cp_|simple )?(?:masks?|labels?|seg|segmentations?(?:class|object)?|annotations?|trimaps?"
    r"|gt|ground[ _-]?truth)"
)
_SUFFIXED = re.compile(rf"(?P<stem>.+?)(?P<word>[ ._-]{_WORDS})(?:[ _-]?\d+)?", re.IGNORECASE)
_PREFIXED = re.compile(rf"(?P<word>{_WORDS}[ ._-])(?P<stem>.+)", re.IGNORECASE)
_FOLDER = re.compile(rf"(?:^|/)((?:[^/]*[ _-])?{_WORDS})/", re.IGNORECASE)
# Pairs such as 7_img.tif and 7_mask.tif name the image's role too.
_IMAGE_WORD = re.compile(r"^(?:image|img|raw)[ ._-]|[ ._-](?:image|img|raw|sat)$", re.IGNORECASE)
_ENDING = re.compile(r"(?:\.ome)?\.[^.]+$", re.IGNORECASE)
# This many files of one naming pattern speak for the rest, if they agree.
_SAMPLE = 16
# A mask has a few classes, or else (instances, JPEG) this share of its pixels is in flat regions.
_MOST_CLASSES = 8
_LEAST_FLAT_SHARE = 0.7


def find_masks(root: Path, names: Sequence[str]) -> dict[str, str]:
    """Returns, for each mask among these paths below `root`, the path of its image.

    A mask is named after an image, as `NAME_masks.tif` or `masks/NAME.png` is, and is piecewise
    constant. So `anna_mask.jpg` beside `anna.jpg` is kept if it is a photograph.
    """
    found: dict[str, str] = {}
    for word, pairs in _named_as_masks(names).items():
        found |= _confirmed(root, pairs, by_folder=word.endswith("/"))
    return found


def describe_masks(masks: dict[str, str]) -> str:
    """Returns a line about the result of `find_masks`, which must not be empty."""
    mask, image = min(masks.items())
    count = counted(len(masks), "segmentation mask")
    return f"left out {count}, such as {mask}, which belongs to {image}"


def _confirmed(root: Path, pairs: dict[str, str], by_folder: bool) -> dict[str, str]:
    """Returns those pairs of one naming pattern whose pixels show a mask."""

    def is_mask(name: str) -> bool:
        # Drawings are flat too, and "masks" may be one of their classes.
        return _is_flat(root / name) and not (by_folder and _is_flat(root / pairs[name]))

    verdicts = set(map(is_mask, spread(np.array(list(pairs), object), _SAMPLE)))
    if len(verdicts) == 1:
        return pairs if verdicts.pop() else {}
    return {name: image for name, image in pairs.items() if is_mask(name)}


def _named_as_masks(names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Returns pairs of a mask's path and its image's, by the word that marks the mask."""
    images: dict[str, str] = {}
    marked = []
    for name in names:
        stem = _ENDING.sub("", name.rpartition("/")[2])
        if match := _SUFFIXED.fullmatch(stem) or _PREFIXED.fullmatch(stem):
            marked.append((match["word"], name, match["stem"]))
        elif match := _FOLDER.search(name):
            marked.append((f"{match[1]}/", name, stem))
        else:
            images[stem] = images[_IMAGE_WORD.sub("", stem)] = name
    pairs = defaultdict[str, dict[str, str]](dict)
    for word, name, stem in marked:
        if stem in images:
            pairs[word][name] = images[stem]
    return pairs


def _is_flat(path: Path) -> bool:
    """Returns whether a file's first frame is piecewise constant."""
    try:
        with open_stack(path) as stack:
            values = stack.frame(0)
    except UnreadableImage:
        return False  # It stays, so that it is reported.
    corner = values[:-1, :-1]
    flat = ((corner == values[1:, :-1]) & (corner == values[:-1, 1:])).all(2)
    is_mostly_flat = np.count_nonzero(flat) >= _LEAST_FLAT_SHARE * flat.size
    return bool(is_mostly_flat or len(np.unique(values)) <= _MOST_CLASSES)
