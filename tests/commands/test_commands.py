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
from tf_equivariant.commands.flags import COMMON_SETTINGS, parse_config
from tf_equivariant.core.settings import flag
from tf_equivariant.recipes import RECIPES, preset_config

PROGRAMS = [*VERBS, *(f"trainers.{name}" for name in [*RECIPES, "tune"])]
PRINT_EVERY_HELP = """
import runpy, sys
for program in sys.argv[1:]:
    module, *verb = [program] if "." in program else ["tf_equivariant", program]
    sys.argv = [module, *verb, "--help"]
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as end:
        assert end.code == 0, program
        print(end="\\f")
"""


def parse(*words):
    return parse_config("aetv2", Parser("test"), list(map(str, words)))[0]


@pytest.fixture(scope="module")
def helps():
    """Each program's `--help`, from one new process, and the modules that it imported."""
    done, modules = run_listing_imports("-c", PRINT_EVERY_HELP, *PROGRAMS)
    assert done.returncode == 0, done.stderr[-2_000:]
    return dict(zip(PROGRAMS, done.stdout.split("\f")[:-1], strict=True)), modules


def test_help_imports_nothing_heavy(helps):
    assert not {*helps[1]} & {"tensorflow", "keras", "sklearn", "matplotlib"}


def test_help_names_each_value(helps):
    for program, text in helps[0].items():
        assert text.startswith("usage: ") and program in text.splitlines()[0]
        assert "--json" in text and not re.search(r"--[\w-]+ X\b", text), program
    for usage in "--steps N", "--run-dir DIR", "--intensity-range BLACK WHITE", "--fit {stretch,":
        assert usage in helps[0]["trainers.aetv2"]


def test_the_overview_lists_each_verb_under_its_job():
    status, text, _ = cli("--help")
    assert status == 0 and re.findall(r"(?m)^  ([\w-]+)  ", text) == list(VERBS)
    assert re.search(r"Cluster:\n  cluster .*\n  assign .*\n\n", text)


@pytest.mark.parametrize("method", RECIPES)
def test_a_trainers_help_is_short_and_help_all_has_every_setting(method, helps):
    status, everything, _ = cli(f"trainers.{method}", "--help-all")
    short, full = (
        re.findall(r"(?m)^  (--[\w-]+)", x) for x in (helps[0][f"trainers.{method}"], everything)
    )
    assert status == 0 and {*map(flag, preset_config(method).flat())} < {*full}
    assert len(short) <= 25 and {"--data", "--minutes", "--help-all"} < {*short}


def test_every_common_setting_exists():
    assert {name for method in RECIPES for name in preset_config(method).flat()} > COMMON_SETTINGS


@pytest.mark.slow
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


def test_a_link_to_itself_gets_one_line():
    Path("loop").symlink_to("loop")
    for words in ["inspect", "./loop"], ["trainers.ae", "--data", "./loop"]:
        assert "no such file or folder" in refusal(*words)


@pytest.mark.parametrize("method", RECIPES)
def test_inspect(method, shapes):
    found = result("inspect", shapes, "--method", method, "--image-size", 16)
    assert found["classes"] == {"bar": 20, "disc": 20, "wedge": 20}
    assert found["modes"] == {"RGB": 60} and sum(found["sizes"].values()) == 60
    assert Image.open(found["picture"]).height > 2 * 96


def test_inspect_names_an_unusable_file_without_its_control_codes(shapes):
    shutil.copytree(shapes, "photos")
    Path("photos/bar/\x1b[2Jbad\n\u202f.jpg").write_text("")
    assert "among the images" in refusal("inspect", ".")
    flags = ["inspect", "photos", "--method", "ae", "--image-size", 16]
    found = result(*flags)
    assert found["classes"] == {"bar": 20, "disc": 20, "wedge": 20}
    assert list(found["unusable"].values()) == ["the file is empty"]
    status, out, err = cli(*flags)
    assert status == 0 and "\x1b" not in out + err
    assert "bar/\\x1b[2Jbad\\n\u202f.jpg: the file is empty" in out


def test_inspect_raises_no_false_alarm_on_real_files():
    status, _, err = cli("inspect", shared("data/formats/relion31.mrcs"))
    assert (status, err) == (0, "")
    status, _, err = cli("inspect", shared("data/formats/first_radio_galaxy.fits"))
    assert status == 0 and "--intensity-range" not in err
