"""Homographies from many matches, most of which may be wrong."""

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.matrices import determinant

# Each round's reach from its seed, and how much further off a match may be for each unit of that.
_ROUNDS = (0.3, 0.5), (0.45, 0.15), (0.8, 0.1), (1.5, 0.05), (99.0, 0.02), (99.0, 0.0)
# Each entry's usual distance from the identity's. This prior holds a fit to few matches in shape.
_SPREADS = np.array([0.4, 0.4, 10, 0.4, 0.4, 10, 0.2, 0.2])
# A map that changes areas by more than this is taken to have collapsed onto one repeated match.
_AREA_LIMIT = 8.0
_ONE_MORE = (0, 0), (0, 0), (0, 1)


def fit_homographies(
    source: tf.Tensor, target: tf.Tensor, weights: tf.Tensor, tolerance: float, seeds: int = 32
) -> tuple[tf.Tensor, tf.Tensor]:
    """Grows a plane outward from each of the likeliest matches, and keeps the best supported.

    Unlike four matches drawn from anywhere, one and its neighbours are often all on a small plane.
    The turn must be within about 30°, and the zoom within about 1.5.

    Args:
        source: Float32 points [P, 2], within about ±1.
        target: Their matches in each of N pairs, [N, P, 2], at about the same scale.
        weights: How likely each match is, [N, P]; 0 leaves it out.
        tolerance: A right match's usual distance from its place, in the points' unit.
        seeds: How many planes to grow for a pair.

    Returns:
        Float64 matrices [N, 3, 3], and how well each match agrees with its own, [N, P] in [0, 1].
    """
    count, shifts = tf.shape(target)[0], target - source
    flat = source + tf.zeros_like(target)
    points = tf.concat([flat, tf.ones_like(flat[..., :1])], -1)
    zero = tf.zeros_like(points)
    # The DLT's two equations for each match, in the matrix's difference from the identity.
    across = tf.concat([points, zero, -target[..., :1] * source, shifts[..., :1]], -1)
    down = tf.concat([zero, points, -target[..., 1:] * source, shifts[..., 1:]], -1)
    products = sum(row[..., :8, None] * row[..., None, :] for row in (across, down))
    products = tf.cast(tf.reshape(products, [count, -1, 72]) * weights[..., None], tf.float64)
    prior = np.diag(np.square(tolerance / _SPREADS))

    picks = tf.math.top_k(weights, tf.minimum(seeds, tf.shape(weights)[1])).indices
    x, y = tf.unstack(source, 2, axis=1)
    distances = tf.sqrt(sum((each - tf.gather(each, picks)[..., None]) ** 2 for each in (x, y)))

    def agreement(changes: tf.Tensor, reach: tf.Tensor, slack: tf.Tensor) -> tf.Tensor:
        """Returns that of each match with each seed's plane, [N, S, P]."""
        changes = tf.pad(tf.cast(changes, tf.float32), _ONE_MORE, constant_values=-1)
        misses = sum(tf.matmul(changes, row, transpose_b=True) ** 2 for row in (across, down))
        depths = tf.matmul(changes[..., 6:8], flat, transpose_b=True) + 1
        allowed = tf.maximum(depths, 1e-3) * (3 * tolerance + slack * distances)
        return tf.where(distances < reach, tf.nn.relu(1 - misses / allowed**2) ** 2, 0.0)

    def grow(index: tf.Tensor, changes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        trust = agreement(changes, *tf.unstack(tf.gather(_ROUNDS, index), 2))
        system = tf.reshape(tf.cast(trust, tf.float64) @ products, [count, -1, 8, 9])
        solved = tf.linalg.solve(system[..., :8] + prior, system[..., 8:])[..., 0]
        return index + 1, tf.ensure_shape(solved, changes.shape)

    starts = tf.cast(tf.gather(shifts, picks, batch_dims=1), tf.float64) @ np.eye(8)[[2, 5]]
    _, changes = tf.while_loop(lambda index, _: index < len(_ROUNDS), grow, (0, starts))
    matrices = np.eye(3) + tf.reshape(tf.pad(changes, _ONE_MORE), [count, -1, 3, 3])
    depths = tf.matmul(tf.cast(matrices[..., 2, :], tf.float32), points, transpose_b=True)
    areas = tf.cast(determinant(matrices), tf.float32)[..., None] / (depths * depths * depths)
    plausible = (areas > 1 / _AREA_LIMIT) & (areas < _AREA_LIMIT)
    agreed = tf.where(plausible, agreement(changes, *_ROUNDS[-1]), 0.0)
    best = tf.argmax(tf.linalg.matvec(agreed, weights), 1)
    return tf.gather(matrices, best, batch_dims=1), tf.gather(agreed, best, batch_dims=1)
