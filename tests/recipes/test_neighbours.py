import numpy as np
import tensorflow as tf

from tests.helpers import blobs, pictures
from tf_equivariant.core.draws import Draws
from tf_equivariant.recipes.memory_bank import NeighbourMemory

IMAGES = tf.constant(pictures(30, 4, 4), tf.float32)
FEATURES, GROUPS = blobs(30, 20)
NUMBERS = np.arange(1, 31, dtype=np.float32)[:, None]


def exchange(memory, contents, training=True, step=0):
    draws = Draws(30, step=step)
    return memory.exchange(IMAGES, FEATURES, contents, draws, training).numpy()


def test_an_image_gets_the_stored_content_of_a_similar_one():
    memory = NeighbourMemory(1, neighbours=5)
    np.testing.assert_array_equal(exchange(memory, NUMBERS), NUMBERS)
    found = exchange(memory, -NUMBERS)[:, 0].astype(int) - 1
    assert found.min() >= 0 and (found != np.arange(30)).mean() > 0.5
    np.testing.assert_array_equal(GROUPS[found], GROUPS)


def test_an_image_has_one_row_which_only_training_writes():
    memory = NeighbourMemory(1, neighbours=5)
    for step in range(3):
        exchange(memory, step * NUMBERS, step=step)
    exchange(memory, -NUMBERS, training=False)
    rows = memory.rows.numpy()
    np.testing.assert_array_equal(np.sort(rows[rows.any(1), -1]), 2 * NUMBERS[:, 0])
