from pathlib import Path

import numpy as np
import pytest

from tests.helpers import blobs, refusal, result
from tf_equivariant import UserError, cluster
from tf_equivariant.data import metadata
from tf_equivariant.data.metadata import Column, find_batches, read_metadata
from tf_equivariant.report.overview import Overview

IDS = np.array(["a/1.png", "a/2.png", "movie.tif#0", "movie.tif#1", "b/3.png"], object)


def read(text):
    Path("m.csv").write_text(text, "utf-8-sig")
    return {column.name: column for column in read_metadata("m.csv", IDS, None)}


def test_rows_name_images_or_their_files_and_values_are_ordered_by_their_kind():
    rows = ["0;A10;1.png;10,5;2024-03-01", "1;A2;2.png;NA;2023-12-31", "2;NA;movie.tif;9;"]
    columns = read("\n".join([";well;Picture;depth;day", *rows]))
    assert [each.kind for each in columns.values()] == ["text", "number", "date"]
    assert columns["well"].values == ["A2", "A10", "NA"] and columns["depth"].values == [
        "9",
        "10,5",
    ]
    assert columns["depth"].cells().tolist() == ["10,5", "", "9", "9", ""]
    assert columns["day"].codes.tolist() == [1, 0, -1, -1, -1]


def test_a_spreadsheets_dates_are_dates_unless_they_can_be_read_in_two_ways():
    for cells in ["13/02/2026", "05/03/2026"], ["2/13/2026", "3/5/2026"], ["13.2.2026", "5.3.2026"]:
        assert Column.of("day", cells)[1:3] == ("date", ["2026-02-13", "2026-03-05"])
    assert Column.of("day", ["01/02/2026", "05/03/2026"]).kind == "text"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,well\n1.png,A\n1.png,B", "line 3: '1.png' has the rows"),
        ("file,well\nother.png,A", "no row of column 1 names an image"),
        ("plate,well\nx,A", "no column names the images"),
        ("file\n1.png", "no column beside"),
        ("file,a,b,c\n1.png,x,y,z", "the limit for 5 images is 2"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(text, cause, monkeypatch):
    monkeypatch.setattr(metadata, "_MAX_CELLS", 10)
    with pytest.raises(UserError, match=cause):
        read(text)


def test_a_batch_is_a_cluster_of_one_value_that_is_scarce_elsewhere():
    clusters = np.repeat([0, 1, 2], 20)
    wells = Column.of("well", ["B3"] * 18 + ["A1", "A2"] * 21)
    mostly_one = Column.of("site", ["x"] * 55 + ["y"] * 5)
    wanted = {"cluster": 0, "column": "well", "value": "B3", "share": 0.9, "elsewhere": 0}
    assert find_batches([mostly_one, wells], clusters) == [wanted]


def test_a_folder_remembers_its_metadata_as_images_come_and_go():
    (values, kinds), ids = blobs(60), np.array([f"{row}.png" for row in range(60)])
    np.savez("f.npz", features=values[:50], ids=ids[:50])
    rows = (f"{name},{'ABC'[kind]}" for name, kind in zip(ids[:50], kinds, strict=False))
    Path("m.csv").write_text("\n".join(["id,well", *rows]))
    found = result("cluster", "f.npz", "--out", "out", "--clusters", 3, "--metadata", "m.csv")
    assert sorted(batch["value"] for batch in found["batches"]) == ["A", "B", "C"]
    cluster({"features": values[::-1], "ids": ids[::-1]}, "out", 3)
    (wells,) = Overview.read(Path("out/overview.npz")).metadata
    assert wells.cells()[::-1].tolist() == [*np.array([*"ABC"])[kinds[:50]], *[""] * 10]


def test_explore_refuses_a_faulty_table_before_it_trains(shapes):
    Path("m.csv").write_text("file,well\nother.png,A")
    assert "names an image" in refusal(
        "explore", shapes, "--metadata", "m.csv", "--pretrained", "none"
    )
    assert not Path("explored").exists()
