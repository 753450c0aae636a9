"""Lists the regions of a folder's frames. Use `find_regions`.

What has to be decoded to be listed, such as a mask, is cached until its file changes.
"""

import dataclasses
import functools
import hashlib
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.hardware import THREADS
from tf_equivariant.core.paths import real
from tf_equivariant.data.cache import cache_folder
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.io import UnreadableImage
from tf_equivariant.data.io.stack import PIXEL_LIMIT, TOO_MANY_PIXELS
from tf_equivariant.data.regions.annotations import Annotation, read_annotations
from tf_equivariant.data.regions.boxes import Found, Size
from tf_equivariant.data.regions.canvas import Canvas, canvas_size, open_unassisted
from tf_equivariant.data.regions.detection import label_objects
from tf_equivariant.data.regions.masks import read_mask, regions_of
from tf_equivariant.data.regions.matching import match_frames
from tf_equivariant.data.regions.tiles import find_tiles, tile_count

# The catalog holds every region's id, at about 200 bytes each.
MAX_REGIONS = 5_000_000
# A frame with more objects than this is noise, or a photograph that was taken for a mask.
MAX_OBJECTS_IN_FRAME = 100_000
# Raise this when the detector, the tiling or the reading of masks gives other regions.
_VERSION = 1
# A box may pass the frame's edge by this many pixels without remark, since tools count differently.
_OVERSHOOT = 1
# The frames that are searched between two commits to the cache.
_GROUP = 4 * THREADS


@dataclasses.dataclass
class Listing:
    # If the regions have masks: from a frame's row to its labels [H, W], which are N + 1.
    labels_of: Callable[[int], np.ndarray] | None = None
    version_of: Callable[[int], str] = lambda row: ""  # changes whenever those labels' file does
    # By the frame's row, for each frame that could be used.
    found: dict[int, Found] = dataclasses.field(default_factory=dict)
    # Why each frame, annotation or box was skipped.
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    # The ids of the boxes that were cut to their frames.
    clipped: set[str] = dataclasses.field(default_factory=set)
    notes: list[str] = dataclasses.field(default_factory=list)


def find_regions(folder: ImageFolder) -> Listing:
    """Returns what `--objects` or `--tiles` of the folder's settings asks for."""
    settings = folder.settings
    if settings.tiles:
        return _tiled(folder, settings.tiles)
    if settings.objects != "auto":
        annotations = read_annotations(Path(str(settings.objects)))
        _check_count(sum(len(each.corners) for each in annotations), "give fewer annotations")
        return _annotated(folder, annotations)

    def labels_of(row: int) -> np.ndarray:
        canvas = _listed_canvas(folder, row)
        if canvas.size[0] * canvas.size[1] > PIXEL_LIMIT:
            raise UnreadableImage(row, TOO_MANY_PIXELS)
        return label_objects(canvas.whole())

    listing = Listing(labels_of)
    _add_cached(
        listing, folder, range(len(folder.catalog)), "auto", lambda x: regions_of(labels_of(x))
    )
    return listing


def _listed_canvas(folder: ImageFolder, row: int) -> Canvas:
    return open_unassisted(*folder.place(row), folder.frames, folder.settings.no_data)


def _tiled(folder: ImageFolder, side: int) -> Listing:
    listing = Listing()
    sizes = _sizes(folder, range(len(folder.catalog)), listing)
    total = sum(tile_count(size, side) for size in sizes.values())
    _check_count(total, "give larger --tiles")

    def find(row: int) -> Found:
        return find_tiles(_listed_canvas(folder, row), side)

    _add_cached(listing, folder, list(sizes), f"tiles {side}", find)
    if empty := sum(tile_count(x.size, side) - len(x.boxes) for x in listing.found.values()):
        listing.notes.append(f"left out {counted(empty, 'empty tile')}, of {total:,}")
    # A failed lamp or a missing part must not pass for a frame with nothing wrong in it.
    if blank := [folder.catalog.ids[row] for row, x in listing.found.items() if not len(x.boxes)]:
        frames = counted(len(blank), "frame is", "frames are")
        listing.notes.append(f"{frames} blank, such as {min(blank)}; such a frame has no row")
    return listing


