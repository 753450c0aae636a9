from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from tf_equivariant import UserError, embed
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.features import exchange
from tf_equivariant.features.files import read_features

VALUES = np.random.default_rng(0).normal(size=(3, 12)).astype(np.float32)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [([10, -1, 2], ()), ([1, -1, 0], ("-1", "é, b")), ([0, 1, 1], ("01", "1"))],
)
def test_a_table_of_features_reads_back_exactly(labels, classes):
    ids = np.array([" a.png", "=b.png", 'c, "d"\n.png'], object)
    written = Catalog(ids, np.array(labels), classes, np.array(["train", "test", "test"], object))
    write_csv(Path("f.csv"), written.columns(), ([f"f{n}" for n in range(12)], VALUES))
    features = read_features(exchange.read_feature_table(Path("f.csv")))
    np.testing.assert_array_equal(features.values, VALUES)
    np.testing.assert_equal(vars(features.catalog), vars(written))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,label\na.png,cat\n", "line 1: there are no columns headed f0"),
        ("id,f0,f1\na.png,1,2\nb.png,1\n", "line 3: it has 2 cells under 3"),
        ("id,f0\na.png,x\n", "line 2: .*'x'"),
    ],
)
def test_another_table_is_refused_with_its_line(text, cause):
    Path("f.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        exchange.read_feature_table(Path("f.csv"))


def test_parquet_holds_ids_and_a_list_column_in_any_number_of_groups(export, shapes, monkeypatch):
    monkeypatch.setattr(exchange, "_GROUP_BYTES", 1)
    wanted = embed(export, shapes)
    embed(export, shapes, "f.parquet")
    table = pyarrow.parquet.read_table("f.parquet")
    assert table.column_names == ["id", "label", "embedding"]
    assert table["id"].to_pylist() == wanted["ids"].tolist()
    np.testing.assert_allclose(table["embedding"].to_pylist(), wanted["features"], atol=1e-4)
    assert read_features("f.parquet").catalog.class_names == ("bar", "disc", "wedge")
    catalog = Catalog(np.array([*"abc"], object))
    exchange.write_feature_table(Path("f.parquet"), catalog, [VALUES[:1], VALUES[1:]], {})
    np.testing.assert_array_equal(read_features("f.parquet").values, VALUES)
    Path("f.parquet").write_text("id,f0")
    with pytest.raises(UserError, match="needs a column `embedding`"):
        read_features("f.parquet")
