import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import cli, python, refusal, result, run_listing_imports, shared
from tf_equivariant.commands import VERBS
from tf_equivariant.commands.console import Parser
from tf_equivariant.commands.flags import parse_config
from tf_equivariant.recipes import RECIPES, preset_config
from tf_equivariant.training.building import model_class
from tf_equivariant.training.run_folder import default_folders

PROGRAMS = [*VERBS, *(f"trainers.{name}" for name in [*RECIPES, "tune"])]


def parse(*words):
    return parse_config("aetv2", Parser("test"), list(map(str, words)))[0]


@pytest.mark.parametrize("program", PROGRAMS)
def test_help_imports_nothing_heavy(program):
    words = [program] if "." in program else ["tf_equivariant", program]
    done, names = run_listing_imports("-m", *words, "--help")
    assert done.returncode == 0 and "--json" in done.stdout
    assert not re.search(r"(?i)(loss|equation|objective)\s+\(\d", done.stdout)
    assert not {*names} & {"tensorflow", "sklearn", "matplotlib"}


def test_a_first_run_is_quiet_and_its_next_commands_work():
    # This process has set them, and a user's shell has not.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TF_CPP", "GRPC"))}

    def run(command):
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=True)

    done = run(python("-m", "trainers.aetv2", "--steps", 60, "--batch-size", 32))
    assert [line for line in done.stderr.splitlines()[1:] if line and "%|" not in line] == []
    lines = done.stdout.splitlines()
    assert lines[0].endswith("exported_models/aetv2-fast-digits/1") and "untrained" in lines[1]
    assert Path("runs/aetv2-fast-digits/summary.json").exists()
    embedded, scored = (run(shlex.split(line)) for line in lines[-2:])
    assert scored.stdout.startswith("knn: accuracy 0.9") and not embedded.stderr + scored.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--data", "no/such/folder"], "no such file or folder"),
        (["--data", "no_such_set", "--data-dir", "tfds"], "not a file, a folder or a TFDS"),
        (["--data", "."], "no images"),
        (["--preset", "best"], "choose from fast, paper"),
        (["--optimizer", "adamm"], "choose from adam"),
        (["--backbone", "vgg"], "choose from"),
        (["--feature-layers", "block9"], "choose from block1"),
        (["--steps", 5, "--epochs", 1], "one budget"),
        (["--steps", -1], "--steps cannot be"),
        (["--minutes", "nan"], "--minutes cannot be"),
        (["--image-size", 5_000], "1024"),
        (["--channels", 2], "does not fit data of 1 channel"),
        (["--channels", 65], "64"),
        (["--keep-size", "--fit", "crop"], "--keep-size pads"),
        (["--step", 5], "unrecognized"),
        (["--config", "absent.json"], "absent.json"),
        (["--init-from", "nowhere"], "not a run folder"),
    ],
)
def test_a_mistake_gets_one_line(words, cause):
    assert cause in refusal("trainers.aetv2", *words)


def test_flags_override_the_file_which_overrides_the_preset():
    typed = {"preset": "paper", "batch-size": "64", "seed": 3, "image_size": 40, "epochs": 2}
    Path("c.json").write_text(json.dumps(typed), "utf-8-sig")
    config = parse("--config", "c.json", "--seed", 4, "--steps", 9, "--no-flip")
    training = config.training
    assert (training.batch_size, training.seed, training.steps, training.epochs) == (64, 4, 9, None)
    assert (config.model.backbone, config.model.flip) == ("nin", False)
    assert config.data.image_size == (40, 40)
    assert parse("--clip-norm", "none").training.clip_norm is None
    Path("c.json").write_text('{"settings": {"seed": 1, "batch_size": 4}, "seed": 2, "steps": 7}')
    training = parse("--config", "c.json").training
    assert (training.seed, training.batch_size, training.steps) == (2, 4, 7)
    for text, cause in {"{'a': 1}": "not valid JSON", '{"sead": 1}': "unknown setting"}.items():
        Path("c.json").write_text(text)
        assert cause in refusal("trainers.aetv2", "--config", "c.json")


def test_the_align_preset_is_the_aligner_under_its_own_name():
    alias, own = parse("--preset", "align"), preset_config("aligner")
    assert alias.flat() == own.flat() and model_class(alias) is model_class(own)
    assert default_folders(alias)[1] == Path("exported_models/aetv2-align-digits")


def test_a_link_to_itself_gets_one_line():
    Path("loop").symlink_to("loop")
    for words in ["inspect", "./loop"], ["trainers.ae", "--data", "./loop"]:
        assert "no such file or folder" in refusal(*words)


@pytest.mark.parametrize("method", RECIPES)
def test_inspect(method, shapes):
    shutil.copytree(shapes, "photos")
    Path("photos/bar/\x1b[2Jbad\n\u202f.jpg").write_text("")
    assert "among the images" in refusal("inspect", ".")
    flags = ["inspect", "photos", "--method", method, "--image-size", 16]
    found = result(*flags)
    assert found["classes"] == {"bar": 20, "disc": 20, "wedge": 20}
    assert found["modes"] == {"RGB": 60} and sum(found["sizes"].values()) == 60
    assert list(found["unusable"].values()) == ["the file is empty"]
    assert Image.open(found["picture"]).height > 2 * 96
    _, out, err = cli(*flags)
    assert "bar/\\x1b[2Jbad\\n\u202f.jpg: the file is empty" in out and "\x1b" not in out + err


def test_inspect_raises_no_false_alarm_on_real_files():
    assert cli("inspect", shared("data/formats/relion31.mrcs"))[::2] == (0, "")
    assert (
        "--intensity-range" not in cli("inspect", shared("data/formats/first_radio_galaxy.fits"))[2]
    )
