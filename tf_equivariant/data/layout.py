"""Listing a folder's images, and reading splits and classes from their paths.

`images_and_masks` finds the image files and sets segmentation masks apart, `image_files` does so
with a warning, and `catalog_of` interprets a layout such as `SPLIT/CLASS/NAME.png`.
"""

import logging
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import real
from tf_equivariant.core.storage import read_json
from tf_equivariant.data.dataset import SPLIT_NAMES, Catalog, encode_labels, evenly_spaced
from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.data.io import UnreadableImage, is_image, open_stack

logger = logging.getLogger(__name__)

# Operating systems and file servers leave these among the images.
_HIDDEN = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db"}
# Folders with these names hold images, and are not classes.
_CONTAINERS = {"images", "image", "imgs", "img"}

# What Cellpose, ilastik, MVTec AD, ISIC, VOC and others call a mask, or a folder of masks.
_MASK_WORDS = (
    r"(?:cp_|simple )?(?:masks?|labels?|seg|segmentations?(?:class|object)?|annotations?|trimaps?"
    r"|gt|ground[ _-]?truth|object (?:identities|predictions))"
)
_SUFFIXED = re.compile(rf"(?P<stem>.+?)(?P<word>[ ._-]{_MASK_WORDS})(?:[ _-]?\d+)?", re.IGNORECASE)
_PREFIXED = re.compile(rf"(?P<word>{_MASK_WORDS}[ ._-])(?P<stem>.+)", re.IGNORECASE)
_FOLDER = re.compile(rf"(?:^|/)((?:[^/]*[ _-])?{_MASK_WORDS})/", re.IGNORECASE)
# Pairs such as 7_img.tif and 7_mask.tif name the image's role too.
_IMAGE_WORD = re.compile(r"^(?:image|img|raw)[ ._-]|[ ._-](?:image|img|raw|sat)$", re.IGNORECASE)
_ENDING = re.compile(r"(?:\.ome)?\.[^.]+$", re.IGNORECASE)
# This many files of one naming pattern speak for the rest, if they agree.
_SAMPLED_MASKS = 16
# A semantic mask has up to this many values.
_MOST_MASK_CLASSES = 8
# An instance mask, or one saved as JPEG, has more, but this fraction of it is in flat regions.
_LEAST_FLAT_FRACTION = 0.7


def image_files(root: Path) -> list[str]:
    """Returns the relative paths of the images below a folder, in order, and warns of any masks."""
    names, masks = images_and_masks(root)
    if masks:
        logger.warning("%s", describe_masks(masks))
    return names


def images_and_masks(root: Path, keep_masks: bool = False) -> tuple[list[str], dict[str, str]]:
    """Returns the images' relative paths, in order; and each mask left out, with its image."""
    names = _without_side_arrays(list(walk(root)))
    masks = {} if keep_masks else _find_masks(root, names)
    return [name for name in names if name not in masks], masks


def read_file_list(path: Path) -> tuple[list[str], np.ndarray | None]:
    """Returns the relative paths that `--files` lists, in its order, and any labels."""
    listing = read_json(path)
    files, labels = listing.get("files"), listing.get("labels")
    if not isinstance(files, list) or not all(isinstance(name, str) for name in files):
        raise UserError(f'{path} must list names, as in {{"files": ["a.png", "b/c.png"]}}')
    files = [posixpath.normpath(name) for name in files]
    if outside := next((name for name in files if name.startswith(("/", "../"))), None):
        raise UserError(f"{path} names {outside}; give each path from within the --data folder")
    if len(set(files)) < len(files):
        raise UserError(f"{path} names {Counter(files).most_common(1)[0][0]} more than once")
    return files, None if labels is None else np.array(labels)


def present_files(root: Path, ids: Iterable[str]) -> list[str]:
    """Returns the files below `root` that hold the images of these ids, each once."""
    # A feature file may come from anyone, and must not reach outside its folder.
    inside = (name for name in ids if not name.startswith("/") and ".." not in name.split("/"))
    names = dict.fromkeys(each for name in inside for each in (name, file_and_frame(name)[0]))
    return [name for name in names if os.path.isfile(f"{root}/{name}")]  # noqa: PTH113 (faster)


def describe_masks(masks: dict[str, str]) -> str:
    """Returns a line about the masks that were left out, of which there must be some."""
    mask, image = min(masks.items())
    count = counted(len(masks), "segmentation mask")
    return f"left out {count}, such as {mask}, which belongs to {image}"


