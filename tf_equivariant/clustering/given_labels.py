"""The labels that a folder of clusters remembers from one clustering to the next.

They come from `--labels`, and from what a person types into `clusters.csv`. They are stored in
`given-labels.csv`, and never in `labels.csv`, which is the user's own file until `label` takes it
over. From then on, `with_stored_labels` passes them on to that application's store.
"""

import dataclasses
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_equivariant.clustering.partition import columns_by_heading, read_saved_table
from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import Origin, origin_of
from tf_equivariant.data.csv_files import Table, as_written, read_text, write_csv
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.label_tables import UNKNOWN_MARKS, LabelTable, is_resaved
from tf_equivariant.data.regions.boxes import REGION_HEADINGS
from tf_equivariant.features.cluster_file import Partition
from tf_equivariant.features.files import Features
from tf_equivariant.features.tables import Labels, with_labels
from tf_equivariant.labelling.history import LABEL, History
from tf_equivariant.labelling.store import HISTORY_FILE, LabelStore

logger = logging.getLogger(__name__)

GIVEN_LABELS = "given-labels.csv"
_STORED_HEADINGS = ("id", "label", "typed", "digest")
# The columns of `clusters.csv` that every clustering computes again.
_COMPUTED_HEADINGS = ("id", "cluster", "confidence", "outlier", "novelty", *REGION_HEADINGS)


class _Entry(NamedTuple):
    label: str
    typed: bool = False  # whether it was typed into `clusters.csv`, where it then stays
    digest: str = ""  # "MODEL:IMAGE", which tells the image from another with the same id


class GivenLabels:
    """A folder's labels by id, including those of images that are absent at present.

    The folder need not exist. With None, nothing is remembered.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._entries = _stored_entries(folder) if folder else {}
        self._typed = _newly_typed(folder, self._entries) if folder else {}

    def __len__(self) -> int:
        return len(self._entries)

    def update(self, features: Features, given: Mapping[str, str]) -> Features:
        """Takes in `given` and what was typed, and returns the features with all their labels."""
        new = {**{as_written(name): label for name, label in given.items()}, **self._typed}
        ids, digests = [*map(as_written, features.catalog.ids)], _digests(features)
        self._check_same_images({k: v for k, v in digests.items() if k not in given})
        self._report_corrections(new)

        # A class that is now spelled in another case is still one class.
        spellings = {label.casefold(): label for label in new.values()}
        for name in {**self._entries, **new}:
            entry = self._entries.get(name, _Entry(""))
            self._entries[name] = _Entry(
                new.get(name) or spellings.get(entry.label.casefold(), entry.label),
                entry.typed or name in self._typed,
                digests.get(name, entry.digest),
            )
        labels = [self._entries[name].label if name in self._entries else None for name in ids]
        return dataclasses.replace(features, catalog=features.catalog.with_labels(labels))

    def typed_label(self, name: str) -> str:
        """Returns the label that an image's row of `clusters.csv` keeps, or "" if there is none."""
        entry = self._entries.get(as_written(name))
        return entry.label if entry and entry.typed else ""

    def save(self) -> None:
        """Writes the labels to the folder, if there are any."""
        if self._folder and self._entries:
            rows = [(k, v.label, int(v.typed), v.digest) for k, v in sorted(self._entries.items())]
            columns = dict(zip(_STORED_HEADINGS, zip(*rows, strict=True), strict=True))
            write_csv(self._folder / GIVEN_LABELS, columns)

    def _check_same_images(self, digests: Mapping[str, str]) -> None:
        """Refuses to put the labels on another data set that happens to use the same ids."""
        pairs = [(v.digest, digests[k]) for k, v in self._entries.items() if k in digests]
        same = [old == new for old, new in pairs if old.split(":")[0] == new.split(":")[0]]
        if self._folder and 2 * sum(same) < len(same):
            raise UserError(
                f"{self._folder} holds labels of other images with the same names; give a new "
                f"--out, or --labels {self._folder / GIVEN_LABELS} if they are right for these too"
            )

    def _report_corrections(self, new: Mapping[str, str]) -> None:
        earlier = {name: entry.label for name, entry in self._entries.items()}
        if changed := [name for name in new if earlier.get(name, new[name]) != new[name]]:
            first = changed[0]
            logger.info(
                "Corrected %s, such as that of %r from %r to %r.",
                *(counted(len(changed), "earlier label"), first, earlier[first], new[first]),
            )


def labels_by_id(
    features: Features, labels: Labels | None, id_column: str | None, label_column: str | None
) -> dict[str, str]:
    """Returns `labels` by id. A table's rows that name no image are kept under their own names."""
    if isinstance(labels, str | os.PathLike):
        ids = features.catalog.ids
        table = LabelTable(Path(labels), ids, id_column, label_column, features.data_path)
        table.follow_boxes(features.catalog)
        present, absent = table.given_labels()
        # A region that is gone must not leave its label to the one that now has its number.
        absent = {name: absent[name] for name in absent.keys() - set(ids)}
        return absent | {ids[row]: label for row, label in present.items()}
    unlabelled = dataclasses.replace(features, catalog=Catalog(features.catalog.ids))
    catalog = with_labels(unlabelled, labels, id_column, label_column).catalog
    names = catalog.columns().get("label", ())
    return {catalog.ids[row]: names[row] for row in catalog.labelled()}


