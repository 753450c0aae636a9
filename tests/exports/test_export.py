import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from tests.helpers import picture, pictures, python, relative_error, run_in_cpp, save, texture, tiny
from tf_equivariant import UserError, load
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.exports import model as local
from tf_equivariant.exports.methods import export_model
from tf_equivariant.exports.saved_model import WARMUP
from tf_equivariant.geometry import affine_matrices, transform_points
from tf_equivariant.recipes import RECIPES
from tf_equivariant.training.building import build_model
from tf_equivariant.training.checkpoints import named_variables
from tf_equivariant.training.run_folder import RunFolder
from tf_equivariant.training.trainer import train

SIGNATURES = {"serving_default", "encode_bytes", "encode_values", "feature_maps", "manifest"}
OWN_SIGNATURES = {
    "posefree": {"decode_transformation", "pose", "upright"},
    "aetv1": {"decode_transformation"},
    "aetv2": {"decode_transformation"},
    "aligner": {"decode_transformation"},
    "supervised": {"class_probabilities"},
    "aeae": {"decode_transformation", "transform", "encode_transformed"},
}


def from_checkpoint(run):
    folder = RunFolder(run)
    model = build_model(folder.record().config, folder.record().image)
    folder.checkpoint().restore(named_variables(model))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("method", RECIPES)
def test_every_signature_runs_in_the_cpp_loader_with_tensorflow_alone(method, trained):
    version, images = trained(method) / "export" / "1", pictures(3, 12, 16)
    logs = [
        prediction_log_pb2.PredictionLog.FromString(record.numpy())
        for record in tf.data.TFRecordDataset(str(version / WARMUP))
    ]
    requests = {
        log.predict_log.request.model_spec.signature_name: {
            name: tf.make_ndarray(tensor) for name, tensor in log.predict_log.request.inputs.items()
        }
        for log in logs
    }
    assert requests.keys() == SIGNATURES | OWN_SIGNATURES.get(method, set())
    calls = [*requests.items(), ("serving_default", {"images": images})]
    *replayed, features = run_in_cpp(version, calls)

    model = load(version)
    for (signature, inputs), outputs in zip(requests.items(), replayed, strict=True):
        wanted = model.run(signature, **inputs)
        described = model.manifest.description.signatures[signature]
        assert outputs.keys() == wanted.keys() == described.outputs.keys()
        assert inputs.keys() == described.inputs.keys()
        for name in outputs.keys() - {"manifest"}:
            assert wanted[name].dtype == described.outputs[name]
            assert wanted[name].dtype in (np.float32, np.uint8, bool) and len(wanted[name]) == 1
            np.testing.assert_allclose(outputs[name], wanted[name], rtol=1e-4, atol=1e-5)
    trained_model = from_checkpoint(trained(method) / "run")
    assert relative_error(features["features"], trained_model(trained_model.resize(images))) < 1e-5


@pytest.mark.slow
def test_the_cpp_loader_runs_the_whole_alignment(aligner):
    scene = texture(100, 120)[None]
    pair = {"source": scene[:, 5:85, 8:108], "target": np.rot90(scene, 1, (1, 2)).copy()}
    (found,) = run_in_cpp(aligner / "1", [("decode_transformation", pair)])
    assert found["confidence"].shape == (1,) and 0.9 < found["confidence"] <= 1
    placed = transform_points(found["matrix"], [[0.0, 0], [99, 79]])
    np.testing.assert_allclose(placed, [[[5, 111], [84, 12]]], atol=0.1)


@pytest.mark.slow
def test_loads_in_python_with_neither_keras_nor_this_package(export):
    script = f"""
import sys
sys.modules["keras"] = sys.modules["tf_equivariant"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load({str(export / "1")!r})
np.save("features", model.signatures["serving_default"](images=np.load("images.npy"))["features"])
"""
    np.save("images", images := pictures(2, 30, 21))
    done = subprocess.run(python("-I", "-c", script), check=True, capture_output=True)
    assert b"custom gradients" not in done.stderr
    np.testing.assert_allclose(np.load("features.npy"), load(export).encode(images), atol=1e-5)


