import shutil
from pathlib import Path

import pytest

from tests.helpers import cli, files, read_csv, refusal, result
from tf_equivariant import cluster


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
