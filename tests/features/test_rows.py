import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import blobs
from tf_equivariant import (
    SearchIndex,
    UserError,
    audit,
    classify,
    cluster,
    evaluate,
    suggest,
)
from tf_equivariant.features import files
from tf_equivariant.features.files import read_features
from tf_equivariant.features.rows import StoredRows

VALUES, KINDS = blobs(90, 80)
VALUES = np.float32(VALUES)


@pytest.fixture(autouse=True)
def _every_file_is_large(monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_HELD", 0)


def in_parts():
    for name, part in zip("abc", np.split(VALUES, [1, 50]), strict=True):
        np.savez(f"{name}.npz", first=[1], features=part)
    return ["a.npz", "b.npz", "c.npz"]


def test_any_index_gives_what_it_gives_of_the_array():
    stored, random = read_features(in_parts()).values, np.random.default_rng(0)
    assert isinstance(stored, StoredRows) and stored.shape == VALUES.shape
    indices = [0, -1, slice(None), slice(40, 200), slice(None, None, -7), slice(5, 5), KINDS == 1]
    indices += [random.integers(-90, 90, size) for size in (0, 1, 7, 200, (3, 4))]
    for index in indices:
        np.testing.assert_array_equal(stored[index], VALUES[index], strict=True)
    with pytest.raises(IndexError):
        stored[90]


@pytest.mark.parametrize(
    ("save", "array", "stays"),
    [
        (np.savez, VALUES.astype(np.float16), True),
        (np.savez, VALUES.astype(">f8"), True),
        (np.savez, np.asfortranarray(VALUES), False),
        (np.savez, VALUES.astype(int), False),
        (np.savez_compressed, VALUES, False),
    ],
)
def test_every_way_of_saving_gives_the_same_values(save, array, stays):
    save("f.npz", features=array)
    np.savez("g.npz", features=VALUES)
    assert isinstance(read_features("f.npz").values, StoredRows) == stays
    both = read_features(["f.npz", "g.npz"]).values[:]
    np.testing.assert_array_equal(both, np.vstack([np.float32(array), VALUES]), strict=True)


def test_the_verbs_answer_as_they_do_for_an_array():
    few = [int(kind) if row < 12 else None for row, kind in enumerate(KINDS)]
    for verb in (
        lambda features: cluster(features, clusters=3),
        lambda features: classify(features, labels=few),
        lambda features: suggest(features, count=5, labels=few),
        lambda features: audit(features, labels=KINDS),
        lambda features: evaluate("knn", features, labels=KINDS, dimensions=9),
        lambda features: SearchIndex(features).nearest(VALUES[3]),
        lambda features: SearchIndex(features).duplicates(0.5),
    ):
        np.testing.assert_equal(verb(in_parts()), verb(VALUES))
    cluster(in_parts(), "out", 3)
    assert Path("out/report.html").stat().st_size


def test_a_pass_over_a_file_never_holds_it():
    np.savez("f.npz", features=np.ones((100_000, 256), np.float32))
    tracemalloc.start()
    try:
        SearchIndex("f.npz").nearest(np.ones(256))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < Path("f.npz").stat().st_size / 2


def test_a_damaged_or_wrong_file_is_refused():
    np.savez("f.npz", features=VALUES)
    damaged = bytearray(Path("f.npz").read_bytes())
    damaged[9_000] ^= 1
    Path("f.npz").write_bytes(damaged)
    with pytest.raises(UserError, match="is damaged"):
        read_features("f.npz")
    np.savez("f.npz", features=np.where(np.arange(90)[:, None] == 70, np.nan, VALUES))
    with pytest.raises(UserError, match="in 1 rows, from row 70"):
        read_features("f.npz")
    for wrong in VALUES[0], VALUES[:0], VALUES[None]:
        np.savez("f.npz", features=wrong)
        with pytest.raises(UserError, match=r"no 'features' of shape \[N, D\]"):
            read_features("f.npz")


def test_rows_survive_a_change_of_folder_and_never_come_from_another_file(monkeypatch):
    np.savez(path := Path("f.npz").absolute(), features=VALUES)
    os.utime(path, (0, 0))
    stored = read_features("f.npz").values
    monkeypatch.chdir("..")
    np.testing.assert_array_equal(stored[4], VALUES[4])
    np.savez(path, features=-VALUES)
    with pytest.raises(UserError, match="was replaced while it was in use"):
        stored[4]
