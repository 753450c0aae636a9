import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import pictures, refusal, relative_error, result, run_in_cpp
from tests.tiny_pretrained import write_dinov2, write_resnet
from tf_equivariant import load
from tf_equivariant.backbones import load_pretrained
from tf_equivariant.training.checkpoints import latest_checkpoint

FLAGS = ["trainers.ae", "--hidden-sizes", 8, "--run-dir", "run", "--export-dir", "export"]


@pytest.mark.slow
def test_with_no_steps_the_export_is_the_encoder_and_needs_tensorflow_alone():
    np.savez("set.npz", images=pictures(6, 8, 8))
    encoder, images = load_pretrained(write_dinov2(Path("encoder"))), pictures(19, 16, 16)
    version = result(*FLAGS, "--data", "set.npz", "--pretrained", "encoder", "--steps", 0)["export"]
    shutil.rmtree("encoder")
    (served,) = run_in_cpp(Path(version), [("serving_default", {"images": images})])
    wanted = encoder(images)
    np.testing.assert_allclose(served["features"], wanted["features"], atol=1e-4)
    np.testing.assert_allclose(
        load(version).feature_maps(images)["block2"], wanted["block2"], 0, 1e-4
    )


@pytest.mark.slow
def test_a_trained_export_joins_both_and_no_checkpoint_holds_the_frozen_weights():
    values = np.uint16(pictures(40, 24, 36, 5)) * 9
    np.savez("set.npz", images=values)
    write_resnet(Path("encoder"))
    flags = [*FLAGS, "--data", "set.npz", "--image-size", 6, "--fit", "pad", "--steps", 2]
    model = load(result(*flags, "--pretrained", "encoder")["export"])
    assert model.manifest.image.shape == (16, 16, 5)
    assert {"pretrained_block4", "pretrained_features"} < model.feature_maps(values).keys()
    features = model.encode(values)
    assert relative_error(model.run("encode_values", values=values)["features"], features) < 1e-3
    assert not [
        name for name in latest_checkpoint(Path("run/checkpoints")).arrays if "stem" in name
    ]
    assert result("export", "run")["export"].endswith("export/1")
    assert "--pretrained was" in refusal(*flags)


def test_a_method_whose_job_is_not_its_features_refuses_it():
    for method in "supervised", "aligner":
        assert "makes no use" in refusal(f"trainers.{method}", "--pretrained", "encoder")
