"""A look at the data before training."""

from collections import Counter
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_equivariant.data.loading import load_dataset
from tf_equivariant.draws import Draws
from tf_equivariant.pictures import grid
from tf_equivariant.settings import Config
from tf_equivariant.storage import write_picture
from tf_equivariant.training.building import build_model
from tf_equivariant.training.labelled import fit_to_labels

_PICTURED = 10


def inspect_data(config: Config, picture: Path) -> dict[str, Any]:
    """Returns counts, and draws some images above the views that the preset makes of them."""
    dataset = load_dataset(config.data)
    catalog, survey = dataset.catalog, dataset.survey
    images = tf.cast(dataset.sample(_PICTURED).read(slice(None)), tf.float32)
    config = fit_to_labels(config, dataset)[0]
    views = build_model(config, dataset.format).pictures(images, Draws(len(images)))["views"]
    write_picture(picture, grid([images, *views], least_side=96))

    columns = catalog.columns()
    return {
        "images": len(dataset),
        "splits": dict(Counter(map(str, columns.get("split", ())))),
        "classes": dict(sorted(Counter(filter(None, columns.get("label", ()))).items())),
        "unlabelled": len(dataset) - len(catalog.labelled()),
        "sizes": {f"{width}×{height}": n for (height, width), n in survey.sizes.most_common()},
        "modes": dict(survey.modes.most_common()),
        "unusable": survey.unusable,
        "model_input": list(dataset.format.shape),
        "picture": str(picture),
    }