@pytest.mark.slow
def test_a_mixed_precision_run_on_two_replicas_exports_each_weight_once_in_float32(tmp_path):
    train(tiny("aeae", tmp_path, precision="bfloat16", replicas=2))
    stored = tf.train.list_variables("export/1/variables/variables")
    count = sum(np.prod(shape) for _, shape in stored if shape)
    model = from_checkpoint(tmp_path / "run")
    # The backbone's are constants, with a bias in place of each normalisation's four vectors.
    own = model.count_params() - model.memory.count_params() - model.backbone.count_params()
    kernels = [w for w in model.backbone.weights if w.ndim == 4]
    saved = saved_model_pb2.SavedModel.FromString(Path("export/1/saved_model.pb").read_bytes())
    nodes = saved.meta_graphs[0].graph_def.node
    constants = [n.attr["value"].tensor for n in nodes if n.op == "Const"]
    shapes = [tuple(d.size for d in each.tensor_shape.dim) for each in constants]
    assert count == own and all(shapes.count(tuple(w.shape)) == 1 for w in kernels)
    assert "DT_BFLOAT16" not in str(saved.meta_graphs[0].graph_def)


@pytest.mark.slow
def test_versions_count_up_and_only_whole_finite_models_appear(tmp_path, monkeypatch):
    config, image, folder = tiny("ae", tmp_path), ImageFormat(8, 8, 1), tmp_path / "export"
    model = build_model(config, image)

    def export(change):
        model.weights[0].assign(model.weights[0] + change)
        return export_model(model, config, image, 0, folder).name

    assert [export(0), export(0), export(1)] == ["1", "1", "2"]
    assert load(folder).manifest == load(folder / "2").manifest != load(folder / "1").manifest
    monkeypatch.setattr("tf_equivariant.exports.saved_model.write_warmup", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        export(1)
    with pytest.raises(UserError, match="not finite"):
        export(np.nan)
    assert sorted(path.name for path in folder.iterdir() if path.is_dir()) == ["1", "2"]


@pytest.mark.slow
def test_the_model_takes_any_size_grey_lists_and_more_than_a_batch(export):
    model = load(export)
    images = pictures(2, 40, 30)
    raw = model.run("serving_default", images=images)["features"]
    np.testing.assert_allclose(model.encode(images), raw, atol=1e-5)
    np.testing.assert_allclose(model.encode([images[0], picture(9, 9)])[0], raw[0], atol=1e-5)
    np.testing.assert_allclose(model.encode(images.repeat(300, 0))[-1], raw[1], atol=1e-5)
    assert model.encode(images[..., 0]).shape == raw.shape
    assert model.feature_maps(images).keys() == {"block1", "block2", "block3", "block4"}
    rgba = np.zeros((30, 20, 4), np.uint8)
    for wrong in images / 255, images[0], rgba, [rgba], [], "photo.jpg", {"a": 1}, 5:
        with pytest.raises(UserError):
            model.encode(wrong)


@pytest.mark.slow
def test_a_centre_crop_is_the_same_in_the_cache_and_in_every_signature(tmp_path):
    config, image = tiny("ae", tmp_path), ImageFormat(8, 8, 3, centre_crop=True)
    model = load(export_model(build_model(config, image), config, image, 0, tmp_path / "export"))
    wide = picture(16, 40)
    wanted, path = model.encode([wide[:, 12:28]]), save("photos/wide.png", wide)
    cached = load_dataset(DataSettings("photos"), model.manifest.image).read(slice(None))
    for features in (
        model.encode(cached),
        model.run("serving_default", images=wide[None])["features"],
        model.run("encode_bytes", image_bytes=np.array([path.read_bytes()], object))["features"],
    ):
        np.testing.assert_allclose(features, wanted, atol=1e-5)
    stretched = load_dataset(DataSettings("photos"), ImageFormat(8, 8, 3)).read(slice(None))
    assert (stretched != cached).any()


@pytest.mark.slow
def test_matrices_are_in_each_images_own_pixels(trained):
    model = load(trained("aeae") / "export")
    source = pictures(1, 12, 16)
    same = model.decode_transformation(source, source)
    np.testing.assert_allclose(same["parameters"], [[0, 0, 0, 1, 0]], atol=1e-4)
    np.testing.assert_allclose(same["matrix"], [np.eye(3)], atol=1e-4)

    found = model.decode_transformation(source, np.roll(source, 1, 2))
    wanted = affine_matrices(found["parameters"], (12, 16))
    np.testing.assert_allclose(found["matrix"], wanted, atol=1e-4)
    flat = np.full((1, 12, 16, 3), 90, np.uint8)
    enlarge = model.decode_transformation(flat, flat.repeat(2, 1).repeat(3, 2))["matrix"]
    np.testing.assert_allclose(
        transform_points(enlarge, [[15.5, 11.5]]), [[[47.5, 23.5]]], atol=0.01
    )


def test_aeae_draws_from_the_shifted_code_and_splits_content_from_pose(trained):
    model, images = load(trained("aeae") / "export"), pictures(2, 12, 16)
    keras_model = from_checkpoint(trained("aeae") / "run")
    code = model.encode(images) + np.float32([0] * 10 + [0.1, 0.2, -0.3, 0.05, -0.2])
    wanted = 255 * keras_model.decode(code)[:, 2:-2, 2:-2]
    np.testing.assert_allclose(model.transform(images, [10, 2, -3, 1.05, -20]), wanted, atol=0.51)
    maps = model.feature_maps(images)
    np.testing.assert_allclose(
        np.hstack([maps["content"], maps["pose"]]), model.encode(images), 1e-5
    )
    assert maps["pose"].shape == (2, 5)


def test_what_is_not_an_export_is_named(export, tmp_path):
    with pytest.raises(UserError, match="no export"):
        load("nowhere")
    with pytest.raises(UserError, match="run folder"):
        load(export.parent / "run")
    with pytest.raises(UserError, match="no 'transform'"):
        load(export).transform(pictures(1, 8, 8), [0, 0, 0, 1, 0])
    copy = shutil.copytree(export / "1", tmp_path / "copy")
    (copy / "saved_model.pb").write_bytes(b"")
    with pytest.raises(UserError, match="damaged"):
        load(copy)
    manifest = copy / "assets.extra/manifest.json"
    manifest.write_text(manifest.read_text().replace('"fingerprint"', '"other"'))
    with pytest.raises(UserError, match="'fingerprint' is missing"):
        load(copy)


def test_an_empty_version_is_passed_over(trained, caplog):
    shutil.copytree(trained("ae") / "export", "export")
    Path("export/2").mkdir()
    assert load("export").manifest.steps == 3 and "2 is not a whole export" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("method", "wanted"), [("posefree", [2, 3]), ("aetv2", [1, 3])])
def test_a_lone_image_goes_as_a_pair_unless_the_kernels_are_constants(
    method, wanted, trained, monkeypatch
):
    images, run, sent = pictures(3, 12, 16), local._run, []
    monkeypatch.setattr("tf_equivariant.core.hardware._processor", lambda: {"avx2"})
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    monkeypatch.setattr(local, "_run", lambda *x: sent.append(len(x[-1]["images"])) or run(*x))
    model = load(trained(method) / "export")
    np.testing.assert_allclose(model.encode(images[:1]), model.encode(images)[:1], atol=1e-5)
    assert sent == wanted


@pytest.mark.slow
def test_loading_prints_no_deprecation_warning(export):
    program = "import sys, tf_equivariant; tf_equivariant.load(sys.argv[1])"
    done = subprocess.run(python("-c", program, export), capture_output=True, text=True, check=True)
    assert "deprecated" not in done.stderr
