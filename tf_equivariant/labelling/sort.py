"""The `sort` verb: links or copies images into a folder for each label or cluster."""

import filecmp
import logging
import os
import re
import shutil
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import PathLike, as_path, real
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.label_tables import LabelTable
from tf_equivariant.data.regions.tables import Rows, has_boxes, read_rows
from tf_equivariant.labelling.crops import write_crops

logger = logging.getLogger(__name__)

# What some file system refuses, hides, or takes for a path or a device.
_UNSAFE = re.compile(
    r'(?i)[\0-\x1f<>:"/\\|?*]|^\.|[. ]$|(?<=^con|^prn|^aux|^nul)$|(?<=^com\d|^lpt\d)$'
)
# The longest folder name in bytes. Most file systems allow 255, which leaves room for a suffix.
_MAX_NAME_BYTES = 200


def sort(
    table: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    copy: bool = False,
    id_column: str | None = None,
    label_column: str | None = None,
) -> dict[str, Any]:
    """Puts a link to each image in `out/LABEL/`, under its path in `data`.

    No file is moved or replaced. Links are relative, so they survive moving the whole project.
    Files from an earlier run are skipped, and its links are updated to point into `data`. A table
    about regions has no files to link, so each of its boxes is written as a crop.

    Args:
        table: Labels, predictions or clusters. A cluster that has no name goes by its number.
        data: The folder of images.
        out: The folder to fill.
        copy: Whether to make copies, not links.
        id_column: The heading of the table's column of image names, if it is not a usual one.
        label_column: The heading of the column to sort by; by default the labels.

    Returns:
        "folders" (images by name), "written", "present" (from before), "crops" (whether it wrote
        those), and "out"; and the numbers of rows left out: "unlabelled", and "unmatched" (which
        name no image in `data`).

    Example:
        >>> from pathlib import Path
        >>> _ = Path("labels.csv").write_text("id,label\\nbar/bar00.png,keep\\n")
        >>> sort("labels.csv", "photos", "sorted")["folders"]
        {'keep': 1}
    """
    table, root, out = as_path(table, "table"), real(as_path(data, "data")), as_path(out, "out")
    if not root.is_dir():
        raise UserError(f"--data {data} is not a folder; only a folder of images can be sorted")
    if real(out).is_relative_to(root):
        raise UserError(f"{out} would be among the images that are read; write elsewhere")
    if has_boxes(table):
        return _sort_regions(read_rows(table, label_column), root, out)
    ids = ImageFolder(DataSettings(str(root))).catalog.ids
    source = LabelTable(table, ids, id_column, label_column, root)
    groups, left_out = _groups(source, by_cluster=label_column is None)
    folders = _folder_names(sorted(set(groups.values())))
    destinations = {out / folders[group] / name: name for name, group in groups.items()}

    present = {destination for destination in destinations if destination.exists()}
    for destination, name in destinations.items():
        if destination in present:
            is_free = destination.is_file() and filecmp.cmp(destination, root / name)
        else:
            is_free = not destination.is_symlink() or _is_link_to(destination, name)
        if not is_free:
            raise UserError(f"{destination} is another file, and is not replaced; give a new --out")
    _warn_of_leftovers(out, set(destinations), set(groups))
    linked_root, relative = _link_root(Path(data), out)
    for destination, name in progress.bar("sorting", sorted(destinations.items())):
        if destination in present and (copy or not _is_link_to(destination, name)):
            continue
        destination.parent.mkdir(parents=True, exist_ok=True)
        if copy:
            _copy(root / name, destination)
        else:
            _link(linked_root / name, destination, relative)
    return {
        "folders": dict(sorted(Counter(map(folders.__getitem__, groups.values())).items())),
        "written": len(destinations) - len(present),
        "present": len(present),
        **left_out,
        "crops": False,
        "out": str(out),
    }


