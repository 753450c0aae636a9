from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import scale

from tests.helpers import cli, refusal, result
from tf_equivariant import SearchIndex, UserError
from tf_equivariant.features import search


def index_of(values):
    np.savez("f.npz", features=values)
    return SearchIndex("f.npz")


def test_nearest_is_cosine_on_standardised_features():
    random = np.random.default_rng(0)
    values = random.normal(size=(5_000, 12)) * random.uniform(1, 9, 12) + 3
    wanted = cosine_similarity(scale(values)[:1], scale(values))[0]
    found = index_of(values).nearest(values[0], 5)
    assert [match["row"] for match in found] == np.argsort(-wanted)[:5].tolist()
    similarities = [match["similarity"] for match in found]
    np.testing.assert_allclose(similarities, np.sort(wanted)[:-6:-1], atol=1e-3)


def test_search_as_json_table_and_sheet(features, export, shapes):
    query = shapes / "disc" / "disc04.png"
    (found,) = result("search", features, export, query, "--count", 100)["results"]
    assert len(found["neighbours"]) == 60 and found["neighbours"][0]["id"] == "disc/disc04.png"
    assert found["neighbours"][0]["similarity"] == pytest.approx(1, abs=1e-4)
    table = cli("search", features, export, query, query, "--count", 3, "--sheet", "sheet.png")[1]
    assert table.splitlines()[1].split() == ["1.000", "disc/disc04.png"]
    assert Image.open("sheet.png").size == (5 * 98, 2 * 98)


def test_another_model_or_a_broken_query_is_refused(features, export, trained, shapes):
    query = shapes / "disc" / "disc04.png"
    assert "fingerprint" in refusal("search", features, trained("ae") / "export", query)
    Path("broken.jpg").write_text("")
    assert "broken.jpg" in refusal("search", features, export, "broken.jpg")


def test_duplicates_are_linked_across_chunks(monkeypatch):
    monkeypatch.setattr(search, "_CHUNK", 7)
    values = np.random.default_rng(0).normal(size=(40, 64))
    values[[20, 39]], values[5] = values[1] + 0.01, values[4]
    assert index_of(values).duplicates() == [["1", "20", "39"], ["4", "5"]]
    assert index_of(np.ones((2, 4))).duplicates() == [["0", "1"]]
    monkeypatch.setattr(search, "DUPLICATES_LIMIT", 1)
    with pytest.raises(UserError, match="limit"):
        index_of(values).duplicates()
