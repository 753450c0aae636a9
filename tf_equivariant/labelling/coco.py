"""The `coco` verb: exports labelled regions in COCO's format, as for training a detector."""

import logging
from pathlib import Path
from typing import Any

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import Guard, PathLike, as_path
from tf_equivariant.core.storage import write_json
from tf_equivariant.data.id_matching import locate_image
from tf_equivariant.data.regions.canvas import canvas_size
from tf_equivariant.data.regions.tables import read_rows

logger = logging.getLogger(__name__)


def coco(
    table: PathLike, out: PathLike, *, data: PathLike | None = None, label_column: str | None = None
) -> dict[str, Any]:
    """Writes the labelled rows of a table about regions as COCO boxes.

    Args:
        table: Labels or predictions, with the columns `file`, `x`, `y`, `width` and `height`. A
            predicted label's confidence becomes its `score`.
        out: The `.json` file to write.
        data: The folder of frames, for their sizes, if the table has no `.frames.json` beside it.
        label_column: The heading of the column of classes; by default the labels.

    Returns:
        The numbers of "images", "annotations" and "categories", and of "unlabelled" rows that were
        left out; and "out".

    Example:
        >>> from pathlib import Path
        >>> _ = Path("t.csv").write_text("file,x,y,width,height,label\\nbar/bar00.png,2,2,9,9,a")
        >>> coco("t.csv", "boxes.json", data="photos")["annotations"]
        1
    """
    if (out := Guard(table).named(as_path(out, "out"))).suffix != ".json":
        raise UserError(f"--out must be a .json file, and {out} is not")
    rows = read_rows(as_path(table, "table"), label_column)
    if rows.boxes is None:
        raise UserError(f"{table} has no boxes; embed with --objects or --tiles, and classify that")
    if not (labelled := [row for row, label in enumerate(rows.labels) if label]):
        raise UserError(f"no row of {table} has a label")
    sizes = {}
    for name in dict.fromkeys([*(rows.files[row] for row in labelled), *rows.empty]):
        if rows.frames and name in rows.frames:
            sizes[name] = rows.frames[name]
        elif data is None:
            raise UserError(
                f"the size of {name} is not known, since no .frames.json beside {table} lists it; "
                "give --data, the folder of frames"
            )
        else:
            sizes[name] = canvas_size(locate_image(Path(data, name))[0])
    images = {name: number for number, name in enumerate(sizes, 1)}
    classes = {name: number for number, name in enumerate(sorted({*rows.labels} - {""}), 1)}
    cells = {
        x: rows.table.cells(at)
        for x in ("area", "confidence", "source")
        for at in rows.table.headed(x)
    }

    def annotation(number: int, row: int) -> dict[str, Any]:
        box = rows.boxes[row].tolist() if rows.boxes is not None else []
        area, confidence, source = (
            cells[x][row] if x in cells else "" for x in ("area", "confidence", "source")
        )
        score = (
            {"score": float(confidence.replace(",", "."))}
            if confidence and source != "given"
            else {}
        )
        owners = {"image_id": images[rows.files[row]], "category_id": classes[rows.labels[row]]}
        area_or_box = int(area) if area.isdecimal() else box[2] * box[3]
        return {"id": number, **owners, "bbox": box, "area": area_or_box, "iscrowd": 0, **score}

    content = {
        "images": [
            {"id": images[name], "file_name": name, "width": width, "height": height}
            for name, (width, height) in sizes.items()
        ],
        "annotations": [annotation(number, row) for number, row in enumerate(labelled, 1)],
        "categories": [{"id": number, "name": name} for name, number in classes.items()],
    }
    write_json(out, content)
    if unlabelled := len(rows.labels) - len(labelled):
        logger.warning("%s: left out %s with no label", table, counted(unlabelled, "row"))
    return {
        **{key: len(value) for key, value in content.items()},
        "unlabelled": unlabelled,
        "out": str(out),
    }
