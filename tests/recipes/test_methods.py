import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import SMALL_NETWORK, cut_short, pictures, tiny
from tf_equivariant import UserError
from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import homography_from_points, to_pixels, transform_points, warp
from tf_equivariant.geometry.homography import draw_homographies, turned_corners
from tf_equivariant.geometry.matrices import UNIT_CORNERS
from tf_equivariant.methods import AE, AEAE, AET, DAE, Supervised
from tf_equivariant.recipes import RECIPES, preset_config
from tf_equivariant.recipes.aeae.model import PaperAEAE, slope_error
from tf_equivariant.recipes.aet import AETSettings
from tf_equivariant.recipes.aet.pooled import DECODERS, RotationDecoder

# The ImageNet recipes differ in their backbone and their margin, which have tests of their own.
PRESETS = [
    (m, preset) for m in RECIPES for preset in RECIPES[m].presets if "imagenet" not in preset
]


def paper_aeae(**changes):
    return AEAE((8, 8, 1), preset_config("aeae", "paper").replace(**SMALL_NETWORK, **changes).model)


def make(method, images, folder, preset="fast", **options):
    changes = {"classes": 3} if method == "supervised" else {}
    settings = tiny(method, folder, preset, **changes, **cut_short(method, preset)).model
    return RECIPES[method].model_class()(images.shape[1:], settings, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "preset"), PRESETS)
def test_fits_with_keras_and_round_trips(method, preset, tmp_path):
    keras.utils.set_random_seed(0)
    images = pictures(10, 8, 12)
    model = make(method, images, tmp_path, preset)
    before = model.get_weights()
    model.adapt(images)
    model.compile("adam")
    if model.whitening:
        model.whitening.adapt(model(images).numpy())
    history = model.fit(images, np.arange(10) % 3, batch_size=4, verbose=0).history
    assert history.keys() == {"loss", *model.term_weights()}
    assert np.isfinite(list(history.values())).all()
    assert all((a != b).any() for a, b in zip(before, model.get_weights(), strict=True))

    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    assert loaded.settings == model.settings and loaded.optimizer.iterations == 3
    np.testing.assert_array_equal(loaded(images), model(images))


@pytest.mark.parametrize("method", [name for name in RECIPES if name != "aetv1"])
def test_the_class_defaults_are_the_fast_preset(method):
    assert RECIPES[method].model_class().settings_class() == preset_config(method).model


def test_a_changed_default_keeps_its_description_and_limits():
    assert "side" in AETSettings.__pydantic_fields__["view_scale"].description
    with pytest.raises(UserError, match="--view-scale cannot be 2"):
        preset_config("aetv2").replace(view_scale=2)


def test_keep_size_replaces_a_presets_cropping():
    assert preset_config("aligner").replace(keep_size=True).data.fit is None


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("method", RECIPES)
def test_contract_under_bfloat16(method, channels, tmp_path):
    images = tf.constant(pictures(4, 8, 12, channels), tf.float32)
    model = make(method, images, tmp_path, dtype="mixed_bfloat16")
    terms = model.objective((images, tf.range(4) % 3), 0, training=False)
    assert all(x.shape == (4,) and x.dtype == tf.float32 for x in terms.values())
    weighted = sum(weight * terms[name] for name, weight in model.term_weights().items())
    np.testing.assert_allclose(terms["loss"], weighted, rtol=1e-6)
    assert model(images).dtype == tf.float32
    assert [*map(id, model.named_weights().values())] == [*map(id, model.weights)]
    grids, diagnostics = model.pictures(images, Draws(4)), model.diagnostics(images, Draws(4))
    assert "views" in grids and np.isfinite(list(diagnostics.values())).all()
    assert all(len(model.captions()[name]) == len(rows) for name, rows in grids.items())
    assert model.descriptions.keys() >= {*model.term_weights(), *grids, *diagnostics}


@pytest.mark.parametrize(("preset", "margin"), [("fast", 0), ("paper", 0), ("fast", 4)])
def test_aet_is_given_the_matrix_from_its_source_to_its_target(preset, margin):
    settings = preset_config("aetv2", preset).replace(colour_jitter=0, margin=margin).model
    settings = dataclasses.replace(settings, decoder="turns")
    side = round(32 / settings.view_scale) + 2 * margin
    images = tf.constant(pictures(8, side, side), tf.float32)
    model = AET(images.shape[1:], settings)
    (source, target, *_), true = model.task.views(images, Draws(8))
    error = np.abs(warp(source, to_pixels(true, model.view_size)) - target)
    assert error[:, 8:-8, 8:-8].mean() < 1


def test_the_papers_aet_has_eight_linear_outputs_and_only_loss_nine():
    model = AET((32, 32, 3), preset_config("aetv2", "paper-literal").model)
    assert model.decoder.dense.kernel.shape == (2 * 192, 8)
    assert model.term_weights() == {"geodesic": 1.0}
    assert model(pictures(2, 32, 32)).shape == (2, 192)


