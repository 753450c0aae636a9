import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial.transform import Rotation

from tf_equivariant.geometry import (
    geodesic_loss,
    homography_from_points,
    project_to_sr3,
    sample_homographies,
)
from tf_equivariant.geometry.matrices import UNIT_CORNERS

NOISE = np.random.default_rng(0).normal(size=(3, 3))


def reference(true, predicted, weight=1.0):
    """Equation (9), plainly, in float64."""
    relative = np.linalg.inv(true) @ predicted
    relative /= np.cbrt(np.linalg.det(relative))
    u, s, vt = np.linalg.svd(relative)
    angle = Rotation.from_matrix(u @ vt).magnitude()
    residual = np.square(relative - s.mean() * u @ vt).sum()
    return 3 * np.log(s.mean()) ** 2 + 2 * angle**2 + weight * residual


def differences(function, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + h) - function(x - h)) / (2 * step) for h in steps], x.shape)


def value_and_gradient(function, x):
    x = tf.constant(x, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return value.numpy(), tape.gradient(value, x).numpy()


def turn(degrees, axis=(0, 0, 1)):
    return Rotation.from_rotvec(np.divide(axis, np.linalg.norm(axis)) * degrees, True).as_matrix()


CASES = {
    "identity": np.eye(3),
    **{f"identity+{size:g}": np.eye(3) + size * NOISE for size in (1e-7, 1e-4, 1e-2)},
    **{f"turn{degrees}": turn(degrees) for degrees in (0.01, 30, 90, 150, 179, -179)},
    "tilted turn": turn(179, (1, 2, 3)),
    **{f"scale{factor}": np.diag([factor, factor, 1]) for factor in (0.5, 1.001, 2)},
    "similarity": turn(40) @ np.diag([1.3, 1.3, 1]),
    "shifted similarity": turn(100) @ [[0.8, 0, 0.2], [0, 0.8, -0.1], [0, 0, 1]],
    "generic": np.eye(3) + 0.4 * NOISE,
}


@pytest.mark.parametrize("true", [np.eye(3), turn(90) + 0.1 * NOISE.T], ids=["plain", "warped"])
@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_match_finite_differences(name, true):
    true = true.astype(np.float32).astype(float)
    predicted = (true @ CASES[name]).astype(np.float32).astype(float)
    loss, gradient = value_and_gradient(lambda x: geodesic_loss(true, x), predicted)
    wanted = differences(lambda x: reference(true, x), predicted)
    assert loss == pytest.approx(reference(true, predicted), rel=1e-3, abs=1e-18)
    assert np.linalg.norm(gradient - wanted) <= 1e-3 * np.linalg.norm(wanted) + 1e-9


def test_gradient_through_the_dlt_matches_finite_differences():
    true = sample_homographies(1, seed=3).numpy()[0].astype(float)
    corners = np.add(UNIT_CORNERS, 0.25 * NOISE.ravel()[:8].reshape(4, 2))

    def loss(x):
        return geodesic_loss(true, homography_from_points(UNIT_CORNERS, x))

    wanted = differences(lambda x: float(loss(x)), corners)
    np.testing.assert_allclose(value_and_gradient(loss, corners)[1], wanted, rtol=1e-3)


@pytest.mark.parametrize(
    "corners",
    [
        [[1, 1], [-1, 1], [-1, -1], [1, -1]],
        [[-1, -1], [0, 0], [1, 1], [-1, 1]],
        [[0, 0], [1, 0], [2, 0], [3, 0]],
        [[-1, -1], [-1, -1], [1, 1], [-1, 1]],
        [[0.5, 0.5]] * 4,
        [[1, -1], [-1, -1], [-1, 1], [1, 1]],
    ],
    ids=["half turn", "three in line", "four in line", "two equal", "all equal", "mirrored"],
)
def test_finite_at_the_poles(corners):
    loss, gradient = value_and_gradient(
        lambda x: geodesic_loss(np.eye(3), homography_from_points(UNIT_CORNERS, x)), corners
    )
    assert np.isfinite(loss) and loss > 1 and np.isfinite(gradient).all()


def test_known_values():
    def loss(*arguments):
        return float(geodesic_loss(np.eye(3), *arguments))

    assert loss(turn(180)) == pytest.approx(2 * np.pi**2)
    stretch = np.diag([2, 0.5, 1])
    assert loss(stretch, 0.0) == pytest.approx(3 * np.log(3.5 / 3) ** 2)
    assert loss(stretch, 2.5) == pytest.approx(reference(np.eye(3), stretch, 2.5))


def test_invariant_to_scale_sign_and_a_shared_left_factor():
    a, b, c = (sample_homographies(50, seed).numpy().astype(float) for seed in range(3))
    wanted = geodesic_loss(a, b)
    np.testing.assert_allclose(geodesic_loss(1e6 * a, -1e-6 * b), wanted, rtol=1e-8)
    np.testing.assert_allclose(geodesic_loss(c @ a, c @ b), wanted, rtol=1e-8)
    assert geodesic_loss(a.reshape(5, 10, 3, 3), b[0]).shape == (5, 10)


def test_projection_is_the_nearest_scaled_rotation():
    matrices = np.random.default_rng(1).normal(size=(40, 3, 3))
    scales, rotations = map(np.asarray, project_to_sr3(matrices))
    np.testing.assert_allclose(np.linalg.det(rotations), 1)
    np.testing.assert_allclose(rotations @ rotations.mT, [np.eye(3)] * 40, atol=1e-12)
    nearest = scales[:, None, None] * rotations
    for other in (1.02 * nearest, 0.98 * nearest, nearest @ turn(1), nearest @ turn(-1, (1, 1, 0))):
        distances = [np.square(matrices - x).sum((1, 2)) for x in (nearest, other)]
        assert (distances[0] < distances[1]).all()
