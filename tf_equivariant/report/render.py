"""Renders the report as one self-contained HTML file. `page/data.js` describes the data in it."""

import base64
import hashlib
import re
import time
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tf_equivariant.data.label_tables import UNKNOWN_MARKS
from tf_equivariant.exports.model import Model
from tf_equivariant.features.cluster_file import Partition, Placement
from tf_equivariant.features.files import Features
from tf_equivariant.features.neighbours import neighbours_of
from tf_equivariant.features.source_images import Pixels
from tf_equivariant.labelling.suggest import rows_to_label
from tf_equivariant.report.images import id_checksums, make_sheets, signatures, storage_key
from tf_equivariant.report.label_migration import legacy_data
from tf_equivariant.report.map_layout import lay_out

# A larger set is sampled, which bounds the file's size and the browser's memory.
MAX_SHOWN = 20_000
# The neighbours of each image, which the page shows and the map uses. Each adds to the file.
_NEIGHBOURS = 16
# The images that the page suggests for labelling, or a fifth of a smaller set.
_SUGGESTED = 100
_PAGE = resources.files(__package__) / "page"
# The page's scripts. Each comes after those that it imports.
_MODULES = (
    "data dom identity store legacy reconcile work table view pictures gallery map panels "
    "review actions typing main"
)


def render_report(
    features: Features,
    partition: Partition,
    placement: Placement,
    summary: dict[str, Any],
    pixels: Pixels,
    upright: Model | None,
    seed: int,
    previous: Path | None = None,
) -> str:
    """Returns the report's HTML.

    `upright` is a model that rotates images upright, if there is one. `previous` is the page that
    this one will replace, which need not exist.
    """
    catalog, total = features.catalog, len(features.catalog)
    suggested = rows_to_label(features, min(_SUGGESTED, total // 5 + 1), seed)
    checksums = id_checksums(catalog.ids)
    rows = _shown_rows(placement, suggested, checksums)
    clusters, confidence, novelty = (each[rows] for each in placement)
    points = partition.space.project(features.values[rows])
    neighbours = neighbours_of(points, _NEIGHBOURS)
    ids, labels = catalog.ids.tolist(), catalog.columns().get("label", [""] * total)
    hidden = np.setdiff1d(catalog.labelled(), rows)
    sheets, decoded = make_sheets(pixels, rows, upright)

    key = storage_key(features.data_path, catalog.ids[rows].tolist(), labels)
    data = {
        "made": time.time_ns() // 1_000_000,
        "clustersKey": storage_key(key, clusters.tolist()),
        "ids": catalog.ids[rows].tolist(),
        "signatures": signatures(features, rows, pixels.folder, decoded),
        "notShown": base64.b64encode(np.delete(checksums, rows).tobytes()).decode(),
        "clusters": clusters.tolist(),
        "confidence": confidence.round(2).tolist(),
        "order": _typical_first(points, clusters, confidence, novelty).tolist(),
        "outliers": np.argsort(-novelty)[: (novelty > 1).sum()].tolist(),
        "suggested": np.searchsorted(rows, suggested).tolist(),
        "neighbours": neighbours.tolist(),
        "places": lay_out(points, neighbours, seed).round(4).tolist(),
        "labels": [labels[row] for row in rows],
        "elsewhere": [(ids[row], labels[row]) for row in hidden],
        "names": {number: name for number, name in enumerate(partition.names) if name},
        "unused": len(partition.names),
        "reserved": sorted(UNKNOWN_MARKS),
        "sheets": sheets,
    }
    data["legacy"] = legacy_data(features, placement, seed, data, pixels.folder, previous)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _script()
    return environment.from_string(_read("report.html")).render(
        data=data,
        summary=summary,
        total=total,
        shown=len(rows),
        style=_read("report.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _shown_rows(placement: Placement, suggested: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """Returns every row; or a sample with each cluster, the suggestions and the worst outliers."""
    # It is drawn by the ids' checksums, so that it changes little as images come and go. The
    # page recognises its data set by the images that it shares with earlier samples.
    priority = checksums / 2**32
    priority[np.argsort(-placement.novelty)[: MAX_SHOWN // 100]] = 1
    priority[suggested] = priority[np.unique(placement.cluster, return_index=True)[1]] = 2
    return np.sort(np.argsort(-priority)[:MAX_SHOWN])


def _typical_first(
    points: np.ndarray, clusters: np.ndarray, confidence: np.ndarray, novelty: np.ndarray
) -> np.ndarray:
    sums = np.zeros((clusters.max() + 1, points.shape[1]))
    np.add.at(sums, clusters, points)
    centres = sums / np.bincount(clusters).clip(1)[:, None]
    distances = np.linalg.norm(points - centres[clusters], axis=1)
    return np.lexsort([distances, -confidence, novelty > 1])


def _script() -> str:
    """Joins the scripts into one module, since a page on disk may not import others."""
    text = "".join(_read(f"{name}.js") for name in _MODULES.split())
    return re.sub(r'(?m)^import \{[^}]*\} from "[^"]*";\n|^export ', "", text)


def _read(name: str) -> str:
    return (_PAGE / name).read_text("utf-8")
