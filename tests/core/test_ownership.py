"""Which existing files an output may replace."""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, read_csv
from tf_equivariant import UserError
from tf_equivariant.core.paths import RECORD, Guard
from tf_equivariant.core.storage import write_arrays, write_json
from tf_equivariant.data.csv_files import write_csv

PREDICTIONS = {"id": ["a.png", "b.png"], "label": ["cat", "dog"], "confidence": [0.9, 0.6]}


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def write_named(name, columns=PREDICTIONS):
    write_csv(Guard().named(Path(name)), columns)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "id,label\r\na.png,\r\nb.png,Kröte\r\n",
        "id,label\ra.png,\rb.png,Kröte\r",
        "id;label\na.png;\nb.png;3\n",
        "specimen\ttaxon\nA1\tKröte\n",
        "My survey\nfile|species\na.png|cat\n",
        "a.png,cat",
        "a.png cat\n",
        "train/0 cat\ntrain/1 dog\n",
        "image,cat,dog\n1,0,1\n",
        "id,group,keep,label\r\na.png,0,1,cat\r\n",
        "id,label,confidence\na.png,cat,1\n",
        '{"file_name": "a.png", "label": "cat"}\n',
    ],
)
def test_a_label_table_is_never_replaced(text, encoding):
    Path("mine.csv").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match="may hold labels"):
        Guard().named(Path("mine.csv"))


@pytest.mark.parametrize(
    "text", ["", "an older file", "id,label\r\nmy a.png,\r\n", '"id";"label"\n"a,b.png";""\n']
)
def test_a_named_file_without_labels_is_replaced(text):
    Path("out.csv").write_text(text)
    write_named("out.csv")
    assert listing() == [RECORD, "out.csv"] and len(read_csv("out.csv")) == 2


def test_an_output_is_replaced_until_someone_corrects_it_also_in_a_copied_folder():
    write_named("first/p.csv")
    shutil.copytree("first", "copy", copy_function=shutil.copyfile)
    write_named("copy/p.csv")
    assert listing("copy") == [RECORD, "p.csv"]
    table = Path("copy/p.csv")
    table.write_bytes(table.read_bytes().replace(b"dog", b"fox"))
    with pytest.raises(UserError, match="has been changed"):
        write_named(table)


def test_a_chosen_file_is_kept_once_it_is_changed():
    path = Path("best.json")
    for rate in 1, 2:
        write_json(Guard().chosen(path), {"rate": rate})
    path.write_text('{"rate": 3}')
    with pytest.raises(UserError, match="has been changed"):
        Guard().chosen(path)


def test_unrecorded_predictions_are_replaced_but_a_copy_stays():
    older = b"id,label,confidence\r\na.png,fox,0.9\r\n"
    Path("p.csv").write_bytes(older)
    Path("p.backup-1.csv").write_text("taken")
    Path("d.csv").write_bytes(b"id,group,keep\r\na.png,0,1\r\n")
    for name in "p.csv", "p.csv", "d.csv":
        write_named(name)
    assert listing() == [RECORD, "d.csv", "p.backup-1.csv", "p.backup-2.csv", "p.csv"]
    assert Path("p.backup-2.csv").read_bytes() == older


def test_a_label_column_is_seen_after_many_others():
    headings = ",".join(["id", *(f"f{index}" for index in range(2_000))])
    Path("f.csv").write_bytes(f"{headings}\r\na.png,0\r\n".encode())
    Guard().named(Path("f.csv"))
    Path("f.csv").write_bytes(f"{headings},label\r\na.png,0\r\n".encode())
    with pytest.raises(UserError, match="may hold labels"):
        Guard().named(Path("f.csv"))


def test_labels_that_are_typed_during_the_work_are_kept():
    path = Guard().named(Path("s.csv"))
    path.write_text("id,label\na.png,fox\n")
    write_csv(path, PREDICTIONS)
    assert read_csv("s.backup-1.csv") == [{"id": "a.png", "label": "fox"}]


def test_arrays_with_labels_are_replaced_only_if_they_are_recorded():
    labelled = {"features": np.eye(2), "labels": np.arange(2)}
    np.savez("features.npz", **labelled)
    np.savez("set.npz", x_train=np.zeros((2, 4, 4)), y_train=np.arange(2))
    for name in "features.npz", "set.npz":
        with pytest.raises(UserError, match="may hold labels"):
            Guard().named(Path(name))
    np.savez("plain.npz", features=np.eye(2))
    for _ in range(2):
        write_arrays(Guard().named(Path("plain.npz")), labelled)


def test_the_outputs_of_an_earlier_release_are_recognised():
    with tarfile.open(ROOT / "tests/fixtures/format-2-kinds.tar.xz") as archive:
        archive.extractall(filter="data")
    names = "explore.json features.npz clusters.npz clusters.csv report.html run/summary.json"
    for name in names.split():
        Guard().chosen(Path("project/explored", name))
    for name in "predicted.csv", "predictions.csv", "suggested.csv", "explored/features.npz":
        Guard().named(Path("project", name))
    with pytest.raises(UserError, match="may hold labels"):
        Guard().named(Path("project/labels.csv"))


def test_a_read_only_folder_is_refused_by_the_outputs_name(monkeypatch):
    # Permissions do not bind the root user, as whom tests often run.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(UserError, match=r"^new/f\.npz cannot be written"):
        Guard().named(Path("new/f.npz"))
