from pathlib import Path

import pytest

from tests.helpers import read_csv
from tf_equivariant.storage import staged, write_csv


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
