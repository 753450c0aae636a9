import fcntl
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers import read_csv
from tf_equivariant import UserError
from tf_equivariant.core import storage
from tf_equivariant.core.storage import staged
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.io.writing import write_picture


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    Path("x.txt").write_text("old")
    with pytest.raises(ZeroDivisionError), staged(Path("x.txt")) as partial:
        partial.write_text("new")
        raise ZeroDivisionError
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_text_cannot_become_a_formula_and_numbers_stay_numbers():
    names = ["=1+1", "+a", "-a", "@a", "\t=a", "'a"]
    write_csv(Path("t.csv"), {"id": names, "value": [-1.5] * 6})
    assert read_csv("t.csv") == [{"id": f"'{name}", "value": "-1.5"} for name in names]
    assert Path("t.csv").read_bytes().startswith(b"id,")


def test_other_scripts_get_the_mark_that_spreadsheets_need():
    write_csv(Path("t.csv"), {"id": ["猫"]})
    assert Path("t.csv").read_text("utf-8") == "\ufeffid\n猫\n"


def test_a_killed_writers_file_goes_at_the_next_write_and_a_live_ones_stays():
    for name in ".partial-0123abcd.npz", ".partial-0123abcd-lock", ".partial-notes":
        Path(name).touch()
    with staged(Path("slow.txt")) as partial:
        partial.write_text("slow")
        write_csv(Path("t.csv"), {"id": ["a"]})
    assert sorted(path.name for path in Path().iterdir()) == [".partial-notes", "slow.txt", "t.csv"]


def test_an_error_names_the_users_file():
    with pytest.raises(FileNotFoundError) as caught, staged(Path("x.txt")) as partial:
        partial.read_text()
    assert caught.value.filename == "x.txt"


def test_syncing_keeps_to_what_windows_allows(monkeypatch):
    def fsync(descriptor):
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        synced.append(descriptor)

    synced = []
    monkeypatch.setattr(storage, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "fsync", fsync)
    with staged(Path("folder")) as partial:
        partial.mkdir()
        (partial / "file").touch()
    assert len(synced) == 1


def test_a_picture_too_large_for_its_format_gets_one_line():
    with pytest.raises(UserError, match="holds 16,383"):
        write_picture(Path("s.webp"), np.zeros((1, 20_000, 3), np.uint8))
