"""Keeps the classifier's predictions current, in a thread that no request waits for."""

import base64
import functools
import logging
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_equivariant.application.actions import REJECTED
from tf_equivariant.core.errors import UserError
from tf_equivariant.data.label_tables import BULK_SOURCES
from tf_equivariant.labelling.history import LABEL, Change, History
from tf_equivariant.labelling.learner import Fit, Known, Learner
from tf_equivariant.labelling.store import LabelStore

logger = logging.getLogger(__name__)


class Predictions:
    """`latest` is `Fit` of `page/served/predictions.js`. Its "key" is the history's version."""

    def __init__(self, points: np.ndarray, row_of: Mapping[str, int], store: LabelStore) -> None:
        self.latest: dict[str, Any] = {"key": ""}
        self._row_of, self._store, self._is_closed = row_of, store, False
        self._wanted = threading.Event()
        self._start([])
        self.refresh()
        threading.Thread(target=self._work, args=[points], daemon=True).start()

    def refresh(self) -> None:
        """Asks for a refit, if anything has changed since the last one."""
        self._wanted.set()

    def close(self) -> None:
        self._is_closed = True
        self.refresh()

    def _start(self, log: list[Change]) -> None:
        self._log, self._seen = log, 0
        self._codes, self._labels = {"": 0}, np.zeros(len(self._row_of), int)
        self._in_bulk = np.zeros(len(self._row_of), bool)
        self._rejected: dict[str, dict[int, None]] = {}

    def _work(self, points: np.ndarray) -> None:
        learner = functools.cache(lambda: Learner(points))
        while self._wanted.wait() and not self._is_closed:
            self._wanted.clear()
            history = self._store.history
            if self.latest["key"] == history.version:
                continue
            try:
                with self._store.locked():
                    key = history.version
                    self._follow(history)
            except (UserError, OSError):  # The page's next request meets the same, and reports it.
                continue
            names, known = self._known()
            try:
                fit = learner().fit(known)
            except (MemoryError, np.linalg.LinAlgError) as error:
                logger.warning("the classifier could not be fitted: %r", error)
                names, fit = [], Fit.empty(len(points))
            self.latest = {
                "key": key,
                "classes": names,
                "recall": fit.recall,
                "predicted": _packed(fit.predicted, "<i4"),
                "confidence": _packed(fit.confidence, "<f4"),
                "disputed": fit.disputed.tolist(),
                "suggested": fit.suggested.tolist(),
            }

    def _follow(self, history: History) -> None:
        """Brings its arrays up to date, at a cost that depends only on what has changed."""
        if self._log is not history.changes:
            self._start(history.changes)
        for field, entries in history.touched_since(self._seen).items():
            rows = ((self._row_of[k], v) for k, v in entries.items() if k in self._row_of)
            if field == LABEL:
                for row, entry in rows:
                    self._labels[row] = self._codes.setdefault(entry.value, len(self._codes))
                    self._in_bulk[row] = entry.source in BULK_SOURCES
            elif field.startswith(REJECTED):
                rejected = self._rejected.setdefault(field.removeprefix(REJECTED), {})
                for row, entry in rows:
                    rejected.pop(row, None)
                    rejected.update({row: None} if entry.value else {})
        self._seen = len(history.changes)

    def _known(self) -> tuple[list[str], Known]:
        """Returns the names of the classes that have labels, and the learner's input."""
        used, classes = np.unique(np.append(self._labels, 0), return_inverse=True)
        classes, every_name = classes[:-1] - 1, list(self._codes)
        names, rejected = [every_name[code] for code in used[1:]], {}
        for number, name in enumerate(names):
            rows = np.array([*self._rejected.get(name, ())], int)
            # A label overrules an earlier rejection.
            if len(rows := rows[classes[rows] != number]):
                rejected[number] = rows
        return names, Known(classes, self._in_bulk, rejected)


def _packed(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
