"""The `embed` verb: feature extraction over a data set, to a file or to TensorBoard's projector.

Embedding is incremental, through `cache`: an image that the output file holds already, or that a
stopped run had reached, is not encoded again, whatever its name.
"""

import itertools
import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tf_equivariant.core.description import PATCH_NOVELTY
from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.hardware import processor_has_bfloat16
from tf_equivariant.core.paths import Guard, PathLike, as_path
from tf_equivariant.core.pictures import composite
from tf_equivariant.core.settings import Frames
from tf_equivariant.core.storage import staged
from tf_equivariant.core.tasks import launched_task
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import IntensityRange
from tf_equivariant.data.in_memory import Data
from tf_equivariant.data.io.writing import write_picture
from tf_equivariant.data.loading import data_settings, select
from tf_equivariant.exports.model import LocalExport, Model, loaded
from tf_equivariant.features.cache import open_cache
from tf_equivariant.features.exchange import TABLE_SUFFIXES, write_feature_table
from tf_equivariant.features.files import feature_metadata, write_features
from tf_equivariant.features.patch_scores import score_tiles

logger = logging.getLogger(__name__)

# The projector runs in the browser, and its sprite may have 8,192 pixels a side.
_MAX_PROJECTED = 10_000
_THUMBNAIL_SIDE = 48  # pixels
_CONFIG = "projector_config.pbtxt"
_TENSOR = "features.bytes"
_METADATA = "metadata.tsv"
_SPRITE = "sprite.png"