def catalog_of(ids: list[str]) -> Catalog:
    """Takes splits from the top folders if they are named so, and classes from the next level."""
    shared: dict[str, str] = {}  # One string for each folder, however many files it has.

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
    containers = {
        (top, name)
        for top, name in pairs
        if by_split and top in lone and name.lower() in _CONTAINERS
    }
    classes = ["" if pair in containers else pair[1] for pair in zip(tops, classes, strict=True)]
    several = len(set(classes) - {""}) > 1
    labels = encode_labels([name or None for name in classes] if several else [])
    splits = np.array([split_of[top] for top in tops], object) if by_split else None
    return Catalog(np.array(ids, object), *labels, splits)


def mask_subject(name: str) -> tuple[str, bool]:
    """Returns the path, less its ending, of a mask's image; and whether it is named as a mask."""
    folder, stem = posixpath.split(without_ending(name))
    match = _SUFFIXED.fullmatch(stem) or _PREFIXED.fullmatch(stem)
    return posixpath.join(folder, match["stem"] if match else stem), bool(
        match or _FOLDER.search(name)
    )


def without_ending(name: str) -> str:
    """Returns a/b for a/b.png, and for a/b.ome.tif."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, _ENDING.sub("", base))


def without_image_word(stem: str) -> str:
    """Returns the 7 of 7_img, which its mask may share."""
    return _IMAGE_WORD.sub("", stem)


def walk(
    folder: Path,
    is_wanted: Callable[[str], bool] = is_image,
    prefix: str = "",
    ancestors: frozenset[Path] = frozenset(),
) -> Iterator[str]:
    """Yields the relative paths of the wanted files, in order. It follows links, but not cycles."""
    if (place := real(folder)) in ancestors:
        return
    with os.scandir(folder) as entries:
        found = sorted(filter(None, map(_listed, entries)))
    for name, is_folder in found:
        if name.startswith(".") or name in _HIDDEN:
            continue
        if is_folder:
            try:
                yield from walk(folder / name, is_wanted, f"{prefix}{name}/", ancestors | {place})
            except PermissionError:
                yield prefix + name  # It is reported as unreadable, as a file would be.
        elif is_wanted(f"{folder}/{name}"):
            yield prefix + name


def _listed(entry: os.DirEntry[str]) -> tuple[str, bool] | None:
    """Returns its name and whether it is a folder; or None for a pipe or device, which blocks."""
    if entry.is_symlink() and not Path(entry).exists():
        return entry.name, False  # It dangles or loops, and will be reported.
    return (entry.name, entry.is_dir()) if entry.is_file() or entry.is_dir() else None


def _without_side_arrays(names: list[str]) -> list[str]:
    arrays = [name for name in names if name.lower().endswith(".npy")]
    if not arrays or 2 * len(arrays) > len(names):
        return names
    # Beside pictures, these are labels, masks or features.
    logger.info(
        "%d .npy files, such as %s, lie among pictures and are not read.", len(arrays), arrays[0]
    )
    return [name for name in names if not name.lower().endswith(".npy")]


def _find_masks(root: Path, names: Sequence[str]) -> dict[str, str]:
    """Returns, for each mask among these paths below `root`, the path of its image.

    A mask is named after an image, as `NAME_masks.tif` or `masks/NAME.png` is, and is piecewise
    constant. So `anna_mask.jpg` beside `anna.jpg` is kept if it is a photograph.
    """
    found: dict[str, str] = {}
    for word, pairs in _named_as_masks(names).items():
        found |= _confirmed(root, pairs, by_folder=word.endswith("/"))
    return found


def _confirmed(root: Path, pairs: dict[str, str], by_folder: bool) -> dict[str, str]:
    """Returns those pairs of one naming pattern whose pixels show a mask."""

    def is_mask(name: str) -> bool:
        # Drawings are flat too, and "masks" may be one of their classes.
        return _is_flat(root / name) and not (by_folder and _is_flat(root / pairs[name]))

    verdicts = set(map(is_mask, evenly_spaced(np.array(list(pairs), object), _SAMPLED_MASKS)))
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
    is_mostly_flat = np.count_nonzero(flat) >= _LEAST_FLAT_FRACTION * flat.size
    return bool(is_mostly_flat or len(np.unique(values)) <= _MOST_MASK_CLASSES)
