import numpy as np
import pytest

from benchmarks.aet_distances import squared_distances
from tf_equivariant.geometry import sample_homographies
from tf_equivariant.geometry.geodesic import corner_loss, inverse_coefficients, matrix_loss
from tf_equivariant.geometry.homography import coefficient_deviations

SAME, SHIFT = np.eye(3)[None], np.array([[[1, 0, 0.3], [0, 1, 0.4], [0, 0, 1]]])


def test_known_answers_at_any_scale():
    np.testing.assert_allclose(inverse_coefficients(-2 * SHIFT), [[1, 0, -0.3, 0, 1, -0.4, 0, 0]])
    np.testing.assert_allclose(corner_loss(SAME, 3 * SHIFT), [0.25])
    np.testing.assert_allclose(matrix_loss(SAME, 3 * SHIFT, np.full(8, 0.1)), [(9 + 16) / 8])


def test_the_deviations_are_those_of_the_sampled_homographies():
    sampled = inverse_coefficients(sample_homographies(4_000)).numpy().std(0)
    np.testing.assert_allclose(coefficient_deviations(0.2, 0.125), sampled, rtol=0.08)


def test_the_sr3_distance_follows_the_true_one_as_in_the_papers_figure_three():
    true, others = squared_distances(2_000, 0)
    assert np.corrcoef(true, others["Geodesic, on SR(3)"])[0, 1] == pytest.approx(0.93, abs=0.02)
