import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import pictures, texture
from tf_equivariant.draws import Draws
from tf_equivariant.geometry import to_pixels, warp
from tf_equivariant.geometry.interpolation import pixel_grid
from tf_equivariant.methods import Aligner
from tf_equivariant.recipes.aligner import matching
from tf_equivariant.recipes.aligner.patch_pairs import draw_pairs
from tf_equivariant.recipes.aligner.recipe import AlignerSettings
from tf_equivariant.recipes.aligner.registration import _guesses

PLAIN = AlignerSettings(patch_size=32, brightness_range=0, noise=0, blur=0)


@pytest.mark.parametrize("size", [(64, 64), (40, 120), (20, 9)])
def test_patches_have_no_fill(size):
    *patches, _ = draw_pairs(tf.fill((200, *size, 1), 200.0), Draws(200), PLAIN)
    np.testing.assert_allclose(patches, 200, atol=0.05)


def test_a_pairs_matrix_leads_from_its_source_to_its_target():
    images = tf.constant(pictures(20, 60, 90, 1), tf.float32)
    source, target, true = draw_pairs(images, Draws(20), PLAIN)
    moved, inside = (warp(x, to_pixels(true, (32, 32))) for x in (source, tf.ones_like(source)))
    assert np.abs(moved - target)[inside > 0.999].mean() < 0.3 < 10 < np.abs(source - target).mean()


def test_matches_find_a_shift():
    maps = tf.math.l2_normalize(tf.random.stateless_normal((1, 6, 10, 64), [0, 0]), -1)
    places, chances = matching.best_matches(maps, tf.roll(maps, [1, 3], [1, 2]))
    np.testing.assert_allclose(places[0], (2 * pixel_grid(3, 5) + [3, 1]) % [10, 6], atol=0.01)
    assert np.min(chances) > 0.99


def test_each_term_trains_the_backbone_and_both_heads():
    model = Aligner((96, 96, 3), {"patch_size": 64})
    images = np.stack([texture(96, 96, seed) for seed in range(4)])
    with tf.GradientTape(persistent=True) as tape:
        terms = model.objective(images, 0)
    for name in "matching", "geodesic":
        gradients = tape.gradient(terms[name], model.trainable_weights)
        assert all(0 < np.abs(gradient).max() < np.inf for gradient in gradients)


def test_the_search_covers_the_ranges_and_starts_with_no_change():
    def searched(ratio=1.0, **ranges):
        guesses = _guesses(AlignerSettings(**ranges), tf.constant(ratio, tf.float64)).numpy()
        assert list(guesses[0]) == [0, 1]
        return [sorted(set(column)) for column in guesses.T]

    assert searched() == [list(range(0, 360, 45)), [0.5, 1, 2]]
    assert searched(rotation_range=20, zoom_range=1.4) == [[0], [1]]
    assert searched(5.0, rotation_range=30, zoom_range=1) == [[0, 45, 315], [1, 5]]
