import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import texture
from tf_equivariant.geometry import corner_error, transform_points, warp
from tf_equivariant.geometry.fitting import fit_homography
from tf_equivariant.geometry.refinement import refine
from tf_equivariant.geometry.views import View, shrink_for, whole_view

SIZE = (72, 96)


def grey(seed):
    return tf.constant(texture(*SIZE, seed)[None, ..., :1], tf.float32)


def refined(source, target):
    return refine(source, target, tf.eye(3, dtype=tf.float64), whole_view(SIZE, 83.0))


def test_a_fit_finds_the_third_of_the_matches_that_are_right():
    random, true = np.random.default_rng(0), np.array([[0.9, 0.3, 0.1], [-0.2, 1, 0], [0.1, 0, 1]])
    source, target = random.uniform(-1, 1, (2, 240, 2))
    target[:80] = transform_points(true, source[:80]) + random.normal(0, 0.003, (80, 2))
    weights = random.uniform(0.1, 1, 240) + 0.3 * (np.arange(240) < 80)
    matrix, agreed = fit_homography(*map(tf.constant, (source, target, weights, np.float64(0.01))))
    np.testing.assert_allclose(matrix, true, atol=0.005)
    assert min(agreed[:80]) > 0.5 and sum(agreed[80:]) < 1


def test_refinement_bears_other_light_and_a_covered_part():
    true = np.array([[1.02, 0.01, 1.5], [-0.02, 0.99, -1], [1e-4, 0, 1]])
    target = 0.7 * warp(grey(0), true, fill="reflect").numpy() + np.linspace(10, 50, 96)[:, None]
    target[:, 20:32, 30:45] = 255
    matrix, evidence = refined(grey(0), tf.constant(target, tf.float32))
    assert corner_error(true, matrix, SIZE) < 0.15
    assert evidence.correlation > 0.7 and evidence.deviation < 0.3


def test_unrelated_flat_and_striped_images_give_no_evidence():
    stripes = tf.tile(grey(0)[:, :1], [1, SIZE[0], 1, 1])
    for pair in (grey(0), grey(1)), (0 * grey(0), 0 * grey(0)), (stripes, stripes):
        matrix, evidence = refined(*pair)
        assert np.isfinite(matrix).all() and evidence.correlation < 0.2


@pytest.mark.parametrize("degrees", [0.0, 45.0, 90.0, 200.0])
def test_a_whole_view_just_holds_the_image(degrees):
    view = whole_view((300, 400), 100.0, degrees)
    edges = np.array([[0, 0], [400, 0], [400, 300], [0, 300]]) - 0.5
    placed = transform_points(view.matrix, edges).numpy() + 0.5
    np.testing.assert_allclose([placed.min(0), placed.max(0)], [[0, 0], view.size[::-1]], atol=0.3)
    assert np.linalg.det(view.matrix) * 300 * 400 == pytest.approx(100**2)


def test_a_small_view_does_not_alias():
    board = np.float32(255 * (np.indices((200, 200)).sum(0) % 2))[None, ..., None]
    view = View(tf.constant(np.diag([0.2, 0.2, 1])), tf.constant([39, 39]))
    np.testing.assert_allclose(warp(*shrink_for(board, view), view.size)[0, 1:, 1:], 127.5, atol=5)
