import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import pictures, relative_error
from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.layers import FourPointDLT, FusedBatchNormalization, RandomHomography, Warp
from tf_equivariant.layers.accelerated import Conv2D, Dense, fourier_convolution
from tf_equivariant.layers.augmentation import (
    elastic_deform,
    jitter_colour,
    scribble,
    vary_brightness,
)
from tf_equivariant.layers.pooling import pool_to_grid
from tf_equivariant.layers.whitening import FeatureWhitening, WhitenedConv2D
from tf_equivariant.losses import GeodesicLoss


def test_fused_normalisation_equals_keras():
    x = tf.constant(np.random.default_rng(0).normal(2, 3, (4, 3, 3, 5)), tf.float32)
    outcomes = []
    for layer in FusedBatchNormalization(momentum=0.5), keras.layers.BatchNormalization(-1, 0.5):
        with tf.GradientTape() as tape:
            tape.watch(x)
            learning = layer(x, training=True)
            loss = tf.reduce_sum(tf.sin(learning))
        gradients = tape.gradient(loss, [x, *layer.trainable_weights])
        outcomes.append([learning, layer(x), *layer.get_weights(), *gradients])
    for fused, stock in zip(*outcomes, strict=True):
        np.testing.assert_allclose(fused, stock, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((9, 8, 192), (5, 5)),
        ((7, 4, 32), (3, 3)),
        ((1, 2, 192), (5, 5)),
        ((6, 5, 192), (4, 2)),
        ((1, 1, 64), (3, 3)),
        ((2, 8, 32), (3, 3)),
        ((3, 2, 32), (3, 3)),
    ],
)
def test_fourier_convolution_equals_keras(shape, kernel):
    x = tf.random.stateless_normal((32, *shape), [0, 0])
    layer, outcomes = Conv2D(3, kernel, padding="same"), []
    for training in True, False:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=training)
            loss = tf.reduce_sum(tf.sin(y))
        outcomes.append([y, *tape.gradient(loss, [x, layer.kernel])])
    # Not 0, which would mean that both took the same path.
    assert all(0 < relative_error(*pair) < 1e-5 for pair in zip(*outcomes, strict=True))


@pytest.mark.parametrize("shape", [(9, 8, 192), (4, 4, 32), (2, 2, 32)])
def test_fourier_convolution_stays_within_a_percent_in_bfloat16(shape):
    x = tf.nn.relu(tf.random.stateless_normal((32, *shape), [0, 0]))
    kernel = tf.random.stateless_normal((3, 3, shape[-1], 8), [0, 1])
    found = fourier_convolution(tf.cast(x, tf.bfloat16), tf.cast(kernel, tf.bfloat16))
    assert found.dtype == tf.bfloat16
    found, wanted = tf.cast(found, tf.float32), tf.nn.conv2d(x, kernel, 1, "SAME")
    assert relative_error(found, wanted) < 0.01
    # Processors without bfloat16 take another path, since their products would all shrink.
    assert np.linalg.norm(found) / np.linalg.norm(wanted) == pytest.approx(1, abs=0.005)


def test_random_homography_returns_what_it_did_and_draws_anew():
    layer, images = RandomHomography(fill="reflect"), pictures(3, 12, 16).astype(np.float32)
    warped, matrices = layer(images)
    wanted = warp(images, to_pixels(matrices, (12, 16)), fill="reflect")
    np.testing.assert_allclose(warped, wanted)
    assert not np.allclose(layer(images)[1], matrices)


def test_layers_and_loss_make_an_ordinary_keras_model():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((1,))
    corners = keras.layers.Dense(8, bias_initializer="zeros", kernel_initializer="zeros")(inputs)
    corners = keras.layers.Reshape((4, 2))(corners) + np.float32(
        [[-1, -1], [1, -1], [1, 1], [-1, 1]]
    )
    model = keras.Model(inputs, FourPointDLT(dtype="mixed_bfloat16")(corners))
    model.compile(keras.optimizers.Adam(0.02), GeodesicLoss(residual_weight=2.0))
    wanted = np.float32([[[1, 0, 0.3], [0, 1.1, 0], [0, 0, 1]]])
    model.fit(np.ones((100, 1)), wanted.repeat(100, 0), batch_size=1, verbose=0)
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    np.testing.assert_allclose(loaded(np.ones((1, 1))), wanted, atol=0.02)
    assert loaded.loss.residual_weight == 2.0


