"""The `count` verb: from a table of labelled regions to counts for each frame, well or day."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.paths import Guard, PathLike, as_path, check_picture_name
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.io.writing import write_figure
from tf_equivariant.data.metadata import Column, read_metadata, unmatched_names
from tf_equivariant.data.regions.tables import Rows, read_rows
from tf_equivariant.features.tables import table_path

logger = logging.getLogger(__name__)

_NO_LABEL = "unlabelled"
_NO_VALUE = "(no value)"
# The plot has a panel for each of this many labels, and names up to this many rows.
_MOST_PANELS = 8
_MOST_NAMED = 40


def count(
    table: PathLike,
    out: PathLike | None = None,
    *,
    by: str | None = None,
    metadata: PathLike | None = None,
    label_column: str | None = None,
    plot: PathLike | None = None,
) -> dict[str, Any]:
    """Counts each label in each frame, with zeros for the frames that hold nothing.

    Args:
        table: What `classify`, `predict`, `cluster` or `assign` wrote, or any table with `file`
            and `label`. A cluster that has no name goes by its number.
        out: A CSV with a row for each `file`, and a column for each label.
        by: A column of `metadata`, or of the table, whose values take the place of the files.
        metadata: A table of further columns, by file or by image.
        label_column: The heading of the column to count; by default the labels.
        plot: A picture of the counts; by default `out` with the ending `.png`.

    Returns:
        "totals" by label; "rows", how many there are; and "out" and "plot", or with no `out` the
        "counts" by row and then by label.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("cells.csv").write_text("file,label\\na.png,red\\na.png,red\\nb.png,white\\n")
        >>> count("cells.csv")["counts"]
        {'a.png': {'red': 2, 'white': 0}, 'b.png': {'red': 0, 'white': 1}}
    """
    guard = Guard(table, metadata)
    out = table_path(out, guard)
    if plot is not None:
        check_picture_name(plot := guard.named(as_path(plot, "plot")))
    elif out:
        plot = guard.chosen(out.with_suffix(".png"))
    rows = read_rows(as_path(table, "table"), label_column)
    groups = _groups(rows, by, metadata and as_path(metadata, "metadata"))
    labels = Column.of("label", [label or _NO_LABEL for label in rows.labels], as_text=True)
    # A row that has no value in the column comes last.
    keys = [*groups.values, *[_NO_VALUE] * bool((groups.codes < 0).any())]
    counts = np.zeros((len(keys), len(labels.values)), int)
    np.add.at(counts, (groups.codes[: len(labels.codes)], labels.codes), 1)

    totals = Counter(dict(zip(labels.values, counts.sum(0).tolist(), strict=True)))
    result: dict[str, Any] = {"totals": dict(totals.most_common()), "rows": len(keys)}
    if out:
        write_csv(out, {groups.name: keys}, (labels.values, counts))
        result["out"] = str(out)
    else:
        lines = (dict(zip(labels.values, line, strict=True)) for line in counts.tolist())
        result["counts"] = dict(zip(keys, lines, strict=True))
    if plot is not None:
        _draw(Path(plot), groups.name, keys, labels.values, counts)
        result["plot"] = str(plot)
    return result


def _groups(rows: Rows, by: str | None, metadata: PathLike | None) -> Column:
    """Returns the group of each row, and then of each frame that has no row."""
    if rows.frames is not None:
        empty = [*rows.frames.keys() - set(rows.files)]
    elif metadata is not None:
        empty = unmatched_names(Path(metadata), np.array(rows.ids, object))
    else:
        empty = []
        if rows.boxes is not None:
            logger.warning(
                "frames that hold nothing are not counted, since %s has no .frames.json beside it; "
                "--metadata can list them",
                rows.table.path,
            )
    if by is None:
        return Column.of("file", [*rows.files, *empty], as_text=True)
    if metadata is None:
        if by not in rows.table.headings:
            raise UserError(
                f"{rows.table.path} has no column {by!r}; give --metadata FILE that has"
            )
        return Column.of(by, rows.table.cells(rows.table.headings.index(by)))
    names, places = np.unique(np.array([*rows.ids, *empty], object), return_inverse=True)
    columns = {each.name.casefold(): each for each in read_metadata(metadata, names, None)}
    column = choose(columns, by.casefold(), "column")
    return column._replace(codes=column.codes[places])


def _draw(path: Path, heading: str, keys: list[str], labels: list[str], counts: np.ndarray) -> None:
    """Each label has a panel with its own scale, so a rare one is as plain as a common one."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if not labels:
        labels, counts = ["Regions"], np.zeros((len(keys), 1), int)
    shown = np.argsort(-counts.sum(0), kind="stable")[:_MOST_PANELS]
    figure = Figure((9, 1.6 + 1.3 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for at, (panel, column) in enumerate(zip(panels, shown, strict=True)):
        if len(keys) <= _MOST_NAMED:
            panel.bar(np.arange(len(keys)) + 1, counts[:, column], color=f"C{at}")
        else:
            panel.stairs(
                counts[:, column], np.arange(len(keys) + 1) + 0.5, fill=True, color=f"C{at}"
            )
        title = f"{labels[column]}: {counts[:, column].sum():,}"
        panel.set_title(title, loc="left", fontsize=10, parse_math=False)
        panel.set_ylabel("Count")
        panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        panel.spines[["top", "right"]].set_visible(False)
    if len(keys) <= _MOST_NAMED:
        names = [key if len(key) <= 24 else f"…{key[-23:]}" for key in keys]
        slant = {"rotation": 45, "ha": "right"} if sum(map(len, names)) > 70 else {}
        panels[-1].set_xticks(
            np.arange(len(keys)) + 1, names, fontsize=8, parse_math=False, **slant
        )
    axis = heading if len(keys) <= _MOST_NAMED else f"{heading}, by its row in the table"
    rest = f" (the {len(shown)} commonest of {len(labels)} labels)" * (len(labels) > len(shown))
    panels[-1].set_xlabel(axis + rest, parse_math=False)
    write_figure(path, figure)
