import numpy as np
import pytest
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import Isometry, transform_points, warp
from tf_equivariant.geometry.isometry import upright_side


def three(flip=True):
    draws = Draws(500)
    return [Isometry.sample(draws, flip, reach=3) for _ in range(3)]


def assert_same(found, wanted):
    np.testing.assert_allclose(found.distance(wanted), 0, atol=1e-5)


def test_the_group_laws():
    a, b, c = three()
    assert_same(a.compose(b).compose(c), a.compose(b.compose(c)))
    for identity in a.compose(a.inverse()), a.inverse().compose(a):
        assert_same(identity, Isometry.of())
    for same in a.compose(Isometry.of()), Isometry.of().compose(a):
        assert_same(same, a)


def test_matrices_do_what_the_group_does():
    a, b, _ = three()
    points = np.float32([[1, 2], [-3, 0.5]])
    np.testing.assert_allclose(a.compose(b).matrix(), a.matrix() @ b.matrix(), atol=1e-5)
    np.testing.assert_allclose(a.inverse().matrix(), np.linalg.inv(a.matrix()), atol=1e-5)
    np.testing.assert_allclose(a.apply(points), transform_points(a.matrix(), points), atol=1e-5)


def test_it_mirrors_and_then_rotates_anticlockwise():
    image = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
    move = Isometry.of(90, True, [1, 1]).compose(Isometry.of(shift=[-1, -1]))
    wanted = np.rot90(image[:, :, ::-1], 1, (1, 2))
    np.testing.assert_allclose(warp(image, move.matrix()), wanted, atol=1e-4)


def test_the_distance_is_a_metric_that_wraps_and_ignores_a_common_move():
    (a, b, c), move = three(flip=False), three()[0]
    np.testing.assert_allclose(a.distance(b), b.distance(a), atol=1e-5)
    assert np.all(a.distance(c) <= a.distance(b) + b.distance(c) + 1e-5)
    np.testing.assert_allclose(move.compose(a).distance(move.compose(b)), a.distance(b), atol=1e-5)
    assert float(Isometry.of(179).distance(Isometry.of(-179))) == pytest.approx(np.radians(2))
    assert Isometry.of().distance(Isometry.of(mirrored=True)) == np.inf


@pytest.mark.parametrize("degrees", [0.0, 1e-4, 170.0])
def test_the_gradient_of_the_squared_distance(degrees):
    angle = tf.Variable(degrees)
    with tf.GradientTape() as tape:
        loss = Isometry.of(angle).distance(Isometry.of()) ** 2
    assert float(tape.gradient(loss, angle)) == pytest.approx(
        2 * degrees * np.radians(1) ** 2, 1e-4
    )


@pytest.mark.parametrize("flip", [True, False])
def test_samples_cover_the_group_evenly(flip):
    drawn = Isometry.sample(Draws(4_000), flip, reach=2)
    assert np.histogram(drawn.angle, 4, (-180, 180))[0] == pytest.approx([1_000] * 4, rel=0.1)
    assert np.mean(drawn.mirrored) == pytest.approx(flip / 2, abs=0.03)
    assert 1.99 < np.abs(drawn.shift).max() <= 2


@pytest.mark.parametrize(("size", "side"), [((8, 8), 8), ((224, 222), 224), ((30, 40), 50)])
def test_only_a_tight_crop_is_shown_on_a_larger_square(size, side):
    assert upright_side(size) == side
