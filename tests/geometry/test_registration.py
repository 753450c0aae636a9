import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import texture
from tf_equivariant.geometry import corner_error, transform_points, warp
from tf_equivariant.geometry.lucas_kanade import refine
from tf_equivariant.geometry.pyramids import Pyramids, View, overlap, whole_view
from tf_equivariant.geometry.robust_fitting import fit_homographies

SIZE = (72, 96)
PLANE = np.array([[0.9, 0.3, 0.1], [-0.2, 1, 0], [0.1, 0, 1]])
NEAR = np.array([[1.02, 0.01, 0.5], [-0.02, 0.99, -0.5], [1e-4, 0, 1]])


def grey(seed):
    return np.float32(texture(*SIZE, seed)[None, ..., :1])


def fitted(source, target, weights):
    # Beside a pair that has no plane, which must make no difference.
    pairs = source, [target[::-1], target], [weights] * 2
    return [
        x[1]
        for x in fit_homographies(*(tf.constant(x, tf.float32) for x in map(np.array, pairs)), 0.01)
    ]


@tf.function(input_signature=[tf.TensorSpec([1, *SIZE, 1])] * 2, autograph=False)
def refined(source, target):
    images, start = Pyramids([source, target]), tf.eye(3, dtype=tf.float64)
    shared = overlap(start, images.sizes)
    return refine(images, start, shared, shared.finest, 12)


def test_a_fit_finds_the_inliers_among_two_thirds_outliers():
    random = np.random.default_rng(0)
    source, target = random.uniform(-1, 1, (2, 240, 2))
    target[:80] = transform_points(PLANE, source[:80]) + random.normal(0, 0.003, (80, 2))
    weights = random.uniform(0.1, 1, 240) + 0.3 * (np.arange(240) < 80)
    matrix, agreed = fitted(source, target, weights)
    np.testing.assert_allclose(matrix, PLANE, atol=0.005)
    assert min(agreed[:80]) > 0.5 and sum(agreed[80:]) < 1


def test_a_fit_finds_a_small_plane_and_prefers_the_larger_of_two():
    random = np.random.default_rng(0)
    source, target = random.uniform(-1, 1, (2, 400, 2))
    larger, smaller = (source > 0.3).all(1), (source < -0.55).all(1)
    target[larger], target[smaller] = transform_points(PLANE, source[larger]), source[smaller]
    agreed = fitted(source, target, random.uniform(0.5, 1, 400))[1].numpy()
    assert larger.mean() < 0.15 and agreed[larger].min() > 0.8 and agreed[~larger].sum() < 2


def test_refinement_is_robust_to_illumination_and_occlusion():
    true = NEAR + np.array([[0, 0, 1], [0, 0, -0.5], [0, 0, 0]])
    target = 0.7 * warp(grey(0), true, fill="reflect").numpy() + np.linspace(10, 50, 96)[:, None]
    target[:, 20:32, 30:45] = 255
    matrix, evidence = refined(grey(0), np.float32(target))
    assert corner_error(true, matrix, SIZE) < 0.15
    assert evidence.correlation > 0.7 and evidence.deviation < 0.003


def test_refinement_follows_one_plane_and_says_how_much_that_is():
    target = warp(grey(0), NEAR, fill="reflect").numpy()
    assert refined(grey(0), target)[1].share > 0.9
    target[:, :, 60:] = np.roll(target, 7, 1)[:, :, 60:]
    matrix, evidence = refined(grey(0), target)
    assert corner_error(NEAR, matrix, SIZE) < 0.2
    assert evidence.correlation > 0.8 and 0.4 < evidence.share < 0.8


def test_unrelated_flat_and_striped_images_give_no_evidence():
    stripes = np.tile(grey(0)[:, :1], [1, SIZE[0], 1, 1])
    for pair in (grey(0), grey(1)), (0 * grey(0), 0 * grey(0)), (stripes, stripes):
        matrix, evidence = refined(*pair)
        assert (
            np.isfinite(matrix).all()
            and np.isfinite(evidence).all()
            and evidence.min_eigenvalue < 0.2
        )


@pytest.mark.parametrize(("degrees", "aspect"), [(0, 1), (90, 1), (180, 2)])
def test_a_whole_view_just_holds_the_image(degrees, aspect):
    view = whole_view((300, 400), 100.0, degrees, aspect)
    edges = np.array([[0, 0], [400, 0], [400, 300], [0, 300]]) - 0.5
    placed = transform_points(view.matrix, edges).numpy() + 0.5
    np.testing.assert_allclose([placed.min(0), placed.max(0)], [[0, 0], view.size[::-1]], atol=2)
    assert np.linalg.det(view.matrix) * 300 * 400 == pytest.approx(100**2)
    assert not np.any(view.size % 8)


def test_a_small_view_neither_aliases_nor_shifts():
    rows, columns = np.indices((200, 200))
    image = tf.constant((100 * ((rows + columns) % 2) + columns)[None, ..., None], tf.float32)
    view = View(tf.constant(np.diag([0.2, 0.2, 1])), tf.constant([39, 39]))
    seen = Pyramids([image]).sample(0, view, "reflect")[0, 2:, 2:, 0]
    np.testing.assert_allclose(seen, np.tile(50 + 5 * np.arange(2, 39), (37, 1)), atol=0.05)


def test_an_overlap_is_the_shared_box_or_else_the_whole_target():
    def box(x, y):
        shift = tf.constant([[1, 0, x], [0, 1, y], [0, 0, 1]], tf.float64)
        return np.ravel(overlap(shift, tf.constant([[97, 129], [97, 129]]))[:2]).tolist()

    assert box(100, -48) == [100, 0, 29, 49]
    assert box(500, 0) == [0, 0, 129, 97]
