import errno
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import (
    cli,
    cut_short,
    files,
    fitted,
    pictures,
    refusal,
    relative_error,
    result,
    stop_at,
    stored_weights,
    tiny,
)
from tf_equivariant import UserError, load
from tf_equivariant.core import hardware
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.loading import Selection, load_dataset
from tf_equivariant.methods import AE
from tf_equivariant.recipes import RECIPES
from tf_equivariant.training import monitor
from tf_equivariant.training.building import build_model
from tf_equivariant.training.checkpoints import Position, latest_checkpoint, save_checkpoint
from tf_equivariant.training.plan import make_plan
from tf_equivariant.training.run_folder import RunFolder
from tf_equivariant.training.summaries import captioned_grid
from tf_equivariant.training.trainer import train

AE_FLAGS = ["trainers.ae", "--hidden-sizes", 16, "--run-dir", "run", "--export-dir", "export"]


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in RECIPES if name != "aligner"])
def test_a_run_folder(method, trained):
    run = trained(method) / "run"
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["steps"], summary["resumed_from_step"]) == (3, 0)
    assert Path(summary["export"]) == trained(method) / "export" / "1"
    assert {"loss", "knn", "knn_untrained"} <= summary["metrics"].keys()

    events = EventAccumulator(str(run)).Reload()
    tags = set(events.Tags()["tensors"])
    ours = [tag for tag in tags if not tag.startswith("_hparams_")]
    assert all(events.SummaryMetadata(tag).summary_description.endswith(".") for tag in ours)
    training = ["learning_rate", "gradient_norm", "examples_per_second"]
    watched = "training_sample" if method in ("aeae", "posefree") else "held_out"
    assert {"loss/total", f"{watched}/knn", f"{watched}/feature_spread", "views"} <= tags
    assert np.isfinite(summary["metrics"][f"{watched}/loss"]) and f"{watched}/loss" in tags
    assert {f"training/{name}" for name in training} <= tags
    assert "_hparams_/session_start_info" in tags
    assert tags >= {
        "aetv2": {"loss/geodesic", "held_out/corner_error_px", "source_target_prediction"},
        "aetv1": {"loss/matrix", "held_out/corner_error_px", "source_target_prediction"},
        "supervised": {"loss/cross_entropy"},
        "posefree": {"loss/pose", "training_sample/pose_confidence", "upright"},
        "aeae": {"loss/shifted_reconstruction", "reconstructions", "sweep_rotation"},
    }.get(method, {"loss/reconstruction", "reconstructions"})


def test_a_grid_is_enlarged_and_each_row_has_its_own_caption():
    rows = [np.zeros((2, 8, 8, 1)), np.full((2, 8, 8, 1), 128.0)]
    first, second = np.split(captioned_grid(rows, ["Source", "Target"]), 2)
    assert (first == 0).all(-1).sum() >= 2 * 96 * 96 <= (second == 128).all(-1).sum()
    assert first[:32].min() < 100 and (first[:32] != second[:32]).any()


@pytest.mark.slow
def test_without_labels_a_run_ends_with_scores_that_need_none():
    np.savez("set.npz", images=pictures(40, 16, 16))
    flags = ["trainers.aetv2", "--preset", "paper-small", "--data", "set.npz", "--batch-size", 8]
    flags += ["--last-block", "block2", "--feature-layers", "block2", "--steps", 2]
    status, out, _ = cli(*flags, "--run-dir", "run")
    metrics = json.loads(Path("run/summary.json").read_text())["metrics"]
    assert status == 0 and "kNN" not in out
    assert "Retrieval score: {retrieval:.3f}; untrained encoder: ".format(**metrics) in out
    assert "; untrained model: {corner_error_px_untrained:.1f} px".format(**metrics) in out
    assert metrics["corner_error_px"] != metrics["corner_error_px_untrained"]


@pytest.mark.slow
def test_paper_small_learns_to_decode_homographies(tmp_path):
    # Every image is lit from above, so that its rotation can be seen.
    lit = pictures(300, 16, 16) * np.linspace(1, 0.2, 16)[:, None, None]
    np.savez("set.npz", images=np.uint8(lit))
    changes = {"data": "set.npz", "backbone": "tiny", "steps": 200, "batch_size": 32}
    metrics = train(tiny("aetv2", tmp_path, "paper-small", **changes))["metrics"]
    assert metrics["corner_error_px"] < 3 and metrics["corner_error_px_untrained"] > 10


