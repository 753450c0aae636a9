"""The `audit` job: labels that are likely to be wrong."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike, as_path
from tf_equivariant.core.storage import check_picture_name, write_picture
from tf_equivariant.features.files import FeatureSource, feature_files
from tf_equivariant.features.source_images import (
    Pixels,
    captioned,
    thumbnails,
    warn_of_changed_images,
    write_contact_sheet,
)
from tf_equivariant.features.tables import (
    Columns,
    Labels,
    deliver,
    known_labels,
    label_values,
    table_path,
    with_labels,
)
from tf_equivariant.labelling.ensemble import second_opinions

_ACROSS, _DOWN = 10, 5
_MOST_DRAWN = 60  # classes


def audit(
    features: FeatureSource,
    out: PathLike | None = None,
    *,
    labels: Labels | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    sheet: PathLike | None = None,
    confusion: PathLike | None = None,
    data: PathLike | None = None,
) -> dict[str, Any]:
    """Ranks the labelled images, the most suspect first, by what all the other labels say of each.

    Args:
        features: A feature file, what `embed` returned, or an array [N, D].
        out: A CSV for the columns `id`, `label`, `suggested` and `score`: the probability that the
            label is not the one that the others would give.
        labels: In place of the features' own, as `classify` takes them.
        id_column: As for `classify`.
        label_column: As for `classify`.
        sheet: A picture of the first 50, each with its label in red, and the suggested one.
        confusion: A picture of the confusion matrix, of up to 60 classes.
        data: Where the images are, if they have moved since `embed`.

    Returns:
        "labelled"; "disputed", where another label is suggested; "classes"; "confusion", the counts
        by label and then by suggestion; and "out", or with no `out` the columns.
    """
    given_features, features = features, with_labels(features, labels, id_column, label_column)
    guard = Guard(
        *feature_files(given_features), labels, data, features.data and features.data.data
    )
    out = table_path(out, guard)
    for name, path in {"sheet": sheet, "confusion": confusion}.items():
        if path is not None:
            check_picture_name(guard.named(as_path(path, name)))
    rows, given = known_labels(features.catalog)
    if confusion and (count := len(np.unique(given))) > _MOST_DRAWN:
        raise UserError(f"--confusion draws up to {_MOST_DRAWN} classes, not {count}; see --json")
    warn_of_changed_images(features, data)
    pixels = Pixels(features, data) if sheet else None

    present, own = np.unique(given, return_inverse=True)
    names, probabilities = (
        label_values(features.catalog, present),
        second_opinions(features.values, rows, own),
    )
    best, belief = probabilities.argmax(1), probabilities[np.arange(len(rows)), own]
    order = np.argsort(belief, kind="stable")
    columns = {
        "id": features.catalog.ids[rows[order]],
        "label": names[own[order]],
        "suggested": names[best[order]],
        "score": (1 - belief[order]).round(4),
    }
    counts, classes = confusion_matrix(own, best), list(map(str, names))
    if sheet and pixels:
        _draw_sheet(Path(sheet), pixels, rows[order], columns)
    if confusion:
        _draw_confusion(Path(confusion), counts, classes)
    summary = {"labelled": len(rows), "disputed": int((own != best).sum()), "classes": classes}
    return {**summary, "confusion": counts.tolist(), **deliver(columns, out)}


def _draw_sheet(path: Path, pixels: Pixels, rows: np.ndarray, columns: Columns) -> None:
    found = thumbnails(pixels, rows[: _ACROSS * _DOWN])
    tiles = [
        captioned(tile, [f"{rank}. {label}", str(suggested)])
        for rank, (tile, label, suggested) in enumerate(
            zip(found, columns["label"], columns["suggested"], strict=False), 1
        )
    ]
    write_contact_sheet(path, [tiles[at : at + _ACROSS] for at in range(0, len(tiles), _ACROSS)])


def _draw_confusion(path: Path, counts: np.ndarray, classes: list[str]) -> None:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    names = [name if len(name) < 32 else f"{name[:14]}…{name[-16:]}" for name in classes]
    side = 2 + 0.3 * len(names) + 0.07 * max(map(len, names))
    canvas = FigureCanvasAgg(Figure((side, side), layout="constrained"))
    axes, shares = canvas.figure.subplots(), counts / counts.sum(1, keepdims=True)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=9, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=9, parse_math=False)
    axes.set(xlabel="Suggested", ylabel="Label")
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, counts[row, column], color=colour, ha="center", va="center", size=7)
    canvas.draw()
    write_picture(path, np.asarray(canvas.buffer_rgba())[..., :3])
