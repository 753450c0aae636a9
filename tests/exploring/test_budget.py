from pathlib import Path

import numpy as np
import pytest

from tests.exploring.test_explore import SCENES, specks
from tests.helpers import cli, refusal, result
from tests.tiny_pretrained import write_dinov2
from tf_equivariant import load
from tf_equivariant.exploring import steps
from tf_equivariant.exploring.budget import Speeds, schedule

SPECIMENS = Speeds(reading=0.001, whole=0.06, merged=0.015)
NOISY = Speeds(reading=0.001, whole=0.06, merged=0.058)


@pytest.mark.parametrize(
    ("minutes", "count", "speeds", "wanted"),
    [
        (5, 2_000, Speeds(0.001, 0.06), {"minutes": 5}),
        (5, 3_616, NOISY, {"minutes": 3.5}),
        (5, 3_616, SPECIMENS, {"minutes": 5, "merge_tokens": True}),
        (5, 5_900, NOISY, {"minutes": 2.5}),
        (5, 24_000, SPECIMENS, {"minutes": 5, "merge_tokens": True, "distil": 8_000}),
        (5, 30_000, NOISY, {"minutes": 5, "distil": 2_500}),
        (5, 10**6, SPECIMENS, {"minutes": 5, "merge_tokens": True, "distil": 10_000}),
        (60, 10**6, SPECIMENS, {"minutes": 60, "merge_tokens": True, "distil": 120_000}),
        (600, 10**6, SPECIMENS, {"minutes": 352.4, "merge_tokens": True}),
        (0, 10**6, NOISY, {"minutes": 0}),
        # A teacher would have to see most of the images anyway.
        (1, 3_000, Speeds(0.001, 1.0), {"minutes": 1}),
    ],
)
def test_the_encoders_work_follows_the_size_of_the_set_and_the_time(minutes, count, speeds, wanted):
    assert schedule(minutes, count, speeds, True, {}).settings == wanted


def test_it_says_which_and_how_long_all_will_take():
    said = schedule(5, 10**6, SPECIMENS, True, {}).description
    assert said.startswith("Distilling: the pretrained encoder will see 10,000 of the 1,000,000")
    assert "Joining it would take about 4.2 hours" in said and "will take about 51 minutes" in said
    settings, said = schedule(10, 60_000, Speeds(0.001, 0.15), False, {})
    assert settings == {"minutes": 10} and "in about 2.5 hours; --pretrained-size" in said
    assert schedule(5, 100, Speeds(0.001), True, {}).description.startswith("All of it will")


def test_what_the_user_gave_stands():
    given = {"distil": 0, "merge_tokens": False}
    assert schedule(5, 10**6, SPECIMENS, True, given).settings == {"minutes": 5}
    assert schedule(5, 100, NOISY, True, {"distil": 50}).settings == {"minutes": 5, "distil": 50}


def test_a_slow_encoder_is_distilled_for_specimens_and_kept_whole_for_photographs(monkeypatch):
    def decided(images):
        np.savez("set.npz", images=images)
        return steps.decide({"data": "set.npz", "minutes": 1.0, "pretrained": "any"}, "auto")

    monkeypatch.setattr(steps, "time_encoder", lambda _, merging: (30, 10 if merging else np.inf))
    monkeypatch.setattr("tf_equivariant.exploring.budget._FEWEST_TAUGHT", 20)
    settings = decided(specks(90)).settings
    assert (settings["distil"], settings["merge_tokens"], settings["detail"]) == (20, True, 2)
    assert not {"distil", "merge_tokens"} & decided(SCENES).settings.keys()


@pytest.mark.parametrize(("count", "channels", "detail"), [(50, 1, 2), (49, 1, 1), (50, 3, 1)])
def test_a_large_grey_set_gets_the_large_preset(count, channels, detail, monkeypatch):
    monkeypatch.setattr(steps, "_LARGE_SET", 50)
    np.savez("set.npz", images=specks(count) // np.uint8([1, 2, 3][:channels]))
    plan = steps.decide({"data": "set.npz", "minutes": 1.0, "pretrained": None}, "auto")
    assert (plan.method, plan.settings.get("detail", 1)) == ("posefree", detail)


def test_distilling_needs_a_teacher_and_the_pose_free_method():
    np.savez("scenes.npz", images=SCENES)
    np.savez("specks.npz", images=specks(40))
    words = ["--distil", 10, "--pretrained"]
    assert "only posefree" in cli("explore", "scenes.npz", *words, write_dinov2(Path("encoder")))[2]
    assert (
        "only posefree" in cli("explore", "scenes.npz", "--own-background", "--pretrained=none")[2]
    )
    asked = {"data": "scenes.npz", "minutes": 1.0, "pretrained": None, "method": "posefree"}
    assert steps.decide(asked, "auto").settings["own_background"]
    assert "needs a teacher" in cli("explore", "specks.npz", *words, "none")[2]
    assert "--distil cannot be" in refusal("explore", "specks.npz", "--distil", "some")
    assert not Path("explored").exists()


@pytest.mark.slow
def test_explore_distils_when_asked_and_resumes():
    np.savez("set.npz", images=specks(40))
    words = ["explore", "set.npz", "--minutes", 0.01, "--image-size", 32, "--distil", 12]
    words += ["--pretrained", write_dinov2(Path("encoder")), "--merge-tokens"]
    found = result(*words)
    assert found["schedule"].startswith("Distilling") and "--distil 12" in found["commands"][0]
    layers = load("explored/model").manifest.description.feature_layers
    assert "distilled" in layers and "pretrained_features" not in layers
    assert result(*words)["export"] == found["export"]
