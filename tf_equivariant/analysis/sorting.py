"""The `sort` job: a folder for each label or cluster."""

import filecmp
import logging
import re
import shutil
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from tf_equivariant import progress
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.label_files import with_label_file
from tf_equivariant.data.names import Names
from tf_equivariant.data.tables import LABEL_HEADINGS, read_table
from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike, as_path, real
from tf_equivariant.settings import DataSettings

logger = logging.getLogger(__name__)

# What some file system refuses, hides, or takes for a path or a device.
_UNSAFE = re.compile(
    r'(?i)[\0-\x1f<>:"/\\|?*]|^\.|[. ]$|(?<=^con|^prn|^aux|^nul)$|(?<=^com\d|^lpt\d)$'
)
_LONGEST_NAME = 200  # bytes


def sort(table: PathLike, data: PathLike, out: PathLike, *, copy: bool = False) -> dict[str, Any]:
    """Puts a link to each image in `out/LABEL/`, under its path in `data`.

    Nothing is moved or replaced. What an earlier run has put there already is passed over.

    Args:
        table: Labels, predictions or clusters. A cluster that has no name goes by its number.
        data: The folder of images.
        out: The folder to fill.
        copy: Whether to make copies, not links.

    Returns:
        "folders" (images by name), "written", "present" (from before), and "out".
    """
    table, root, out = as_path(table, "table"), real(as_path(data, "data")), as_path(out, "out")
    if not root.is_dir():
        raise UserError(f"--data {data} is not a folder of image files, and only those are sorted")
    if real(out).is_relative_to(root):
        raise UserError(f"{out} would be among the images that are read; write elsewhere")
    groups = _groups(table, ImageFolder(DataSettings(str(root))).catalog)
    folders = _folder_names(sorted(set(groups.values())))
    places = {out / folders[group] / name: root / name for name, group in groups.items()}

    taken = {place for place in places if place.is_symlink() or place.exists()}
    for place in taken:
        if not (place.is_file() and filecmp.cmp(place, places[place])):
            raise UserError(f"{place} is another file, and is not replaced; give a new --out")
    _warn_of_strays(out, set(places), set(groups))
    for place in progress.bar("sorting", sorted(places.keys() - taken)):
        place.parent.mkdir(parents=True, exist_ok=True)
        (_copy if copy else _link)(places[place], place)
    return {
        "folders": dict(sorted(Counter(map(folders.__getitem__, groups.values())).items())),
        "written": len(places) - len(taken),
        "present": len(taken),
        "out": str(out),
    }


def _groups(path: Path, catalog: Catalog) -> dict[str, str]:
    """Returns each image's label, or else its cluster, by id."""
    table, groups = read_table(path, names := Names(catalog.ids)), {}
    columns = {table.heading(column).casefold(): column for column in range(table.width)}
    if "cluster" in columns:
        for cells in table.body.values():
            if len(rows := names.find(cells[table.names])) == 1 and cells[columns["cluster"]]:
                groups[catalog.ids[rows[0]]] = cells[columns["cluster"]]
    if not groups or any(any(table.cells(columns[name])) for name in LABEL_HEADINGS & {*columns}):
        catalog = with_label_file(catalog, path, splits=False)
        labels = catalog.columns().get("label", [])
        groups |= {name: label for name, label in zip(catalog.ids, labels, strict=False) if label}
    if not groups:
        raise UserError(f"{path} gives no image a label or a cluster")
    return groups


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
            "%d images stay also where an earlier table put them, such as %s; "
            "a new --out would have each once",
            len(strays),
            strays[0],
        )


def _link(source: Path, place: Path) -> None:
    try:
        place.symlink_to(source)
    except OSError as error:
        raise UserError(f"cannot make the link {place} ({error.strerror}); try --copy") from error


def _copy(source: Path, place: Path) -> None:
    # Not `staged`, whose rename would replace a file that has appeared meanwhile.
    with source.open("rb") as original, place.open("xb") as file:
        try:
            shutil.copyfileobj(original, file)
            file.flush()
        except BaseException:
            place.unlink()
            raise
    shutil.copystat(source, place)
