import json
import shlex
import shutil
import signal
import tarfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from filelock import FileLock
from scipy.ndimage import rotate
from sklearn.datasets import load_digits

from tests.helpers import ROOT, cli, files, picture, pictures, read_csv, refusal, result, save
from tests.tiny_pretrained import write_dinov2
from tf_equivariant import UserError, embed, load
from tf_equivariant.commands.verbs.exploring import _with_explore_advice
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.exploring import steps as job
from tf_equivariant.exploring.choice import choose_recipe, measure
from tf_equivariant.exploring.state import check_same_data
from tf_equivariant.training import checkpoints
from tf_equivariant.training import loop as fitting

DIGITS = np.uint8(np.pad(load_digits().images[:500] * 15, [(0, 0), (1, 1), (1, 1)]))
SCENES = pictures(90, 20, 20) // 2 + np.uint8(np.arange(90) * 1.4)[:, None, None, None]


def test_the_choice_follows_what_the_images_show():
    def chosen(images):
        np.savez("set.npz", images=images)
        choice, sample, _ = choose_recipe(DataSettings("set.npz"))
        assert sample.count == len(images)
        return choice.method, choice.settings

    angles = np.random.default_rng(0).uniform(0, 360, len(DIGITS))
    rotated = [rotate(x, a, reshape=False, order=1) for x, a in zip(DIGITS, angles, strict=True)]
    off_centre = np.pad(rotated, [(0, 0), (0, 2), (0, 2)])
    assert chosen(DIGITS) == ("aeae", {})
    assert chosen(rotated) == chosen(255 - off_centre) == ("posefree", {})
    assert chosen(np.uint8(DIGITS[..., None] * [1, 0.5, 0]))[0] == "aetv2"
    assert chosen(SCENES) == ("aetv2", {"pretrained_share": 0.9})


def specks(count, seed=0):
    """Returns faint, noisy blobs [count, 32, 32, 1] at any angle."""
    random, places = np.random.default_rng(seed), np.indices((32, 32)) - 15.5
    angles, lengths = random.uniform(0, np.pi, (count, 1, 1)), random.uniform(2, 6, (count, 1, 1))
    along = places[0] * np.cos(angles) + places[1] * np.sin(angles)
    across = places[1] * np.cos(angles) - places[0] * np.sin(angles)
    blobs = 40 * np.exp(-((along / lengths) ** 2) - (across / 2) ** 2)
    return np.uint8(60 + blobs + random.normal(0, 1, blobs.shape))[..., None]


