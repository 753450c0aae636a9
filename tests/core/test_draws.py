import numpy as np
import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.core.settings import RunSettings
from tf_equivariant.training.workers import Workers


def test_seed_step_and_call_each_give_new_numbers():
    draws = Draws(6, seed=1, step=2)
    first = draws.uniform(3)
    np.testing.assert_array_equal(Draws(6, 1, 2).uniform(3), first)
    for other in draws, Draws(6, 2, 2), Draws(6, 1, 3), Draws(6, 2, 1):
        assert not np.isin(other.uniform(3), first).any()


def test_the_count_may_be_any_kind_of_integer():
    for count in np.int64(6), tf.constant(6), tf.constant(6, tf.int64):
        np.testing.assert_array_equal(Draws(count).uniform(3), Draws(6).uniform(3))


def test_xla_draws_the_same_numbers():
    compiled = tf.function(lambda step: Draws(6, 1, step).uniform(4), jit_compile=True)
    np.testing.assert_array_equal(compiled(tf.constant(2)), Draws(6, 1, 2).uniform(4))


def test_an_example_gets_the_same_numbers_on_any_number_of_replicas():
    strategy = Workers(RunSettings(replicas=2)).strategy
    shares = tf.function(lambda: strategy.run(lambda: Draws(3, 1, 2).uniform(4)))()
    np.testing.assert_array_equal(strategy.gather(shares, 0), Draws(6, 1, 2).uniform(4))
