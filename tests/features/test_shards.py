import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import blobs, cli, read_csv, refusal, relative_error, result
from tf_equivariant import UserError, embed, load
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.features.files import read_features

SHARDS = ["3.npz", "1.npz", "2.npz"]


@pytest.fixture(scope="module")
def model(export):
    return load(export)


def test_shards_in_any_order_are_the_whole(model, shapes, caplog):
    rows = [f"bar{n:02d}.png,long\nwedge{n:02d}.png,sharp" for n in range(3)]
    Path("labels.csv").write_text("\n".join(["file,label", *rows]))
    whole = read_features(embed(model, shapes, labels="labels.csv"))
    done = [
        embed(model, shapes, f"{k}.npz", shard=f"{k}/3", labels="labels.csv") for k in (1, 2, 3)
    ]
    merged = read_features(SHARDS)
    assert [each["encoded"] for each in done] == [20] * 3 and not caplog.records
    assert relative_error(merged.values, whole.values) < 1e-5
    np.testing.assert_equal(vars(merged.catalog), vars(whole.catalog))
    assert (merged.data, merged.shard) == (whole.data, None)


@pytest.mark.slow
def test_every_verb_reads_several_files(model, export, shapes, features):
    for k in 1, 2, 3:
        assert result("embed", export, "--data", shapes, "--out", f"{k}.npz", "--shard", f"{k}/3")
    query = shapes / "wedge/wedge03.png"
    (found,) = result("search", *SHARDS, export, query, "--count", 1)["results"]
    assert found["neighbours"][0]["id"] == "wedge/wedge03.png"
    assert result("evaluate", "knn", *SHARDS) == result("evaluate", "knn", features)
    assert cli("cluster", *SHARDS, "--clusters", 3, "--out", "c")[::2] == (0, "")
    result("assign", "c", *SHARDS, "--out", "a.csv")
    assert read_csv("a.csv") == read_csv("c/clusters.csv")
    assert result("audit", *SHARDS, "--out", "b.csv")["labelled"] == 60
    assert "1 of 3 shards are not given, such as 2" in cli("evaluate", "knn", *SHARDS[:2])[2]
    assert "give each image once" in refusal("evaluate", "knn", "1.npz", features)
    assert "give each image once" in refusal("evaluate", "knn", "1.npz", "1.npz")
    assert "a model and at least one image" in refusal("search", *SHARDS[:2], query)


@pytest.mark.parametrize("shard", ["0/3", "4/3", "1", "1/0", "a/b", "-1/3", "1/61"])
def test_a_wrong_shard_is_refused(shard, model, shapes):
    with pytest.raises(UserError, match="shard"):
        embed(model, shapes, shard=shard)


def test_two_folders_with_equal_names_stay_apart_and_keep_their_labels(model, shapes):
    for day, kinds in {"monday": ["bar", "disc"], "friday": ["disc", "wedge"]}.items():
        for kind in kinds:
            shutil.copytree(shapes / kind, f"days/{day}/{kind}")
        embed(model, f"days/{day}", f"{day}.npz")
    merged = read_features(["monday.npz", "friday.npz"])
    assert all(Path(merged.data.data, name).is_file() for name in merged.catalog.ids)
    assert merged.catalog.columns()["label"] == [x.split("/")[1] for x in merged.catalog.ids]
    assert len(set(merged.catalog.ids)) == 80


def test_other_programs_files_are_counted_on_and_other_models_refused(features):
    values, labels = blobs()
    np.savez("a.npz", features=values[:40], labels=labels[:40])
    np.savez("b.npz", features=values[40:])
    catalog = read_features(["a.npz", "b.npz"]).catalog
    assert catalog.ids.tolist() == [str(row) for row in range(90)]
    assert catalog.labels.tolist() == [*labels[:40], *[-1] * 50]
    assert "not from the same model" in refusal("evaluate", "knn", features, "a.npz")


def test_encoding_starts_while_files_are_decoded(model, shapes, features, monkeypatch):
    shutil.copytree(shapes, "photos")
    monkeypatch.setattr(ImageFormat, "batch_size", 8)
    threads, encode = [], model.encode_prepared
    monkeypatch.setattr(
        model, "encode_prepared", lambda x: threads.append(threading.current_thread()) or encode(x)
    )
    found = embed(model, "photos")
    assert threads[0] is not threading.main_thread() and found["encoded"] == 60
    assert relative_error(found["features"], read_features(features).values) < 1e-5


def test_bfloat16_is_refused_where_it_would_be_emulated(model, shapes, features, monkeypatch):
    monkeypatch.setattr("tf_equivariant.core.hardware._processor", lambda: {"avx2"})
    with pytest.raises(UserError, match="no bfloat16"):
        embed(model, shapes, precision="bfloat16")
    monkeypatch.setattr("tf_equivariant.core.hardware._processor", lambda: {"avx512_bf16"})
    found = embed(model, shapes, precision="bfloat16")["features"]
    assert relative_error(found, read_features(features).values) < 0.03
