import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage.transform import ProjectiveTransform

from tests.helpers import pictures, refusal, result
from tf_equivariant import load
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.evaluation.equivariance import measure_decoding, measure_equivariance
from tf_equivariant.evaluation.retrieval import retrieval_score
from tf_equivariant.exports.model import Model


def test_the_verb_writes_both_figures_and_the_json(trained, shapes):
    found = result("equivariance", trained("aeae") / "export", "--data", shapes, "--images", 5)
    assert json.loads(Path("equivariance/equivariance.json").read_text()) == found
    assert found["images"] == 5 and len(found["parameters"]) == 5
    for name in "curves", "sweeps":
        assert np.asarray(Image.open(f"equivariance/{name}.png")).std() > 10
    assert "aeae" in refusal("equivariance", trained("ae") / "export", "--data", shapes)


@pytest.mark.slow
def test_the_verb_scores_an_aet_model_beside_the_identity(export, shapes):
    found = result("equivariance", export, "--data", shapes, "--images", 60)
    assert json.loads(Path("equivariance/equivariance.json").read_text()) == found
    assert list(found["pairs"]) == ["fill", "no_fill", "unrefined", "identity"]
    assert 0 < found["pairs"]["identity"]["turn_accuracy"] < 0.6
    assert np.asarray(Image.open("equivariance/pairs.png")).std() > 10


def test_a_perfect_decoder_scores_perfectly_and_pairs_without_fill_have_none(export):
    manifest = load(export).manifest
    manifest = dataclasses.replace(manifest, image=ImageFormat(64, 64, 3))
    # Each pixel says where it is, so a pair gives its own homography away. Fill has some blue.
    ramps = np.dstack([*np.meshgrid(*[4 * np.arange(64)] * 2), np.zeros((64, 64))])
    np.savez("ramps.npz", images=np.uint8([ramps] * 12))
    filled = []

    def to_ramp(image):
        inside = np.argwhere(image[2:-2, 2:-2, 2] == 0)[::37] + 2
        fit = ProjectiveTransform.from_estimate(inside[:, ::-1], image[*inside.T, :2])
        return fit.params

    def call(_, inputs):
        filled.append(bool(inputs["target"][..., 2].any()))
        pairs = zip(inputs["source"], inputs["target"], strict=True)
        return {"matrix": np.float32([np.linalg.inv(to_ramp(b)) @ to_ramp(a) for a, b in pairs])}

    dataset = load_dataset(DataSettings("ramps.npz"), manifest.image)
    pairs = measure_decoding(Model(manifest, call), dataset, Path())["pairs"]
    assert filled == [True, False]
    for scores in pairs["fill"], pairs["no_fill"]:
        assert scores["corner_error_px"] < 0.5 and scores["geodesic_distance"] < 0.02
        assert scores["turn_accuracy"] == 1
    assert pairs["identity"]["corner_error_px"] > 20


@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_an_encoder_of_known_slope(slope, trained, shapes):
    def call(signature, inputs):
        moves = inputs.get("parameters", [[0, 0, 0, 1, 0]] * len(inputs["images"]))
        pose = slope * np.subtract(moves, [0, 0, 0, 1, 0]) / [100, 10, 10, 1, 100]
        return {"features": np.pad(pose, [(0, 0), (10, 0)]) + 3, "images": inputs["images"]}

    model = Model(load(trained("aeae") / "export").manifest, call)
    dataset = load_dataset(DataSettings(str(shapes)), model.manifest.image)
    found = measure_equivariance(model, dataset, Path())
    slopes = [curve["slope"] for curve in found["parameters"].values()]
    np.testing.assert_allclose(slopes, slope, atol=1e-5)
    wanted = (1 - slope) ** 2 * found["error_if_invariant"]
    assert found["error"] == pytest.approx(wanted, abs=1e-6)


def test_collapsed_and_shortcut_encoders_lose_at_retrieval():
    images = pictures(100, 16, 16)

    def layout(x):
        grey = x.mean(-1).reshape(-1, 4, 4, 4, 4).mean((2, 4))
        grey = (grey + grey[..., ::-1]).reshape(-1, 16)
        return grey - grey.mean(1, keepdims=True)

    assert retrieval_score(lambda x: np.ones((len(x), 4)), images) == pytest.approx(1 / 100)
    colour = retrieval_score(lambda x: x.mean((1, 2)), images)
    assert 3 * colour < retrieval_score(layout, images)
