"""`labels.csv` is always current, and no edit to it, or to the history, loses a label."""

import csv
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import read_csv
from tf_equivariant import UserError
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.label_tables import LabelTable, clean_label
from tf_equivariant.labelling import store as stores
from tf_equivariant.labelling.history import LABEL, Edit, new_key
from tf_equivariant.labelling.store import LabelStore

IDS = np.array([*(f"{n}.png" for n in range(8)), '=a,"b";猫.png', "caf\udce9.png"], object)
FILE, HISTORY = Path("labels.csv"), Path("label-history.jsonl")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(stores, "_SETTLING_SECONDS", 0)


@pytest.fixture
def store():
    return opened()


def opened():
    return LabelStore(Path(), Catalog(IDS), None)


def give(store, label, *rows, source="single"):
    with store.locked():
        store.commit("Labelled.", [Edit(LABEL, label, source, [*IDS[[*rows]]])], key := new_key())
    return key


def labels(store, given=None):
    """Returns the labels by row, which the verbs must also find in the file."""
    with store.locked(given) as history:
        known = history.values(LABEL)
    found = {row: known[name] for row, name in enumerate(IDS) if name in known}
    if found and not store.trouble:
        assert LabelTable(FILE, IDS).given_labels()[0] == found
    return found


def resave(rows, path=FILE, **dialect):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, {key: None for row in rows for key in row}, **dialect)
        writer.writeheader()
        writer.writerows(rows)


def test_awkward_ids_and_labels_come_back_as_they_were_given(store):
    texts = ["=1+1", "'a", 'b, "c"', "<i>猫</i>", "x;y", "007", "id", "label", "-5", "1.0"]
    for row, text in enumerate(texts):
        give(store, clean_label(text), row)
    wanted = dict(enumerate([*texts[:-1], "1"]))
    assert labels(store) == labels(opened()) == wanted
    assert [row["source"] for row in read_csv(FILE)] == ["single"] * len(texts)
    HISTORY.unlink()
    assert labels(store) == labels(opened()) == wanted


@pytest.mark.parametrize("dialect", [{}, {"delimiter": ";", "quoting": csv.QUOTE_ALL}])
def test_a_stale_spreadsheet_brings_only_its_own_edits(store, dialect):
    give(store, "007", 0, 1, 2, 3, 4, source="cluster")
    sheet = [row | {"label": "7"} for row in read_csv(FILE)]
    give(store, "new", 0, 5)
    give(store, "", 1)
    sheet[2]["label"] = "edited"
    del sheet[3]
    sheet.append({"id": "6.png", "label": "added"})
    resave(sheet, **dialect)
    assert labels(store) == {0: "new", 2: "edited", 4: "007", 5: "new", 6: "added"}
    assert "Took 2 labels and 1 removal from labels.csv" in store.history.changes[-1].text
    # The spreadsheet is still open. Saving it again must not repeat edits that were overruled.
    give(store, "later", 2, 3)
    sheet[-1]["label"] = "corrected"
    resave(sheet, **dialect)
    assert labels(store) == {0: "new", 2: "later", 3: "later", 4: "007", 5: "new", 6: "corrected"}


def test_the_last_label_can_be_deleted_and_half_a_file_is_made_good(store):
    give(store, "a", 0, 1)
    give(store, "b", 2)
    rows = read_csv(FILE)
    resave(rows[:1])
    assert labels(store) == {0: "a"}
    resave(rows[:2])
    assert labels(opened()) == {0: "a", 1: "a"}


def test_another_table_adds_and_corrects_and_is_kept_as_it_was(store):
    give(store, "Cat", 0, 1)
    give(store, "dog", 2)
    FILE.write_text(
        mine := "file,class,note\n1.png,cat,blurred\n2,fox,\ngone.png,fox,\n3.png,,ask\n"
    )
    assert labels(store) == {0: "cat", 1: "cat", 2: "fox"}
    assert Path("labels.backup-1.csv").read_text() == mine
    give(store, "", 1)
    notes = {row["id"]: (row["label"], row["note"]) for row in read_csv(FILE)}
    assert notes["1.png"] == ("", "blurred") and notes["3.png"] == ("", "ask")
    assert notes["gone.png"] == ("fox", "")


@pytest.mark.parametrize(
    "content", ["id,label\n0.png,é\n".encode("latin-1"), b'id,label\n0.png,"a\n']
)
def test_an_unreadable_file_is_left_alone_until_it_is_mended_or_set_aside(store, content):
    give(store, "a", 0)
    FILE.write_bytes(content)
    give(store, "b", 1)
    assert FILE.read_bytes() == content and "labels.csv" in store.trouble
    assert labels(opened()) == {0: "a", 1: "b"}
    with store.locked():
        assert store.set_file_aside().read_bytes() == content
    assert not store.trouble and labels(store) == {0: "a", 1: "b"}


