import shutil
from pathlib import Path

import pytest

from tests.helpers import cli, files, read_csv, refusal, result
from tf_equivariant import UserError, cluster, sort


@pytest.fixture
def photos(shapes):
    shutil.copytree(shapes, "photos")
    before = files("photos")
    yield ["--data", "photos", "--out", "out"]
    assert files("photos") == before


def table(**labels):
    lines = [f'{name}.png,"{label}"\n' for name, label in labels.items()]
    Path("t.csv").write_text("id,label\n" + "".join(lines), "utf-8")
    return "t.csv"


@pytest.mark.parametrize("copy", [False, True])
def test_links_or_copies_and_a_second_run_adds_the_rest(photos, copy):
    flags = [*photos, *["--copy"] * copy]
    assert result("sort", table(bar00="a", disc00="b"), *flags)["folders"] == {"a": 1, "b": 1}
    done = result("sort", table(bar00="a", disc01="b", disc02=""), *flags)
    assert (done["written"], done["present"], len(files("out"))) == (1, 1, 3)
    place = Path("out/b/disc/disc01.png")
    assert place.read_bytes() == Path("photos/disc/disc01.png").read_bytes()
    assert place.is_symlink() != copy
    assert "an earlier table" in cli("sort", table(bar00="c"), *flags)[2]


def test_clusters_go_by_name_or_else_by_number(photos, features):
    cluster(features, "c", 3)
    rows = read_csv("c/clusters.csv")
    assert list(result("sort", "c/clusters.csv", *photos)["folders"]) == ["0", "1", "2"]
    cluster(features, "c", 3, labels={row["id"]: "one" for row in rows if row["cluster"] == "1"})
    assert list(result("sort", "c/clusters.csv", *photos[:3], "named")["folders"]) == [
        "0",
        "2",
        "one",
    ]


def test_a_label_is_only_ever_one_folders_name(photos):
    labels = ["../up", "a/b", "a:b", "..", "CON", "猫" * 200]
    done = result("sort", table(**{f"bar0{n}": label for n, label in enumerate(labels)}), *photos)
    assert set(done["folders"]) == {"_._up", "a_b", "a_b_", "__", "CON_", "猫" * 66}
    assert {path.name for path in Path().iterdir()} == {"photos", "out", "t.csv"}


def test_nothing_is_replaced_or_put_among_the_images(photos):
    Path("out/b/disc").mkdir(parents=True)
    Path("out/b/disc/disc00.png").write_text("mine")
    assert "not replaced" in refusal("sort", table(bar00="a", disc00="b"), *photos)
    assert list(files("out").values()) == [b"mine"]
    assert "among the images" in refusal("sort", "t.csv", *photos[:3], "photos/sorted")
    assert "not a folder" in refusal("sort", "t.csv", "--data", "digits", "--out", "out")


def test_the_confidence_is_never_a_label(photos):
    Path("t.csv").write_text("id,label,confidence\nbar00.png,,0.551\n")
    assert "no image has a label" in refusal("sort", "t.csv", *photos)
    assert not Path("out").exists()


def test_predicted_and_given_rows_are_all_sorted(photos):
    rows = ["id,label,confidence,source", "bar00.png,a,1,given", "bar01.png,b,0.6,predicted"]
    Path("t.csv").write_text("\n".join(rows))
    assert sort("t.csv", "photos", "out")["folders"] == {"a": 1, "b": 1}
    by_source = sort("t.csv", "photos", "by", label_column="source")
    assert by_source["folders"] == {"given": 1, "predicted": 1}


@pytest.mark.parametrize("heading", ["label", "cluster"])
def test_rows_that_are_left_out_are_counted(photos, caplog, heading):
    Path("t.csv").write_text(
        f"id,{heading},confidence\nbar00.png,0,1\ngone.png,1,1\nbar01.png,,1\n"
    )
    done = sort("t.csv", "photos", "out")
    assert (done["written"], done["unmatched"], done["unlabelled"]) == (1, 1, 1)
    assert "'gone.png'" in caplog.text and "1 row with no label" in caplog.text


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("linked_data", [False, True])
def test_links_survive_moving_the_project(shapes, absolute, linked_data):
    project = Path("project").absolute() if absolute else Path("project")
    project.mkdir()
    (project / "photos").symlink_to(shapes) if linked_data else shutil.copytree(
        shapes, project / "photos"
    )
    sort(table(bar00="a"), project / "photos", project / "results/sorted")
    Path("deeper").mkdir()
    moved = project.rename("deeper/moved")
    assert (moved / "results/sorted/a/bar/bar00.png").samefile(moved / "photos/bar/bar00.png")


def test_links_to_images_outside_the_project_survive_too(shapes):
    sort(table(bar00="a"), shapes.absolute(), "out")
    Path("deeper").mkdir()
    assert Path("out").rename("deeper/out").joinpath("a/bar/bar00.png").is_file()


@pytest.mark.parametrize("origin", ["photos", "original", "gone"])
def test_a_second_run_takes_over_absolute_links(photos, origin):
    shutil.copytree("photos", "original")
    place = Path("out/a/bar/bar00.png")
    place.parent.mkdir(parents=True)
    place.symlink_to(Path(origin, "bar/bar00.png").absolute())
    assert sort(table(bar00="a"), "photos", "out")["present"] == (origin != "gone")
    assert place.readlink() == Path("../../../photos/bar/bar00.png")


def test_a_broken_link_to_something_else_is_kept(photos):
    place = Path("out/a/bar/bar00.png")
    place.parent.mkdir(parents=True)
    place.symlink_to("mine.png")
    with pytest.raises(UserError, match="not replaced"):
        sort(table(bar00="a"), "photos", "out")
    assert place.readlink() == Path("mine.png")
