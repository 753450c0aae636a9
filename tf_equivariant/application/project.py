"""`Project`: a folder that is being labelled. Its `Edition` is the clustering that it now holds."""

import dataclasses
import gzip
import hashlib
import logging
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.application.actions import CLUSTER, NUMBER_KEYS, REJECTED, Action
from tf_equivariant.application.pictures import Pictures
from tf_equivariant.application.predictions import Predictions
from tf_equivariant.clustering.given_labels import remembered_labels
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike, as_path, real
from tf_equivariant.data.loading import source_kind
from tf_equivariant.data.metadata import read_metadata
from tf_equivariant.features.cluster_file import Partition
from tf_equivariant.features.files import read_features
from tf_equivariant.features.provenance import NO_STAMP, file_stamp
from tf_equivariant.labelling.history import LABEL, History, grouped
from tf_equivariant.labelling.store import LabelStore
from tf_equivariant.report.offline import NEIGHBOURS
from tf_equivariant.report.overview import OVERVIEW_FILE, Overview
from tf_equivariant.report.render import render_page, shared_data

logger = logging.getLogger(__name__)

# The changes that the page lists, and can undo. The history on disk keeps them all.
_LISTED_CHANGES = 200


class Edition:
    """One clustering of the folder. The page names its images by their rows in it."""

    def __init__(self, overview: Overview, store: LabelStore, data: PathLike | None) -> None:
        self.ids, self.points = overview.images.catalog.ids, overview.images.values[:]
        self.row_of = {name: row for row, name in enumerate(self.ids)}
        clusters = overview.placement.cluster.astype("<i8").tobytes()
        self.key = _digest(ascii(self.ids.tolist()).encode() + clusters)
        self._lengths = np.vecdot(self.points, self.points)

        page = shared_data(overview, np.arange(len(self.ids)))
        page["sheets"] = overview.upright or {"side": 0, "across": 0, "plain": [], "upright": []}
        page["edition"], page["hasFrames"] = self.key, bool(overview.images.catalog.regions)
        # The browser files unsaved changes under this, since another folder may take the port.
        page["project"] = _digest(os.fsencode(real(store.path.parent)) + store.history.key.encode())
        self.page = gzip.compress(render_page(overview, page, served=True).encode(), 1)
        self.pictures = Pictures(overview.images, self.row_of, data)
        self.predictions = Predictions(self.points, self.row_of, store)

    def neighbours(self, row: int) -> list[int]:
        """Returns the rows of an image's nearest neighbours, the nearest first."""
        distances = self._lengths - 2 * (self.points @ self.points[row])
        distances[row] = np.inf
        count = min(NEIGHBOURS, len(distances) - 1)
        nearest = np.argpartition(distances, count)[:count]
        return nearest[np.argsort(distances[nearest])].tolist()


class Project:
    """Opens `folder`. The other arguments are those of the verb `label`."""

    def __init__(
        self,
        folder: Path,
        metadata: PathLike | None = None,
        data: PathLike | None = None,
        features: PathLike | None = None,
    ) -> None:
        self._folder, self._metadata, self._data = folder, metadata, data
        self._file, self._reopening = folder / OVERVIEW_FILE, threading.Lock()
        self._stamp = NO_STAMP
        if data is not None:
            source_kind(str(data))
        if not self._file.is_file():
            _write_overview(folder, features, data)
        self._open()

    def reopen_if_clustered(self) -> None:
        """Takes up a clustering that `cluster` or `explore` has written meanwhile."""
        with self._reopening:
            if not self._file.is_file() or (stamp := file_stamp(str(self._file))) == self._stamp:
                return
            earlier = self.edition
            try:
                self._open()
            except (UserError, OSError) as error:  # Labels can still be saved, by their ids.
                self._stamp = stamp
                logger.warning("the new clusters cannot be shown: %s", error)
            else:
                earlier.predictions.close()

    def perform(self, action: Action) -> str:
        """Saves an action, unless it was saved before; returns a sentence about what it did."""
        store = self.store  # Another thread may replace it, after a new clustering.
        with store.locked() as history:
            if action.key not in history.numbers:
                action.perform(store)
            return history.changes[history.numbers[action.key] - 1].text

    def state(self, shown: str | None, since: str) -> dict[str, Any]:
        """Returns `State` of `page/served/connection.js`.

        The page shows the edition whose key is `shown`, and has the change whose key is `since`.
        """
        self.reopen_if_clustered()
        edition, store = self.edition, self.store
        with store.locked() as history:
            state: dict[str, Any] = {"isOutdated": shown != edition.key}
            number = history.numbers.get(since)
            if number != len(history.changes) and not state["isOutdated"]:
                state["news"] = _news(history, number, edition)
        edition.predictions.refresh()
        return state | {"trouble": store.trouble, "fit": edition.predictions.latest["key"]}

    def _open(self) -> None:
        stamp, overview = file_stamp(str(self._file)), Overview.read(self._file)
        ids, root = overview.images.catalog.ids, self._data or overview.images.data_path
        if self._metadata is not None:
            columns = read_metadata(as_path(self._metadata, "metadata"), ids, root)
            overview = dataclasses.replace(overview, metadata=columns)
        store = LabelStore(self._folder, overview.images.catalog, root and str(root))
        with store.locked(remembered_labels(self._folder, ids)):
            pass
        self.edition, self.store, self._stamp = Edition(overview, store, self._data), store, stamp


def _news(history: History, number: int | None, edition: Edition) -> dict[str, Any]:
    """Returns all that has changed after the change `number`; or with None, the whole state."""
    touched = history.fields if number is None else history.touched_since(number)
    shown = (LABEL, CLUSTER + edition.key)
    edits = grouped(
        (field, entry.value, entry.source, name)
        for field, entries in touched.items()
        if field in shown or field.startswith(REJECTED)
        for name, entry in entries.items()
        if name in edition.row_of
    )
    start = max(number or 0, len(history.changes) - _LISTED_CHANGES)
    return {
        "isWhole": number is None,
        "version": history.version,
        "edits": [[*edit[:3], [edition.row_of[name] for name in edit.ids]] for edit in edits],
        "numberKeys": history.entry(NUMBER_KEYS, "").value,
        "changes": [
            {"number": at, "key": x.key, "time": x.time, "text": x.text, "undoes": x.undoes}
            | {"isEdit": bool(x.edits), "isFromFile": x.text.startswith("Took ")}
            for at, x in enumerate(history.changes[start:], start + 1)
        ],
    }


def _write_overview(folder: Path, features: PathLike | None, data: PathLike | None) -> None:
    """Gives a folder of clusters from an earlier release the file that the page is made from."""
    if not (folder / "clusters.npz").is_file():
        raise UserError(f"{folder} holds no clusters; give the --out of `explore` or `cluster`")
    if features is None and not (folder / "features.npz").is_file():
        raise UserError(
            f"{folder} has no {OVERVIEW_FILE}, as an earlier release wrote it; give --features "
            "once, with the feature file that was clustered"
        )
    path, partition = (
        Guard().chosen(folder / OVERVIEW_FILE),
        Partition.read(folder / "clusters.npz"),
    )
    found = read_features(features or folder / "features.npz", labelled=False)
    partition.require_same_model(found)
    placement = partition.place(found.values, found.patch_novelty)
    Overview.of(found, placement, partition.names, {}, [], data, seed=0).save(path, path)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
