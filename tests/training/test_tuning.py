import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import cli, pictures, refusal, result
from tf_equivariant.recipes import preset_config
from tf_equivariant.training import tuning

SEARCH = ["trainers.tune", "ae", "--hidden-sizes", 16, "--batch-size", 16, "--out", "search"]


@pytest.fixture
def scored_at_once(monkeypatch):
    """Trials are not trained. The lowest rate scores best, and a rate above 0.01 diverges."""

    def run(self, folder, terms):
        rate = float(terms["settings"].get("learning_rate", 1e-3))
        return {"failure": "diverged"} if rate > 0.01 else {"retrieval": 1 - rate, "knn": 1 - rate}

    monkeypatch.setattr(tuning.Trials, "_run", run)


@pytest.mark.slow
def test_a_search_resumes_survives_failures_and_feeds_the_trainer(monkeypatch):
    flags = [*SEARCH, "--algorithm", "random", "--trials", 4, "--steps", 3, "--optimizer", "sgd"]
    flags += ["--vary", "learning-rate=1e30,1e-2", "--vary", "code_size=4,8"]
    train, calls = tuning.train, []

    def interrupted_once(config):
        calls.append(config.run.run_dir)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return train(config)

    monkeypatch.setattr(tuning, "train", interrupted_once)
    assert cli(*flags)[0] == 130
    found = result(*flags)
    assert (len(found["trials"]), found["failed"], len(calls)) == (2, 2, 5)
    best = found["trials"][0]
    assert found["objective"] == "knn" and best["knn"] >= found["trials"][1]["knn"]
    tags = EventAccumulator(f"search/trial-{best['trial']}").Reload().Tags()["tensors"]
    assert {"_hparams_/session_start_info", "objective/knn"} <= set(tags)
    assert result(*flags) == found and len(calls) == 5
    assert "another" in refusal(*flags, "--seed", 1)

    # The suggested command works although the default folders are taken.
    result("trainers.ae", "--hidden-sizes", 16, "--steps", 1)
    suggested = shlex.split(cli(*flags)[1].partition("Next: python -m ")[2])
    assert "exported_models/search" in result(*suggested, "--steps", 1)["export"]
    settings = json.loads(Path("search/best/config.json").read_text())["settings"]
    assert (settings["code_size"], settings["learning_rate"]) == (
        int(best["settings"]["code_size"]),
        1e-2,
    )


@pytest.mark.slow
def test_without_labels():
    np.savez("set.npz", images=pictures(100, 8, 8))
    found = result(*SEARCH, "--data", "set.npz", "--trials", 2, "--steps", 9)
    assert found["objective"] == "retrieval" and len(found["trials"]) == 2
    assert found["trials"][0]["budget_share"] == 1 / 9


def test_a_bayesian_search_gives_each_trial_the_whole_budget(scored_at_once):
    words = "--algorithm bayesian --trials 6 --steps 9 --vary learning-rate=1e-4:1e-2"
    assert [row["budget_share"] for row in result(*SEARCH, *words.split())["trials"]] == [1] * 6


@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_a_small_space_gets_the_whole_budget(scored_at_once):
    found = result(*SEARCH, "--steps", 9, "--vary", "optimizer=adam,lion", "--vary", "padding=1:2")
    assert [row["budget_share"] for row in found["trials"]] == [1] * 4


def test_a_diverged_trial_cancels_no_rung_and_a_search_resumes_from_its_stored_scores(
    scored_at_once,
):
    flags = [*SEARCH[:-1], "search[1]", "--steps", 9, "--vary", "learning-rate=1e-4:3e-2"]
    found = result(*flags)
    assert found["failed"] > 1 and len(found["trials"]) + found["failed"] >= 21
    assert sum(row["budget_share"] == 1 for row in found["trials"]) >= 4
    assert result(*flags) == found

    best = found["trials"][0]
    record = Path(f"search[1]/trial-{best['trial']}/scores.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"knn": 1.0}))
    assert best["knn"] < 1 and result(*flags)["trials"][0] == best | {"knn": 1.0}


@pytest.mark.parametrize("name", ["search.json", "trial-00/scores.json"])
def test_a_truncated_record_stops_a_resumed_search_with_one_line(name, scored_at_once):
    flags = [*SEARCH, "--algorithm", "random", "--trials", 1, "--steps", 1]
    flags += ["--vary", "learning-rate=1e-4:1e-3"]
    result(*flags)
    Path("search", name).write_text('{"trunc')
    assert name in refusal(*flags)


@pytest.mark.parametrize("method", ["aetv2", "aeae"])
def test_the_temperature_is_searched_only_if_it_is_used(method):
    assert "temperature" in tuning.default_space(preset_config(method, "fast"))
    assert "temperature" not in tuning.default_space(preset_config(method, "paper"))


@pytest.mark.slow
def test_a_full_disk_stops_the_search_and_fails_no_trial(monkeypatch):
    flags = [*SEARCH, "--algorithm", "random", "--trials", 1, "--steps", 1]
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "train", lambda _: Path("/dev/full").write_text("x"))
        assert "disk is full" in refusal(*flags)
    assert result(*flags)["failed"] == 0


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ("speed=1:2", "unknown setting"),
        ("warmup=0.5:0.1", "LOW:HIGH"),
        ("warmup=0:7", "less than 1"),
    ],
)
def test_a_bad_range_gets_one_line(vary, cause):
    assert cause in refusal(*SEARCH, "--vary", vary)
