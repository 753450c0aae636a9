"""Files for TensorBoard's embedding projector."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from tf_equivariant.data.dataset import Dataset
from tf_equivariant.storage import staged, write_picture

# The projector runs in the browser, and its sprite may have 8,192 pixels a side.
MOST_POINTS = 10_000
_THUMBNAIL = 48

_CONFIG = """embeddings {{
  tensor_name: "features"
  tensor_path: "features.bytes"
  tensor_shape: [{rows}, {width}]
  metadata_path: "metadata.tsv"
  sprite {{ image_path: "sprite.png" single_image_dim: [{side}, {side}] }}
}}
"""


def write_projector(folder: Path, features: np.ndarray, dataset: Dataset) -> None:
    """Fills `folder`, for `tensorboard --logdir`, with features [N, D] and their images."""
    with staged(folder / "features.bytes") as partial:
        features.astype("<f4").tofile(partial)

    # With a single column, the projector would take the heading for a row.
    columns = {**dataset.catalog.columns(), "row": range(len(dataset))}
    rows = [columns, *zip(*columns.values(), strict=True)]
    lines = ["\t".join(" ".join(str(cell).split()) for cell in row) + "\n" for row in rows]
    with staged(folder / "metadata.tsv") as partial:
        partial.write_text("".join(lines), "utf-8", "backslashreplace")

    across, side = math.ceil(math.sqrt(len(dataset))), min(_THUMBNAIL, dataset.format.width)
    sprite = Image.new("RGB", (across * side, across * side))
    for index, pixels in enumerate(image for batch in dataset.batches() for image in batch):
        tile = Image.fromarray(pixels.squeeze()).resize((side, side))
        sprite.paste(tile, (index % across * side, index // across * side))
    write_picture(folder / "sprite.png", np.asarray(sprite))

    with staged(folder / "projector_config.pbtxt") as partial:
        partial.write_text(_CONFIG.format(rows=len(features), width=features.shape[1], side=side))
