"""The history of a folder's labels: an append-only log, from which their present state follows.

The state is a set of *fields*, such as "label", each of which maps ids to text. Every line of the
log after the first is one `Change` in JSON. A line is on disk before `append` returns, and one that
a kill cut short is ignored. Use `store.LabelStore`, which holds the lock that this needs.
"""

import json
import os
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.storage import FORMAT_VERSIONS, check_version, staged

LABEL = "label"


class Edit(NamedTuple):
    """Gives some ids one value in a field. An empty value removes theirs."""

    field: str
    value: str
    source: str  # how a label was given, such as "single"
    ids: list[str]


class Change(NamedTuple):
    key: str  # unique, so that a request that is sent twice is applied once
    time: str  # in ISO 8601
    text: str  # a sentence for people
    edits: list[Edit]
    undoes: str = ""  # the key of the change that it takes back
    base: str = ""  # for an edit to the label file, the key of the version that was edited


class Entry(NamedTuple):
    """An id's value in a field, linked to its earlier ones."""

    value: str
    source: str
    change: int  # the number of the change that set it, from 1
    previous: "Entry | None"

    def lineage(self) -> Iterator["Entry"]:
        """Yields this entry, and then each earlier one."""
        entry: Entry | None = self
        while entry:
            yield entry
            entry = entry.previous


NO_ENTRY = Entry("", "", 0, None)


class History:
    """The log at `path`, which need not exist. `catch_up` reads what has been added to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start("", 0)

    def _start(self, key: str, offset: int) -> None:
        self.key, self._offset = key, offset
        self.changes: list[Change] = []
        self.numbers = {key: 0}  # by key; the log's own key stands for its empty state
        self.fields = defaultdict[str, dict[str, Entry]](dict)
        self.counts = Counter[str]()  # by label

    @property
    def version(self) -> str:
        """The key of the last change, or the log's own if it has none."""
        return self.changes[-1].key if self.changes else self.key

    def entry(self, field: str, name: str) -> Entry:
        return self.fields[field].get(name, NO_ENTRY)

    def values(self, field: str) -> dict[str, str]:
        return {name: entry.value for name, entry in self.fields[field].items() if entry.value}

    def touched_since(self, number: int) -> dict[str, dict[str, Entry]]:
        """Returns, by field and id, the present entries of all that later changes have set."""
        touched = defaultdict[str, dict[str, Entry]](dict)
        for change in self.changes[number:]:
            for edit in change.edits:
                entries = self.fields[edit.field]
                touched[edit.field].update((name, entries[name]) for name in edit.ids)
        return touched

    def catch_up(self) -> None:
        """Applies what other processes have appended, or starts afresh if the log is another."""
        if not self.path.exists():
            heading = {"format_version": FORMAT_VERSIONS["label history"], "key": new_key()}
            with staged(self.path) as partial:
                partial.write_text(json.dumps(heading) + "\n", "ascii")
        try:
            with self.path.open("rb") as file:
                heading = json.loads(first := file.readline())
                check_version("label history", heading["format_version"], self.path)
                if heading["key"] != self.key or file.seek(0, os.SEEK_END) < self._offset:
                    self._start(str(heading["key"]), len(first))
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        change = Change(**json.loads(line))
                        self._apply(change._replace(edits=[Edit(*x) for x in change.edits]))
                        self._offset += len(line)
        except UserError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            line_number = len(self.changes) + 1 + bool(self.key)
            raise UserError(
                f"{self.path}, line {line_number}: it is damaged; move the file away to go on "
                "from labels.csv, without the history"
            ) from error

    def append(
        self, text: str, edits: list[Edit], key: str = "", undoes: str = "", base: str = ""
    ) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        change = Change(key or new_key(), now, text, edits, undoes, base)
        line = json.dumps(change._asdict(), separators=(",", ":")).encode() + b"\n"
        with self.path.open("r+b") as file:
            file.truncate(self._offset)  # This drops a line that a kill or a full disk cut short.
            file.seek(self._offset)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._apply(change)
        self._offset += len(line)

    def inverse(self, number: int) -> list[Edit]:
        """Returns the edits that take a change back, except where a later one has overruled it."""
        restored = []
        for field, value, source, ids in self.changes[number - 1].edits:
            for name in ids:
                if (entry := self.entry(field, name))[:2] == (value, source):
                    before = next((x for x in entry.lineage() if x.change < number), NO_ENTRY)
                    restored.append((field, before.value, before.source, name))
        return grouped(restored)

    def _apply(self, change: Change) -> None:
        self.changes.append(change)
        self.numbers[change.key] = number = len(self.changes)
        for field, value, source, ids in change.edits:
            entries = self.fields[field]
            if field == LABEL:
                self.counts.subtract(entries[name].value for name in ids if name in entries)
                self.counts[value] += len(ids)
            for name in ids:
                entries[name] = Entry(value, source, number, entries.get(name))


def grouped(values: Iterable[tuple[str, str, str, str]]) -> list[Edit]:
    """Returns the fewest edits for tuples of field, value, source and id."""
    groups = defaultdict[tuple[str, str, str], list[str]](list)
    for field, value, source, name in values:
        groups[field, value, source].append(name)
    return [Edit(*common, ids) for common, ids in groups.items()]


def new_key() -> str:
    return secrets.token_hex(6)
