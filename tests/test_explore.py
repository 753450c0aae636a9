import json
import shlex
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.ndimage import rotate
from sklearn.datasets import load_digits

from tests.helpers import cli, files, pictures, read_csv, refusal, result, save
from tests.tiny_pretrained import write_dinov2
from tf_equivariant import load
from tf_equivariant.exploring import job
from tf_equivariant.exploring.choice import choose_recipe
from tf_equivariant.settings import DataSettings

DIGITS = np.uint8(np.pad(load_digits().images[:500] * 15, [(0, 0), (1, 1), (1, 1)]))


def test_the_choice_follows_what_the_images_show():
    def chosen(images):
        np.savez("set.npz", images=images)
        choice, count = choose_recipe(DataSettings("set.npz"))
        assert count == len(images)
        return choice.method, choice.settings

    angles = np.random.default_rng(0).uniform(0, 360, len(DIGITS))
    turned = [rotate(x, a, reshape=False, order=1) for x, a in zip(DIGITS, angles, strict=True)]
    off_centre = np.pad(turned, [(0, 0), (0, 2), (0, 2)])
    assert chosen(DIGITS) == ("aeae", {})
    assert chosen(turned) == chosen(255 - off_centre) == ("posefree", {})
    assert chosen(np.uint8(DIGITS[..., None] * [1, 0.5, 0]))[0] == "aetv2"
    scenes = pictures(90, 20, 20) // 2 + np.uint8(np.arange(90) * 1.4)[:, None, None, None]
    assert chosen(scenes) == ("aetv2", {"pretrained_share": 0.9})


def test_from_a_folder_to_a_report_and_again_with_new_images(monkeypatch):
    for number, image in enumerate(pictures(26, 20, 24) // 8):
        save(f"my things/{number}.png", np.pad(image + 99, [(6, 6), (6, 6), (0, 0)]))
    Path("my things/broken.png").write_text("no image")
    write_dinov2(Path("encoder"))
    words = ["explore", "my things", "--minutes", 0.01, "--pretrained", "encoder", "--out", "out"]
    words += ["--image-size", 32]
    with monkeypatch.context() as patch:
        patch.setattr(job, "embed", Mock(side_effect=KeyboardInterrupt))
        status, _, err = cli(*words, "--clusters", 3)
    assert status == 130 and err.startswith("Looking at") and err.count("broken.png") == 1
    assert "Chose posefree, since 100% of the images have the same background, and they" in err

    monkeypatch.delattr(job, "train")
    found = result(*words, "--clusters", 3)
    assert (found["recipe"], found["images"], found["clusters"]) == ("posefree", 26, 3)
    assert len(read_csv("out/clusters.csv")) == 26 and Path("out/report.html").exists()
    model = load("out/model")
    assert model.run("pose", images=pictures(2, 30, 40))["matrix"].shape == (2, 3, 3)
    assert "pretrained_features" in model.manifest.description.feature_layers

    # The single commands find their work done.
    before = Path("out/clusters.csv").read_text()
    for _, _, module, *flags in map(shlex.split, found["commands"]):
        result(*([module] if "." in module else []), *flags)
    assert [*Path("out/model").glob("[0-9]")] == [Path("out/model/1")]
    assert Path("out/clusters.csv").read_text() == before

    save("my things/new.png", pictures(1, 30, 30)[0])
    assert result(*words)["images"] == 27
    kept = files("out")
    assert "another --seed; give a new --out" in refusal(*words, "--seed", 1)
    assert files("out") == kept


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--minutes", "soon"], "--minutes cannot be"),
        (["--clusters", "many"], "whole number"),
        (["--clusters", 2_000], "limited to 500"),
        (["--out", "mine"], "features.npz does not look like"),
    ],
)
def test_mistakes_are_refused_before_any_training(words, cause):
    Path("mine").mkdir()
    Path("mine/features.npz").write_text("my own")
    assert cause in refusal("explore", "digits", "--pretrained", "none", *words)
    assert [*Path().glob("**/*.*")] == [Path("mine/features.npz")]


def test_flags_override_the_choice_and_none_needs_no_encoder():
    asked = {"data": "digits", "minutes": 2.0, "pretrained": None, "method": "aetv2", "flip": False}
    agenda = job.decide(asked, "auto")
    assert (agenda.method, agenda.settings["flip"], agenda.settings["minutes"]) == (
        "aetv2",
        False,
        2,
    )
    assert "pretrained" not in json.dumps(agenda.settings)


def test_training_makes_way_for_the_encoder_unless_that_is_hopeless(caplog):
    caplog.set_level("INFO")
    assert job._minutes_left(10, 200, 0.15) == 10
    assert job._minutes_left(10, 2_016, 0.15) == 6.5
    assert job._minutes_left(10, 60_000, 0.15) == 10
    assert "60,000 images will take about 2.5 hours; --pretrained-size" in caplog.text
