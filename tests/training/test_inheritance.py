import logging
import shutil

import numpy as np
import pytest

from tests.helpers import fitted, relative_error, stored_weights, tiny
from tf_equivariant import UserError
from tf_equivariant.training.run_folder import RunFolder


def test_a_finished_run_starts_another_on_other_data(trained, tmp_path):
    origin = shutil.copytree(trained("ae") / "run", tmp_path / "origin")
    config = tiny("ae", tmp_path, init_from=str(origin), learning_rate=1e-7, steps=2)
    run = fitted(config)
    assert (run.position.step, run.resumed_from_step) == (2, 0)
    assert 0 < relative_error(stored_weights(), stored_weights(origin)) < 1e-4
    with pytest.raises(UserError, match="another network"):
        fitted(tiny("aetv2", tmp_path / "other", init_from=str(origin)))
    shutil.rmtree(origin)
    assert fitted(config).resumed_from_step == 2


@pytest.mark.parametrize(
    ("first", "second", "left_out"),
    [
        ("aetv2", "supervised", ["classifier", "decoder", "projector"]),
        ("supervised", "aetv1", ["classifier", "decoder"]),
        ("aeae", "aetv2", ["encoder", "memory", "decoder"]),
        ("aetv2", "aeae", ["encoder", "projector"]),
    ],
)
def test_another_method_gives_its_backbone(first, second, left_out, trained, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tf_equivariant")
    origin = trained(first) / "run"
    run = fitted(tiny(second, tmp_path, init_from=str(origin), steps=0))
    theirs = [v for k, v in RunFolder(origin).checkpoint().arrays.items() if "/backbone/" in k]
    for found, wanted in zip(run.model.backbone.get_weights(), theirs, strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert all(part in caplog.text.partition("Left out:")[2] for part in left_out)


def test_a_backbone_may_be_cut_short_but_not_be_another(trained, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tf_equivariant")
    changes = {"init_from": str(trained("aetv2") / "run"), "steps": 0}
    fitted(tiny("supervised", tmp_path, last_block="block3", **changes))
    assert "the backbone's block4_1_conv, block4_1_norm;" in caplog.text
    with pytest.raises(UserError, match="its backbone does not fit"):
        fitted(tiny("supervised", tmp_path, backbone="nin", **changes))
