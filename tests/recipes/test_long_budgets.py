import json
import logging
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import fitted, relative_error, stop_at
from tf_equivariant import UserError, load_keras, train
from tf_equivariant.commands.console import Parser
from tf_equivariant.commands.flags import as_flags, parse_config
from tf_equivariant.exploring.steps import decide
from tf_equivariant.recipes import aet, preset_config
from tf_equivariant.training.run_folder import binding_settings
from tf_equivariant.training.tuning import as_searched


def parsed(*words):
    return parse_config("aetv2", Parser("test"), words)[0]


def network(config):
    return config.model.backbone, config.training.batch_size


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, ("quick", 128)),
        ({"minutes": 14.9}, ("quick", 128)),
        ({"steps": 100_000}, ("quick", 128)),
        ({"minutes": 15}, ("wide", 256)),
        ({"minutes": 15, "image_size": 32}, ("wide", 256)),
        ({"minutes": 59, "image_size": 128}, ("quick", 128)),
        ({"minutes": 60, "image_size": 128}, ("wide", 256)),
        ({"minutes": 80, "batch_size": 128}, ("wide", 128)),
        ({"minutes": 80, "backbone": "quick"}, ("quick", 128)),
        ({"minutes": 80, "backbone": "wide"}, ("wide", 256)),
        ({"minutes": 80, "init_from": "earlier"}, ("quick", 128)),
    ],
)
def test_a_long_budget_widens_the_network_however_it_is_given(given, wanted):
    Path("settings.json").write_text(json.dumps(given))
    assert network(preset_config("aetv2", **given)) == wanted
    assert network(parsed(*as_flags(given))) == wanted
    assert network(parsed("--config", "settings.json")) == wanted


def test_a_flags_budget_decides_and_a_files_backbone_stands():
    Path("long.json").write_text('{"minutes": 80}')
    Path("quick.json").write_text('{"backbone": "quick"}')
    assert network(parsed("--config", "long.json", "--steps", "5")) == ("quick", 128)
    assert network(parsed("--config", "quick.json", "--minutes", "80")) == ("quick", 128)


def test_the_papers_presets_keep_their_network():
    assert network(preset_config("aetv2", "paper", minutes=80)) == ("nin", 512)
    assert network(preset_config("aetv2", "paper-small", minutes=80)) == ("small", 128)


def test_a_long_search_that_began_narrow_stays_so():
    narrow = preset_config("aetv2", minutes=20, backbone="quick")
    Path("search.json").write_text(json.dumps(binding_settings(narrow)))
    assert as_searched(preset_config("aetv2", minutes=20), Path()) == narrow


@pytest.mark.slow
def test_a_long_run_that_began_narrow_resumes_with_the_same_command():
    given = {"minutes": 20, "checkpoint_seconds": 0, "last_block": "block2", "crops": 2}
    given |= {"feature_layers": ["block2"]}
    steps = []

    def note_and_stop(position, metrics):
        steps.append(position.step)
        raise SystemExit

    with pytest.raises(SystemExit):
        fitted(preset_config("aetv2", backbone="quick", **given), stop_at(2))
    with pytest.raises(SystemExit):
        fitted(preset_config("aetv2", **given), note_and_stop)
    assert steps == [3]
    with pytest.raises(UserError, match='--backbone was "quick", not "wide"'):
        fitted(preset_config("aetv2", backbone="wide", **given), note_and_stop)


def test_explore_keeps_one_network_whatever_the_budget(shapes):
    asked = {"data": str(shapes), "minutes": 20.0, "method": "aetv2", "pretrained": None}
    settings = decide(asked, "auto").trainer_settings(asked, Path("out"))
    assert network(preset_config("aetv2", **settings)) == ("quick", 128)


@pytest.mark.slow
def test_a_widened_run_says_so_and_its_export_loads_into_keras(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tf_equivariant")
    monkeypatch.setattr(aet, "_WIDE_MINUTES", 0.001)
    images = np.random.default_rng(0).integers(0, 256, (24, 16, 16, 3), np.uint8)
    model = train(images, minutes=0.001, run_dir="run", export_dir="export")
    features = model.encode(images)
    assert features.shape == (24, 5_120) and "--backbone wide --batch-size 256" in caplog.text
    assert relative_error(load_keras("export")(images), features) < 1e-3