def embed(
    model: Model | PathLike,
    data: Data,
    out: PathLike | None = None,
    *,
    split: str = "all",
    labels: PathLike | np.ndarray | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    data_dir: PathLike | None = None,
    intensity_range: IntensityRange = None,
    frames: Frames | None = None,
    strict: bool = False,
    keep_masks: bool = False,
    files: PathLike | None = None,
    objects: PathLike | None = None,
    tiles: int | None = None,
    box_margin: float | None = None,
    hide_neighbours: bool | None = None,
    projector: PathLike | None = None,
    shard: str | None = None,
    precision: str = "float32",
) -> dict[str, Any]:
    """Computes the features (embeddings) of every usable image.

    Args:
        model: A model, or what `load` takes.
        data: Anything that `--data` takes; or an array, a list of paths or a `tf.data.Dataset`.
        out: `NAME.npz`; or for other programs `NAME.csv`, or `NAME.parquet` with the columns `id`
            and `embedding`. The other steps read all three, but only the first records the model
            and the images. If it holds this model's features already, only images that are new or
            changed are encoded. If a call was stopped, the same call resumes.
        split: "all", or one split's name.
        labels: A table of file name and label; or a label for each image, if those are in memory.
        id_column: The heading of that table's image names, if it is not a usual one.
        label_column: The heading of its labels, likewise.
        data_dir: Where TFDS keeps its data sets.
        intensity_range: The values of black and white in high-bit-depth data; by default the
            model's.
        frames: How to read a stack: "first", "each", "mean" or "max"; by default as in training.
        strict: Whether an unreadable file is an error, not a warning.
        keep_masks: Whether segmentation masks that lie beside their images are read too.
        files: A JSON file that lists which files of the folder to read, as `--files` takes.
        objects: The annotations whose objects are embedded, or "auto" to find them, or "whole" if
            each file is one. By default, regions are found as in training.
        tiles: The side of the tiles to embed, in pixels.
        box_margin: The context around an object, as a share of its longer side; by default as in
            training, or 0.1.
        hide_neighbours: Whether other objects are painted out of each crop; likewise.
        projector: A folder to fill for TensorBoard's projector.
        shard: "K/N" takes only the Kth of N equal parts, counted from 1. The other steps read the
            parts' files as one. "auto" takes this task's part under `TF_CONFIG` or Slurm's `srun`,
            and marks the name of `out`, as in `features.3-of-8.npz`.
        precision: "bfloat16" is quicker on processors that have it, and differs by about 1%.

    Returns:
        "images", "encoded" (how many this call had to), "dimensions", "fingerprint", "skipped"
        (each reason by id); and "out", or with no `out` what the file would hold, such as
        "features" [N, D] and "ids". The other steps take either result.

    Example:
        >>> embed("exported_models/aetv2", "photos", "photos.npz")["images"]
        60
    """
    out = None if out is None else as_path(out, "out")
    if out and out.suffix not in (".npz", *TABLE_SUFFIXES):
        raise UserError(
            f"the feature file's name must end in .npz, .csv or .parquet, and {out} does not"
        )
    if shard == "auto":
        shard, out = _own_shard(out)
        # The tasks would overwrite each other's projector files.
        projector = None if launched_task().rank else projector
    guard = Guard(data, labels, objects)
    if out:
        guard.named(out)
    if projector is not None:
        for name in _CONFIG, _TENSOR, _METADATA, _SPRITE:
            guard.chosen(as_path(projector, "projector") / name)
    part = None if shard is None else _parse_shard(shard)
    model = at_precision(exact := loaded(model), precision)
    settings = data_settings(
        data,
        split=split,
        labels=labels,
        id_column=id_column,
        label_column=label_column,
        data_dir=data_dir,
        intensity_range=intensity_range,
        frames=frames,
        strict=strict,
        keep_masks=keep_masks,
        files=files,
        objects=objects,
        tiles=tiles,
        box_margin=box_margin,
        hide_neighbours=hide_neighbours,
    )
    selection = select(settings, model.manifest.image)
    selection = selection.shard(*part) if part else selection

    with open_cache(model, out) as cache:
        with cache.encoding_ahead() as selection.source.on_decoded:
            dataset = selection.load()
        if projector is not None:
            shown = dataset.sample(_MAX_PROJECTED)
            values = np.concatenate([*cache.batches(shown, np.zeros(len(shown), np.uint64))])
        # Distances between near neighbours need more digits than bfloat16 has.
        scores = score_tiles(exact, selection, dataset.catalog)
        of_patches = {} if scores is None else {PATCH_NOVELTY: scores}
        digests = np.zeros(len(dataset), np.uint64)
        first = next(rest := cache.batches(dataset, digests))
        batches, width = itertools.chain([first], rest), first.shape[1]
        # Written after the features, by which time the cache has filled in the digests.
        metadata = {**feature_metadata(dataset, model, settings, part, out), "digests": digests}
        metadata |= of_patches
        result: dict[str, Any] = {"out": str(out)}
        if out is None:
            result = {"features": np.concatenate(list(batches)), **metadata}
        elif out.suffix == ".npz":
            write_features(out, batches, metadata)
        else:
            write_feature_table(out, dataset.catalog, batches, of_patches)
    if projector is not None:
        _write_projector(Path(projector), values, shown)
    return {
        "images": len(dataset),
        "encoded": cache.encoded,
        "dimensions": width,
        "fingerprint": model.manifest.fingerprint,
        "skipped": dataset.survey.unusable,
        **result,
    }


def at_precision(model: Model, precision: str) -> Model:
    """Returns the model, set to compute in "float32" or "bfloat16"."""
    if not choose({"float32": False, "bfloat16": True}, precision, "precision"):
        return model
    if model.location is None:
        raise UserError("a served model has its server's precision; leave out --precision")
    if not processor_has_bfloat16():
        raise UserError("this processor has no bfloat16, so it would be slower; use float32")
    call = LocalExport(model.location, model.manifest, bfloat16=True)
    return Model(model.manifest, call, model.location)


def _own_shard(out: Path | None) -> tuple[str | None, Path | None]:
    """Returns this task's shard, if the job has several tasks, and the file to write it to."""
    rank, total = launched_task()
    if total == 1:
        return None, out
    logger.info("This is task %d of %d, so it embeds that shard alone.", rank + 1, total)
    # The name keeps tasks apart on a shared disk, and a part from passing for the whole set.
    mark = f"{rank + 1:0{len(str(total))}}-of-{total}"
    return f"{rank + 1}/{total}", out and out.with_stem(f"{out.stem}.{mark}")


def _parse_shard(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(shard))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--shard takes K/N, with K from 1 to N, such as 1/8; not {shard!r}")
    return int(found[1]), int(found[2])


def _write_projector(folder: Path, features: np.ndarray, dataset: Dataset) -> None:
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
