"""The `audit` verb: finds label noise, by each label's leave-one-out probability under LapRLS."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike, as_path, check_picture_name
from tf_equivariant.data.io.writing import write_figure
from tf_equivariant.features import tables
from tf_equivariant.features.files import FeatureSource, feature_files
from tf_equivariant.features.source_images import (
    Pixels,
    captioned,
    thumbnails,
    warn_of_changed_images,
    write_contact_sheet,
)
from tf_equivariant.features.tables import Columns, Labels
from tf_equivariant.labelling.ensemble import leave_one_out_probabilities

# The contact sheet's size in thumbnails, which fits a screen.
_SHEET_COLUMNS = 10
_SHEET_ROWS = 5
# The confusion matrix grows with each class, and a larger one is too big to read.
_MAX_DRAWN_CLASSES = 60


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
    """Ranks the labelled images by how likely their labels are to be wrong, given all the others.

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

    Example:
        >>> import numpy as np
        >>> features = np.repeat([[0.0], [5.0]], 20, axis=0) + np.linspace(0, 0.1, 40)[:, None]
        >>> labels = ["cat"] * 20 + ["dog"] * 20
        >>> labels[7] = "dog"
        >>> audit(features, labels=labels)["id"][0]
        '7'
    """
    files = feature_files(features)
    features = tables.with_labels(features, labels, id_column, label_column)
    guard = Guard(*files, labels, data, features.data_path)
    out = tables.table_path(out, guard)
    for name, path in {"sheet": sheet, "confusion": confusion}.items():
        if path is not None:
            check_picture_name(guard.named(as_path(path, name)))
    rows, given = tables.known_labels(features.catalog)
    if confusion and (count := len(np.unique(given))) > _MAX_DRAWN_CLASSES:
        raise UserError(
            f"--confusion draws up to {_MAX_DRAWN_CLASSES} classes, not {count}; see --json"
        )
    warn_of_changed_images(features, data)
    pixels = Pixels(features, data) if sheet else None

    present, classes = np.unique(given, return_inverse=True)
    names = tables.label_values(features.catalog, present)
    probabilities = leave_one_out_probabilities(features.values, rows, classes)
    best, belief = probabilities.argmax(1), probabilities[np.arange(len(rows)), classes]
    order = np.argsort(belief, kind="stable")
    columns = {
        "id": features.catalog.ids[rows[order]],
        "label": names[classes[order]],
        "suggested": names[best[order]],
        "score": (1 - belief[order]).round(4),
    }
    counts, class_names = confusion_matrix(classes, best), list(map(str, names))
    if sheet and pixels:
        _draw_sheet(Path(sheet), pixels, rows[order], columns)
    if confusion:
        _draw_confusion(Path(confusion), counts, class_names)
    return {
        "labelled": len(rows),
        "disputed": int((classes != best).sum()),
        "classes": class_names,
        "confusion": counts.tolist(),
        **tables.write_or_return(columns, out, features.catalog, rows[order]),
    }


def _draw_sheet(path: Path, pixels: Pixels, rows: np.ndarray, columns: Columns) -> None:
    found = thumbnails(pixels, rows[: _SHEET_COLUMNS * _SHEET_ROWS])
    labelled = enumerate(zip(found, columns["label"], columns["suggested"], strict=False), 1)
    tiles = [captioned(tile, [f"{rank}. {own}", str(best)]) for rank, (tile, own, best) in labelled]
    starts = range(0, len(tiles), _SHEET_COLUMNS)
    write_contact_sheet(path, [tiles[start : start + _SHEET_COLUMNS] for start in starts])


def _draw_confusion(path: Path, counts: np.ndarray, classes: list[str]) -> None:
    from matplotlib.figure import Figure

    names = [name if len(name) < 32 else f"{name[:14]}…{name[-16:]}" for name in classes]
    side = 2 + 0.3 * len(names) + 0.07 * max(map(len, names))
    figure = Figure((side, side), layout="constrained")
    axes, shares = figure.subplots(), counts / counts.sum(1, keepdims=True)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=9, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=9, parse_math=False)
    axes.set(xlabel="Suggested", ylabel="Label")
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, counts[row, column], color=colour, ha="center", va="center", size=7)
    write_figure(path, figure)
