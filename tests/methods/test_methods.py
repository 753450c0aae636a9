import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import SMALL_NETWORK, pictures, tiny
from tf_equivariant.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.methods import AE, AEAE, AET, DAE, METHODS
from tf_equivariant.methods.decoders import TurnDecoder
from tf_equivariant.presets import PRESETS, preset_config

RECIPES = [(method, preset) for method in METHODS for preset in PRESETS[method]]


@pytest.mark.parametrize(("method", "preset"), RECIPES)
def test_fits_with_keras_and_round_trips(method, preset, tmp_path):
    keras.utils.set_random_seed(0)
    images = pictures(10, 8, 12)
    model = METHODS[method](images.shape[1:], tiny(method, tmp_path, preset).model)
    before = model.get_weights()
    model.compile("adam")
    history = model.fit(images, batch_size=4, verbose=0).history
    assert history.keys() == {"loss", *model.term_weights()}
    assert np.isfinite(list(history.values())).all()
    assert all((a != b).any() for a, b in zip(before, model.get_weights(), strict=True))

    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    assert loaded.settings == model.settings and loaded.optimizer.iterations == 3
    np.testing.assert_array_equal(loaded(images), model(images))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("method", METHODS)
def test_contract_under_bfloat16(method, channels, tmp_path):
    images = tf.constant(pictures(4, 8, 12, channels), tf.float32)
    model = METHODS[method](images.shape[1:], tiny(method, tmp_path).model, dtype="mixed_bfloat16")
    terms = model.objective(images, 0, training=False)
    assert all(x.shape == (4,) and x.dtype == tf.float32 for x in terms.values())
    weighted = sum(weight * terms[name] for name, weight in model.term_weights().items())
    np.testing.assert_allclose(terms["loss"], weighted, rtol=1e-6)
    assert model(images).dtype == tf.float32
    assert len(model.named_weights()) == len(model.weights)
    assert "views" in model.pictures(images, Draws(4))
    assert np.isfinite(list(model.diagnostics(images, Draws(4)).values())).all()


@pytest.mark.parametrize("preset", PRESETS["aetv2"])
def test_aet_is_given_the_matrix_from_its_source_to_its_target(preset):
    settings = preset_config("aetv2", preset).replace(colour_jitter=0).model
    model = AET((32, 32, 3), settings)
    images = tf.constant(pictures(8, 32, 32), tf.float32)
    (source, target, *_), true, _ = model._views(images, Draws(8))
    error = np.abs(warp(source, to_pixels(true, model.view_size)) - target)
    assert error[:, 8:-8, 8:-8].mean() < 1


def test_the_papers_aet_has_eight_linear_outputs_and_only_loss_nine():
    model = AET((32, 32, 3), preset_config("aetv2", "paper").model)
    assert model.decoder.dense.kernel.shape == (2 * 192, 8)
    assert model.term_weights() == {"geodesic": 1.0}
    assert model(pictures(1, 32, 32)).shape == (1, 192)


def test_the_turn_decoder_is_convex_whatever_its_input():
    pairs = tf.random.stateless_normal((500, 6), [0, 0], stddev=1e5)
    corners = TurnDecoder()(pairs)[0].numpy()
    edges = np.roll(corners, -1, 1) - corners
    assert (np.linalg.det(np.stack([edges, np.roll(edges, -1, 1)], -1)) > 0).all()


def test_the_papers_aeae_network():
    model = AEAE((28, 28, 1), preset_config("aeae", "paper").model)
    kernels = [tuple(w.shape) for w in model.encoder.weights if w.ndim == 2]
    assert kernels == [(32 * 32, 500), (500, 500), (500, 2000), (2000, 15)]
    assert model.settings.ranges == (20, 3, 3, 0.1, 20)
    assert list(model.term_weights().values()) == [1, 1, 1, 0]


def test_aeae_terms_are_objective_six(monkeypatch):
    model = AEAE((8, 8, 1), {**SMALL_NETWORK, "code_size": 7})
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


def test_an_autoencoder_starts_at_the_mean_level():
    model = AE((8, 8, 1), {**SMALL_NETWORK, "padding": 0})
    model.adapt(np.full((2, 8, 8, 1), 51, np.uint8))
    np.testing.assert_allclose(model.decode(tf.zeros((1, 15))), 0.2, rtol=1e-5)


def test_dae_drops_inputs_and_keeps_their_mean():
    model = DAE((16, 16, 1), {**SMALL_NETWORK, "padding": 0})
    shown = model.corrupt(tf.ones((50, 16, 16, 1)), Draws(50)).numpy()
    assert (shown == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert shown.mean() == pytest.approx(1, abs=0.02)
