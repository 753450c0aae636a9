from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from tests.helpers import pictures, save, shared
from tf_equivariant import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.label_tables import LabelTable, with_label_file
from tf_equivariant.data.loading import load_dataset, select

IDS = ["a/1.png", "a/2.png", "b/2.png", "b/café, x.png", "file.png", "=1+1.png"]
WANTED = ["cat", "", "dog", "cat", "", ""]
CLEAN = 'file,label\na/1.png,cat\nb/2.png,dog\n"b/café, x.png",cat\n'


def read(text, encoding="utf-8", ids=IDS, **columns):
    Path("labels.csv").write_bytes(text.encode(encoding))
    catalog = with_label_file(Catalog(np.array(ids, object)), Path("labels.csv"), **columns)
    return catalog.columns().get("label")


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
        "Name,Ada\nImage labels\n" + CLEAN,
        CLEAN + CLEAN,
        "One\nTwo\nThree\nFour\nFive\nFrom scan.png,\n" + CLEAN,
        CLEAN.replace(",", ", ").replace(",  x", ", x"),
        CLEAN.replace("file,", "photo,").replace("\n", ",2024\n").replace("l,2024", "l,year"),
        CLEAN.replace(".png", "").replace("file,label", "Datei,Klasse"),
        'cat,a/1.png\ndog,b/2.png\ncat,"b/café, x.png"\n',
        'file label note\na/1.png cat x\nb/2.png dog y\n"b/café, x.png" cat z\n',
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


def test_escaped_names_read_back():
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
    assert "1 row names no image here, such as 'gone.png'" in caplog.text
    assert LabelTable(Path("labels.csv"), np.array(IDS)).given_labels()[1] == {"gone.png": "cat"}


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
        ("id,label", "photos/{n},{y}"),
        ("id,label", "{n}.0,{y}"),
    ],
)
def test_row_numbers_are_never_taken_for_names(heading, line):
    assert numbered(table(heading, line)) == PARITY


@pytest.mark.parametrize(
    ("heading", "line", "cause"),
    [
        (",file,label", "{i},other{n}.jpg,{y}", "no row"),
        ("file,label", "other{n}.jpg,{n}", "no row"),
        ("id,image_id,label", "{i},{n},{y}", "--id-column .* 'id', 'image_id', 'label'"),
        ("id,image,label", "{i},other{n}.jpg,{y}", "no row of column 2"),
        ("id,scan,label", "{i},other{n}.jpg,{y}", "do not say which column"),
        ("id,name,label", "{i},other{n},{y}", "do not say which column"),
        ("task,age,label", "{i},{n},{y}", "do not say which column"),
        (",label,note", "{n},{y},x", "--id-column"),
        ("", "{i},{n}", "do not say which column"),
        ("", "{n},1,odd", "do not say which column"),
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


@pytest.mark.parametrize(
    "text",
    [
        "file,label," + "measurement," * 200 + "split\n0.png,a," + "1," * 200 + "test\n",
        "file,label,split\n" + "1.png,b,\n" * 300 + "0.png,a,test\n",
    ],
    ids=["wide", "late"],
)
def test_a_split_column_is_found_far_into_the_file(text):
    for n, image in enumerate(pictures(2, 8, 8)):
        save(f"photos/{n}.png", image)
    Path("l.csv").write_text(text)
    assert list(load_dataset(DataSettings("photos", labels="l.csv")).catalog.ids) == ["1.png"]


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


def test_two_columns_of_numbers_are_read_if_only_the_labels_repeat():
    assert numbered("".join(f"{n},{n % 2}\n" for n in ORDER)) == ["0", "1"] * 4


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a.png tench, Tinca\nb.png gold, fish\n", ["tench, Tinca", "gold, fish", ""]),
        ("a.png,x;y\nb.png,y;z\n", ["x;y", "y;z", ""]),
        ("a,cat\nb,dog\n", ["cat", "dog", ""]),
        ("file,label\na.png\nb.png,y\ncat.png\n", ["", "y", ""]),
    ],
)
def test_labels_do_not_confuse_the_delimiter_or_the_columns(text, wanted):
    assert read(text, ids=["a.png", "b.png", "cat.png"]) == wanted


def test_the_flags_choose_columns_by_heading_or_position():
    text = "task,Specimen,label,genus\n0,1,x,cat\n1,0,y,dog\n"
    given = {"ids": ["0.png", "1.png"], "id_column": "specimen"}
    assert read(text, **given) == ["y", "x"]
    assert read(text, **given, label_column="genus") == ["dog", "cat"]
    assert read("1,0,cat\n0,1,dog\n", ids=given["ids"], id_column="1", label_column="3") == [
        "dog",
        "cat",
    ]
    with pytest.raises(UserError, match=r"'species'.*--label-column among 'task', 'Specimen'"):
        read(text, **given, label_column="species")