@pytest.mark.slow
def test_aeae_learns_features_that_beat_the_untrained_encoders(tmp_path):
    changes = {"steps": 600, "batch_size": 32, "hidden_sizes": (64,), "learning_rate": 5e-3}
    summary = train(tiny("aeae", tmp_path, translation_range=0.5, **changes))
    assert summary["metrics"]["knn"] > summary["metrics"]["knn_untrained"] + 0.05
    assert summary["examples_per_second"] > 0 and not summary["collapsed"]


@pytest.mark.slow
def test_aetv2_learns_features_that_clearly_beat_the_untrained_encoders(tmp_path):
    # The class is the direction of faint waves. An untrained encoder sees mostly their colour.
    random, labels, (y, x) = np.random.default_rng(0), np.arange(600) % 4, np.mgrid[:16, :16]
    angles = (labels + random.uniform(-0.3, 0.3, 600))[:, None, None] * np.pi / 4
    waves = np.sin(x * np.cos(angles) + y * np.sin(angles) + random.uniform(0, 7, (600, 1, 1)))
    colours = random.uniform(70, 170, (600, 1, 1, 1)) * random.uniform(0.75, 1.25, (600, 1, 1, 3))
    np.savez("set.npz", images=np.uint8(colours + 14 * waves[..., None]), labels=labels)
    changes = {"last_block": "block2", "feature_layers": ["block2"], "feature_grid": 1, "crops": 2}
    changes |= {"backbone": "tiny", "steps": 250, "batch_size": 32, "whiten_features": False}
    changes |= {"flip": False, "colour_jitter": 0.8}
    metrics = train(tiny("aetv2", tmp_path, data="set.npz", **changes))["metrics"]
    assert metrics["knn"] > 0.9 > 0.7 > metrics["knn_untrained"]


@pytest.mark.slow
def test_labels_do_not_reach_the_weights(tmp_path):
    np.savez("with.npz", images=pictures(30, 8, 8), labels=np.arange(30) % 3)
    np.savez("without.npz", images=pictures(30, 8, 8))
    for name in "with", "without":
        fitted(tiny("aeae", tmp_path / name, data=f"{name}.npz"))
    np.testing.assert_array_equal(stored_weights("with/run"), stored_weights("without/run"))


@pytest.mark.slow
def test_supervised_training_learns_from_the_labelled_images_alone(tmp_path, shapes):
    rows = [f"{path.name},{path.parent.name}" for path in sorted(shapes.glob("*/*0[0-7].png"))]
    Path("labels.csv").write_text("\n".join(["file,label", *rows]))
    changes = {"labels": "labels.csv", "image_size": 8, "steps": 40, "colour_jitter": 0}
    changes |= cut_short("supervised")
    model = load(train(tiny("supervised", tmp_path, data=str(shapes), **changes))["export"])
    every = load_dataset(DataSettings(str(shapes)), model.manifest.image)
    found = model.run("class_probabilities", images=every.read(slice(None)))["probabilities"]
    assert model.manifest.description.class_names == ("bar", "disc", "wedge")
    assert found.shape == (60, 3) and (found.argmax(1) == every.catalog.labels).mean() > 0.9
    np.savez("bare.npz", images=pictures(4, 8, 8))
    assert "two classes" in refusal("trainers.supervised", "--data", "bare.npz")
    assert "fewer than the data's 10" in refusal("trainers.supervised", "--classes", 3)


@pytest.mark.slow
def test_zero_steps_fit_nothing_and_bind_nothing():
    summary = result(*AE_FLAGS, "--steps", 0)
    assert summary["metrics"]["knn"] == summary["metrics"]["knn_untrained"]
    record = RunFolder(Path("run")).record()
    untrained = build_model(record.config, record.image).get_weights()
    np.testing.assert_array_equal(stored_weights(), np.concatenate([w.ravel() for w in untrained]))
    assert result(*AE_FLAGS, "--steps", 2)["export"].endswith("export/2")