def _annotated(folder: ImageFolder, annotations: list[Annotation]) -> Listing:
    names = folder.catalog.ids
    masks = {real(each.mask) for each in annotations if each.mask}
    rows = [x for x in range(len(names)) if not masks or real(folder.place(x)[0]) not in masks]
    # One mask file serves all the frames of a stack.
    subjects, of_subject = np.unique(
        folder.files[rows] if masks else names[rows], return_inverse=True
    )
    matched = match_frames(annotations, subjects, folder.root)
    if not matched:
        first = annotations[0] if annotations else Annotation("", "it", fault="it lists no image")
        raise UserError(
            f"--objects {folder.settings.objects} has no annotation of these images, whose names "
            f"are like {names[0]}; {first.origin}: {first.fault}"
        )
    own = {row: matched[at] for row, at in zip(rows, of_subject, strict=True) if at in matched}

    def labels_of(row: int) -> np.ndarray:
        return read_mask(Path(str(own[row][0].mask)), folder.place(row)[1])

    def version_of(row: int) -> str:
        stat = (path := Path(str(own[row][0].mask))).stat()
        return f"{real(path)} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"

    listing = Listing(labels_of, version_of) if masks else Listing()
    listing.faults.update({each.origin: each.fault for each in annotations if each.fault})
    sizes, masked = _sizes(folder, rows, listing), []
    for row, size in sizes.items():
        if row not in own:
            listing.found[row] = Found(size, np.zeros(0, int), np.zeros((0, 4), int))
        elif len(own[row]) > 1:
            both = " and ".join(each.origin for each in own[row][:2])
            listing.faults[names[row]] = f"both {both} are for it; give --objects only one of them"
        elif not (annotation := own[row][0]).fault:
            if annotation.mask:
                masked.append(row)
            elif annotation.size not in (None, size):
                listing.faults[annotation.origin] = _other_size(annotation.size or size, size)
            else:
                listing.found[row] = _boxed(annotation, size, names[row], listing)

    def in_mask(row: int) -> Found:
        try:
            found = regions_of(labels_of(row))
        except UnreadableImage as error:
            raise UnreadableImage(row, f"its mask {own[row][0].origin}: {error.reason}") from error
        if found.size != sizes[row]:
            fault = _other_size(found.size, sizes[row])
            raise UnreadableImage(row, f"its mask {own[row][0].origin}: {fault}")
        return found

    _add_cached(listing, folder, masked, "mask", in_mask)
    if bare := [names[row] for row in sizes if row not in own]:
        listing.notes.append(
            f"{counted(len(bare), 'frame has', 'frames have')} no annotation, such as {bare[0]}; "
            "such a frame counts as holding nothing"
        )
    return listing


def _boxed(annotation: Annotation, size: Size, frame: str, listing: Listing) -> Found:
    """Rounds the boxes to pixels and cuts them to the frame. It notes those that are amiss."""
    limits = np.tile(size, 2)
    corners = np.reshape(annotation.corners, (-1, 4)) * (limits if annotation.is_relative else 1)
    # The offset keeps a half on one side, whatever digits another format has rounded it to.
    corners = np.floor(np.nan_to_num(corners) + 0.51)
    inside = corners.clip(0, limits).astype(int)
    boxes = np.hstack([inside[:, :2], inside[:, 2:] - inside[:, :2]])
    is_kept, has_area = (boxes[:, 2:] > 0).all(1), (corners[:, 2:] > corners[:, :2]).all(1)
    for number in np.flatnonzero(~is_kept):
        fault = (
            f"lies outside the frame of {size[0]}×{size[1]}" if has_area[number] else "has no area"
        )
        listing.faults[f"{frame}#{number}"] = f"its box in {annotation.origin} {fault}"
    is_cut = is_kept & (np.abs(corners - inside).max(1, initial=0) > _OVERSHOOT)
    listing.clipped.update(f"{frame}#{number}" for number in np.flatnonzero(is_cut))
    kept = np.flatnonzero(is_kept)
    areas = (
        None if None in annotation.areas else np.array(annotation.areas).round().astype(int)[kept]
    )
    return Found(size, kept, boxes[kept], areas, [annotation.classes[number] for number in kept])


