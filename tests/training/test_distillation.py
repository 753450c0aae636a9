import dataclasses
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.exports.test_litert import on_device
from tests.helpers import fitted, refusal, relative_error, stop_at, tiny
from tests.recipes.test_posefree import STROKES, drawn
from tests.tiny_pretrained import write_dinov2
from tf_equivariant import UserError, export_litert, load, load_keras
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_arrays
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.methods import PoseFree
from tf_equivariant.recipes import preset_config
from tf_equivariant.training import distillation, run
from tf_equivariant.training.plan import Targets, make_plan
from tf_equivariant.training.trainer import train


def student(**changes):
    np.savez("set.npz", images=drawn([*STROKES] * 24)[0])
    settings = {"data": "set.npz", "pretrained": str(write_dinov2(Path("encoder"))), "distil": 32}
    settings |= {"batch_size": 16, "network_width": 8, "neighbours": 0, "detail": 2}
    return tiny("posefree", Path(), **settings | changes)


def test_half_of_each_batch_has_targets_and_no_image_comes_twice():
    digits = load_dataset(DataSettings())
    plan = make_plan(preset_config("posefree", holdout=100), digits, 1)
    indices = np.random.default_rng(0).permutation(len(plan.training))[:300]
    targets = Targets.of(plan.training, indices, np.float32(indices + 1)[:, None])
    plan = dataclasses.replace(plan, targets=targets)
    for step in range(40):
        batch = plan.batch(step)
        found = plan.examples(None, plan.training, batch)[1][:, 0]
        assert len(set(batch)) == 64 and (batch == plan.batch(step)).all()
        assert (found == np.where(np.isin(batch, indices), batch + 1, 0)).all()
        assert 27 <= np.count_nonzero(found) < 48
    assert not plan.examples(None, plan.held_out, np.arange(100))[1].any()


def test_the_teachers_sample_favours_the_rare_kinds():
    kinds = ["ring"] * 216 + ["F", "L"] * 12
    np.savez("set.npz", images=drawn(kinds, wobble=0.1)[0])
    images = load_dataset(DataSettings("set.npz"))
    model = PoseFree(images.format.shape, {"network_width": 8}, reading={"background": [230]})
    model.adapt(images.read(slice(None)))
    sample = distillation.choose_sample(model, images, 80)
    # A random sample would hold a third of the 24.
    assert len(sample) == 80 and (sample.rows >= 216).sum() >= 20


@pytest.mark.slow
def test_the_export_predicts_its_teacher_in_any_pose_and_does_not_hold_it():
    train(student(steps=120, own_background=True, merge_tokens=True))
    targets = read_arrays(Path("run/checkpoints/targets.npz"))
    shutil.rmtree("encoder")
    model, images = load("export"), np.load("set.npz")["images"][targets["ids"].astype(int)]
    assert len(images) == 32 and not [x for x in model.feature_maps(images) if "pretrained" in x]
    predicted = model.feature_maps(np.rot90(images, axes=(1, 2)))["distilled"]
    similarity = predicted @ targets["values"].T
    assert similarity.diagonal().mean() > similarity.mean() + 0.25

    features = model.encode(images[:4])
    lite = on_device(export_litert(model, "model.tflite")["litert"], model.prepare(images[:4]))
    for found in lite["features"], load_keras("export")(images[:4]), load_keras("run")(images[:4]):
        assert relative_error(found, features) < 1e-3


@pytest.mark.slow
def test_a_resumed_run_asks_its_teacher_nothing_and_a_damaged_file_is_made_again(monkeypatch):
    config, file = student(steps=9, checkpoint_seconds=0), Path("run/checkpoints/targets.npz")
    with pytest.raises(SystemExit):
        fitted(config, stop_at(2))
    first = read_arrays(file)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.delattr(distillation, "load_encoder")
        fitted(config, stop_at(4))
    file.write_text("damaged")
    with pytest.raises(SystemExit):
        fitted(config, stop_at(6))
    np.testing.assert_allclose(read_arrays(file)["values"], first["values"], atol=1e-4)


@pytest.mark.slow
def test_a_run_from_a_distilled_one_takes_its_network():
    fitted(student())
    later = fitted(
        tiny("posefree", Path("later"), data="set.npz", init_from="run", network_width=8)
    )
    assert later.config.model.detail == 2


def test_distilling_needs_a_teacher_a_budget_one_machine_and_in_keras_its_targets():
    words = ["trainers.posefree", "--distil"]
    assert "needs a teacher" in refusal(*words, 10)
    assert "above 0" in refusal(*words, 10, "--pretrained", "any", "--steps", 0)
    assert "10 images or more" in refusal(*words, 1, "--pretrained", "any")
    with pytest.raises(UserError, match="one machine"):
        run._prepare(student(), SimpleNamespace(count=2))
    model, images = (
        PoseFree((16, 16, 1), {"distil": 1, "network_width": 4}),
        np.zeros((4, 16, 16, 1)),
    )
    for batch in images, (images, np.arange(4)):
        with pytest.raises(UserError, match=r"teacher's features \[N, 128\]"):
            model.objective(batch, 0)
