"""`sort` on a table about regions, which have no files to link, and so are written as crops."""

import filecmp
import functools
import logging
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.data.id_matching import file_and_frame, locate_image
from tf_equivariant.data.io.tiff_writing import save_channels
from tf_equivariant.data.io.writing import save_picture
from tf_equivariant.data.layout import present_files
from tf_equivariant.data.regions.boxes import with_margin
from tf_equivariant.data.regions.canvas import open_unassisted
from tf_equivariant.data.regions.tables import Rows

logger = logging.getLogger(__name__)


def write_crops(
    rows: Rows, root: Path, out: Path, folders: Mapping[str, str]
) -> tuple[dict[str, Any], set[Path]]:
    """Writes each labelled box, with its frame's own values, as `FILE#N.png` or `.tif`.

    `folders` holds each label's. It returns the counts of `sort`, and every crop's path.
    """
    assert rows.boxes is not None
    path, files = rows.table.path, set(present_files(root, rows.files))
    labelled = [row for row, label in enumerate(rows.labels) if label]
    kept = [x for x in labelled if {rows.files[x], file_and_frame(rows.files[x])[0]} & files]
    if unmatched := len(labelled) - len(kept):
        names = counted(unmatched, "row names", "rows name")
        logger.warning("%s: %s no image file in --data", path, names)
    canvas_of = functools.lru_cache(1)(lambda file: open_unassisted(*locate_image(root / file)))
    tally, destinations, written = Counter[str](), set[Path](), 0
    for row in progress.bar("cropping", sorted(kept, key=rows.files.__getitem__)):
        file, box, canvas = rows.files[row], rows.boxes[row], canvas_of(rows.files[row])
        if (box[2:] <= 0).any() or (with_margin(box, 0, canvas.size) != box).any():
            raise UserError(f"{path}, line {rows.table.lines[row]}: the box is not within {file}")
        crop, number = canvas.crop(box), file_and_frame(rows.ids[row])[1]
        if crop.notes:
            raise UserError(f"{file} has several frames, and crops are not made of a projection")
        is_picture = crop.is_picture and not crop.is_deep
        name = f"{file}#{row if number is None else number}.{'png' if is_picture else 'tif'}"
        tally[folder := folders[rows.labels[row]]] += 1
        destinations.add(destination := out / folder / name)
        destination.parent.mkdir(parents=True, exist_ok=True)
        partial = destination.with_name(f".{destination.name}")
        (save_picture if is_picture else save_channels)(partial, crop.values)
        if not os.path.lexists(destination):
            partial.replace(destination)
            written += 1
            continue
        is_same = filecmp.cmp(partial, destination, shallow=False)
        partial.unlink()
        if not is_same:
            raise UserError(f"{destination} is another file, and is not replaced; give a new --out")
    counts = {
        "folders": dict(sorted(tally.items())),
        "written": written,
        "present": len(kept) - written,
    }
    return counts | {
        "unlabelled": len(rows.labels) - len(labelled),
        "unmatched": unmatched,
    }, destinations
