"""The `sort` job: a folder for each label or cluster."""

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

logger = logging.getLogger(__name__)

# What some file system refuses, hides, or takes for a path or a device.
_UNSAFE = re.compile(
    r'(?i)[\0-\x1f<>:"/\\|?*]|^\.|[. ]$|(?<=^con|^prn|^aux|^nul)$|(?<=^com\d|^lpt\d)$'
)
_LONGEST_NAME = 200  # bytes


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
    What an earlier run has put there is passed over, and its links are pointed at `data`.

    Args:
        table: Labels, predictions or clusters. A cluster that has no name goes by its number.
        data: The folder of images.
        out: The folder to fill.
        copy: Whether to make copies, not links.
        id_column: The heading of the table's column of image names, if it is not a usual one.
        label_column: The heading of the column to sort by; by default the labels.

    Returns:
        "folders" (images by name), "written", "present" (from before), and "out"; and the numbers
        of rows left out: "unlabelled", and "unmatched" (which name no image in `data`).
    """
    table, root, out = as_path(table, "table"), real(as_path(data, "data")), as_path(out, "out")
    if not root.is_dir():
        raise UserError(f"--data {data} is not a folder of image files, and only those are sorted")
    if real(out).is_relative_to(root):
        raise UserError(f"{out} would be among the images that are read; write elsewhere")
    ids = ImageFolder(DataSettings(str(root))).catalog.ids
    source = LabelTable(table, ids, id_column, label_column, root)
    groups, left_out = _groups(source, by_cluster=label_column is None)
    folders = _folder_names(sorted(set(groups.values())))
    places = {out / folders[group] / name: name for name, group in groups.items()}

    present = {place for place in places if place.exists()}
    for place, name in places.items():
        if place in present:
            is_free = place.is_file() and filecmp.cmp(place, root / name)
        else:
            is_free = not place.is_symlink() or _is_link_to(place, name)
        if not is_free:
            raise UserError(f"{place} is another file, and is not replaced; give a new --out")
    _warn_of_strays(out, set(places), set(groups))
    linked_root, relative = _link_root(Path(data), out)
    for place, name in progress.bar("sorting", sorted(places.items())):
        if place in present and (copy or not _is_link_to(place, name)):
            continue
        place.parent.mkdir(parents=True, exist_ok=True)
        if copy:
            _copy(root / name, place)
        else:
            _link(linked_root / name, place, relative)
    return {
        "folders": dict(sorted(Counter(map(folders.__getitem__, groups.values())).items())),
        "written": len(places) - len(present),
        "present": len(present),
        **left_out,
        "out": str(out),
    }


def _groups(source: LabelTable, by_cluster: bool) -> tuple[dict[str, str], dict[str, int]]:
    """Returns each image's label, or else its cluster, by id; and counts the rows left out."""
    table, path = source.table, source.table.path
    if by_cluster and (column := table.headed("cluster")):
        values = table.cells(column[0])
        if source.label is not None:
            values = [
                label or number for label, number in zip(source.labels(), values, strict=True)
            ]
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
    """Returns a different, harmless name for each, also where names ignore case."""
    names: dict[str, str] = {}
    used: set[str] = set()
    for group in groups:
        short = group.encode()[:_LONGEST_NAME].decode(errors="ignore")
        name = _UNSAFE.sub("_", short)
        while (key := unicodedata.normalize("NFC", name).casefold()) in used:
            name += "_"
        used.add(key)
        names[group] = name
    return names


def _warn_of_strays(out: Path, places: set[Path], ids: set[str]) -> None:
    strays = [
        path
        for path in out.glob("*/**/*")
        if path not in places and "/".join(path.relative_to(out).parts[1:]) in ids
    ]
    if strays:
        logger.warning(
            "%s also where an earlier table put them, such as %s; a new --out would have each once",
            counted(len(strays), "image stays", "images stay"),
            strays[0],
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


def _is_link_to(place: Path, name: str) -> bool:
    """Returns whether `place` links to the image `name`, wherever its folder is or was."""
    return place.is_symlink() and place.readlink().as_posix().endswith(f"/{name}")


def _link(source: Path, place: Path, relative: bool) -> None:
    target = Path(os.path.relpath(source, real(place.parent))) if relative else source
    if place.is_symlink():
        if place.readlink() == target:
            return
        place.unlink()
    try:
        place.symlink_to(target)
    except OSError as error:
        raise UserError(f"cannot make the link {place} ({error.strerror}); try --copy") from error


def _copy(source: Path, place: Path) -> None:
    if place.is_symlink():
        place.unlink()  # It is an earlier run's link, and broken.
    # Not `staged`, whose rename would replace a file that has appeared meanwhile.
    with source.open("rb") as original, place.open("xb") as file:
        try:
            shutil.copyfileobj(original, file)
            file.flush()
        except BaseException:
            place.unlink()
            raise
    shutil.copystat(source, place)
