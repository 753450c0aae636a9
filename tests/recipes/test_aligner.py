import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import corner_gap, pictures, texture
from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.geometry.pyramids import Pyramids
from tf_equivariant.geometry.warping import pixel_grid
from tf_equivariant.methods import Aligner
from tf_equivariant.recipes.aligner import AlignerSettings
from tf_equivariant.recipes.aligner.model import draw_pairs
from tf_equivariant.recipes.aligner.search import (
    MATCHER,
    initial_scores,
    list_hypotheses,
    score_next,
)

UNAUGMENTED = AlignerSettings(patch_size=32, brightness_range=0, noise=0, blur=0)


@pytest.mark.parametrize("size", [(64, 64), (40, 120), (20, 9)])
def test_patches_have_no_fill(size):
    *patches, _ = draw_pairs(tf.fill((200, *size, 1), 200.0), Draws(200), UNAUGMENTED)
    np.testing.assert_allclose(patches, 200, atol=0.05)


def test_a_pairs_matrix_leads_from_its_source_to_its_target():
    images = tf.constant(pictures(20, 60, 90, 1), tf.float32)
    source, target, true = draw_pairs(images, Draws(20), UNAUGMENTED)
    moved, inside = (warp(x, to_pixels(true, (32, 32))) for x in (source, tf.ones_like(source)))
    assert np.abs(moved - target)[inside > 0.999].mean() < 0.3 < 10 < np.abs(source - target).mean()


def test_matches_find_a_shift():
    maps = tf.math.l2_normalize(tf.random.stateless_normal((1, 6, 10, 64), [0, 0]), -1)
    positions, probabilities = MATCHER.match(maps, tf.roll(maps, [1, 3], [1, 2]))
    np.testing.assert_allclose(positions[0], (2 * pixel_grid(3, 5) + [3, 1]) % [10, 6], atol=0.01)
    assert np.min(probabilities) > 0.99


def test_each_term_trains_the_backbone_and_both_heads():
    model = Aligner((96, 96, 3), {"patch_size": 64})
    images = np.stack([texture(96, 96, seed) for seed in range(4)])
    with tf.GradientTape(persistent=True) as tape:
        terms = model.objective(images, 0)
    for name in "matching", "geodesic":
        gradients = tape.gradient(terms[name], model.trainable_weights)
        assert all(0 < np.abs(gradient).max() < np.inf for gradient in gradients)


def test_with_a_radius_the_nearest_of_equal_matches_wins():
    period = tf.math.l2_normalize(tf.random.stateless_normal((1, 4, 8, 64), [0, 0]), -1)
    maps = tf.tile(period, [1, 1, 3, 1])
    assert np.max(MATCHER.match(maps, maps)[1]) < 0.4
    positions, probabilities = MATCHER.match(maps, maps, radius=2)
    np.testing.assert_allclose(positions[0], MATCHER.queries(maps), atol=0.01)
    assert np.min(probabilities) > 0.99


def test_the_search_covers_the_ranges_and_starts_with_no_change():
    def searched(ratio=1.0, detail=1.0, **ranges):
        hypotheses = list_hypotheses(
            AlignerSettings(**ranges), *tf.constant([ratio, detail], tf.float64)
        )
        assert list(hypotheses[0]) == [1, 1, 0, 1] and len(hypotheses) <= 51
        return [sorted(set(column)) for column in hypotheses.numpy().T[:3]]

    assert searched(detail=5) == [[0.25, 0.5, 1, 2, 4], [1, 2], list(range(0, 360, 45))]
    assert searched(rotation_range=20, zoom_range=1.4) == [[1], [1], [0]]
    assert searched(5.0, rotation_range=30, zoom_range=1) == [[1, 5], [1], [0, 45, 315]]


@pytest.mark.parametrize(("order", "zoom"), [(1, 0.25), (-1, 4.0)])
def test_the_right_hypothesis_finds_a_rotated_zoom_of_four(order, zoom):
    def describe(grey):
        patches = tf.image.extract_patches(grey, [1, 8, 6, 1], [1, 4, 4, 1], [1] * 4, "SAME")
        return tf.math.l2_normalize(patches - tf.reduce_mean(patches, -1, keepdims=True), -1)

    scene = np.float32(texture(512, 512)[None, ..., :1])
    close, wide = (
        np.rot90(scene[:, 200:328, 120:248], axes=(1, 2)),
        tf.nn.avg_pool2d(scene, 4, 4, "VALID"),
    )
    images = Pyramids([tf.constant(close), wide][::order])
    hypotheses = tf.constant([[zoom, 1, 0, 1], [zoom, 1, 90, 1]], tf.float64)
    state = initial_scores(hypotheses)
    for _ in hypotheses:
        state = score_next(describe, images, np.float64(128), hypotheses, state)
    true = np.array([[0, -1, 247 - 1.5], [1, 0, 200 - 1.5], [0, 0, 4]]) / 4
    assert state.scores[1] > 5 * state.scores[0]
    assert corner_gap(np.linalg.matrix_power(state.matrices[1], order), true, (128, 128)) < 1