def remembered_labels(folder: Path, ids: np.ndarray) -> dict[str, str]:
    """Returns the labels of `given-labels.csv`, by these ids or else by their own."""
    own = {as_written(name): name for name in ids if not name.isascii()}
    return {own.get(name, name): entry.label for name, entry in _stored_entries(folder).items()}


def check_same_regions(folder: Path, moved: Collection[str]) -> None:
    """Refuses to go on if any of these ids, which now stand for other regions, has a label."""
    if not moved:
        return
    history = History(folder / HISTORY_FILE)
    if history.path.is_file():
        history.catch_up()
    labelled = _stored_entries(folder).keys() | history.values(LABEL).keys()
    if lost := sorted(labelled.intersection(moved)):
        raise UserError(
            f"{counted(len(lost), 'labelled region')} of {folder} would change, such as {lost[0]}; "
            "give a new --out, and the labels as --labels, which follows them by their boxes"
        )


def with_stored_labels(folder: Path, features: Features) -> Features:
    """Returns the features with the labels of the folder's `LabelStore`, and updates that."""
    ids = features.catalog.ids
    store = LabelStore(folder, features.catalog, features.data_path)
    with store.locked(remembered_labels(folder, ids)) as history:
        labels = history.values(LABEL)
    if store.trouble:
        logger.warning("%s", store.trouble)
    return dataclasses.replace(
        features, catalog=features.catalog.with_labels([*map(labels.get, ids)])
    )


def _stored_entries(folder: Path) -> dict[str, _Entry]:
    path, report = folder / GIVEN_LABELS, folder / "report.html"
    if not path.is_file():
        is_older = report.is_file() and origin_of(report) is Origin.UNRECORDED
        labels = migrations.labels_in_report(report) if is_older else {}
        return {as_written(name): _Entry(label) for name, label in labels.items()}
    if "\n" not in read_text(path).strip():  # The user has deleted every row.
        return {}
    stored = columns_by_heading(read_saved_table(path))
    if not {"id", "label"} <= stored.keys() <= {*_STORED_HEADINGS}:
        raise UserError(
            f"{path} does not look like tf-equivariant's own, so it is not replaced; "
            "move it, or write elsewhere"
        )
    columns = (stored.get(each, [""] * len(stored["id"])) for each in _STORED_HEADINGS)
    return {
        name: _Entry(label.strip(), typed == "1", digest)
        for name, label, typed, digest in zip(*columns, strict=True)
        if label.strip()
    }


def _newly_typed(folder: Path, entries: Mapping[str, _Entry]) -> dict[str, str]:
    """Returns the labels in `clusters.csv` that are not what the last clustering wrote there."""
    path, saved = folder / "clusters.csv", folder / "clusters.npz"
    if not (path.is_file() and saved.is_file()) or origin_of(path) is Origin.OURS:
        return {}
    table = read_saved_table(path)
    label_columns, columns = _label_columns(table), columns_by_heading(table)
    names = {str(number): name for number, name in enumerate(Partition.read(saved).names)}
    typed = {}
    for column in label_columns:
        rows = zip(columns["id"], columns["cluster"], table.cells(column), strict=True)
        for name, cluster, label in rows:
            entry = entries.get(name)
            written = entry.label if entry and entry.typed else names.get(cluster.strip(), "")
            if label and label not in UNKNOWN_MARKS and not is_resaved(written, label):
                typed[name] = label
    return typed


def _label_columns(table: Table) -> list[int]:
    """Returns the label columns of an edited `clusters.csv`, and refuses one with other content."""
    if not {"id", "cluster"} <= {*table.headings}:
        raise UserError(
            f"{table.path} has lost its 'id' or 'cluster' column, so it is not replaced; "
            "move it, and give any labels in it with --labels"
        )
    labels = table.headed("labels?")
    for column, heading in enumerate(table.headings):
        cells = table.cells(column)
        # pandas and R put row numbers first, with no heading.
        counts_rows = not (column or heading) and all(map(str.isdecimal, cells))
        if any(cells) and not (column in labels or heading in _COMPUTED_HEADINGS or counts_rows):
            raise UserError(
                f"{table.path} has a column {heading or column + 1!r} that would be lost; "
                "move the file, or head that column 'label' if it holds labels"
            )
    return labels


def _digests(features: Features) -> dict[str, str]:
    if features.digests is None or not features.fingerprint:
        return {}
    pairs = zip(features.catalog.ids, features.digests.tolist(), strict=True)
    return {as_written(name): f"{features.fingerprint}:{digest:016x}" for name, digest in pairs}
