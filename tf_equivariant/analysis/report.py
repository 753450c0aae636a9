"""The clusters' report: one HTML file that needs no other, and runs no script."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image
from sklearn.manifold import TSNE
from sklearn.preprocessing import minmax_scale

from tf_equivariant.analysis.partition import Placement
from tf_equivariant.analysis.thumbnails import thumbnails
from tf_equivariant.artifacts.features import Features
from tf_equivariant.paths import PathLike

_TYPICAL, _DOUBTFUL, _OUTLIERS, _MAPPED = 10, 10, 20, 1_500
# Ten strong colours first, then their pale twins.
_COLOURS = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def render_report(
    features: Features,
    points: np.ndarray,
    placement: Placement,
    summary: dict[str, Any],
    data: PathLike | None,
    seed: int,
) -> str:
    """Returns the page, for images at `points` [N, d]."""
    mapped = np.random.default_rng(seed).permutation(len(points))[:_MAPPED]
    places = _map(points[mapped], seed) * [760, 440] + 20
    clusters = []
    for number in np.unique(placement.cluster):
        rows = np.flatnonzero(placement.cluster == number)
        distance = np.linalg.norm(points[rows] - points[rows].mean(0), axis=1)
        ranked = rows[np.lexsort([distance, -placement.confidence[rows]])]
        doubtful = ranked[_TYPICAL:][::-1][:_DOUBTFUL]
        on_map = placement.cluster[mapped] == number
        clusters.append(
            {
                "number": number,
                "size": len(rows),
                "colour": _COLOURS[number % len(_COLOURS)],
                "typical": ranked[:_TYPICAL].tolist(),
                "doubtful": doubtful[placement.confidence[doubtful] < 1].tolist(),
                "dots": list(zip(mapped[on_map], places[on_map].round(1), strict=True)),
                "centre": np.median(places[on_map], 0).round(1) if on_map.any() else None,
            }
        )
    isolated = np.argsort(-placement.isolation)[: min(_OUTLIERS, len(points) // 5 + 1)].tolist()
    shown = {*isolated, *(row for c in clusters for row in c["typical"] + c["doubtful"])}
    pictures = {row: _data_url(pixels) for row, pixels in thumbnails(features, shown, data).items()}

    loader = jinja2.PackageLoader(__package__, "")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(
        "report.html"
    )
    return template.render(
        ids=features.catalog.ids,
        placement=placement,
        summary=summary,
        clusters=clusters,
        isolated=isolated,
        pictures=pictures,
        mapped=len(mapped),
    )


def _map(points: np.ndarray, seed: int) -> np.ndarray:
    """Returns places [N, 2] in [0, 1]."""
    if points.shape[1] > 2 and len(points) > 3 and np.ptp(points, axis=0).any():
        perplexity = min(30, (len(points) - 1) / 3)
        points = TSNE(perplexity=perplexity, max_iter=500, random_state=seed).fit_transform(points)
    return minmax_scale(np.pad(points, [(0, 0), (0, 1)])[:, :2].astype(float))


def _data_url(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
