import numpy as np
import pytest
from skimage.transform import ProjectiveTransform

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import (
    corner_error,
    homography_from_points,
    sample_homographies,
    to_pixels,
    to_unit,
    transform_points,
)
from tf_equivariant.geometry.homography import draw_crops, draw_homographies, turned_corners
from tf_equivariant.geometry.matrices import UNIT_CORNERS


def quadrilaterals(seed, scale=1.0):
    random = np.random.default_rng(seed)
    return scale * (np.add(UNIT_CORNERS, 3) + random.uniform(-0.4, 0.4, (30, 4, 2)))


@pytest.mark.parametrize("scale", [1e-3, 1.0, 2_000.0])
def test_dlt_equals_scikit_image(scale):
    source, target = quadrilaterals(0, scale), quadrilaterals(1, scale)
    wanted = [
        ProjectiveTransform.from_estimate(a, b).params for a, b in zip(source, target, strict=True)
    ]
    np.testing.assert_allclose(homography_from_points(source, target), wanted, rtol=1e-6)


def test_float32_is_enough_for_large_photographs():
    source, target = (quadrilaterals(seed, 1_000).astype(np.float32) for seed in (0, 1))
    matrices = homography_from_points(source, target)
    assert matrices.dtype == np.float32
    np.testing.assert_allclose(transform_points(matrices, source), target, atol=0.02)


def test_group_laws():
    a, b, c = map(quadrilaterals, range(3))
    ab, ba, bc, ac = (homography_from_points(*p).numpy() for p in [(a, b), (b, a), (b, c), (a, c)])

    def same(x, y):
        np.testing.assert_allclose(x / x[:, 2:, 2:], np.broadcast_to(y, x.shape), atol=1e-6)

    same(homography_from_points(a, a).numpy(), np.eye(3))
    same(ba @ ab, np.eye(3))
    same(bc @ ab, ac)
    np.testing.assert_allclose(transform_points(bc, transform_points(ab, a)), c)


def test_leading_dimensions_broadcast_and_bad_shapes_are_named():
    targets = quadrilaterals(0).reshape(5, 6, 4, 2)
    assert homography_from_points(UNIT_CORNERS, targets).shape == (5, 6, 3, 3)
    with pytest.raises(ValueError, match=r"target must have shape .* \(3, 2\)"):
        homography_from_points(UNIT_CORNERS, np.zeros((3, 2)))


def test_unit_frame_spans_the_outer_edges_of_the_pixels():
    enlarge = to_pixels(np.eye(3), (10, 20), (30, 40))
    edges = transform_points(enlarge, [[-0.5, -0.5], [19.5, 9.5]])
    np.testing.assert_allclose(edges, [[-0.5, -0.5], [39.5, 29.5]])
    unit = sample_homographies(10)
    there = to_pixels(unit, (10, 20), (30, 40))
    np.testing.assert_allclose(to_unit(there, (10, 20), (30, 40)), unit, atol=1e-5)


def test_corner_error_is_in_pixels():
    moved = [[1, 0, 3], [0, 1, 4], [0, 0, 1.0]]
    assert float(corner_error(np.eye(3), moved, (8, 9))) == pytest.approx(5)


def test_samples_follow_the_papers_ranges():
    matrices, turns = draw_homographies(Draws(4_000), 0.2, 0.125)
    reach = np.abs(transform_points(matrices, UNIT_CORNERS) - turned_corners(turns)).max()
    assert 0.42 < reach <= 0.45
    np.testing.assert_allclose(np.bincount(turns) / 4_000, 0.25, atol=0.03)
    np.testing.assert_array_equal(sample_homographies(4_000), matrices)
    with pytest.raises(ValueError, match="convex"):
        sample_homographies(1, corner_shift=0.3)


def test_crops_stay_inside_the_image():
    crops = draw_crops(Draws(500), (32, 32), areas=(0.3, 1.0), shift=0.0, flip=True).numpy()
    assert np.abs(transform_points(np.linalg.inv(crops), UNIT_CORNERS)).max() <= 1 + 1e-6
    assert 0.4 < (crops[:, 0, 0] < 0).mean() < 0.6