def test_an_epoch_shows_each_image_once_and_real_data_gets_a_longer_budget(tmp_path):
    config = tiny("aetv2", tmp_path, epochs=2)
    digits = load_dataset(config.data)
    plan = make_plan(config, digits, 1)
    shown = np.array([plan.batch(step) for step in range(plan.steps)]).reshape(2, -1)
    assert all(len(set(epoch)) == len(plan.training) // 8 * 8 for epoch in shown)
    assert (shown[0] != shown[1]).any()
    assert not set(plan.training.catalog.ids) & set(plan.held_out.catalog.ids)

    unbudgeted = config.replace(steps=None, batch_size=128)
    many = digits.take(np.zeros(50_000, int))
    assert make_plan(unbudgeted, many, 1).steps > 5 * make_plan(unbudgeted, digits, 1).steps


def test_fewer_images_than_a_batch():
    np.savez("few.npz", images=pictures(3, 8, 8))
    status, _, err = cli(*AE_FLAGS, "--data", "few.npz", "--steps", 2)
    assert status == 0 and "batches have 3" in err
    assert json.loads(Path("run/summary.json").read_text())["scored_on"] is None
    np.savez("one.npz", images=pictures(1, 8, 8))
    assert "at least 2 images" in refusal("trainers.ae", "--data", "one.npz")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["aetv2", "aeae", "dae", "aligner"])
def test_a_resumed_run_equals_an_undisturbed_one(method, tmp_path):
    np.savez("set.npz", images=pictures(22, 8, 8))
    settings = {"data": "set.npz", "steps": 7, "checkpoint_seconds": 0, **cut_short(method)}

    def keep_step_3(position, figures):
        if position.step == 3:
            shutil.copytree("calm/run", "run")

    fitted(tiny(method, tmp_path / "calm", **settings), keep_step_3)
    assert fitted(tiny(method, tmp_path, **settings)).resumed_from_step == 3
    assert relative_error(stored_weights(), stored_weights("calm/run")) < 1e-6
    assert len(list(Path("run/checkpoints").iterdir())) == 3


@pytest.mark.slow
def test_a_budget_in_minutes_goes_on_with_what_was_left(tmp_path):
    config = tiny("ae", tmp_path, minutes=60, checkpoint_seconds=0)
    with pytest.raises(SystemExit):
        fitted(config, stop_at(2))
    checkpoint = latest_checkpoint(Path("run/checkpoints"))
    assert checkpoint.position.seconds > 0
    variables = {name: tf.constant(x) for name, x in checkpoint.arrays.items() if "/" in name}
    save_checkpoint(checkpoint.path.parent, Position(2, 3_599.9), variables)
    summary = train(config)
    assert summary["steps"] > summary["resumed_from_step"] == 2
    assert 3_600 <= summary["seconds"] < 3_660


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_with_a_warning():
    flags = [*AE_FLAGS, "--steps", 5, "--checkpoint-seconds", 0]
    first, wanted = result(*flags), stored_weights()
    newest = Path("run/checkpoints/step-000000005.npz")
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    status, out, err = cli(*flags, "--json")
    assert status == 0 and "is damaged" in err and json.loads(out)["resumed_from_step"] == 4
    np.testing.assert_array_equal(stored_weights(), wanted)
    assert result(*flags)["export"] == first["export"]


@pytest.mark.slow
def test_clashes_get_one_line_and_lose_nothing():
    np.savez("set.npz", images=pictures(20, 8, 8))
    flags = [*AE_FLAGS, "--steps", 2, "--data", "set.npz", "--batch-size", 8]
    result(*flags)
    before = files(".")
    assert "--seed was 0, not 1" in refusal(*flags, "--seed", 1)
    assert "--method" in refusal("trainers.aeae", *flags[1:])
    assert "--method" in refusal("trainers.aligner", *flags[3:])
    assert "images are not those" in refusal(*flags, "--data", "digits")
    with RunFolder(Path("run")).locked():
        assert "another run" in refusal(*flags)
    assert files(".") == before


