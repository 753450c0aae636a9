"""From frames to what the cache keeps of them."""

from collections.abc import Callable, Iterable

import numpy as np

from tf_equivariant.data.cache import Record
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import Frame
from tf_equivariant.data.images import as_rgb
from tf_equivariant.data.readers import UnreadableImage, reading

# Images up to this many pixels wait, to share one call of the resizer.
_SMALL = 128 * 128


def prepare(readers: Iterable[Callable[[], Frame]], image: ImageFormat) -> list[Record]:
    """Returns a record for each function that reads a frame. They should be a few dozen."""
    records: list[Record] = []
    waiting: dict[tuple[object, ...], dict[int, np.ndarray]] = {}

    def finish(alike: dict[int, np.ndarray]) -> None:
        prepared = image.pack(image.conform(np.stack(list(alike.values()))))
        for index, pixels in zip(alike, prepared, strict=True):
            records[index] = records[index]._replace(pixels=pixels.tobytes())

    for index, read in enumerate(readers):
        try:
            with reading(index):
                frame = read()
                levels = frame.levels(image)
        except UnreadableImage as error:
            records.append(Record(fault=error.reason))
            continue
        records.append(Record(frame.form(image)))
        levels = levels if image.bands else as_rgb(levels, image)
        if levels.shape[0] * levels.shape[1] > _SMALL:
            finish({index: levels})
        else:
            waiting.setdefault((levels.shape, levels.dtype), {})[index] = levels
    for alike in waiting.values():
        finish(alike)
    return records
