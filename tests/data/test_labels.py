from pathlib import Path

import numpy as np
import pytest

from tf_equivariant import UserError
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.labels import with_csv_labels

IDS = ["a/1.png", "a/2.png", "b/2.png", "b/café, x.png", "file.png", "=1+1.png"]
WANTED = ["cat", "", "dog", "cat", "", ""]
CLEAN = 'file,label\na/1.png,cat\nb/2.png,dog\n"b/café, x.png",cat\n'


def read(text, encoding="utf-8"):
    Path("labels.csv").write_bytes(text.encode(encoding))
    catalog = with_csv_labels(Catalog(np.array(IDS, object)), Path("labels.csv"))
    return catalog.columns()["label"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.partition("\n")[2],
        CLEAN.replace("/", "\\"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("a/1.png", "C:\\Users\\me\\photos\\a\\1.PNG"),
        CLEAN.replace("a/1.png,cat", " 1.png , cat "),
        CLEAN.replace("a/1.png", "./a/1.png") + "a/2.png,\n",
        "My labels;\n;\nDatei;Klasse\na/1.png;cat\n\n;\nb/2.png;dog\nb/café, x.png;cat\n",
        "label\tfile\ncat\ta/1.png\ndog\tb/2.png\ncat\tb/café, x.png\n",
        ',file,note,label\n0,a/1.png,x,cat\n1,b/2.png,,dog\n2,"b/café, x.png",y,cat\n',
    ],
)
def test_as_a_spreadsheet_saves_it(text):
    assert read(text) == WANTED


def test_our_own_guarded_names_read_back():
    assert read("id,label\n'=1+1.png,sum\n")[-1] == "sum"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no row"),
        ("name,label\nother.png,cat\n", "no row"),
        (CLEAN + "2.png,cat\n", "line 5: '2.png' could be a/2.png or b/2.png"),
        (CLEAN + "a/1.png,dog\n", "line 5: .* 'cat' and 'dog'"),
        (CLEAN + "a/2.png,Cat\n", "spell a class one way"),
        (CLEAN + "a/2.png,cat.\n", "spell a class one way"),
        ("train/a/1.png,cat\ntest/a/2.png,dog\n", "line 2: .* both test and train"),
        ("name,x,y\na/1.png,cat,big\n", "one column of labels"),
    ],
)
def test_an_ambiguous_file_names_the_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused(encoding):
    with pytest.raises(UserError, match="CSV UTF-8"):
        read(CLEAN, encoding)


def test_rows_that_name_no_image_are_counted(caplog):
    assert read(CLEAN + "gone.png,cat\n") == WANTED
    assert "1 rows name no image here, such as 'gone.png'" in caplog.text
