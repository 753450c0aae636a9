"""Which files in a folder are images, and what their places say of them."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.labels import SPLIT_NAMES, encode_labels
from tf_equivariant.data.masks import describe_masks, find_masks
from tf_equivariant.data.readers import is_image
from tf_equivariant.paths import real

logger = logging.getLogger(__name__)

_HIDDEN = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db"}
_HOLDERS = {"images", "image", "imgs", "img"}


def image_files(root: Path) -> list[str]:
    """Returns the relative paths of the images below a folder, in order, and warns of any masks."""
    names, masks = images_and_masks(root)
    if masks:
        logger.warning("%s", describe_masks(masks))
    return names


def images_and_masks(root: Path, keep_masks: bool = False) -> tuple[list[str], dict[str, str]]:
    """Returns the images' relative paths, in order; and each mask left out, with its image."""
    names = _without_side_arrays(list(_walk(root, "", frozenset())))
    masks = {} if keep_masks else find_masks(root, names)
    return [name for name in names if name not in masks], masks


def _without_side_arrays(names: list[str]) -> list[str]:
    arrays = [name for name in names if name.lower().endswith(".npy")]
    if not arrays or 2 * len(arrays) > len(names):
        return names
    # Beside pictures, these are labels, masks or features.
    logger.info(
        "%d .npy files, such as %s, lie among pictures and are not read.", len(arrays), arrays[0]
    )
    return [name for name in names if not name.lower().endswith(".npy")]


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yields images' relative paths, in order. It follows links, but not round in circles."""
    if (place := real(folder)) in ancestors:
        return
    with os.scandir(folder) as entries:
        found = sorted(filter(None, map(_listed, entries)))
    for name, is_folder in found:
        if name.startswith(".") or name in _HIDDEN:
            continue
        if is_folder:
            try:
                yield from _walk(folder / name, f"{prefix}{name}/", ancestors | {place})
            except PermissionError:
                yield prefix + name  # To be named among the unusable, as a file would be.
        elif is_image(f"{folder}/{name}"):
            yield prefix + name


def _listed(entry: os.DirEntry[str]) -> tuple[str, bool] | None:
    """Returns its name and whether it is a folder; or None for a pipe or device, which blocks."""
    if entry.is_symlink() and not Path(entry).exists():
        return entry.name, False  # It dangles or loops, and will be reported.
    return (entry.name, entry.is_dir()) if entry.is_file() or entry.is_dir() else None


def catalog_of(ids: list[str]) -> Catalog:
    """Takes splits from the top folders if they are named so, and classes from the next level."""
    shared: dict[str, str] = {}

    def folder(name: str, depth: int) -> str:
        parts = name.split("/")[:-1]
        return shared.setdefault(parts[depth], parts[depth]) if depth < len(parts) else ""

    tops = [folder(name, 0) for name in ids]
    split_of = {top: SPLIT_NAMES.get(top.lower(), top or "other") for top in set(tops)}
    named = [top for top in split_of if top.lower() in SPLIT_NAMES]
    nested = {top for top, name in zip(tops, ids, strict=True) if folder(name, 1)}
    # One such name among folders like it is a class: trains, beside cars and buses.
    by_split = len(named) > 1 or (bool(named) and {*named} in (set(tops) - {""}, nested))
    classes = [folder(name, 1) for name in ids] if by_split else tops
    # A split's only folder may just hold its images, as in val/images beside train/CLASS.
    pairs = set(zip(tops, classes, strict=True))
    lone = {top for top, count in Counter(top for top, name in pairs if name).items() if count == 1}
    plain = {
        (top, name) for top, name in pairs if by_split and top in lone and name.lower() in _HOLDERS
    }
    classes = ["" if pair in plain else pair[1] for pair in zip(tops, classes, strict=True)]
    several = len(set(classes) - {""}) > 1
    labels = encode_labels([name or None for name in classes] if several else [])
    splits = np.array([split_of[top] for top in tops], object) if by_split else None
    return Catalog(np.array(ids, object), *labels, splits)