@pytest.mark.parametrize("layer", [Warp("wrap", 3.0), RandomHomography(0.1, 0.05, 7)], ids=type)
def test_configs_round_trip(layer):
    assert type(layer).from_config(layer.get_config()).get_config() == layer.get_config()


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_jitter_differs_by_image_and_stays_in_range(channels):
    images = tf.constant(pictures(1, 8, 8, channels).repeat(20, 0), tf.float32)
    changed = jitter_colour(images, Draws(20), 0.8).numpy()
    assert changed.shape == images.shape and changed.min() >= 0 and changed.max() <= 255
    assert len(np.unique(changed.mean((1, 2, 3)))) == 20
    np.testing.assert_array_equal(jitter_colour(images, Draws(20), 0), images)


def test_pooling_cells_overlap_where_the_grid_does_not_divide_the_map():
    maps = tf.reshape(tf.range(9.0), (1, 3, 3, 1))
    np.testing.assert_allclose(pool_to_grid(maps, 2), [[2, 3, 5, 6]])


def test_an_adapted_stem_decorrelates_its_patches():
    random = np.random.default_rng(0)
    maps = np.float32(random.normal(size=(500, 4, 4, 2)) + random.normal(size=(500, 1, 1, 1)))
    layer = WhitenedConv2D(8, 2, 2)
    layer.build(maps.shape)
    layer.kernel.assign(np.eye(8).reshape(2, 2, 2, 8))
    assert np.cov(np.reshape(layer(maps), (-1, 8)).T).min() > 0.8
    layer.adapt(maps)
    np.testing.assert_allclose(np.cov(np.reshape(layer(maps), (-1, 8)).T), np.eye(8), atol=0.01)
    layer.adapt(0 * maps)
    assert np.isfinite(layer(maps)).all()


def test_elastic_deformation_moves_pixels_by_up_to_its_limit():
    columns = tf.tile(tf.range(20.0)[None, None, :, None], [50, 16, 1, 1])
    moved = (elastic_deform(columns, Draws(50), 2.0) - columns).numpy()[:, 2:-2, 2:-2]
    assert 1.5 < np.abs(moved).max() <= 2 and moved.std((1, 2)).min() > 0.1


def test_strokes_mark_their_fraction_of_images_in_their_own_ink():
    images = np.zeros((400, 40, 60, 3), np.float32)
    images[:, 0, 0] = ink = np.float32([0.8, 0.4, 0.0])
    added = scribble(tf.constant(images), Draws(400), 0.25).numpy() - images
    marked = added[added.any((1, 2, 3))]
    assert 75 < len(marked) < 125 and added.min() == 0
    np.testing.assert_allclose(marked.max((1, 2)), np.tile(ink, (len(marked), 1)), atol=1e-6)
    for stroke in marked[..., 0] > 0.4:
        places = np.argwhere(stroke)
        assert (np.abs(places.mean(0) / [39, 59] - 0.5) < 0.22).all()
        assert 0.13 * 40 < np.hypot(*np.ptp(places, axis=0)) < 0.6 * 40
    np.testing.assert_array_equal(scribble(tf.constant(images), Draws(400), 0.0), images)


def test_brightness_varies_and_black_stays_black():
    levels = tf.tile([[[[0.0], [0.5], [1.0]]]], [200, 1, 1, 1])
    black, grey, white = vary_brightness(levels, Draws(200), 0.5).numpy().reshape(200, 3).T
    assert not black.any() and (grey <= white).all()
    assert white.min() == pytest.approx(0.5, abs=0.05) and white.max() == 1


def test_feature_whitening_damps_strong_axes_and_keeps_the_mean():
    random = np.random.default_rng(0)
    scales = np.linspace(1, 9, 60)
    shared = random.normal(size=(700, 1)) + 0.3 * random.normal(size=(700, 60))
    features, layer = np.float32(scales * shared + 5), FeatureWhitening(60)
    np.testing.assert_array_equal(layer(features), features)
    layer.adapt(features)
    whitened = layer(features).numpy()
    before, after = (
        np.linalg.eigvalsh(np.cov((x / features.std(0)).T)) for x in (features, whitened)
    )
    np.testing.assert_allclose(after, before / (1 + before / 10), rtol=1e-3)
    np.testing.assert_allclose(whitened.mean(0), features.mean(0), rtol=1e-4)


@pytest.mark.parametrize("features", [np.ones((50, 4), "f4"), np.eye(4, dtype="f4")])
def test_feature_whitening_leaves_constant_or_few_features_alone(features):
    layer = FeatureWhitening(4)
    layer.adapt(features)
    np.testing.assert_array_equal(layer(features + 1), features + 1)


def test_dense_equals_keras():
    x, ours = tf.random.stateless_normal((5, 7), [0, 0]), Dense(3, "relu", bias_initializer="ones")
    found, theirs = ours(x), keras.layers.Dense(3, "relu")
    theirs.build(x.shape)
    theirs.set_weights(ours.get_weights())
    np.testing.assert_allclose(found, theirs(x), atol=1e-6)
