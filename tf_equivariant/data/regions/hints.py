"""Notices when whole images were given, and regions were probably meant. Use `region_hint`."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.data.dataset import SPLIT_NAMES, Source
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.layout import mask_subject
from tf_equivariant.data.regions.boxes import BOX_HEADINGS
from tf_equivariant.data.regions.detection import contrast_of, label_objects

# The search for annotations looks at this many entries of this many folders, and a file's head.
_MOST_ENTRIES = 200
_MOST_FOLDERS = 60
_HEAD_BYTES = 2**16
# The images in which objects are counted, and the sides in pixels between which that is tried.
_SAMPLED_IMAGES = 5
_SIDES = range(256, 4_097)
# An image holds many objects if it has this many, on a background that is this share of it.
_MANY_OBJECTS = 6
_LEAST_BACKGROUND = 0.5
# That background is even if its noise is at most this share of the objects' contrast.
_MOST_NOISE = 1 / 25


def region_hint(source: Source) -> str | None:
    """Returns advice that names a flag, for a folder that is read without regions."""
    if not isinstance(source, ImageFolder) or source.settings.objects:
        return None
    if place := next(_annotations_near(source), None):
        return (
            "annotations lie beside the images; to work on their objects, and not on whole images, "
            f"give --objects {shlex.quote(str(place))}"
        )
    counts = []
    for frame in source.specimens(np.arange(len(source.catalog)), _SAMPLED_IMAGES):
        labels = np.zeros(1, int)
        if max(frame.values.shape[:2]) in _SIDES and contrast_of(frame).max() >= 1 / _MOST_NOISE:
            labels = label_objects(frame)
        counts.append(labels.max() if np.mean(labels == 0) >= _LEAST_BACKGROUND else 0)
    if counts and (usual := int(np.median(counts))) >= _MANY_OBJECTS:
        seen = f"the images seem to hold about {usual} objects each"
        return f"{seen}; to work on those, give --objects auto"
    return None


def _annotations_near(source: ImageFolder) -> Iterator[Path]:
    """Yields annotations of these very images, in their folder, below it, or beside it."""
    data = Path(source.settings.data)
    stems = {Path(name).stem for name in source.files}
    if source.masks:
        yield data / os.path.commonpath([Path(name).parent for name in source.masks])
    start = data if data.is_dir() else data.parent
    above = Path(os.path.normpath(start / ".."))
    folders = [start, above]
    for folder in itertools.islice(folders, _MOST_FOLDERS):
        with suppress(OSError, UserError), os.scandir(folder) as entries:
            for entry in sorted(itertools.islice(entries, _MOST_ENTRIES), key=lambda x: x.name):
                path = Path(entry.path)
                if entry.is_dir():
                    is_near = (
                        len(
                            path.relative_to(start if folder.is_relative_to(start) else above).parts
                        )
                        <= 2
                    )
                    folders += (
                        [path] if is_near and path not in folders and entry.name[0] != "." else []
                    )
                elif entry.is_file() and (place := _annotation_at(path, stems, start)):
                    yield place


def _annotation_at(path: Path, stems: set[str], images: Path) -> Path | None:
    """Returns what to give as `--objects`, if this file annotates one of the images."""
    suffix = path.suffix.lower()
    if suffix in (".png", ".tif", ".tiff") and not path.is_relative_to(images):
        subject, is_marked = mask_subject(f"{path.parent.name}/{path.name}")
        return path.parent if is_marked and Path(subject).name in stems else None
    is_own = suffix in (".xml", ".txt") and path.stem in stems
    if not (is_own or suffix in (".json", ".csv")):
        return None
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
    if is_own:
        words = head.partition("\n")[0].split()
        is_yolo = len(words) >= 5 and all(x.replace(".", "").isdecimal() for x in words)
        # The other splits' annotations lie beside this one's.
        folder = path.parent.parent if path.parent.name.lower() in SPLIT_NAMES else path.parent
        return folder if is_yolo or "<bndbox>" in head else None
    headings = set(re.findall(r"\w+", head.partition("\n")[0].lower()))
    # A table with an `id` is a result about regions, and not their source.
    is_table = suffix == ".csv" and {*BOX_HEADINGS} <= headings and "id" not in headings
    names = (Path(name).stem for name in re.findall(r'[^",;\t\n\\]+\.\w{3,4}\b', head))
    return path if (is_table or '"file_name"' in head) and not stems.isdisjoint(names) else None
