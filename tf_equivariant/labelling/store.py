"""`LabelStore`: the labels that a folder of clusters was given in the labelling application.

The `History` is the record, and `labels.csv` mirrors it. Any number of processes may share a
folder: each works inside `locked`, which first takes in what the others, or a person, have written.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.paths import back_up, real
from tf_equivariant.core.storage import staged
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.label_tables import class_key
from tf_equivariant.features.provenance import NO_STAMP, Stamp, file_stamp
from tf_equivariant.labelling.history import LABEL, Edit, History, grouped
from tf_equivariant.labelling.label_file import FROM_FILE, FileEdits, LabelFile, read_edits

LABELS_FILE = "labels.csv"
HISTORY_FILE = "label-history.jsonl"
# The field that mirrors `given-labels.csv`, so that only its changes are taken in.
_GIVEN = "given"
# A file that has not changed for this many seconds is taken to be completely written.
_SETTLING_SECONDS = 0.2
# One that ends in mid-line is left alone for this many seconds, in case its writer has only paused.
_STALLED_SECONDS = 3.0
# The most replaced labels that a sentence names.
_MOST_NAMED = 3


class Outcome(NamedTuple):
    """What a change did to the labels."""

    labelled: int
    removed: int
    replaced: Counter[str]  # by the earlier label, including those that were removed

    def replacing(self) -> str:
        """Returns a clause such as ", replacing 2 “a” and 1 “b”", or "" if nothing was replaced."""
        parts = [f"{n:,} “{label}”" for label, n in self.replaced.most_common(_MOST_NAMED)]
        if rest := sum(n for _, n in self.replaced.most_common()[_MOST_NAMED:]):
            parts.append(counted(rest, "other"))
        return f", replacing {' and '.join(parts)}" if parts else ""


class _Edited(Exception):
    """Someone saved the label file while its replacement was being written."""


class LabelStore:
    """A folder's labels. Its `images` lie below `root`; the labels of others are kept."""

    def __init__(self, folder: Path, images: Catalog, root: str | None) -> None:
        self.images, self.root, self.path = images, root, folder / LABELS_FILE
        self.history = History(folder / HISTORY_FILE)
        self._table = LabelFile(self.history, images)
        self._thread_lock, self._file_lock = threading.Lock(), FileLock(folder / ".labels-lock")
        # The file's stamp when it was last read or written, and the version that it then held.
        self._stamp: Stamp | None = None
        self._version = ""
        self._unreadable = self._unwritable = ""

    @property
    def trouble(self) -> str:
        """Says why `labels.csv` is not current, or is empty if it is."""
        return self._unreadable or self._unwritable

    @contextmanager
    def locked(self, given: Mapping[str, str] | None = None) -> Iterator[History]:
        """Yields the current history, and afterwards brings `labels.csv` up to date.

        `given` is what `given-labels.csv` holds, if that should be taken in too.
        """
        with self._thread_lock, self._file_lock:
            log = self.history.changes
            self.history.catch_up()
            if log is not self.history.changes:
                self._stamp = None  # A history that was deleted or replaced knows nothing of it.
            if given is not None:
                self._take_given(given)
            self._merge_file()
            yield self.history
            while not self._write_file():
                self._merge_file()

    def outcome(self, edits: list[Edit]) -> Outcome:
        """Returns what these edits would do."""
        labelled, removed, replaced = 0, 0, Counter[str]()
        for edit in (each for each in edits if each.field == LABEL):
            before = [self.history.entry(LABEL, name).value for name in edit.ids]
            replaced.update(label for label in before if label and label != edit.value)
            labelled += len(before) if edit.value else 0
            removed += 0 if edit.value else sum(map(bool, before))
        return Outcome(labelled, removed, replaced)

    def spelling(self, label: str) -> str:
        """Returns a label as its class is spelled here, since the verbs refuse variants."""
        return self._spellings().get(class_key(label), label)

    def commit(
        self, text: str, edits: list[Edit], key: str = "", undoes: str = "", base: str = ""
    ) -> None:
        """Records a change. A class that it spells in a new way takes that spelling throughout."""
        usual, labels = self._spellings(), [edit for edit in edits if edit.field == LABEL]
        new = {usual.get(class_key(edit.value), edit.value): edit.value for edit in labels}
        if new := {old: label for old, label in new.items() if old != label}:
            edited = {name for edit in labels for name in edit.ids}
            edits = edits + grouped(
                (LABEL, new[entry.value], entry.source, name)
                for name, entry in self.history.fields[LABEL].items()
                if entry.value in new and name not in edited
            )
        self.history.append(text, edits, key, undoes, base)

    def undo(self, undone: str, key: str) -> None:
        """Takes back the change whose key is `undone`, by a new one."""
        number = self.history.numbers[undone]
        change = self.history.changes[number - 1]
        edits = [edit for edit in self.history.inverse(number) if edit.field != _GIVEN]
        verb, _, rest = change.text.partition(": ")
        opposite = {"Undid": "Redid", "Redid": "Undid"}.get(verb)
        text = f"{opposite}: {rest}" if opposite else f"Undid: {change.text}"
        if kept := _labels_in(change.edits) - _labels_in(edits):
            text += f" Changed since, and so left: {counted(kept, 'label')}."
        self.commit(text, edits, key, undoes=undone)

    def read_table(self, path: Path) -> FileEdits:
        """Returns the labels that another table adds or corrects."""
        return read_edits(path, self.history, self.images, self.root, is_own=False)

    def describe(self, origin: str, found: FileEdits) -> str:
        """Returns the text of a change that takes these edits from the file called `origin`."""
        outcome = self.outcome(found.edits)
        removed = f" and {counted(outcome.removed, 'removal')}" if outcome.removed else ""
        taken = f"Took {counted(outcome.labelled, 'label')}{removed} from {origin}"
        return " ".join([f"{taken}{outcome.replacing()}.", *found.remarks])

    def set_file_aside(self) -> Path:
        """Copies an unreadable `labels.csv` to a new name, so that it can be written afresh."""
        backup = back_up(self.path)
        self._unreadable, self._stamp = "", file_stamp(str(self.path))
        return backup

    def _spellings(self) -> dict[str, str]:
        return {class_key(label): label for label, n in self.history.counts.items() if label and n}

    def _take_given(self, given: Mapping[str, str]) -> None:
        history, values = self.history, []
        earlier = history.values(_GIVEN)
        for name in earlier | dict(given):
            old, new, label = earlier.get(name), given.get(name, ""), history.entry(LABEL, name)
            if new != old:
                values.append((_GIVEN, new, "", name))
                # A row that was deleted there does not remove a label that was given here.
                if new != label.value and (new or label[:2] == (old, FROM_FILE)):
                    values.append((LABEL, new, FROM_FILE, name))
        if edits := grouped(values):
            self.commit(self.describe("given-labels.csv", FileEdits(edits, "", True, [])), edits)

    def _merge_file(self) -> None:
        if (stamp := file_stamp(str(self.path))) == self._stamp:
            return
        self._table.update()
        self._version = self._unreadable = ""
        try:
            if stamp != NO_STAMP and self.path.read_bytes() == self._table.content():
                self._version = self._table.version
            elif (stamp := self._settled_stamp()) != NO_STAMP:
                is_fresh = abs(time.time() - stamp[1] / 1e9) < _STALLED_SECONDS
                if is_fresh and not self.path.read_bytes().endswith((b"\n", b"\r")):
                    self._unreadable, self._stamp = f"{self.path} may still be being written", None
                    return
                found = read_edits(self.path, self.history, self.images, self.root)
                if not found.is_plain:
                    found.remarks.append(f"It is kept as it was in {back_up(self.path).name}.")
                if found.edits or (found.remarks and not found.base):
                    self.commit(self.describe(LABELS_FILE, found), found.edits, base=found.base)
        except UserError as error:
            self._unreadable = without_flags(error)
        except PermissionError as error:
            # Closing a file that Windows has locked does not change its stamp.
            self._unreadable, self._stamp = f"{error.filename}: {error.strerror}", None
            return
        self._stamp = stamp

    def _settled_stamp(self) -> Stamp:
        """Waits for a program that is still writing, since half a file would read as deletions."""
        earlier = None
        while (stamp := file_stamp(str(self.path))) != earlier:
            earlier = stamp
            time.sleep(_SETTLING_SECONDS)
        return stamp

    def _write_file(self) -> bool:
        """Returns False if the file has been edited again, and must be merged first."""
        self._table.update()
        if self._unreadable or self._version == self._table.version:
            return True
        try:
            with staged(real(self.path)) as partial, partial.open("wb") as file:
                file.write(self._table.content())
                # The slow part comes before the check, so that hardly any time follows it.
                file.flush()
                os.fsync(file.fileno())
                written = file_stamp(str(partial))
                if file_stamp(str(self.path)) != self._stamp:
                    raise _Edited
        except _Edited:
            return False
        except OSError as error:
            # Excel on Windows holds the file. The history has the labels, and every call retries.
            self._unwritable = f"{self.path} cannot be written: {error.strerror}"
            return True
        self._stamp, self._version = file_stamp(str(self.path)), self._table.version
        self._unwritable = ""
        if self._stamp[:2] != written[:2]:
            self._stamp = None  # It may have been edited at once, so the next call reads it.
        return True


def _labels_in(edits: list[Edit]) -> int:
    return sum(len(edit.ids) for edit in edits if edit.field == LABEL)


def without_flags(error: Exception) -> str:
    """Returns the message about a table, with advice that suits a page, which has no flags."""
    cause, flags, _ = str(error).partition("; choose with --")
    return f"{cause}; head its columns id and label" if flags else cause