@pytest.mark.parametrize(
    "name",
    [
        "/data/upload/3/0a1b2c3d-{stored}",
        "http://localhost:8080/data/upload/3/0a1b2c3d-{encoded_stored}",
        "/data/local-files/?d=photos/{encoded}",
        "/data/local-files/?d={encoded}",
        "https://bucket.example/photos/{encoded}?Expires=1&Key=a/1.png",
        "{encoded}",
    ],
)
def test_label_studio_names_images_in_its_image_column(name):
    files = {"1.png": "1.png", "2.png": "2.png", "sub/mé (3).png": "mé_3.png"}
    lines = ["annotation_id,annotator,choice,id,image"]
    for task, (file, stored) in enumerate(reversed(files.items()), 1):
        image = name.format(stored=stored, encoded_stored=quote(stored), encoded=quote(file))
        lines.append(f"{task},1,class{task},{task},{image}")
    assert read("\n".join(lines), ids=list(files)) == ["class3", "class2", "class1"]


def test_only_an_upload_loses_its_prefix():
    ids = ["a.png", "0a1b2c3d-a.png", "b.png"]
    text = "image,label\n/data/upload/1/0a1b2c3d-a.png,x\n20240101-b.png,y\n"
    assert read(text, ids=ids) == ["", "x", ""]


def test_ecotaxa_exports(caplog):
    rows = [
        "object_id img_file_name img_rank object_annotation_status object_annotation_category",
        "[t] [t] [f] [t] [t]",
        "2 1.png 0 validated Copepoda",
        "1 2.png 0 validated detritus",
        "3 3.png 0 predicted detritus",
    ]
    text = "\n".join(rows).replace(" ", "\t")
    assert read(text, ids=["1.png", "2.png", "3.png"]) == ["Copepoda", "detritus", ""]
    assert "1 predicted label" in caplog.text and "no image" not in caplog.text


@pytest.mark.parametrize("note", ["see\n2", "like\nb/2.png", "a\nb\nc\nd\ne\nf", 'a ""b""\nc, d'])
def test_a_quoted_cell_may_have_line_breaks(note):
    text = f'file,note,label\na/1.png,"{note}",cat\nb/2.png,,"big\ndog"\n'
    assert read(text)[:3] == ["cat", "", "big\ndog"]


def test_every_id_and_label_that_is_written_reads_back():
    ids = [" a.png", "a.png", " =b.png", "'c.png", 'd, "e".png', "f\ng.png", "h%20i.png", "h i.png"]
    ids += ["id", "j;k|l\tm.png", "\udce9.png", "-1.png"]
    labels = [f"={n}" if n % 2 else f"class, {n}" for n in range(len(ids))]
    write_csv(Path("ours.csv"), {"id": ids, "label": labels, "score": np.arange(len(ids))})
    catalog = with_label_file(Catalog(np.array(ids, object)), Path("ours.csv"))
    assert catalog.columns()["label"] == labels


@pytest.mark.parametrize(
    "text",
    [
        "id,confidence\na/1.png,0.551\n",
        "id,cluster,confidence,outlier\na/1.png,1,0,0\n",
        "id,group,keep\na/1.png,0,1\nb/2.png,0,0\n",
        "id,against\na/1.png,b/2.png\n",
        "id,class,category\na/1.png,cat,pet\n",
    ],
)
def test_no_other_column_is_taken_for_the_labels(text):
    with pytest.raises(UserError, match="--label-column among 'id'"):
        read(text)


def test_an_empty_label_column_gives_no_labels():
    assert read("id,label,confidence\na/1.png,,0.551\n") is None


def test_predictions_are_not_passed_off_as_given_labels(caplog):
    text = "id,label,confidence,source,mine\na/1.png,cat,1,given,x\na/2.png,dog,0.6,predicted,y\n"
    assert read(text)[:2] == ["cat", ""]
    assert "ignoring 1 predicted label" in caplog.text
    assert read(text, label_column="mine")[:2] == ["x", "y"]
    assert read("id,label,confidence\na/1.png,cat,0.6\n")[0] == "cat"
    assert "all its labels are taken as given" in caplog.text


def test_names_may_be_relative_to_the_tables_own_folder():
    names = [
        "0.png",
        "1.png",
        "test/0.png",
        "test/1.png",
        "test/2.png",
        "train/0.png",
        "train/1.png",
    ]
    for name, image in zip(names, pictures(7, 8, 8), strict=True):
        save(f"photos/{name}", image)

    def labelled(table, text):
        Path(table).write_text("file_name,label\n" + text)
        columns = load_dataset(DataSettings("photos", "all", labels=table)).catalog.columns()
        return {k: v for k, v in zip(columns["id"], columns["label"], strict=True) if v}

    inner = {"train/0.png": "a", "train/1.png": "b"}
    assert labelled("photos/train/l.csv", "0.png,a\n1.png,b\n") == inner
    assert labelled("photos/train/l.csv", "0,a\n./1.png,b\n") == inner
    assert labelled("photos/l.csv", "0.png,a\n1.png,b\n") == {"0.png": "a", "1.png": "b"}
    # A table of all the ids means the same wherever it is saved.
    every = {name: str(number) for number, name in enumerate(names)}
    assert labelled("photos/train/l.csv", "".join(f"{k},{v}\n" for k, v in every.items())) == every


def test_one_splits_table_never_labels_anothers_images():
    for name, image in zip(["train/0.png", "test/0.png"], pictures(2, 8, 8), strict=True):
        save(f"photos/{name}", image)
    Path("photos/train/l.csv").write_text("file_name,label\n0.png,a\n")
    with pytest.raises(UserError, match="no row"):
        load_dataset(DataSettings("photos", "test", labels="photos/train/l.csv"))
