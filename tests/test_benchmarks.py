import dataclasses
import math
from pathlib import Path

import pytest

from benchmarks.aet_losses import best_rate
from benchmarks.tables import cells, mean_and_deviation
from tf_equivariant import UserError
from tf_equivariant.recipes import RECIPES


def test_a_deviation_is_a_samples():
    assert mean_and_deviation([1, 2, 3], 1) == "2.0 ± 1.0"


@pytest.mark.parametrize(("peak", "found"), [(1, 1), (10, 9), (0.1, 1 / 9), (1e6, 243)])
def test_the_search_for_a_learning_rate_climbs_to_the_peak(peak, found):
    assert best_rate(lambda rate: -abs(math.log(rate / peak)), 1) == pytest.approx(found)


def test_stored_scores_are_not_reused_for_other_data_or_presets(monkeypatch):
    def begin():
        with cells(Path("out"), {}, ["set.npz"], 1):
            pass

    monkeypatch.setattr("os.environ", {})
    Path("set.npz").write_text("images")
    begin()
    begin()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="other presets"):
        presets = RECIPES["ae"].presets
        patch.setitem(presets, "fast", dataclasses.replace(presets["paper"]))
        begin()
    Path("set.npz").write_text("other images")
    with pytest.raises(UserError, match="other data"):
        begin()
