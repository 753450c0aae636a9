"""What the page can ask for, and how each request becomes a change in the `LabelStore`.

An action names images by id, so it still means the same after a new clustering. It is checked
against the labels as they are when it arrives, since another tab may have changed them.
"""

import base64
import json
import tempfile
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, SkipValidation, TypeAdapter

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.data.label_tables import class_key, clean_label
from tf_equivariant.labelling.history import LABEL, Edit, History, grouped
from tf_equivariant.labelling.store import LabelStore, without_flags

# The history's other fields. That of a rejection ends in its label, and that of a merge or a split
# in the key of its clustering. The labels of the number keys are one value, in JSON.
REJECTED, CLUSTER, NUMBER_KEYS = "not ", "cluster ", "number keys"
# The keys of one tab's changes start with the same digits, this many.
_TAB_DIGITS = 6
# A longer label is a paste gone astray.
_LONGEST_LABEL = 500
# Pydantic would refuse the lone surrogates that stand for a name's bytes if those are not UTF-8.
_Id = SkipValidation[str]


class Refused(UserError):
    """An action that can never succeed, however often it is sent."""


class Action(BaseModel):
    key: str = Field(pattern="^[0-9a-f]{8,32}$")
    keys: list[str] | None = Field(None, max_length=9)

    @abstractmethod
    def perform(self, store: LabelStore) -> None:
        """Commits it to a store that is locked."""

    def _commit(self, store: LabelStore, text: str, edits: list[Edit]) -> None:
        keys = json.dumps(self.keys)
        if self.keys is not None and keys != store.history.entry(NUMBER_KEYS, "").value:
            edits = [*edits, Edit(NUMBER_KEYS, keys, "", [""])]
        store.commit(text, [edit for edit in edits if edit.ids], self.key)


class _OnImages(Action):
    ids: list[_Id]

    def _ids(self) -> list[str]:
        # An image that has left the set since the page was opened may yet return to it.
        if not all(isinstance(name, str) and name for name in self.ids):
            raise Refused("an id must be text")
        return list(dict.fromkeys(self.ids))


class Label(_OnImages):
    """Labels images, or with an empty label removes theirs."""

    kind: Literal["label"]
    label: str
    source: Literal["single", "checked", "selection", "cluster", "accepted"]
    replaces: list[str] = []  # the earlier names of the clusters that are being named
    seen: str = ""  # the version of the history that the page showed

    def perform(self, store: LabelStore) -> None:
        label = self.label and store.spelling(_cleaned(self.label))
        asked = self._ids()
        ids = [name for name in asked if self._may_replace(store.history, name)]
        edits = [Edit(LABEL, label, self.source if label else "", ids)]
        images, replacing = _named(ids), store.outcome(edits).replacing()
        text = {
            "accepted": f"Accepted {images} as “{label}”",
            "checked": f"Confirmed {images} as “{label}”",
        }.get(self.source, f"Labelled {images} “{label}”" if label else f"Unlabelled {images}")
        sentences = [f"{text}{replacing}."] if ids else []
        if kept := sorted(set(asked).difference(ids)):
            sentences.append(f"Left {_named(kept)} as another tab or a file had just labelled.")
        self._commit(store, " ".join(sentences), edits)

    def _may_replace(self, history: History, name: str) -> bool:
        label, source, number, _ = history.entry(LABEL, name)
        # A change may have waited for days in a closed tab, and must not overrule later ones.
        is_unseen = number > history.numbers.get(self.seen, number)
        if (
            label
            and is_unseen
            and not history.changes[number - 1].key.startswith(self.key[:_TAB_DIGITS])
        ):
            return False
        if self.source == "cluster":
            return not label or (source == "cluster" and label in self.replaces)
        return not (label and self.source == "accepted")


class Reject(_OnImages):
    """Says that images are not of a class."""

    kind: Literal["reject"]
    label: str

    def perform(self, store: LabelStore) -> None:
        label, ids = store.spelling(_cleaned(self.label)), self._ids()
        text = f"Rejected {_named(ids)} as “{label}”."
        self._commit(store, text, [Edit(REJECTED + label, "1", "", ids)])


class Move(_OnImages):
    """Merges or splits clusters, as an aid to labelling."""

    kind: Literal["move"]
    cluster: int = Field(ge=0, lt=2**31)
    clustering: str = Field(pattern="^[0-9a-f]{16}$")

    def perform(self, store: LabelStore) -> None:
        ids = self._ids()
        text = f"Moved {counted(len(ids), 'image')} to cluster {self.cluster}."
        self._commit(store, text, [Edit(CLUSTER + self.clustering, str(self.cluster), "", ids)])


class Rename(Action):
    """Renames a class on every image, present or not. A name that is in use merges two classes."""

    kind: Literal["rename"]
    old: str
    label: str

    def perform(self, store: LabelStore) -> None:
        label, history = _cleaned(self.label), store.history
        label = label if class_key(label) == class_key(self.old) else store.spelling(label)
        members = [(k, v) for k, v in history.fields[LABEL].items() if v.value == self.old]
        edits = grouped((LABEL, label, entry.source, name) for name, entry in members)
        # An image that is not of one class may still be of the class that it is merged with.
        if label != self.old and not history.counts[label]:
            rejected = [*history.values(REJECTED + self.old)]
            edits += [Edit(REJECTED + self.old, "", "", rejected)]
            edits += [Edit(REJECTED + label, "1", "", rejected)]
        text = f"Renamed “{self.old}” to “{label}” on {counted(len(members), 'image')}."
        self._commit(store, text, edits)


class Undo(Action):
    kind: Literal["undo"]
    undone: str

    def perform(self, store: LabelStore) -> None:
        if not store.history.numbers.get(self.undone):
            raise Refused("that change is not in the history")
        store.undo(self.undone, self.key)


class Load(Action):
    """Adds the labels of a table that the page has uploaded, by the verbs' own rules."""

    kind: Literal["load"]
    name: str
    content: str  # in base 64

    def perform(self, store: LabelStore) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "upload")
            try:
                path.write_bytes(base64.b64decode(self.content))
                found = store.read_table(path)
            except ValueError as error:
                raise Refused(without_flags(error).replace(str(path), self.name)) from error
        store.commit(store.describe(self.name, found), found.edits, self.key)


class SetAside(Action):
    """Gives up on merging a `labels.csv` that cannot be read."""

    kind: Literal["set aside"]

    def perform(self, store: LabelStore) -> None:
        if not store.trouble:
            raise Refused("labels.csv is current, and need not be set aside")
        try:
            backup = store.set_file_aside()
        except OSError as error:
            raise Refused(f"labels.csv cannot be copied: {error.strerror}") from error
        store.commit(f"Set labels.csv aside as {backup.name}.", [], self.key)


_ANY = TypeAdapter[Action](
    Annotated[Label | Reject | Move | Rename | Undo | Load | SetAside, Field(discriminator="kind")]
)


def parse(body: bytes) -> Action:
    try:
        content = json.loads(body)
    except ValueError as error:
        raise Refused("the request is not JSON") from error
    return _ANY.validate_python(content)


def _named(ids: list[str]) -> str:
    return ids[0] if len(ids) == 1 else counted(len(ids), "image")


def _cleaned(typed: str) -> str:
    if len(typed) > _LONGEST_LABEL:
        raise Refused(f"a label may have up to {_LONGEST_LABEL} characters")
    if not (label := clean_label(typed)):
        raise Refused(f"“{typed}” would be read as no label; choose another")
    return label
