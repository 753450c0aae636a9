from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from tests.helpers import pictures
from tf_equivariant import load_image, read_frames
from tf_equivariant.core.paths import Origin, origin_of
from tf_equivariant.data.io.tiff_writing import save_channels
from tf_equivariant.data.io.writing import save_picture, write_figure, write_picture


@pytest.mark.parametrize(
    ("write", "name", "channels"),
    [(write_picture, "a.png", 1), (save_picture, "a.png", 3), (save_channels, "a.ome.tif", 5)],
)
def test_an_image_reads_back_and_is_recognised_as_an_output(write, name, channels):
    image = np.tile(pictures(1, 6, 8, 1)[0], channels) + np.arange(channels, dtype=np.uint8)
    write(Path(name), image)
    np.testing.assert_array_equal(read_frames(name), image[None], strict=True)
    assert origin_of(Path(name)) is Origin.OURS


def test_a_figure_is_rendered_at_the_given_resolution():
    write_figure(Path("plot.png"), Figure((2, 1), facecolor="red"), dpi=30)
    np.testing.assert_array_equal(load_image("plot.png"), np.full((30, 60, 3), (255, 0, 0)))
