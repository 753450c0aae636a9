import shutil
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from tensorboard.plugins.projector import ProjectorConfig

from tests.helpers import picture, pictures, read_csv, refusal, result, save, tiny
from tf_equivariant import (
    SearchIndex,
    UserError,
    assign,
    classify,
    cluster,
    embed,
    evaluate,
    load,
    load_image,
)
from tf_equivariant.exports.model import Model
from tf_equivariant.features.files import read_features
from tf_equivariant.training.trainer import train

AWKWARD = ["=1+1.png", '"a", b.png', "<b>x<.png", "line\nbreak.png", "пример 猫.png"]


def test_rows_follow_ids_past_a_broken_file(export, shapes):
    shutil.copytree(shapes, "copy")
    Path("copy/bar/bar03.png").write_text("broken")
    done = embed(export, "copy", "features.npz")
    stored, model = np.load("features.npz"), load(export)
    assert done["images"] == 59 and list(done["skipped"]) == ["bar/bar03.png"]
    assert stored["fingerprint"] == model.manifest.fingerprint
    assert list(stored["class_names"][stored["labels"]]) == [n.split("/")[0] for n in stored["ids"]]
    wanted = model.encode([Path("copy", name) for name in stored["ids"]])
    np.testing.assert_allclose(stored["features"], wanted, atol=1e-5)


def test_every_split_by_default(export):
    embed(export, "digits", "all.npz")
    embed(export, "digits", "test.npz", split="test")
    every, test = read_features("all.npz"), read_features("test.npz")
    assert (len(every.values), len(test.values)) == (1_797, 359)
    np.testing.assert_allclose(every.values[every.catalog.splits == "test"], test.values, atol=1e-5)


@pytest.mark.slow
def test_csv_and_projector_keep_names_as_text(export):
    for seed, name in enumerate(AWKWARD):
        save(Path("photos", name), picture(seed=seed))
    embed(export, "photos", "features.npz")
    embed(export, "photos", "features.csv", projector="projector")
    features, rows = read_features("features.npz"), read_csv("features.csv")
    assert list(features.catalog.ids) == sorted(AWKWARD)
    assert [row["id"] for row in rows] == [n.replace("=", "'=") for n in sorted(AWKWARD)]
    np.testing.assert_array_equal(
        np.float32([[*row.values()][1:] for row in rows]), features.values
    )

    table = read_features("features.csv")
    assert list(table.catalog.ids) == sorted(AWKWARD) and (table.values == features.values).all()

    text = Path("projector/projector_config.pbtxt").read_text()
    (shown,) = text_format.Parse(text, ProjectorConfig()).embeddings
    values = np.fromfile(f"projector/{shown.tensor_path}", "<f4").reshape(shown.tensor_shape)
    np.testing.assert_array_equal(values, features.values)
    assert len(Path("projector", shown.metadata_path).read_text("utf-8").splitlines()) == 6
    assert Image.open(f"projector/{shown.sprite.image_path}").size == (3 * 16, 3 * 16)


@pytest.mark.parametrize("name", ["features.npz", "features.csv"])
def test_a_failure_midway_leaves_the_old_file(name, export, monkeypatch):
    Path(name).write_text("old")
    batches = iter([np.zeros((512, 3), np.float32)])
    monkeypatch.setattr(
        Model, "encode_prepared", lambda *_: 1 / 0 if (b := next(batches, None)) is None else b
    )
    with pytest.raises(ZeroDivisionError):
        embed(export, "digits", name)
    assert Path(name).read_text() == "old"
    assert {path.name for path in Path().iterdir()} == {name, f".{name}.unfinished"}


def test_the_input_is_never_overwritten(export):
    np.savez("set.npz", images=picture()[None])
    with pytest.raises(UserError, match="one of the inputs"):
        embed(export, "set.npz", "./set.npz")


@pytest.mark.slow
def test_an_intensity_range_is_the_models_unless_given_and_spares_eight_bits(tmp_path):
    images = pictures(20, 8, 8)
    np.savez("bytes.npz", images=images)
    np.savez("signed.npz", images=images / 127.5 - 1)
    np.savez("counts.npz", images=images * 4.0)
    export = train(tiny("ae", tmp_path, data="signed.npz", intensity_range=(-1, 1)))["export"]
    for name, flags in {
        "bytes": [],
        "signed": [],
        "counts": ["--intensity-range", 0, 1020],
    }.items():
        result("embed", export, "--data", f"{name}.npz", "--out", "f.npz", *flags)
        np.testing.assert_array_equal(np.load("f.npz")["features"], load(export).encode(images))


@pytest.mark.parametrize(
    "extra",
    [
        {"source": "my scanner"},
        {"source": '{"data": 1}'},
        {"source": np.array(["a", "b"])},
        {"format_version": "1.0"},
        {"ids": np.char.encode([f"é{n}" for n in range(6)])},
        {"class_names": np.char.encode(["é", "c"])},
    ],
)
def test_what_other_programs_write_is_read(extra):
    plain = {"ids": [f"é{n}" for n in range(6)], "labels": [0, 1] * 3, "class_names": ["é", "c"]}
    np.savez("f.npz", features=np.eye(6), **plain | extra)
    columns = read_features("f.npz").catalog.columns()
    assert (list(columns["id"]), columns["label"]) == (plain["ids"], ["é", "c"] * 3)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"labels": [1, 2] * 3, "class_names": ["a", "b"]}, "only 2 class_names"),
        ({"labels": np.arange(6) / 4}, "whole numbers"),
    ],
)
def test_bad_labels_stop_only_the_work_that_needs_them(labels, cause):
    np.savez("f.npz", features=np.eye(6), **labels)
    assert cause in refusal("evaluate", "kmeans", "f.npz")
    assert result("cluster", "f.npz", "--out", "out", "--clusters", 2)["clusters"] == 2


def test_sliced_features_are_refused_in_a_search(features, export, shapes):
    stored = dict(np.load(features))
    np.savez("f.npz", **stored | {"features": stored["features"][:, :9]})
    assert "have 9 dimensions" in refusal("search", "f.npz", export, shapes / "bar/bar00.png")


@pytest.mark.parametrize("wrong", [np.zeros((4, 4)), {"features": 1}])
def test_an_array_or_a_dict_is_no_path(wrong, export, features):
    for use in (
        lambda: load(wrong),
        lambda: load_image(wrong),
        lambda: embed(export, wrong, "f.npz"),
        lambda: embed(export, "digits", wrong),
        lambda: embed(export, "digits", "f.npz", labels=wrong),
        lambda: cluster(features, wrong),
        lambda: assign(wrong, features, "out.csv"),
        lambda: classify(features, wrong),
    ):
        with pytest.raises(UserError, match="must be a path"):
            use()


@pytest.mark.parametrize("wrong", [np.zeros((4, 4, 4)), {"images": 1}, None, [[1], [2, 3]]])
def test_values_that_are_no_features(wrong):
    for use in cluster, classify, SearchIndex, lambda features: evaluate("knn", features):
        with pytest.raises(UserError, match="no 'features' of shape"):
            use(wrong)