@pytest.mark.slow
def test_a_full_disk_gets_one_line_and_the_run_resumes(monkeypatch):
    flags, savez, calls = [*AE_FLAGS, "--steps", 5, "--checkpoint-seconds", 0], np.savez, []

    def fill_up(file, **arrays):
        savez(file, **arrays)
        calls.append(file)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(np, "savez", fill_up)
    status, _, err = cli(*flags)
    assert status == 2 and err.splitlines()[-1].startswith("error: the disk is full")
    assert len(list(Path("run/checkpoints").iterdir())) == 2
    assert result(*flags)["resumed_from_step"] == 2


def test_a_diverged_run_saves_and_exports_nothing_of_it():
    wild = ["--optimizer", "sgd", "--learning-rate", 1e30, "--checkpoint-seconds", 0]
    status, _, err = cli(*AE_FLAGS, "--steps", 9, *wild)
    assert status == 2 and "diverged" in err.splitlines()[-1]
    assert np.isfinite(stored_weights()).all() and not files("export")
    with pytest.raises(UserError, match="diverged"):
        save_checkpoint(Path("other"), Position(), {"x": tf.constant([np.inf])})


def test_a_collapse_is_reported(monkeypatch):
    monkeypatch.setattr(monitor, "_SETTLED_STEP", 1)
    monkeypatch.setattr(AE, "adapt", lambda self, _: self.weights[-1].assign(self.weights[-1] - 60))
    status, out, err = cli(*AE_FLAGS, "--steps", 2, "--json")
    assert status == 0 and "has collapsed" in err and json.loads(out)["collapsed"]


@pytest.mark.slow
def test_the_export_may_share_the_runs_folder():
    assert result(*AE_FLAGS, "--steps", 1, "--export-dir", "run")["export"].endswith("run/1")
    assert load("run").manifest.steps == 1


@pytest.mark.parametrize("key", ["method", "settings", "image", "data_fingerprint"])
def test_a_record_that_lacks_a_key_gets_one_line(key, trained):
    path = shutil.copytree(trained("ae") / "run", Path("run")) / "config.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != key}))
    for words in ["export", "run"], AE_FLAGS:
        assert f"'{key}' is missing" in refusal(*words)


@pytest.mark.slow
def test_a_batch_that_cannot_fit_is_refused_before_decoding_with_one_that_can(monkeypatch):
    monkeypatch.setattr("tf_equivariant.training.memory.free_memory", lambda: 4e9)
    monkeypatch.setattr(Selection, "load", lambda _: Path("decoded").read_text())
    flags = ["trainers.aetv2", "--image-size", 384, "--precision", "float32"]
    fitting = re.search(r"needs about .* --batch-size (\d+) or", refusal(*flags))[1]
    assert 8 <= int(fitting) <= 64 and "decoded" in refusal(*flags, "--batch-size", fitting)
    monkeypatch.setattr("tf_equivariant.recipes.autoencoder.model.free_memory", lambda: 4e9)
    assert "smaller --image-size" in refusal("trainers.ae", "--image-size", 1_024)


@pytest.mark.slow
def test_the_whitening_is_fitted_to_each_runs_own_images(trained, tmp_path):
    train(tiny("aetv2", tmp_path, init_from=str(trained("aetv2") / "run"), steps=0))
    dataset = load_dataset(DataSettings(), RunFolder(Path("run")).record().image)
    training = make_plan(tiny("aetv2", tmp_path), dataset, 1).training
    mean = latest_checkpoint(Path("run/checkpoints")).arrays["model/whitening/whitening/mean:1"]
    features = load("export").encode(training.read(slice(None)))
    np.testing.assert_allclose(features.mean(0), mean, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["aetv2", "aeae"])
def test_export_from_a_checkpoint(method, trained):
    shutil.copytree(trained(method) / "run", "run")
    version = result("export", "run", "--export-dir", "again")["export"]
    assert load(version).manifest == load(trained(method) / "export").manifest
    assert "not a run folder" in refusal("export", "again")


def test_auto_precision_follows_the_processor(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(hardware, "Path", lambda _: Path("cpuinfo"))
    for flags, policy in {"avx2 avx512f": "float32", "avx512_bf16 x": "mixed_bfloat16"}.items():
        Path("cpuinfo").write_text(f"flags : {flags}")
        assert hardware.dtype_policy("auto") == policy
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert hardware.dtype_policy("auto") == "float32"