def _sort_regions(rows: Rows, root: Path, out: Path) -> dict[str, Any]:
    counts, crops = write_crops(rows, root, out, _folder_names(sorted({*rows.labels} - {""})))
    _warn_of_leftovers(out, crops, {"/".join(x.relative_to(out).parts[1:]) for x in crops})
    return counts | {"crops": True, "out": str(out)}


def _groups(source: LabelTable, by_cluster: bool) -> tuple[dict[str, str], dict[str, int]]:
    """Returns each image's label, or else its cluster, by id; and counts the rows left out."""
    table, path = source.table, source.table.path
    if by_cluster and (column := table.headed("cluster")):
        values = table.cells(column[0])
        if source.label is not None:
            pairs = zip(source.labels(), values, strict=True)
            values = [label or number for label, number in pairs]
    else:
        values = source.labels()
    found, unmatched = source.by_image(values)
    if not found:
        raise table.refusal("no image has a label or a cluster", "--label-column")
    if unmatched:
        rows = counted(len(unmatched), "row names", "rows name")
        example = next(iter(unmatched))
        logger.warning("%s: %s no image file in --data, such as %r", path, rows, example)
    if unlabelled := values.count(""):
        logger.warning("%s: left out %s with no label", path, counted(unlabelled, "row"))
    groups = {source.names.ids[row]: value for row, value in found.items()}
    return groups, {"unlabelled": unlabelled, "unmatched": len(unmatched)}


def _folder_names(groups: list[str]) -> dict[str, str]:
    """Returns a safe folder name for each group. They differ even where case is ignored."""
    names: dict[str, str] = {}
    used: set[str] = set()
    for group in groups:
        short = group.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        name = _UNSAFE.sub("_", short)
        while (key := unicodedata.normalize("NFC", name).casefold()) in used:
            name += "_"
        used.add(key)
        names[group] = name
    return names


def _warn_of_leftovers(out: Path, destinations: set[Path], ids: set[str]) -> None:
    leftovers = [
        path
        for path in out.glob("*/**/*")
        if path not in destinations and "/".join(path.relative_to(out).parts[1:]) in ids
    ]
    if leftovers:
        logger.warning(
            "%s also where an earlier table put them, such as %s; a new --out would have each once",
            counted(len(leftovers), "image stays", "images stay"),
            leftovers[0],
        )


def _link_root(data: Path, out: Path) -> tuple[Path, bool]:
    """Returns the absolute folder that links point into, and whether they should be relative."""
    folder, target = (Path(os.path.normpath(each.absolute())) for each in (data, out))
    shared = next((each for each in target.parents if each in folder.parents), None)
    # Images that are kept outside the project stay where they are when the project moves.
    external = data.is_absolute() and not out.is_absolute() and Path.cwd() not in folder.parents
    if external or shared is None or shared == shared.parent:
        return real(data), False
    # Below the shared folder links are not resolved: `data` may itself be one, to another disk.
    folder = real(shared) / folder.relative_to(shared)
    return (folder if real(folder) == real(data) else real(data)), True


def _is_link_to(destination: Path, name: str) -> bool:
    """Returns whether `destination` links to the image `name`, wherever its folder is or was."""
    return destination.is_symlink() and destination.readlink().as_posix().endswith(f"/{name}")


def _link(source: Path, destination: Path, relative: bool) -> None:
    target = Path(os.path.relpath(source, real(destination.parent))) if relative else source
    if destination.is_symlink():
        if destination.readlink() == target:
            return
        destination.unlink()
    try:
        destination.symlink_to(target)
    except OSError as error:
        raise UserError(
            f"cannot make the link {destination} ({error.strerror}); try --copy"
        ) from error


def _copy(source: Path, destination: Path) -> None:
    if destination.is_symlink():
        destination.unlink()  # It is an earlier run's link, and broken.
    # Not `staged`, whose rename would replace a file that has appeared meanwhile.
    with source.open("rb") as original, destination.open("xb") as file:
        try:
            shutil.copyfileobj(original, file)
            file.flush()
        except BaseException:
            destination.unlink()
            raise
    shutil.copystat(source, destination)
