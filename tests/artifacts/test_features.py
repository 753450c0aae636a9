import shutil
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from tensorboard.plugins.projector import ProjectorConfig

from tests.helpers import picture, pictures, read_csv, result, save, tiny
from tf_equivariant import UserError, embed, load
from tf_equivariant.artifacts.features import read_features
from tf_equivariant.artifacts.model import Model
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
        Model, "encode", lambda *_: 1 / 0 if (b := next(batches, None)) is None else b
    )
    with pytest.raises(ZeroDivisionError):
        embed(export, "digits", name)
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_the_input_is_never_overwritten(export):
    np.savez("set.npz", images=picture()[None])
    with pytest.raises(UserError, match="one of the inputs"):
        embed(export, "set.npz", "./set.npz")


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