@pytest.mark.parametrize("preset", ["paper", "imagenet"])
def test_a_mended_preset_departs_from_the_paper_in_its_hypotheses_and_rate_alone(preset):
    mended, literal = (preset_config("aetv2", name) for name in (preset, f"{preset}-literal"))
    published = {"decoder": "corners", "learning_rate": 1e-5, "schedule": "constant"}
    assert mended.replace(**published).flat() == literal.flat()
    assert mended.model.decoder == "turns"


def test_the_papers_aetv1_differs_from_aetv2_in_loss_and_decoder_alone():
    first, second = (preset_config(method, "paper") for method in ("aetv1", "aetv2"))
    assert first.replace(loss="geodesic", decoder="turns").model == second.model
    assert AET((32, 32, 3), first.model).term_weights() == {"matrix": 1.0}


@pytest.mark.parametrize("loss", ["geodesic", "corners", "matrix"])
@pytest.mark.parametrize("decoder", DECODERS)
def test_any_decoder_starts_at_the_identity_and_learns_under_any_loss(decoder, loss):
    keras.utils.set_random_seed(0)
    settings = {"last_block": "block2", "feature_layers": ["block2"], "contrastive_weight": 0}
    settings |= {"backbone": "small"}
    model = AET((8, 8, 1), {"decoder": decoder, "loss": loss, **settings})
    pairs, true = tf.eye(1, 1_024), tf.constant([[[1.1, 0, 0.1], [0, 0.9, 0], [0.05, 0, 1]]])
    with tf.GradientTape() as tape:
        hypotheses, logits = model.decoder(pairs)
        before = model.task.mixture_loss(true, hypotheses, logits)
    np.testing.assert_allclose(hypotheses[0, 0], np.eye(3), atol=0.01)
    bias = model.decoder.dense.bias
    bias.assign_sub(0.02 * tf.math.l2_normalize(tape.gradient(before, bias)))
    assert model.task.mixture_loss(true, *model.decoder(pairs)) < before
    assert model.task.distance(true, model.decoder(pairs)[0][:, 0]) < model.task.distance(
        true, hypotheses[:, 0]
    )


@pytest.mark.parametrize("loss", ["geodesic", "corners", "matrix"])
def test_the_right_rotation_without_offsets_costs_about_one_nat_under_each_loss(loss):
    task = AET((8, 8, 1), preset_config("aetv2", "paper-small").replace(loss=loss).model).task
    true, turns = draw_homographies(Draws(500), 0.2, 0.125)
    rotations = homography_from_points(UNIT_CORNERS, turned_corners(tf.range(4)))
    losses = task.mixture_loss(true, tf.stack([rotations] * 500), 50 * tf.one_hot(turns, 4))
    assert 0.7 < np.mean(losses) < 1.2


# Under the matrix loss, a wrong rotation costs too little to be negligible.
@pytest.mark.parametrize("loss", ["geodesic", "corners"])
def test_four_hypotheses_cost_the_log_probability_of_the_exact_one(loss):
    task = AET((8, 8, 1), preset_config("aetv2", "paper-small").replace(loss=loss).model).task
    rotations = homography_from_points(UNIT_CORNERS, turned_corners(tf.range(4)))
    hypotheses, probabilities = tf.stack([rotations] * 4), np.float32([0.1, 0.2, 0.3, 0.4])
    losses = task.mixture_loss(rotations, hypotheses, np.log([probabilities] * 4))
    np.testing.assert_allclose(losses, -np.log(probabilities), atol=1e-4)


@pytest.mark.parametrize(("method", "loss"), [("aetv2", "geodesic"), ("aetv1", "matrix")])
def test_paper_small_is_the_published_task_alone(method, loss):
    model = AET((32, 32, 3), preset_config(method, "paper-small").model)
    assert model.term_weights() == {loss: 1.0}
    assert [layer.name for layer in model.layers] == ["backbone", "decoder"]
    assert model.decoder.dense.kernel.shape[0] == 2 * model.last_width
    pair = [tf.constant(pictures(2, 32, 32))] * 2
    assert model.endpoints()["decode_transformation"](*pair).keys() == {"matrix"}


def test_a_margin_is_hidden_from_the_features_and_fills_shifted_crops():
    changes = {"margin": 2, "crop_shift": 2 / 16, "flip": False, "backbone": "small"}
    model = AET((20, 20, 1), preset_config("aetv2", "paper").replace(**changes).model)
    images = np.random.default_rng(0).uniform(0, 255, (1, 20, 20, 1)).astype(np.float32)
    framed = np.pad(images[:, 2:-2, 2:-2], [(0, 0), (2, 2), (2, 2), (0, 0)])
    np.testing.assert_array_equal(model(framed), model(images))
    windows = np.lib.stride_tricks.sliding_window_view(images[0, ..., 0], (16, 16))
    crops = model.view(images.repeat(300, 0), model.draw_crops(Draws(300))).numpy()[..., 0]
    errors = np.abs(crops[:, None] - windows.reshape(25, 16, 16)).max((2, 3))
    assert errors.min(1).max() < 0.01 and len(set(errors.argmin(1))) == 25


