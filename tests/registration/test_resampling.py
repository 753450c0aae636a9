import numpy as np
import pytest
from scipy import ndimage

from tests.helpers import texture
from tf_equivariant.registration.motions import (
    MOTIONS,
    constrained,
    moved,
    rotation_and_zoom,
    similarity,
)
from tf_equivariant.registration.resampling import covered, warp_image

SHIFT = similarity(np.array([2.3, -4.6]))
TILT = np.array([[0.95, 0.2, -3], [-0.15, 1, 6], [1e-3, -5e-4, 1]])


def origins(matrix, size):
    return moved(np.linalg.inv(matrix), np.indices(size).transpose(1, 2, 0)[..., ::-1])


@pytest.mark.parametrize("matrix", [SHIFT, TILT, -TILT])
def test_a_warp_is_scipys_cubic_spline_and_zero_beyond_the_image(matrix):
    image, size = np.random.default_rng(0).normal(size=(30, 40, 2)), (35, 38)
    x, y = origins(matrix, size).transpose(2, 0, 1)
    inside = (np.abs(x - 19.5) <= 20) & (np.abs(y - 14.5) <= 15)
    np.testing.assert_array_equal(covered(image.shape, np.linalg.inv(matrix), size, -0.5), inside)
    for channel, found in enumerate(warp_image(image, matrix, size).transpose(2, 0, 1)):
        wanted = ndimage.map_coordinates(image[..., channel], [y, x], mode="mirror")
        np.testing.assert_allclose(found, wanted * inside, atol=1e-9)


@pytest.mark.parametrize("kind", ["bool", "int8", "uint16", "uint32", "float32"])
def test_whole_pixels_keep_their_values_and_no_overshoot_wraps(kind):
    top = np.iinfo(kind).max if "int" in kind else 1
    step = np.zeros((12, 12, 1), kind)
    step[:, 6:] = top
    whole = warp_image(step, similarity(np.array([-2, 0])), (12, 8))
    assert whole.dtype == kind
    np.testing.assert_array_equal(whole, step[:, 2:10])
    half = warp_image(step, similarity(np.array([0.5, 0])), (12, 12)) / top
    assert half[:, 7:].min() > 0.9 and half[:, :6].max() < 0.1


def test_a_missing_pixel_spoils_only_its_neighbours():
    image = np.float32(texture(30, 30))
    whole = warp_image(image, SHIFT, (30, 30))
    image[15, 10, 0] = np.nan
    found = warp_image(image, SHIFT, (30, 30))
    assert {(10, 12, 0)} <= set(map(tuple, np.argwhere(np.isnan(found)))) and np.isnan(
        found
    ).sum() < 5
    assert np.nanmax(np.abs(found - whole)) < 2


def test_shrinking_does_not_alias():
    board = np.float32(np.indices((90, 90)).sum(0) % 2)[..., None]
    small = warp_image(board, similarity(np.zeros(2), zoom=1 / 3), (30, 30))
    np.testing.assert_allclose(small[2:-2, 2:-2], 0.5, atol=0.01)


def test_the_nearest_matrix_of_each_motion():
    turned = similarity(np.array([5, 30]), 20, 1.1)
    # Anticlockwise on the screen: what was to the right goes up.
    assert moved(turned, np.array([10, 0]))[1] < 30
    found = {motion: constrained(2 * turned, motion, (80, 80), (200, 200)) for motion in MOTIONS}
    for motion in "similarity", "affine", "homography":
        np.testing.assert_allclose(found[motion], turned, atol=1e-9)
    assert rotation_and_zoom(found["rigid"], np.zeros(2)) == pytest.approx((20, 1))
    assert rotation_and_zoom(found["translation"], np.zeros(2)) == (0, 1)
    for matrix in found.values():
        middle = np.full(2, 39.5)
        np.testing.assert_allclose(moved(matrix, middle), moved(turned, middle), atol=1e-9)
