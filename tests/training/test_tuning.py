import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import cli, pictures, refusal, result
from tf_equivariant.presets import preset_config
from tf_equivariant.training import tuning

SEARCH = ["trainers.tune", "ae", "--hidden-sizes", 16, "--batch-size", 16, "--out", "search"]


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


@pytest.mark.parametrize(("algorithm", "trials"), [("hyperband", 2), ("bayesian", 6)])
def test_without_labels(algorithm, trials):
    np.savez("set.npz", images=pictures(100, 8, 8))
    found = result(
        *SEARCH, "--data", "set.npz", "--algorithm", algorithm, "--trials", trials, "--steps", 9
    )
    assert found["objective"] == "retrieval" and len(found["trials"]) == trials
    assert found["trials"][0]["budget_share"] == (1 / 9 if algorithm == "hyperband" else 1)


@pytest.mark.parametrize("method", ["aetv2", "aeae"])
def test_the_temperature_is_searched_only_if_it_is_used(method):
    assert "temperature" in tuning.default_space(preset_config(method, "fast"))
    assert "temperature" not in tuning.default_space(preset_config(method, "paper"))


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
