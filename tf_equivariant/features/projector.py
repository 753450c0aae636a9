"""Writes features, their metadata and a sprite sheet for TensorBoard's embedding projector."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from tf_equivariant.core.paths import Guard
from tf_equivariant.core.pictures import composite
from tf_equivariant.core.storage import staged
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.io.writing import write_picture

# The projector runs in the browser, and its sprite may have 8,192 pixels a side.
MAX_POINTS = 10_000
_THUMBNAIL_SIDE = 48  # pixels

_CONFIG = "projector_config.pbtxt"
_TENSOR = "features.bytes"
_METADATA = "metadata.tsv"
_SPRITE = "sprite.png"


def check_projector(folder: Path, guard: Guard) -> None:
    """Refuses a folder in which the projector's files would replace something of the user's."""
    for name in _CONFIG, _TENSOR, _METADATA, _SPRITE:
        guard.chosen(folder / name)


def write_projector(folder: Path, features: np.ndarray, dataset: Dataset) -> None:
    """Fills `folder`, for `tensorboard --logdir`, with features [N, D] and their images."""
    from tensorboard.plugins.projector import ProjectorConfig

    with staged(folder / _TENSOR) as partial:
        features.astype("<f4").tofile(partial)

    # With a single column, the projector would take the heading for a row.
    columns = {**dataset.catalog.columns(), "row": range(len(dataset))}
    rows = [columns, *zip(*columns.values(), strict=True)]
    lines = ["\t".join(" ".join(str(cell).split()) for cell in row) + "\n" for row in rows]
    with staged(folder / _METADATA) as partial:
        partial.write_text("".join(lines), "utf-8", "backslashreplace")

    across = math.ceil(math.sqrt(len(dataset)))
    side = min(_THUMBNAIL_SIDE, dataset.format.width)
    sprite = Image.new("RGB", (across * side, across * side))
    for index, pixels in enumerate(image for batch in dataset.batches() for image in batch):
        tile = Image.fromarray(composite(pixels)).resize((side, side))
        sprite.paste(tile, (index % across * side, index // across * side))
    write_picture(folder / _SPRITE, np.asarray(sprite))

    config = ProjectorConfig()
    config.embeddings.add(
        tensor_name="features",
        tensor_path=_TENSOR,
        tensor_shape=features.shape,
        metadata_path=_METADATA,
        sprite={"image_path": _SPRITE, "single_image_dim": [side, side]},
    )
    with staged(folder / _CONFIG) as partial:
        partial.write_text(str(config))
