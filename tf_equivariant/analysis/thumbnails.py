"""Small pictures of images, and contact sheets of them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tf_equivariant.analysis.pixels import Pixels, as_picture
from tf_equivariant.artifacts.features import Features
from tf_equivariant.data.images import read_levels
from tf_equivariant.paths import Guard, PathLike
from tf_equivariant.pictures import grid
from tf_equivariant.storage import check_picture_name, write_picture

SIDE = 96
_LINE = 12  # pixels of a caption's line


def thumbnail(levels: np.ndarray, side: int = SIDE) -> np.ndarray:
    """Fits levels [H, W, C] in a white square; returns uint8 [side, side, 3]."""
    picture = as_picture(levels)
    # Averaging blocks is several times faster than the filter, which then has little to do.
    picture = picture.reduce(max(max(picture.size) // (3 * side // 2), 1))
    # A sliver would round to no pixels at all.
    least = max(picture.size) // side + 1
    picture = picture.resize((max(picture.width, least), max(picture.height, least)))
    return np.asarray(ImageOps.pad(picture, (side, side), color="white"))


def thumbnails(pixels: Pixels, rows: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Returns these rows', with a white square for an image that is not found."""
    return [blank() if each is None else each for each in pixels.each(thumbnail, rows)]


def blank() -> np.ndarray:
    return np.full((SIDE, SIDE, 3), 255, np.uint8)


def captioned(tile: np.ndarray, lines: Sequence[str]) -> np.ndarray:
    """Writes below a thumbnail. Each text takes two lines, and loses its middle if it must."""
    picture = ImageOps.expand(Image.fromarray(tile), (0, 0, 0, 2 * _LINE * len(lines)), "white")
    pen = ImageDraw.Draw(picture)
    for number, text in enumerate(lines):
        text = text if len(text) <= 36 else f"{text[:17]}…{text[-18:]}"
        for half, part in enumerate((text[:18], text[18:])):
            colour = "firebrick" if number == 0 else "black"
            pen.text((0, SIDE + _LINE * (2 * number + half)), part, colour)
    return np.asarray(picture)


def check_contact_sheet(path: Path, features: Features, *inputs: PathLike | None) -> None:
    check_picture_name(path)
    Guard(features.data and features.data.data, *inputs).named(path)


def draw_neighbours(
    path: Path,
    features: Features,
    queries: Sequence[PathLike],
    groups: Sequence[Sequence[int]],
    data: PathLike | None,
) -> None:
    """Draws a line for each query file: itself, a gap, and its group of rows."""
    pixels = Pixels(features, data)
    found = iter(thumbnails(pixels, [row for rows in groups for row in rows]))
    lines = [
        [thumbnail(read_levels(query, pixels.format)), blank(), *(next(found) for _ in rows)]
        for query, rows in zip(queries, groups, strict=True)
    ]
    write_contact_sheet(path, lines)


def write_contact_sheet(path: Path, lines: Sequence[Sequence[np.ndarray]]) -> None:
    """Draws lines of tiles of one size, which may differ in length."""
    longest, white = max(map(len, lines)), np.full_like(lines[0][0], 255)
    write_picture(path, grid([[*line, *[white] * (longest - len(line))] for line in lines]))
