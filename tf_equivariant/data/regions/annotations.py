"""`--objects PATH`: reads COCO, VOC and YOLO boxes, a table of boxes, or a folder of masks.

`read_annotations` returns an `Annotation` for each image that they name.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np
import yaml

from tf_equivariant.core.errors import UserError
from tf_equivariant.data.csv_files import read_table, read_text
from tf_equivariant.data.id_matching import has_image_ending
from tf_equivariant.data.label_tables import clean_label
from tf_equivariant.data.layout import mask_subject, walk
from tf_equivariant.data.regions.boxes import BOX_HEADINGS, Size

# A larger file would take gigabytes to parse.
_MAX_BYTES = 2**30
# Where YOLO's tools keep the names of its numbered classes.
_NAME_LISTS = ("classes.txt", "obj.names", "labels.txt", "data.yaml", "dataset.yaml")
# Those lists, and the other texts that Roboflow and CVAT export beside the boxes.
_OTHER_TEXTS = re.compile(r"(?i)(classes|labels|readme.*|train|val|valid|test)\.txt")
# What follows a visible keypoint. No polygon has a coordinate that large.
_VISIBLE = 2
_FILE_HEADINGS = r"(file|image|frame)[ _]?(name|path)?"


@dataclasses.dataclass
class Annotation:
    """What is said of one image. A box is its left, top, right and bottom edge."""

    image: str  # its name, perhaps without an ending
    origin: str  # the annotation's own name, for messages
    corners: list[Sequence[float]] = dataclasses.field(default_factory=list)
    classes: list[str] = dataclasses.field(default_factory=list)
    areas: list[float | None] = dataclasses.field(default_factory=list)
    size: Size | None = None  # that of the image that was annotated, if it says
    is_relative: bool = False  # whether the corners are shares of the image's sides
    mask: Path | None = None
    fault: str = ""  # why it cannot be used

    def add(self, corners: Sequence[Any], name: Any = "", area: float | None = None) -> None:
        self.corners.append([float(each) for each in corners])
        self.classes.append(clean_label(str(name)))
        self.areas.append(area)

    def filled(self, fill: Callable[[Self], None]) -> Self:
        """Calls a function that reads a file into it, and notes any fault."""
        try:
            fill(self)
        except (ValueError, TypeError, OSError, ElementTree.ParseError) as error:
            self.fault = f"it cannot be read: {error}"
        return self


def read_annotations(path: Path) -> list[Annotation]:
    if path.is_dir():
        return _read_folder(path)
    if not path.is_file():
        raise UserError(f"--objects {path}: no such file or folder; give annotations, or auto")
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over the limit of 1 GiB; split it, with its images")
    if path.suffix.lower() == ".json":
        return _read_coco(path)
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
        return _read_boxes(path)
    raise UserError(
        f"--objects takes a .json or .csv file, or a folder; give the one that holds {path.name}"
    )


def _read_coco(path: Path) -> list[Annotation]:
    try:
        content = json.loads(path.read_bytes())
        names = {each["id"]: each["name"] for each in content.get("categories", ())}
        images = {}
        for each in content["images"]:
            size = each.get("width") and each.get("height") and (each["width"], each["height"])
            name = str(each["file_name"])
            images[each["id"]] = Annotation(
                name, f"{path.name}, image {each['id']}", size=size or None
            )
        for each in content["annotations"]:
            x, y, width, height = each.get("bbox") or (0, 0, 0, 0)  # It is then named as faulty.
            if (key := each["image_id"]) not in images:
                fault = "the file does not list that image"
                images[key] = Annotation("", f"{path.name}, image {key}", fault=fault)
            category = each.get("category_id", "")
            area = each.get("area") if each.get("segmentation") else None
            images[key].add((x, y, x + width, y + height), names.get(category, category), area)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a COCO file of images and annotations: {cause}") from error
    return list(images.values())


def _read_boxes(path: Path) -> list[Annotation]:
    def is_heading(row: list[str]) -> bool:
        return {*BOX_HEADINGS} <= {cell.strip().lower() for cell in row}

    table = read_table(path, is_heading, is_data=lambda row: any(map(has_image_ending, row)))
    files = table.headed("file") or table.headed(_FILE_HEADINGS)
    if not (files and is_heading(table.headings)):
        raise UserError(f"{path} needs the columns file, x, y, width and height, in pixels")
    blank = [""] * len(table.lines)
    labels = next(map(table.cells, table.headed("label") or table.headed("class|category")), blank)
    sources = next(map(table.cells, table.headed("source")), blank)
    sides = zip(*(table.cells(table.headed(heading)[0]) for heading in BOX_HEADINGS), strict=True)
    images: dict[str, Annotation] = {}
    rows = zip(table.lines, table.cells(files[0]), sides, labels, sources, strict=True)
    for line, name, box, label, source in rows:
        image = images.setdefault(name, Annotation(name, f"{path.name}, line {line}"))
        if not any(box):  # The row lists a frame that holds nothing.
            continue
        try:
            x, y, width, height = (float(cell.replace(",", ".")) for cell in box)
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {', '.join(box)} is not four numbers") from error
        image.add((x, y, x + width, y + height), "" if source == "predicted" else label)
    return list(images.values())


def _read_folder(folder: Path) -> list[Annotation]:
    names = list(walk(folder, lambda name: name.lower().endswith((".xml", ".txt"))))
    documents = [name for name in names if name.lower().endswith(".xml")]
    documented = [each for name in documents if (each := _read_voc(folder, name))]
    texts = [
        x for x in names if x.lower().endswith(".txt") and not _OTHER_TEXTS.fullmatch(Path(x).name)
    ]
    classes, has_keypoints = _yolo_settings(folder) if len(texts) > len(documented) else ({}, False)
    found = [_read_yolo(folder, name, classes, has_keypoints) for name in texts]
    # A folder may hold a few files of a format that was tried before.
    if documented and len(documented) >= sum(not each.fault for each in found):
        return documented
    # Cellpose leaves its outlines as text beside its masks.
    if any(each.corners and not each.fault for each in found):
        return found
    if not (masks := list(_masks(folder))):
        if found:
            return found
        raise UserError(
            f"{folder} holds no VOC XML, YOLO text or masks; give a COCO or CSV file by its own "
            "name, and save Cellpose's masks as PNG or TIFF"
        )
    return masks


def _read_voc(folder: Path, name: str) -> Annotation | None:
    """Returns None for XML of another kind."""
    is_voc = True

    def fill(annotation: Annotation) -> None:
        nonlocal is_voc
        root = ElementTree.parse(folder / name).getroot()
        is_voc = root.tag == "annotation"
        width, height = (int(float(root.findtext(f"size/{x}") or 0)) for x in ("width", "height"))
        annotation.size = (width, height) if width and height else None
        for each in root.findall("object"):
            edges = [each.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
            annotation.add(edges, each.findtext("name", ""))

    found = Annotation(name[: -len(".xml")], name).filled(fill)
    return found if is_voc else None


def _read_yolo(folder: Path, name: str, classes: dict[int, str], has_keypoints: bool) -> Annotation:
    def fill(annotation: Annotation) -> None:
        for label, *words in filter(None, map(str.split, read_text(folder / name).splitlines())):
            values = np.array(words, float)
            if len(values) < 4:
                raise ValueError("a line needs a class and four numbers")
            # A box may be followed by a confidence and a track's number, or by keypoints.
            is_tracked = len(values) == 6 and words[5].isdecimal() and int(words[5]) > 0
            if len(values) <= 5 or is_tracked or has_keypoints or (values[6::3] == _VISIBLE).any():
                corners = [*values[:2] - values[2:4] / 2, *values[:2] + values[2:4] / 2]
            else:  # It is a polygon, or a rotated box.
                points = values[: len(values) // 2 * 2].reshape(-1, 2)
                corners = [*points.min(0), *points.max(0)]
            number = int(float(label))
            annotation.add(corners, classes.get(number, number))

    return Annotation(name[: -len(".txt")], name, is_relative=True).filled(fill)


def _yolo_settings(folder: Path) -> tuple[dict[int, str], bool]:
    """Returns YOLO's classes, from the folder or up to two above, and whether it has keypoints."""
    folders = [folder, *folder.absolute().parents[:2]]
    for path in (each / name for each in folders for name in _NAME_LISTS):
        if not path.is_file():
            continue
        if path.suffix != ".yaml":
            return dict(enumerate(read_text(path).splitlines())), False
        try:
            # The base loader keeps a class called "no" or "007" as text.
            settings = yaml.load(read_text(path), yaml.BaseLoader)
            names = settings["names"]
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(number): name for number, name in pairs}, "kpt_shape" in settings
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} does not list the classes' `names`; mend or move it"
            ) from error
    return {}, False


def _masks(folder: Path) -> Iterator[Annotation]:
    # Cellpose's `_seg.npy` files are pickles, which are never loaded.
    names = [name for name in walk(folder) if not name.endswith("_seg.npy")]
    subjects = {name: mask_subject(name) for name in names}
    # Where masks are named as such, the other files are their images, or Cellpose's pictures.
    is_marked = any(marked for _, marked in subjects.values())
    for name, (subject, marked) in subjects.items():
        if marked or not is_marked:
            yield Annotation(subject, name, mask=folder / name)
