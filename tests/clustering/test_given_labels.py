"""A folder of clusters keeps every label that it was given."""

import csv
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, blobs, files, read_csv, refusal, result
from tf_equivariant import UserError, cluster
from tf_equivariant.clustering import cluster as clusters
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.features.files import Features

VALUES, KINDS = blobs(30)
IDS = np.array([f"{row:02}.png" for row in range(30)], object)
# Enough labels to name the first cluster.
NAMING = dict.fromkeys(IDS[KINDS == 0][:3], "007")
OTHER, ANOTHER = IDS[KINDS == 1][:2]


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    """Holds the labels that the last report was given, and spares the work of drawing it."""
    labels = {}

    def render(features, *_):
        columns = features.catalog.columns()
        labels.clear()
        labels.update(p for p in zip(columns["id"], columns.get("label", ()), strict=False) if p[1])
        return "page", None

    monkeypatch.setattr(clusters, "render_report", render)
    return labels


def run(rows=slice(None), **options):
    return cluster(
        {"features": VALUES[rows], "ids": IDS[rows]}, "out", 3, method="kmeans", **options
    )


def table_labels(path="out/clusters.csv"):
    return {row["id"]: row["label"] for row in read_csv(path)}


def type_in(labels, heading="label", path="out/clusters.csv", encoding="utf-8-sig", **dialect):
    """Saves the table as a spreadsheet would, which also turns 007 into 7."""
    rows = read_csv(path)
    for row in rows:
        row[heading] = labels.get(row["id"], row.get(heading, "").lstrip("0"))
    with Path(path).open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(reversed(rows))


def test_later_labels_add_to_and_correct_those_that_are_remembered(shown):
    run(labels={**NAMING, OTHER: "cat", ANOTHER: "=dog"})
    assert run()["given_labels"] == 5 and shown == {**NAMING, OTHER: "cat", ANOTHER: "=dog"}
    mine = f"photo,taxon\n{OTHER},fox\n{IDS[29]},hen\n{ANOTHER},\n"
    Path("out/labels.csv").write_text(mine)
    np.savez("f.npz", features=VALUES, ids=IDS.astype(str))
    columns = ["--id-column", "photo", "--label-column", "taxon"]
    result("cluster", "f.npz", "--out", "out", "--labels", "out/labels.csv", *columns)
    assert shown == {**NAMING, OTHER: "fox", ANOTHER: "=dog", IDS[29]: "hen"}
    assert Path("out/labels.csv").read_text() == mine
    assert "may hold labels" in refusal("suggest", "f.npz", "--out", "out/given-labels.csv")


def test_labels_of_absent_images_wait_for_them(shown):
    run(labels={"00.png": "cat"})
    Path("more.csv").write_text("id,label\n01.png,dog\n20.png,hen\n")
    run(slice(5, None), labels="more.csv")
    assert shown == {"20.png": "hen"}
    run()
    assert shown == {"00.png": "cat", "01.png": "dog", "20.png": "hen"}


def test_deleting_a_row_forgets_its_label(shown):
    run(labels={OTHER: "cat"})
    Path("out/given-labels.csv").write_text("id,label,typed,digest\n")
    run()
    assert not shown


@pytest.mark.parametrize("dialect", [{}, {"delimiter": ";", "quoting": csv.QUOTE_ALL}])
@pytest.mark.parametrize("naming", [{}, NAMING])
def test_typed_labels_are_kept_and_names_do_not_become_labels(naming, dialect, shown):
    run(labels=naming or None)
    typed = {OTHER: "Kröte", IDS[KINDS == 0][-1]: "stray"}
    type_in(typed, **dialect)
    for _ in range(2):
        run()
        assert shown == naming | typed and typed.items() <= table_labels().items()
    type_in({OTHER: "frog"})
    run(labels="out/clusters.csv", previous=False)
    assert shown == naming | typed | {OTHER: "frog"}


@pytest.mark.parametrize(
    ("edit", "advice"),
    [({"heading": "species"}, "head that column 'label'"), ({"encoding": "utf-16"}, "CSV UTF-8")],
)
def test_edits_that_cannot_be_taken_in_are_refused(edit, advice):
    run()
    type_in({OTHER: "cat"}, **edit)
    before = files("out")
    with pytest.raises(UserError, match=advice):
        run()
    assert files("out") == before


def test_labels_do_not_pass_to_other_images_with_the_same_names(shown):
    def features(fingerprint, first_digest):
        digests = np.arange(30, dtype=np.uint64) + first_digest
        return Features(VALUES, Catalog(IDS), fingerprint, digests=digests)

    cluster(features("a", 0), "out", 3, labels=NAMING)
    with pytest.raises(UserError, match="other images with the same names"):
        cluster(features("a", 100), "out", 3)
    cluster(features("a", 100), "out", 3, labels="out/given-labels.csv")
    # Another model sees the same images at another size, so their digests differ.
    cluster(features("b", 200), "out", 3)
    assert shown == NAMING


def test_an_earlier_releases_folder_keeps_its_labels(shown):
    with tarfile.open(ROOT / "tests/fixtures/format-2-kinds.tar.xz") as archive:
        archive.extractall(filter="data")
    shutil.copytree("project/clusters", "out")
    given = table_labels("project/labels.csv")
    unnamed = next(k for k, label in table_labels().items() if not label and k not in given)
    type_in({unnamed: "typed"})
    cluster("project/explored/features.npz", "out", 2)
    assert shown == given | {unnamed: "typed"}
