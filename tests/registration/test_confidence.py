"""A frame is right, or marked as not confident, whatever else is in the movie."""

import numpy as np
import pytest

from benchmarks import misleading_stacks as movies
from tf_equivariant import register

FIXED_PATTERNS = [
    movies.dust,
    movies.hot_pixels,
    movies.beam_stop,
    movies.aperture,
    movies.column_noise,
    movies.pixel_noise,
    movies.timestamp,
    movies.moving_bars,
]
STILL = [
    movies.still,
    movies.still_with_dust,
    movies.still_and_bleaching,
    movies.still_and_flickering,
    movies.still_with_a_swimmer,
]


@pytest.mark.parametrize("kind", [*FIXED_PATTERNS, *STILL, movies.one_bead])
def test_every_frame_is_confident_and_right(kind):
    # An error is NaN, and so fails, if the frame is not confident.
    assert movies.errors(kind, 3, "translation").max() < movies.TOLERANCE


@pytest.mark.parametrize(
    ("motion", "reference"),
    [("rigid", "first"), ("translation", "previous"), ("translation", "mean")],
)
def test_a_fixed_pattern_is_ignored_with_any_motion_and_reference(motion, reference):
    assert movies.errors(movies.hot_pixels, 2, motion, reference).max() < 0.5


def test_a_reference_picture_loses_the_pattern_too():
    film = movies.Film(2, "translation")
    frames = movies.dust(film)
    found = register(frames[1:], reference=frames[0])["frames"]
    assert all(frame["confident"] for frame in found)
    np.testing.assert_allclose([frame["matrix"] for frame in found], film.true[1:], atol=0.2)


@pytest.mark.parametrize("seed", [2, 102])
def test_a_lattice_is_not_confident(seed):
    assert np.isnan(movies.errors(movies.lattice, seed, "translation")).all()


@pytest.mark.parametrize("reference", ["first", "previous"])
def test_one_blob_is_not_laid_on_another(reference):
    errors = movies.errors(movies.cells_take_turns, 2, "translation", reference)
    assert errors[0] < 0.3 and not (errors > 0.5).any()
