"""Small pictures of the images behind a feature file."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tf_equivariant.artifacts.features import Features
from tf_equivariant.data.folder import ImageFolder, folder_of
from tf_equivariant.data.images import load_image, read_picture
from tf_equivariant.data.loading import load_dataset, source_kind
from tf_equivariant.errors import UserError
from tf_equivariant.paths import Guard, PathLike, as_path
from tf_equivariant.pictures import composite, grid
from tf_equivariant.settings import DataSettings
from tf_equivariant.storage import check_picture_name, write_picture

logger = logging.getLogger(__name__)

SIDE = 96


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Fits uint8 [H, W, 1 or 3] in a white square; returns uint8 [SIDE, SIDE, 3]."""
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).convert("RGB")
    # A sliver would round to no pixels at all.
    least = max(picture.size) // SIDE + 1
    picture = picture.resize((max(picture.width, least), max(picture.height, least)))
    return np.asarray(ImageOps.pad(picture, (SIDE, SIDE), color="white"))


def _picture(name: PathLike, features: Features) -> np.ndarray:
    return read_picture(name, features.image) if features.image else load_image(name)


def thumbnails(
    features: Features, rows: Iterable[int], data: PathLike | None
) -> dict[int, np.ndarray]:
    """Returns the thumbnails that can be found, by row. `data` is where the images have moved."""
    wanted, found = {features.catalog.ids[row]: row for row in rows}, {}
    settings = features.data
    if data is not None:
        settings = DataSettings(str(as_path(data, "data")), split="all")
        source_kind(settings.data)
    with suppress(UserError):
        if settings and source_kind(settings.data) is ImageFolder:
            for name, row in wanted.items():
                with suppress(UserError):
                    found[row] = _thumbnail(_picture(folder_of(settings.data) / name, features))
        elif settings:
            dataset = load_dataset(settings, features.image)
            for index, name in enumerate(dataset.catalog.ids):
                if name in wanted:
                    found[wanted[name]] = _thumbnail(
                        composite(dataset.read(slice(index, index + 1))[0])
                    )
    if missing := len(wanted) - len(found):
        logger.warning("%d pictures were not found; give --data to say where they are", missing)
    return found


def check_contact_sheet(path: Path, features: Features, *inputs: PathLike | None) -> None:
    check_picture_name(path)
    Guard(features.data and features.data.data, *inputs).named(path)


def write_contact_sheet(
    path: Path,
    features: Features,
    groups: Sequence[Sequence[int]],
    data: PathLike | None,
    queries: Sequence[PathLike] = (),
) -> None:
    """Draws a line for each group of rows. With query files, each line starts with one."""
    found = thumbnails(features, {row for rows in groups for row in rows}, data)
    blank = np.full((SIDE, SIDE, 3), 255, np.uint8)
    lines = [[found.get(row, blank) for row in rows] for rows in groups]
    for line, query in zip(lines, queries, strict=False):
        line[:0] = [_thumbnail(_picture(query, features)), blank]
    longest = max(map(len, lines))
    write_picture(path, grid([line + [blank] * (longest - len(line)) for line in lines]))
