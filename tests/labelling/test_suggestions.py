from pathlib import Path

import numpy as np

from tests.helpers import blobs, read_csv, refusal, result
from tf_equivariant import suggest


def test_the_first_suggestions_reach_every_group_however_small():
    x, y = blobs(1_000, 80, classes=5)
    rows = np.hstack([np.flatnonzero(y == kind)[: 200 if kind < 2 else 10] for kind in range(5)])
    assert set(y[rows][suggest(x[rows], count=5)["id"].astype(int)]) == set(range(5))


def test_rounds_find_the_unlabelled_classes_and_then_more_of_the_rare_ones():
    random = np.random.default_rng(0)
    kinds = np.repeat(range(4), [900, 900, 30, 12])
    # The common classes vary along many more directions than the rare ones lie apart.
    values = random.normal(size=(len(kinds), 80)) + 1.5 * random.normal(size=(4, 80))[kinds]
    given = np.full(len(kinds), -1)
    given[[0, 1, 900, 901]] = kinds[[0, 1, 900, 901]]
    for number in range(4):
        rows = suggest(values, count=10, labels=given)["id"].astype(int)
        given[rows] = kinds[rows]
        assert number or {2, 3} <= set(kinds[rows])
    assert min((given == 2).sum(), (given == 3).sum()) >= 4


def test_a_filled_in_table_leads_to_what_is_still_unknown():
    x, y = blobs(120, classes=4)
    np.savez("f.npz", features=x, ids=[f"{row}.png" for row in range(120)])
    assert result("suggest", "f.npz", "--count", 3, "--out", "s.csv")["labelled"] == 0
    kinds = {row["id"]: y[int(Path(row["id"]).stem)] for row in read_csv("s.csv")}
    assert [row["label"] for row in read_csv("s.csv")] == [""] * 3
    Path("s.csv").write_text("id,label\n" + "".join(f"{k},kind {v}\n" for k, v in kinds.items()))
    done = result("suggest", "f.npz", "--labels", "s.csv", "--count", 500, "--out", "t.csv")
    later = [row["id"] for row in read_csv("t.csv")]
    assert done["suggested"] == len(set(later) - kinds.keys()) == 117
    assert y[int(Path(later[0]).stem)] not in kinds.values()


def test_mistakes():
    np.savez("f.npz", features=blobs()[0], labels=blobs()[1])
    assert "`audit`" in refusal("suggest", "f.npz", "--out", "s.csv")
    assert "from 1 to" in refusal("suggest", "f.npz", "--out", "s.csv", "--count", 0)
    assert ".csv" in refusal("suggest", "f.npz", "--out", "s.txt")
