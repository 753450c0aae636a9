"""`report.html`: the page as one file, with its thumbnails. The browser keeps its labels."""

import base64
import time
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.exports.model import Model
from tf_equivariant.features.cluster_file import Placement
from tf_equivariant.features.files import Features
from tf_equivariant.features.neighbours import neighbours_of
from tf_equivariant.features.source_images import Pixels
from tf_equivariant.labelling.suggest import rows_to_label
from tf_equivariant.report.images import id_checksums, make_sheets, signatures, storage_key
from tf_equivariant.report.label_migration import legacy_data
from tf_equivariant.report.overview import Overview
from tf_equivariant.report.render import render_page, shared_data

# A larger set is sampled, which bounds the file's size and the browser's memory.
MAX_SHOWN = 20_000
# The neighbours that the page shows of each image. Each adds to the file.
NEIGHBOURS = 16
# The images that the page suggests for labelling, or a fifth of a smaller set.
_SUGGESTED = 100
# Outliers may take this share of a sample, which is all of them in about 400,000 images.
_MOST_OUTLIERS = 1 / 3


def render_report(
    features: Features,
    overview: Overview,
    pixels: Pixels,
    upright: Model | None,
    seed: int,
    previous: Path | None = None,
) -> tuple[str, dict[str, Any] | None]:
    """Returns the report's HTML, and `Overview.upright`.

    `upright` is a model that rotates images upright, if there is one. `previous` is the page that
    this one will replace, which need not exist.
    """
    catalog, total = features.catalog, len(features.catalog)
    suggested = rows_to_label(features, min(_SUGGESTED, total // 5 + 1), seed)
    checksums = id_checksums(catalog.ids)
    rows = _shown_rows(overview.placement, suggested, checksums)
    ids, labels = catalog.ids.tolist(), catalog.columns().get("label", [""] * total)
    hidden = np.setdiff1d(catalog.labelled(), rows)
    sheets, decoded = make_sheets(pixels, rows, upright)

    data = shared_data(overview, rows)
    key = storage_key(features.data_path, data["ids"], labels)
    data |= {
        "made": time.time_ns() // 1_000_000,
        "clustersKey": storage_key(key, data["clusters"]),
        "signatures": signatures(features, rows, pixels.folder, decoded),
        "notShown": base64.b64encode(np.delete(checksums, rows).tobytes()).decode(),
        "suggested": np.searchsorted(rows, suggested).tolist(),
        "neighbours": neighbours_of(overview.images.values[rows], NEIGHBOURS).tolist(),
        "labels": [labels[row] for row in rows],
        "elsewhere": [(ids[row], labels[row]) for row in hidden],
        "sheets": sheets,
    }
    data["legacy"] = legacy_data(features, overview.placement, seed, data, pixels.folder, previous)
    is_whole = len(rows) == total and sheets["upright"]
    return render_page(overview, data, served=False), sheets | {"plain": []} if is_whole else None


def _shown_rows(placement: Placement, suggested: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """Returns every row; or a sample with each cluster, the suggestions and the outliers."""
    # It is drawn by the ids' checksums, so that it changes little as images come and go. The
    # page recognises its data set by the images that it shares with earlier samples.
    priority = checksums / 2**32
    outliers = min((placement.novelty > 1).sum(), int(_MOST_OUTLIERS * MAX_SHOWN))
    priority[np.argsort(-placement.novelty)[:outliers]] = 1
    priority[suggested] = priority[np.unique(placement.cluster, return_index=True)[1]] = 2
    return np.sort(np.argsort(-priority)[:MAX_SHOWN])