@pytest.mark.parametrize(
    ("side", "least", "largest"), [(64, 0.085, 0.4), (32, 0.15, 0.7), (24, 0.267, 1), (8, 0.6, 1)]
)
def test_crops_grow_where_the_view_cannot_shrink(side, least, largest):
    model = AET((side, side, 1), preset_config("aetv2").model)
    areas = 1 / np.abs(np.linalg.det(model.draw_crops(Draws(2_000))))
    assert [areas.min(), areas.max()] == pytest.approx([least, largest], abs=0.03)


@pytest.mark.parametrize("flip", [True, False])
def test_features_ignore_a_mirror_only_if_training_does(flip):
    images = pictures(2, 16, 16)
    model = AET((16, 16, 3), preset_config("aetv2").replace(flip=flip).model)
    assert np.allclose(model(images), model(images[:, :, ::-1]), atol=1e-6) == flip


def test_the_supervised_model_asks_for_labels():
    with pytest.raises(ValueError, match="needs labels"):
        Supervised((8, 8, 3), {"classes": 2}).objective(pictures(2, 8, 8), 0)


def test_the_rotation_decoder_is_convex_whatever_its_input():
    pairs = tf.random.stateless_normal((500, 6), [0, 0], stddev=1e5)
    corners = transform_points(RotationDecoder(AETSettings())(pairs)[0], UNIT_CORNERS).numpy()
    edges = np.roll(corners, -1, -2) - corners
    assert (np.linalg.det(np.stack([edges, np.roll(edges, -1, -2)], -1)) > 0).all()


def test_the_papers_aeae_network():
    model = AEAE((28, 28, 1), preset_config("aeae", "paper").model)
    kernels = [tuple(w.shape) for w in model.encoder.weights if w.ndim == 2]
    assert kernels == [(32 * 32, 500), (500, 500), (500, 2000), (2000, 15)]
    assert model.settings.ranges == (20, 3, 3, 0.1, 20)
    assert list(model.term_weights().values()) == [1, 1, 1, 0]


def test_aeae_terms_are_objective_six(monkeypatch):
    model = paper_aeae(code_size=7)
    monkeypatch.setattr(model, "_draw", lambda draws: tf.constant([[0, 2, 0, 1, 0.0]] * 3))
    images = tf.constant(pictures(3, 8, 8, 1), tf.float32)
    clean = model.canvas(images)
    moved = np.roll(clean, 2, axis=2)
    shifted = model.encode(clean) + np.float32([0, 0, 0, 0.2, 0, 0, 0])
    pairs = {
        "reconstruction": (clean, model.decode(model.encode(clean))),
        "transformed_reconstruction": (moved, model.decode(model.encode(moved))),
        "shifted_reconstruction": (moved, model.decode(shifted)),
        "equivariance": (model.encode(moved), shifted),
    }
    for name, term in model.terms(images, Draws(3), True).items():
        wanted = np.square(np.subtract(*pairs[name])).reshape(3, -1).sum(1)
        np.testing.assert_allclose(term, wanted, rtol=1e-4)


def test_aeae_with_its_additions_off_is_the_papers():
    images = pictures(3, 8, 8, 1)
    paper, whole = PaperAEAE((8, 8, 1), SMALL_NETWORK), paper_aeae()
    whole.set_weights(paper.get_weights())
    np.testing.assert_equal(
        *(tf.nest.map_structure(np.array, m.objective(images, 0)) for m in (paper, whole))
    )


def test_aeae_fits_its_backbones_stem():
    model = AEAE((8, 8, 1), {**SMALL_NETWORK, "backbone": "quick"})
    model.adapt(pictures(20, 8, 8, 1))
    assert np.abs(model.backbone.blocks["block1"][0].whitening - np.eye(16)).max() > 1


def test_the_slope_term_sees_a_lag_but_not_noise_or_an_unused_parameter():
    wanted = np.float32([[1, 2, 0], [-1, -2, 0]])
    error = slope_error(wanted * np.float32([0.5, 1, 1]) + 3, wanted)
    assert float(error) == pytest.approx(0.25)


def test_the_clustering_content_cannot_shrink(tmp_path):
    images = pictures(3, 8, 8)
    codes = make("aeae", images, tmp_path)(images)
    np.testing.assert_allclose(np.linalg.norm(codes[:, :-5], axis=1), 1, rtol=1e-5)


def test_an_autoencoder_starts_at_the_mean_intensity():
    model = AE((8, 8, 1), {**SMALL_NETWORK, "padding": 0})
    model.adapt(np.full((2, 8, 8, 1), 51, np.uint8))
    np.testing.assert_allclose(model.decode(tf.zeros((1, 15))), 0.2, rtol=1e-5)


def test_dae_drops_inputs_and_keeps_their_mean():
    model = DAE((16, 16, 1), {**SMALL_NETWORK, "padding": 0})
    shown = model.corrupt(tf.ones((50, 16, 16, 1)), Draws(50)).numpy()
    assert (shown == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert shown.mean() == pytest.approx(1, abs=0.02)


def test_a_presets_name_in_place_of_settings_is_explained():
    with pytest.raises(UserError, match="AETSettings or a mapping of its fields, and received 'f"):
        AET((32, 32, 3), "fast")