def _other_size(annotated: Size, size: Size) -> str:
    return "it is for an image of {}×{}, and the frame has {}×{}".format(*annotated, *size)


def _sizes(folder: ImageFolder, rows: Iterable[int], listing: Listing) -> dict[int, Size]:
    """Returns the size of each frame that can be opened, and notes the others."""
    sizes, of_file = {}, functools.lru_cache(1)(canvas_size)
    for row in rows:
        try:
            sizes[row] = of_file(folder.place(row)[0])
        except UnreadableImage as error:
            listing.faults[folder.catalog.ids[row]] = error.reason
    return sizes


def _add_cached(
    listing: Listing,
    folder: ImageFolder,
    rows: Sequence[int],
    kind: str,
    find: Callable[[int], Found],
) -> None:
    """Adds `find` of each frame to the listing, from the cache or in threads."""

    def attempt(row: int) -> Found | str:
        try:
            found = find(row)
        except UnreadableImage as error:
            return error.reason
        if found.areas is not None and len(found.boxes) > MAX_OBJECTS_IN_FRAME:
            return f"it has over the limit of {MAX_OBJECTS_IN_FRAME:,} objects"
        return found

    cache_folder().mkdir(parents=True, exist_ok=True)
    reading = folder.frames, folder.settings.no_data
    digest = hashlib.sha256(ascii((_VERSION, str(folder.root), kind, *reading)).encode())
    path = cache_folder() / f"regions-{digest.hexdigest()[:16]}.sqlite"
    with closing(sqlite3.connect(path, timeout=600)) as cache, ThreadPoolExecutor(THREADS) as pool:
        cache.execute("CREATE TABLE IF NOT EXISTS frames (key UNIQUE, found)")
        keys = {row: ascii((folder.version(row), listing.version_of(row))) for row in rows}
        for row, key in keys.items():
            if stored := cache.execute("SELECT found FROM frames WHERE key = ?", [key]).fetchone():
                listing.found[row] = _unpacked(stored[0])
        total = sum(len(found.boxes) for found in listing.found.values())
        _check_count(total, "give fewer frames at a time")
        missing = [row for row in rows if row not in listing.found]
        # A few at a time, so that Ctrl-C is obeyed and loses little.
        groups = [missing[at : at + _GROUP] for at in range(0, len(missing), _GROUP)]
        for group in progress.bar("finding regions", groups):
            results = dict(zip(group, pool.map(attempt, group), strict=True))
            with cache:
                for row, found in results.items():
                    if isinstance(found, str):
                        listing.faults[folder.catalog.ids[row]] = found
                        continue
                    listing.found[row], total = found, total + len(found.boxes)
                    cache.execute(
                        "INSERT OR IGNORE INTO frames VALUES (?, ?)", [keys[row], _packed(found)]
                    )
            _check_count(total, "give fewer frames at a time")


def _packed(found: Found) -> bytes:
    areas = np.zeros(len(found.boxes)) if found.areas is None else found.areas
    table = np.column_stack([found.numbers, found.boxes, areas])
    return (
        np.concatenate([found.size, [found.areas is not None], table.ravel()])
        .astype("<i8")
        .tobytes()
    )


def _unpacked(content: bytes) -> Found:
    values = np.frombuffer(content, "<i8")
    (width, height, has_areas), table = values[:3].tolist(), values[3:].reshape(-1, 6)
    return Found((width, height), table[:, 0], table[:, 1:5], table[:, 5] if has_areas else None)


def _check_count(count: int, advice: str) -> None:
    if count > MAX_REGIONS:
        raise UserError(f"that makes {count:,} regions, and the limit is {MAX_REGIONS:,}; {advice}")
