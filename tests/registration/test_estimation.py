import numpy as np
import pytest
from scipy.linalg import expm

from tests.helpers import corner_gap, filmed, texture
from tf_equivariant.registration.estimation import Reference
from tf_equivariant.registration.motions import MOTIONS, similarity

SCENE, SIZE = texture(160, 160)[..., :1], (80, 96)
STILL, SHIFT = filmed(SCENE, np.eye(3), SIZE), similarity(np.array([3.3, -1.6]))


@pytest.mark.parametrize("motion", MOTIONS)
def test_each_motion_is_found_in_other_light(motion):
    amounts = np.array([4.2, -2.7, 0.04, -0.03, 0.02, 0.05, 3e-4, -2e-4])[: len(MOTIONS[motion])]
    true = expm(np.tensordot(amounts, MOTIONS[motion], 1))
    frame = 0.3 * filmed(SCENE, true, SIZE) + np.linspace(500, 510, 96)[:, None]
    match = Reference(STILL, motion).locate(frame)
    assert match.confident and match.correlation > 0.9
    assert corner_gap(match.matrix, true, SIZE) < 0.04


@pytest.mark.parametrize(
    ("motion", "true", "size"),
    [
        ("translation", similarity(np.array([-30.5, 24.2])), SIZE),
        ("translation", similarity(np.array([41, 5.5])), (50, 45)),
        ("rigid", similarity(np.array([-12, 25]), 26), SIZE),
        ("similarity", similarity(np.array([20, 2]), -9, 0.75), SIZE),
    ],
)
def test_larger_motions_and_other_sizes_need_no_guess(motion, true, size):
    match = Reference(STILL, motion).locate(filmed(SCENE, true, size))
    assert match.confident and corner_gap(match.matrix, true, size) < 0.1


def test_a_guess_leads_to_any_rotation():
    true, reference = similarity(np.array([90, 75]), 175), Reference(STILL, "rigid")
    frame, near = filmed(SCENE, true, SIZE), similarity(np.array([1, 1]), 1, 1.01) @ true
    assert not reference.locate(frame).confident
    for match in reference.locate(frame, SHIFT @ near), reference.refine(frame, near):
        assert match.confident and corner_gap(match.matrix, true, SIZE) < 0.03


def test_noise_does_not_pull_toward_half_pixels_and_an_empty_channel_does_no_harm():
    random, true = np.random.default_rng(0), similarity(np.array([1.2, -0.8]))

    def shot(image):
        return random.poisson(np.dstack([image, np.full(SIZE, 100)])).astype(np.uint16)

    reference, frame = Reference(STILL.repeat(2, 2), "translation"), filmed(SCENE, true, SIZE)
    shifts = np.array([reference.locate(shot(frame)).matrix[:2, 2] for _ in range(12)])
    np.testing.assert_allclose(shifts.mean(0), true[:2, 2], atol=0.02)
    assert shifts.std(0).max() < 0.05


def test_what_moves_on_its_own_and_missing_pixels_are_passed_over():
    first, second = STILL.copy(), filmed(SCENE, SHIFT, SIZE)
    first[20:45, 20:45] = second[22:47, 21:46] = 1.5 * texture(25, 25, 1)[..., :1]
    second[60:63, 70:73] = np.nan
    match = Reference(first, "rigid").locate(second)
    assert match.confident and corner_gap(match.matrix, SHIFT, SIZE) < 0.05


@pytest.mark.parametrize("motion", ["translation", "homography"])
def test_images_that_fix_no_motion_are_not_confident(motion):
    grain = np.random.default_rng(0).normal(size=(2, 60, 60))
    flat, edge, lost = np.full((60, 60), 0.1), np.tri(60), np.full((60, 60), np.nan)
    other = texture(60, 60, 1)[..., :1]
    for first, second in (STILL, other), grain, (flat, flat), (edge, edge), (STILL, lost):
        match = Reference(first, motion).locate(second)
        assert 0 <= match.confidence < 0.5 and np.isfinite(match.matrix).all()
    assert not Reference(STILL, motion).locate(STILL[:1]).confident