def test_objects_on_tinted_backgrounds_are_specimens_unless_they_are_upright():
    def chosen(images):
        tints = np.random.default_rng(0).uniform(0, 120, (len(images), 1, 1, 3))
        np.savez("set.npz", images=np.uint8(images + tints))
        return choose_recipe(DataSettings("set.npz")).choice

    blobs = 3 * (specks(200) - 55.0)
    choice = chosen(blobs.clip(0, 135))
    assert (choice.method, choice.settings) == ("posefree", {"own_background": True})
    assert "on a background that varies" in choice.reason
    assert not chosen(DIGITS[..., None] // 2).isolated
    # Nothing recurs in the middle if half of the objects are darker than their background.
    signs = np.where(np.arange(200) % 2, 0.5, -0.5)[:, None, None, None]
    assert not chosen(68 + signs * blobs.clip(0, 130)).isolated


def with_overlay(images, kind):
    images, random = images.copy(), np.random.default_rng(0)
    for number, image in enumerate(images):
        if kind == "scale bar":
            image[28:30, 19:30] = 255
        elif kind == "bars of any length, on some" and number % 5 < 2:
            image[random.integers(27, 29) :][:2, 2 : random.integers(8, 16)] = 255
        elif kind == "date strip":
            image[27:] = 200
            image[28:31, 2:20][random.random((3, 18)) < 0.4] = 0
        elif kind == "logo":
            image[5:11, 5:12] = 255
    return images


@pytest.mark.parametrize("kind", ["scale bar", "bars of any length, on some", "date strip", "logo"])
def test_an_overlay_neither_gives_nor_hides_an_orientation(kind):
    found = measure(with_overlay(specks(60), kind))
    assert max(found.rotated_90, found.rotated_180) < 0.1 and found.same_background == 1
    upright = np.kron(DIGITS[:200], np.ones((1, 3, 3), np.uint8))
    found = measure(with_overlay(np.pad(upright, [(0, 0), (1, 1), (1, 1)])[..., None], kind))
    assert found.rotated_90 > 0.3 and found.rotated_180 > 0.1


def write_images(folder, seeds, first_name=0):
    for number, seed in enumerate(seeds, first_name):
        save(f"{folder}/{number}.png", picture(12, 16, seed))


def test_a_data_set_is_known_by_its_pixels(export):
    def is_same(folder):
        try:
            check_same_data(DataSettings(folder, "all"), Path("out"), None)
        except UserError as error:
            assert f"another data set than {folder}; give a new --out" in str(error)
            return False
        return True

    write_images("first/a", range(12))
    write_images("first/b", range(12, 20))
    embed(export, "first", "out/features.npz")
    shutil.copytree("first", "copy")
    write_images("namesake/a", range(100, 112))
    write_images("namesake/b", [12, *range(113, 120)])
    np.savez("bands.npz", images=pictures(9, 12, 16, 5))
    assert is_same("first") and is_same("copy")
    assert not any(map(is_same, ["namesake", "first/a", ".", "bands.npz"]))

    Path("first").rename("renamed")
    Path("renamed/a").rename("renamed/c")
    assert is_same("renamed")
    Path("namesake").rename("first")
    assert not is_same("first")
    shutil.rmtree("first")
    Path("copy").rename("first")
    write_images("first/added", range(200, 300))
    assert is_same("first")
    shutil.rmtree("first/added")
    shutil.rmtree("first/a")
    assert is_same("first")


@pytest.mark.slow
def test_an_interrupted_run_refuses_other_data_and_resumes_after_a_move(monkeypatch):
    words = ["--minutes", 0.02, "--pretrained", "none", "--method", "aeae", "--clusters", 2]
    write_images("project/images", range(20))
    write_images("others", range(100, 120))
    Path("labels.csv").write_text("photo,kind\n0.png,heron\n1.png,egret\n")
    run_loop = fitting.run_loop

    def interrupted_loop(run, after_step):
        # Only once, since a second Ctrl-C ends the command without a checkpoint.
        pending = [signal.SIGINT]
        return run_loop(run, lambda figures: pending and signal.raise_signal(pending.pop()))

    with monkeypatch.context() as patch:
        patch.setattr(fitting, "run_loop", interrupted_loop)
        status, _, err = cli("explore", "project/images", "--out", "project/out", *words)
    assert status == 130 and err.endswith("The same command resumes.\n")
    Path("project").rename("moved")
    words += ["--out", "moved/out"]
    kept = files("moved")
    assert "another data set" in refusal("explore", "others", *words)
    assert files("moved") == kept

    # A folder with no record of its images knows them by the run's fingerprint.
    with pytest.raises(UserError, match="not those that the model"):
        check_same_data(DataSettings("others", "all"), Path("moved/out"), None)
    check_same_data(DataSettings("moved/images", "all"), Path("moved/out"), None)

    write_images("moved/images", [50, 51], 20)
    words += ["--labels", "labels.csv", "--id-column", "photo", "--label-column", "kind"]
    found = result("explore", "moved/images", *words)
    assert found["images"] == 22 and "--label-column kind" in found["commands"][-1]
    assert json.loads(Path("moved/out/run/summary.json").read_text())["resumed_from_step"] > 0
    assert "heron" in Path("moved/out/report.html").read_text("utf-8")
    kept = files("moved")
    assert "another data set" in refusal("explore", "others", *words)
    assert files("moved") == kept


@pytest.mark.slow
def test_a_released_folder_that_has_moved_knows_its_images(monkeypatch):
    with tarfile.open(ROOT / "tests/fixtures/format-2-kinds.tar.xz") as archive:
        archive.extractall(filter="data")
    monkeypatch.chdir("project")
    monkeypatch.delattr(job, "train")
    words = ["--minutes", 0.01, "--pretrained", "encoder", "--image-size", 16, "--clusters", 2]
    for seed, path in enumerate(Path("images").rglob("*.*")):
        save(Path("namesakes", path.relative_to("images")), picture(16, 16, seed))
    kept = files("explored")
    assert "another data set" in refusal("explore", "namesakes", *words)
    assert files("explored") == kept
    save("images/new.png", picture(16, 16))
    assert result("explore", "images", *words)["images"] == 25


@pytest.mark.parametrize("lock", ["out/.lock", "out/run/.lock"])
def test_a_run_that_the_lock_refuses_leaves_the_first_ones_choice(lock):
    write_images("images", range(8))
    job.decide({"data": "images", "minutes": 1.0, "pretrained": None}, "auto").save(Path("out"))
    Path("out/run").mkdir()
    first = Path("out/explore.json").read_bytes()
    with FileLock(lock):
        status, _, err = cli("explore", "images", "--pretrained", "none", "--out", "out")
    assert status == 2 and err.endswith("wait for it, or give a new --out\n")
    assert Path("out/explore.json").read_bytes() == first


def test_advice_names_only_this_verbs_flags():
    Path("step-000000001.npz").write_text("damaged")
    with pytest.raises(UserError) as damaged:
        checkpoints.latest_checkpoint(Path())
    assert _with_explore_advice(str(damaged.value)).endswith("is damaged; give a new --out")
    advice = _with_explore_advice(str(checkpoints.diverged(3))).partition("; ")[2]
    assert advice == "try another --seed or --method, with a new --out"
    assert "--data" not in refusal("explore", "./absent")


@pytest.mark.slow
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
    assert "Chose posefree, since 100% of the images have the same background, and the" in err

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
    plan = job.decide(asked, "auto")
    assert (plan.method, plan.settings["flip"], plan.settings["minutes"]) == (
        "aetv2",
        False,
        2,
    )
    assert "pretrained" not in json.dumps(plan.settings)
    np.savez("scenes.npz", images=SCENES)
    plan = job.decide({"data": "scenes.npz", "minutes": 2.0, "pretrained": None}, "auto")
    assert "photographs" in plan.reason and "pretrained" not in plan.reason
