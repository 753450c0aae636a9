"""Tables about regions: the list of frames that goes with one, and reading one back.

A frame that holds nothing has no row, so `NAME.frames.json` lies beside `NAME.csv`. It gives
`count` its zeros, and `coco` the frames' sizes.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import parsed, read_json, write_json
from tf_equivariant.data.csv_files import Table, as_written, read_table, read_text
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.data.label_tables import boxes_in, clean_label
from tf_equivariant.data.regions.boxes import BOX_HEADINGS, Regions, Size, frames_of


class _FrameList(BaseModel):
    frames: dict[str, Size]
    empty: list[str] = []  # those of them that hold no region


class Rows(NamedTuple):
    """A table of results or of labels, read without its images."""

    table: Table
    ids: list[str]
    files: list[str]
    labels: list[str]  # with "" for none
    boxes: np.ndarray | None  # [N, 4], if it is about regions
    frames: dict[str, Size] | None  # if its list of frames is there
    empty: list[str]  # the frames that are known to hold nothing


def write_frame_list(table: Path, catalog: Catalog) -> None:
    """Writes the list that goes with a table of the whole catalog, if that is of regions."""
    if (regions := catalog.regions) and regions.sizes:
        read = {*frames_of(catalog.ids), *regions.empty}
        frames = {as_written(k): size for k, size in regions.sizes.items() if k in read}
        write_json(
            _frame_list(table), {"frames": frames, "empty": [*map(as_written, regions.empty)]}
        )


def regions_in(cells: Mapping[str, list[str]], table: Path) -> Regions | None:
    """Returns the regions of a table's columns, if its ids are those of regions of its files.

    Without the table's list of frames, their sizes and the empty ones are not known.
    """
    if not {"id", "file", *BOX_HEADINGS} <= cells.keys():
        return None
    files = np.array(cells["file"], object)
    is_region = (frames_of(cells["id"]) == files) & (files != "")
    if not is_region.any():
        return None
    if not is_region.all():
        stray = cells["id"][is_region.argmin()]
        raise UserError(f"{table}: the id {stray!r} is not FILE#N of its row's file; mend that row")
    numbers = numbers_in(cells, [*BOX_HEADINGS, *cells.keys() & {"area"}], table)
    numbers, listed = numbers.round().astype(np.int64), _frames_for(table, cells["file"])
    sizes, empty = (listed.frames, listed.empty) if listed else ({}, [])
    return Regions(numbers[:, :4], numbers[:, 4] if "area" in cells else None, sizes, tuple(empty))


def numbers_in(cells: Mapping[str, list[str]], headings: list[str], table: Path) -> np.ndarray:
    """Returns these columns as finite numbers [N, len(headings)]."""
    with suppress(ValueError):
        if np.isfinite(numbers := np.array([cells[name] for name in headings], float).T).all():
            return numbers
    raise UserError(f"{table} needs a number in each row of {', '.join(headings)}")


def has_boxes(path: Path) -> bool:
    """Returns whether a table's first line has the headings of regions."""
    headings = re.split(r"[,;\t|]", read_text(path).partition("\n")[0].lower())
    return {"file", *BOX_HEADINGS} <= {heading.strip(' "') for heading in headings}


def read_rows(path: Path, label_column: str | None = None) -> Rows:
    """A row's label is that of the column `label`, or else the number of its cluster."""

    def is_heading(row: list[str]) -> bool:
        return not {"id", "file"}.isdisjoint(cell.strip().lower() for cell in row)

    if "\n" not in read_text(path).strip() and (listed := _listed_frames(path)):
        return Rows(
            Table(path, [], [], []), [], [], [], np.zeros((0, 4), int), listed.frames, listed.empty
        )
    table = read_table(path, is_heading, is_data=lambda row: False)

    def column(pattern: str) -> list[str] | None:
        return next(map(table.cells, table.headed(pattern)), None)

    ids, files = column("id"), column("file")
    if not (names := ids or files):
        raise UserError(
            f"{path} needs a column id or file; give a table from `classify` or `predict`"
        )
    if ids and (repeated := Counter(ids).most_common(1)[0])[1] > 1:
        raise UserError(f"{path} has {repeated[1]} rows for {repeated[0]!r}; keep one")
    labels = (
        column(re.escape(label_column))
        if label_column
        else column("label") or column("class|category")
    )
    clusters = None if label_column else column("cluster")
    if not (labels or clusters):
        raise table.refusal(f"no column is headed {label_column or 'label'!r}", "--label-column")
    pairs = zip(labels or [""] * len(names), clusters or [""] * len(names), strict=True)
    labels = [clean_label(label) or (number and f"cluster {number}") for label, number in pairs]
    files = files or [file_and_frame(name)[0] for name in names]
    if not (listed := _frames_for(path, files)):
        return Rows(table, names, files, labels, boxes_in(table), None, [])
    return Rows(table, names, files, labels, boxes_in(table), listed.frames, listed.empty)


def _frames_for(table: Path, files: list[str]) -> _FrameList | None:
    # A list that lacks the table's own frames was written for an earlier table of this name.
    listed = _listed_frames(table)
    return listed if listed and not listed.frames.keys().isdisjoint(files) else None


def _listed_frames(table: Path) -> _FrameList | None:
    path = _frame_list(table)
    if table.name == "labels.csv" and not path.is_file():
        # The application's labels are about the same regions as the folder's clusters.
        path = _frame_list(table.with_name("clusters.csv"))
    return parsed(_FrameList, read_json(path), path) if path.is_file() else None


def _frame_list(table: Path) -> Path:
    return table.with_suffix(".frames.json")
