"""Scores `--objects auto` on frames that are composed from plankton crops, and on BCCD's frames.

The baseline is Otsu's threshold and connected components. A detection and an object are matched one
to one, by the detection's centre or by their intersection over union. On the composed frames an
object's box is that of its dark pixels.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment
from skimage import filters, measure

from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.frames import Frame, array_frame
from tf_equivariant.data.regions.boxes import SAME_OBJECT, overlaps
from tf_equivariant.data.regions.detection import label_objects
from tf_equivariant.data.regions.masks import regions_of
from tf_equivariant.data.regions.source import RegionFolder

Scene = tuple[Frame, np.ndarray]  # with its true boxes [n, 4]
SIZE, ATTEMPTS, NOISE = (900, 1_200), 40, 4.0
# A crop's pixel is part of its object if it is this much darker than white.
DARK = 30
LEAST_AREA = 30


def composed(files: list[Path], count: int, seed: int) -> Iterator[Scene]:
    """Yields frames in which crops do not overlap, under a tilted, vignetted light, with noise."""
    random = np.random.default_rng(seed)
    y, x = np.indices(SIZE) / np.reshape(SIZE, (2, 1, 1)) - 0.5
    for _ in range(count):
        transmitted, places, boxes = np.ones(SIZE), np.zeros((0, 4), int), []
        for file in random.choice(len(files), ATTEMPTS):
            crop = np.asarray(Image.open(files[file]).convert("L"))
            place = np.array(
                [*random.integers(0, np.subtract(SIZE, crop.shape))[::-1], *crop.shape[::-1]]
            )
            rows, columns = np.nonzero(crop < 255 - DARK)
            if len(rows) and not overlaps(places, place).any():
                transmitted[place[1] :, place[0] :][: place[3], : place[2]] = crop / 255
                places = np.vstack([places, place])
                start = np.add(place[:2], [columns.min(), rows.min()])
                boxes.append([*start, np.ptp(columns) + 1, np.ptp(rows) + 1])
        tilt, centre = random.uniform(-0.2, 0.2, 2), random.uniform(-0.2, 0.2, 2)
        vignette = np.exp(-0.8 * ((x - centre[0]) ** 2 + (y - centre[1]) ** 2))
        light = 205 * (1 + tilt[0] * x + tilt[1] * y) * vignette
        values = (light * transmitted + random.normal(0, NOISE, SIZE)).round().clip(0, 255)
        yield array_frame(values.astype(np.uint8)[..., None]), np.array(boxes)


def annotated(root: Path) -> Iterator[Scene]:
    source = RegionFolder.find(
        DataSettings(str(root / "frames"), objects=str(root / "boxes")), None
    )
    for frame in np.unique(source.frame_rows):
        rows = np.flatnonzero(source.frame_rows == frame)
        yield source.canvas(rows[0]).whole(), source.regions.boxes[rows]


def otsu(frame: Frame) -> np.ndarray:
    grey = filters.gaussian(frame.values.mean(2), 1)
    labels = measure.label(grey < filters.threshold_otsu(grey))
    return measure.label(np.bincount(labels.ravel())[labels] * (labels > 0) >= LEAST_AREA)


def score(scenes: Iterator[Scene], detect: Callable[[Frame], np.ndarray]) -> list[str]:
    """Returns the objects, and the recall and precision in percent by each way of matching."""
    hits, objects, detections = np.zeros(2), 0, 0
    for frame, boxes in scenes:
        found = regions_of(detect(frame)).boxes[:, None]
        centres = found[..., :2] + found[..., 2:] / 2
        is_inside = ((boxes[:, :2] <= centres) & (centres <= boxes[:, :2] + boxes[:, 2:])).all(2)
        for at, matches in enumerate([is_inside, overlaps(found, boxes) >= SAME_OBJECT]):
            hits[at] += matches[linear_sum_assignment(matches, maximize=True)].sum()
        objects, detections = objects + len(boxes), detections + len(found)
    shares = (f"{100 * n / objects:.1f} / {100 * n / max(detections, 1):.1f}" for n in hits)
    return [f"{objects:,}", *shares]


def main() -> None:
    parser = Parser("python -m benchmarks.regions.detector", description=__doc__)
    parser.add_argument(
        "plankton", type=Path, help="a folder with a folder of crops for each class"
    )
    parser.add_argument("bccd", type=Path, help="BCCD, with the folders frames and boxes")
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    files, lines = sorted(arguments.plankton.glob("*/*")), []
    for name, detect in {"`auto`": label_objects, "Otsu": otsu}.items():
        lines.append(
            [f"Plankton, {name}", *score(composed(files, arguments.frames, arguments.seed), detect)]
        )
        lines.append([f"BCCD, {name}", *score(annotated(arguments.bccd), detect)])
    print("Each cell is recall / precision, in percent.\n")
    print(
        markdown(
            ["", "Objects", "Centre within the box", "Boxes overlap by half"],
            sorted(lines, reverse=True),
        )
    )


if __name__ == "__main__":
    with console():
        main()
