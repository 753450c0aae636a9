"""Frames with known objects, and their annotations in each format."""

import json
from pathlib import Path

import numpy as np

from tests.helpers import save
from tf_equivariant.data.loading import data_settings, load_dataset

SIZE = 120, 90
# By frame: each object's class and box. The small are red, and the large blue.
OBJECTS = {
    "a.png": [("red", (5, 7, 12, 10)), ("blue", (40, 30, 31, 25)), ("red", (100, 70, 11, 13))],
    "empty.png": [],
    "sub/b 猫.png": [("blue", (0, 0, 30, 30)), ("red", (60, 50, 10, 10))],
}
IDS = [f"{name}#{n}" for name, objects in OBJECTS.items() for n in range(len(objects))]
BOXES = [list(box) for objects in OBJECTS.values() for _, box in objects]
CLASSES = [name for objects in OBJECTS.values() for name, _ in objects]
COLOURS = {"red": (200, 30, 30), "blue": (30, 30, 200)}


def mask_of(objects):
    mask = np.zeros(SIZE[::-1], np.uint16)
    for number, (_, (x, y, width, height)) in enumerate(objects, 1):
        mask[y : y + height, x : x + width] = 300 * number
    return mask


def write_frames(folder="frames"):
    for name, objects in OBJECTS.items():
        colours = np.array([(230, 230, 230), *(COLOURS[kind] for kind, _ in objects)], np.uint8)
        save(Path(folder, name), colours[mask_of(objects) // 300])
    return folder


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8-sig")


def as_coco(objects=OBJECTS):
    images = [
        {"id": 10 * n, "file_name": f"C:\\data\\{x}", "width": 120, "height": 90}
        for n, x in enumerate(objects)
    ]
    boxes = [
        {"image_id": 10 * n, "category_id": [*COLOURS].index(kind), "bbox": box}
        for n, each in enumerate(objects.values())
        for kind, box in each
    ]
    classes = [{"id": n, "name": name} for n, name in enumerate(COLOURS)]
    write("boxes.json", json.dumps({"images": images, "annotations": boxes, "categories": classes}))
    return "boxes.json"


def as_voc(objects=OBJECTS):
    for name, each in objects.items():
        text = "".join(
            f"<object><name>{kind}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for kind, (x, y, w, h) in each
        )
        write(f"voc/{Path(name).stem}.xml", f"<annotation>{text}</annotation>")
    return "voc"


def as_yolo(objects=OBJECTS):
    write("yolo/data.yaml", "names:\n  0: red\n  1: blue\n")
    for name, each in objects.items():
        lines = (
            f"{[*COLOURS].index(kind)} {(x + w / 2) / 120:.6f} {(y + h / 2) / 90:.6f} "
            f"{w / 120:.6f} {h / 90:.6f}\r\n"
            for kind, (x, y, w, h) in each
        )
        write(Path("yolo/labels", name).with_suffix(".txt"), "".join(lines))
    return "yolo/labels"


def as_table(objects=OBJECTS):
    rows = (
        ";".join(map(str, [name, *box, kind]))
        for name, each in objects.items()
        for kind, box in each
    )
    write("boxes.csv", "\n".join(["File;X;Y;Width;Height;class", *rows]))
    return "boxes.csv"


def as_masks(pattern="masks/{}.tif", convert=lambda mask: mask):
    for name, objects in OBJECTS.items():
        save(pattern.format(name.removesuffix(".png")), convert(mask_of(objects)))
    return pattern.partition("/")[0]


def regions(data="frames", **settings):
    return load_dataset(data_settings(data, **settings))
