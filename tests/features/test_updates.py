import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import picture, pictures, relative_error, save
from tf_equivariant import SearchIndex, classify, embed, load


@pytest.fixture(scope="module")
def model(export):
    return load(export)


def test_only_what_changed_is_encoded(model, shapes, monkeypatch):
    shutil.copytree(shapes, "photos")
    assert embed(model, "photos", "f.npz")["encoded"] == 60
    save("photos/bar/new.png", picture())
    save("photos/disc/disc00.png", picture(seed=1))
    Path("photos/wedge/wedge00.png").unlink()
    Path("photos/bar/bar01.png").rename("photos/wedge/moved.png")
    fresh, seen, encode = embed(model, "photos"), [], model.encode_prepared
    monkeypatch.setattr(model, "encode_prepared", lambda x: seen.append(len(x)) or encode(x))
    assert [embed(model, "photos", "f.npz")["encoded"] for _ in range(2)] == [2, 0]
    stored = np.load("f.npz")
    assert seen == [2] and relative_error(stored["features"], fresh["features"]) < 1e-5
    assert all((stored[key] == fresh[key]).all() for key in ("ids", "labels"))


def test_a_damaged_or_edited_file_or_another_models_is_not_reused(model, shapes, features):
    stored, damaged = dict(np.load(features)), bytearray(features.read_bytes())
    damaged[1_000] ^= 1
    Path("0.npz").write_bytes(damaged)
    Path("1.npz").write_text("no archive")
    np.savez("2.npz", **{**stored, "fingerprint": "another"})
    np.savez("3.npz", **{**stored, "features": stored["features"][:9]})
    np.savez("4.npz", **{key: value for key, value in stored.items() if key != "digests"})
    assert [embed(model, shapes, f"{n}.npz")["encoded"] for n in range(5)] == [60] * 5


def test_arrays_in_and_values_out(model):
    images = pictures(12, 20, 20)
    found = embed(model, images, labels=["a", "b", *[""] * 10])
    assert relative_error(found["features"], model.encode(images)) < 1e-5
    assert classify(found)["id"].tolist() == [str(row) for row in range(12)]
    assert not list(Path().iterdir())
    for features in found, embed(model, list(images), "f.npz"):
        assert SearchIndex(features).search(model, images[3:4], 1)[0][0]["id"] == "3"
    mixed = [picture(8, 8), picture(9, 9)]
    assert relative_error(embed(model, mixed)["features"], model.encode(mixed)) < 1e-5
