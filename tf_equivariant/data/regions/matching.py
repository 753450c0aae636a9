"""Finds the frame that each annotation is for. Use `match_frames`.

An annotation may name its image by a path on another machine, or by its own name, which has another
ending and lies in a parallel folder. So only the ends of the two paths can be compared.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.data.dataset import SPLIT_NAMES
from tf_equivariant.data.id_matching import file_and_frame, has_image_ending, path_in_url
from tf_equivariant.data.layout import without_ending, without_image_word
from tf_equivariant.data.regions.annotations import Annotation

# The folders of the data's own path that are compared, as in day2/images.
_DEPTH = 3
# Label Studio puts this before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")


class _Fit(NamedTuple):
    annotation: Annotation
    depth: int  # how many folders the two paths share at their ends
    beyond: list[str]  # the annotation's folders above those


def match_frames(
    annotations: Sequence[Annotation], frames: np.ndarray, root: Path
) -> dict[int, list[Annotation]]:
    """Returns each frame's annotations by its row, and gives the doubtful ones a `fault`.

    A name fits the frames, which lie below `root`, that share the longest end of its path. So
    `labels/val/a` fits `images/val/a.jpg`, and `labels/train/a` does not.
    """
    rows_of, paths = defaultdict[str, set[int]](set), [f"{root.as_posix()}/{x}" for x in frames]
    for row, path in enumerate(paths):
        file, number = file_and_frame(path)
        folder, base = posixpath.split(without_ending(file))
        for name in file, f"{folder}/{base}", f"{folder}/{without_image_word(base)}":
            for tail in _tails(
                name + ("" if number is None else f"#{number}"), _DEPTH + frames[row].count("/")
            ):
                rows_of[tail].add(row)

    fits = defaultdict[int, list[_Fit]](list)
    for each in annotations:
        found = ((name, x) for name in _spellings(each.image) for x in _tails(name) if x in rows_of)
        name, tail = next(found, ("", ""))
        if not tail:
            _disown(each)
            continue
        # A path from the data's own folder means that one, whatever lies in its subfolders.
        depth, rows = tail.count("/"), sorted(rows_of[tail])
        rows = [row for row in rows if frames[row].count("/") == name.count("/") == depth] or rows
        if len(rows) > 1:
            each.fault = f"it could be for {frames[rows[0]]} or {frames[rows[1]]}"
        for row in rows:
            fits[row].append(_Fit(each, depth, _tails(name)[0].split("/")[: -depth - 1]))

    deepest = defaultdict[str, int](int)  # By a folder of frames.
    for row, candidates in fits.items():
        folder = posixpath.dirname(frames[row])
        deepest[folder] = max(deepest[folder], *(fit.depth for fit in candidates))
    matched = defaultdict[int, list[Annotation]](list)
    for row, candidates in fits.items():
        best, split = max(fit.depth for fit in candidates), _split_of(paths[row].split("/")[:-1])
        for each, depth, beyond in candidates:
            is_of_other_folder = beyond and depth < deepest[posixpath.dirname(frames[row])]
            is_of_other_split = split and not depth and _split_of(beyond[-1:]) not in ("", split)
            if depth < best or is_of_other_folder or is_of_other_split:
                _disown(each)
            else:
                matched[row].append(each)
    return dict(matched)


def _disown(annotation: Annotation) -> None:
    absent = f"it is for {annotation.image}, which is not among the images"
    annotation.fault = annotation.fault or absent


def _spellings(name: str) -> Iterator[str]:
    """Yields what an annotation's name may stand for, the most literal first."""
    for each in name, path_in_url(name), _UPLOAD_PREFIX.sub("", path_in_url(name)):
        each = each.replace("\\", "/")
        yield each
        yield without_ending(each) if has_image_ending(each) else each.removesuffix(".ome")


def _split_of(folders: Sequence[str]) -> str:
    """Returns the split that one of the last two folders is named after, or ""."""
    return next((SPLIT_NAMES[x] for x in map(str.lower, folders[:-3:-1]) if x in SPLIT_NAMES), "")


def _tails(name: str, most_folders: int | None = None) -> list[str]:
    """Returns "a/b/c", "b/c" and "c" for "A/B/C"."""
    parts = unicodedata.normalize("NFC", name).casefold().strip().split("/")
    parts = parts if most_folders is None else parts[-most_folders - 1 :]
    return ["/".join(parts[start:]) for start in range(len(parts))]