def test_a_file_that_cannot_be_replaced_catches_up(store, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    give(store, "a", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse)
        give(store, "b", 1)
    assert "cannot be written" in store.trouble and len(read_csv(FILE)) == 1
    assert labels(store) == {0: "a", 1: "b"} and not store.trouble


def test_a_kill_at_any_point_of_a_save_loses_nothing_that_was_saved(store):
    give(store, "a", 0)
    log, table = HISTORY.read_bytes(), FILE.read_bytes()
    give(store, "b", 0, 1)
    whole = HISTORY.read_bytes()
    for end in [*range(len(log), len(whole), 17), len(whole)]:
        HISTORY.write_bytes(whole[:end])
        FILE.write_bytes(table)
        give(opened(), "c", 2)
        assert labels(opened()) == ({0: "b", 1: "b"} if end == len(whole) else {0: "a"}) | {2: "c"}


def test_a_damaged_or_newer_history_is_refused(store):
    give(store, "a", 0)
    first, second = HISTORY.read_text().splitlines()
    for text, cause in {
        f"{first}\n{second[1:]}\n": "line 2: it is damaged",
        '{"format_version": 2}\n': "upgrade",
    }.items():
        HISTORY.write_text(text)
        with pytest.raises(UserError, match=cause):
            labels(opened())


def test_a_writer_that_pauses_is_waited_for(store):
    give(store, "a", 0, 1)
    content = FILE.read_bytes() + b"2.png,b\r\n"
    with FILE.open("wb", buffering=0) as file:
        file.write(content[:50])
        give(store, "c", 3)
        file.write(content[50:])
    assert labels(store) == {0: "a", 1: "a", 2: "b", 3: "c"}


def test_the_users_own_table_saved_again_does_not_undo_corrections(store):
    FILE.write_text("id,label\n0.png,a\n1.png,a\n")
    give(store, "corrected", 0)
    FILE.write_text("id,label\n0.png,a\n1.png,b\n")
    assert labels(store) == {0: "corrected", 1: "b"}


def test_a_class_renamed_in_a_spreadsheet_is_still_in_bulk_and_a_row_can_then_go(store):
    give(store, "a", 0, 1, source="accepted")
    resave(sheet := [row | {"label": "b"} for row in read_csv(FILE)])
    assert labels(store) == {0: "b", 1: "b"} and read_csv(FILE)[0]["source"] == "accepted"
    resave(sheet[1:])
    assert labels(store) == {1: "b"}


def test_the_verbs_read_ids_that_are_no_files_and_keep_absent_images_apart(store):
    ids = ["train/0", "train/1", "old/train/2", "train/3"]
    with store.locked():
        store.commit(
            "Took.", [Edit(LABEL, "image", "file", ids[:3]), Edit(LABEL, "b", "single", ids[3:])]
        )
    found = LabelTable(FILE, np.array([f"train/{n}" for n in range(4)])).given_labels()
    assert found == ({0: "image", 1: "image", 3: "b"}, {"old/train/2": "image"})


def test_undo_spares_what_has_changed_since(store):
    give(store, "a", 0)
    undone = give(store, "b", 0, 1, 2, source="selection")
    give(other := opened(), "c", 2)
    with store.locked():
        store.undo(undone, undo := new_key())
    assert labels(other) == {0: "a", 2: "c"} and read_csv(FILE)[0]["source"] == "single"
    with other.locked():
        other.undo(undo, new_key())
    assert labels(store) == {0: "b", 1: "b", 2: "c"}


def test_given_labels_are_taken_once_and_then_only_as_they_change(store):
    assert labels(store, {"0.png": "a", "1.png": "a", "2.png": "a"}) == dict.fromkeys(range(3), "a")
    give(store, "mine", 0)
    give(store, "", 1)
    assert labels(store, {"0.png": "a", "1.png": "a", "2.png": "a"}) == {0: "mine", 2: "a"}
    assert labels(store, {"1.png": "b"}) == {0: "mine", 1: "b"}


@pytest.mark.parametrize("seed", range(3))
def test_processes_and_spreadsheets_in_any_order_keep_each_last_decision(seed):
    chance, processes, wanted = random.Random(seed), [opened(), opened()], {0: "first"}
    give(processes[0], "first", 0)
    shutil.copy(FILE, "open.csv")
    for step in range(25):
        store, row = chance.choice(processes), chance.randrange(1, 8)
        if chance.random() < 0.7:
            give(store, label := chance.choice(["", f"page {step}"]), row)
        else:
            sheet = [each for each in read_csv("open.csv") if each["id"] != IDS[row]]
            resave([*sheet, {"id": IDS[row], "label": (label := f"sheet {step}")}])
        wanted[row] = label
        assert labels(store) == {row: label for row, label in wanted.items() if label}
        if label.startswith("sheet") or chance.random() < 0.3:
            shutil.copy(FILE, "open.csv")
