import numpy as np
import pytest
from sklearn.preprocessing import scale

from tf_equivariant.recipes.joined import Joining


def joined(frozen, trained, *args):
    layer = Joining(frozen.shape[1], trained.shape[1])
    layer.adapt(frozen, trained, *args)
    return lambda *sides: np.asarray(layer(*map(np.float32, sides)))


@pytest.mark.parametrize("width", [10, 300])
def test_each_side_has_its_share_whatever_its_width_and_units_even_after_standardising(width):
    random = np.random.default_rng(0)
    frozen, trained = random.normal(9, 50, (400, 80)), random.normal(1, 0.01, (400, width))
    layer = joined(frozen, trained, 0.8)
    both = scale(np.vstack([layer(frozen, trained), layer(frozen[::-1], trained)], dtype=float))
    assert np.square(both[:400] - both[400:]).mean() / 2 == pytest.approx(0.8, abs=0.03)


def test_the_directions_that_a_pose_moves_are_damped():
    random = np.random.default_rng(0)
    content, axes = random.normal(size=(200, 60)), random.normal(size=(2, 60))
    one, other = (content + random.normal(size=(200, 2)) @ axes for _ in range(2))
    trained, likeness = np.zeros((200, 4)), []
    for posed in None, other[:100]:
        layer = joined(one[:100], trained[:100], 1.0, posed)
        likeness.append((layer(one, trained) * layer(other, trained))[100:].sum(1).mean())
    assert likeness[0] < 0.6 and likeness[1] > 0.85
