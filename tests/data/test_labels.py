from pathlib import Path

import numpy as np
import pytest

from tests.helpers import pictures, save, shared
from tf_equivariant import UserError
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.label_files import with_label_file
from tf_equivariant.data.loading import load_dataset, select
from tf_equivariant.settings import DataSettings

IDS = ["a/1.png", "a/2.png", "b/2.png", "b/café, x.png", "file.png", "=1+1.png"]
WANTED = ["cat", "", "dog", "cat", "", ""]
CLEAN = 'file,label\na/1.png,cat\nb/2.png,dog\n"b/café, x.png",cat\n'


def read(text, encoding="utf-8"):
    Path("labels.csv").write_bytes(text.encode(encoding))
    catalog = with_label_file(Catalog(np.array(IDS, object)), Path("labels.csv"))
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
        CLEAN.replace(".png", ""),
        CLEAN + "a/2.png,NA\nfile.png,-1\n",
        "a/1.png cat\nb/2.png  dog\nb/café, x.png cat\n",
        '"file" "label"\n"1" "a/1.png" "cat"\n"2" "b/2.png" "dog"\n"3" "b/café, x.png" "cat"\n',
        'image,cat,dog\na/1.png,1,0\na/2.png,0,0\nb/2.png,0.0,1.0\n"b/café, x.png",TRUE,FALSE\n',
        'file,label,note\na/1.png,cat,"two\nlines"\nb/2.png,dog,\n"b/café, x.png",cat,5" wide\n',
        '{"file_name": "a/1.png", "label": "cat"}\n{"label": "dog", "file_name": "b/2.png"}\n'
        '{"file_name": "b/café, x.png", "label": "cat"}\n{"file_name": "a/2.png", "label": null}',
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
        ('file,label\na/1.png,"cat\nb/2.png,dog\n', "line 2: a quote"),
        ('file,label\na/1.png,cat\n"a/2.png,cat\nb/2.png,dog\n', "line 3: a quote"),
        ('file,label,x\na/1.png,cat,"a\na/2.png,cat,b"\nb/2.png,dog,\n', "line 2: a quote"),
        ("image,cat,dog\na/1.png,1,1\n", "line 2: both 'cat' and 'dog'"),
        ('{"file": "a/1.png", "label": "cat"}\n{"file"\n', "line 2: each line"),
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


ORDER = [5, 2, 7, 0, 4, 6, 1, 3]
PARITY = ["even", "odd"] * 4


def numbered(text):
    """Reads labels for files called 0.png to 7.png, which any column of numbers can match."""
    Path("labels.csv").write_text(text)
    catalog = Catalog(np.array([f"{n}.png" for n in range(8)], object))
    return with_label_file(catalog, Path("labels.csv")).columns()["label"]


def table(heading, line):
    rows = (line.format(i=i, j=i + 1, k=3 * i % 8, n=n, y=PARITY[n]) for i, n in enumerate(ORDER))
    return "\n".join([heading, *rows])


@pytest.mark.parametrize(
    ("heading", "line"),
    [
        (",id,label", "{i},{n},{y}"),
        (",id,label", "{k},{n},{y}"),
        (",specimen,kind", "{i},{n},{y}"),
        ("Unnamed: 0,label,image", "{i},{y},{n}"),
        (",Unnamed: 0,id,label", "{i},{i},{n},{y}"),
        ('"","id","label"', '"{j}",{n},"{y}"'),
        ('"id","label"', '"{j}",{n},"{y}"'),
        ("id,file,label", "{i},{n}.png,{y}"),
        ("", "{i},{n},{y}"),
        (",label", "{n},{y}"),
        (",label,note", "{n},{y},x"),
        ("id,label", "photos/{n},{y}"),
    ],
)
def test_row_numbers_are_never_taken_for_names(heading, line):
    assert numbered(table(heading, line)) == PARITY


@pytest.mark.parametrize(
    ("heading", "line", "cause"),
    [
        (",file,label", "{i},other{n}.jpg,{y}", "no row"),
        ("file,label", "other{n}.jpg,{n}", "no row"),
        ("id,image_id,label", "{i},{n},{y}", "both column 1 and column 2"),
    ],
)
def test_numbers_that_only_happen_to_match_are_refused(heading, line, cause):
    with pytest.raises(UserError, match=cause):
        numbered(table(heading, line))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (["0", "1", "0.0", "1.0"], ["0", "1", "0", "1"]),
        (["0", "1", "-1.0", "nan"], ["0", "1", "", ""]),
        (["-1", "1", "-1", "NA"], ["-1", "1", "-1", ""]),
        (["none", "1.10", "1.1", "0"], ["none", "1.10", "1.1", "0"]),
    ],
)
def test_numbers_and_gaps_as_labels(given, wanted):
    text = "".join(f"{n}.png,{label}\n" for n, label in enumerate(given))
    assert numbered(text)[:4] == wanted


def test_a_split_column_decides_the_splits():
    for n, image in enumerate(pictures(4, 8, 8)):
        save(f"photos/{n}.png", image)
    Path("l.csv").write_text("file,split,kind\n0.png,Train,a\n1.png,val,b\n2.png,test,a\n")
    for split, ids, labels in ("train", ["0.png", "3.png"], ["a", ""]), ("test", ["2.png"], ["a"]):
        columns = load_dataset(DataSettings("photos", split, labels="l.csv")).catalog.columns()
        assert (list(columns["id"]), columns["label"]) == (ids, labels)
    assert len(select(DataSettings("photos", labels="l.csv"), file_splits=False).load()) == 4


def test_the_reported_files():
    folder = shared("samples/reported/labels")
    for path in folder.glob("*.*"):
        catalog = load_dataset(
            DataSettings(str(folder / "images"), "all", labels=str(path))
        ).catalog
        parity = np.array([int(name.removesuffix(".png")) % 2 for name in catalog.ids])
        known = catalog.labelled()
        assert len(known) == (8 if path.stem in ("na", "minus_one") else 12), path
        assert (catalog.labels == parity)[known].all() and len(catalog.class_names) == 2, path
        assert (path.stem == "split") == (catalog.splits is not None)
