"""A robust homography fit to point matches, most of which may be outliers.

Like RANSAC, `fit_homographies` keeps the hypothesis with the most support. Each hypothesis starts
as the translation of one likely match, and is refitted over a growing neighbourhood by iteratively
reweighted least squares (IRLS) on the DLT's equations, with Tukey's biweight. On a small plane, a
match and its neighbours are all inliers far more often than four random matches are.
"""

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.matrices import determinant

# For each IRLS round: the radius around the seed, in the points' unit, and how much the inlier
# threshold grows per unit of distance from the seed, since an early fit extrapolates badly.
_ROUNDS = (0.3, 0.5), (0.45, 0.15), (0.8, 0.1), (1.5, 0.05), (99.0, 0.02), (99.0, 0.0)
# The standard deviations of a Gaussian prior on the eight entries, around the identity. It
# regularises a fit to few matches, and leaves the translation almost free.
_PRIOR_DEVIATIONS = np.array([0.4, 0.4, 10, 0.4, 0.4, 10, 0.2, 0.2])
# A fit that scales areas by more than this factor is taken to have collapsed onto a repeated match.
_MAX_AREA_CHANGE = 8.0
_PAD_NINTH_ENTRY = (0, 0), (0, 0), (0, 1)


def fit_homographies(
    source: tf.Tensor, target: tf.Tensor, weights: tf.Tensor, tolerance: float, seeds: int = 32
) -> tuple[tf.Tensor, tf.Tensor]:
    """Fits a homography to the matches of each of N image pairs.

    The rotation must be within about 30°, and the zoom within a factor of about 1.5.

    Args:
        source: Float32 points [P, 2], within about ±1.
        target: Their matches in each pair, [N, P, 2], at about the same scale.
        weights: How probable each match is, [N, P]; 0 leaves it out.
        tolerance: The typical reprojection error of an inlier, in the points' unit.
        seeds: How many hypotheses to try for a pair.

    Returns:
        Float64 matrices [N, 3, 3], and the inlier weight of each match, [N, P] in [0, 1].
    """
    count, shifts = tf.shape(target)[0], target - source
    flat = source + tf.zeros_like(target)
    points = tf.concat([flat, tf.ones_like(flat[..., :1])], -1)
    zero = tf.zeros_like(points)
    # Each match gives the DLT's two equations. The unknowns are the matrix minus the identity.
    x_rows = tf.concat([points, zero, -target[..., :1] * source, shifts[..., :1]], -1)
    y_rows = tf.concat([zero, points, -target[..., 1:] * source, shifts[..., 1:]], -1)
    products = sum(row[..., :8, None] * row[..., None, :] for row in (x_rows, y_rows))
    products = tf.cast(tf.reshape(products, [count, -1, 72]) * weights[..., None], tf.float64)
    prior = np.diag(np.square(tolerance / _PRIOR_DEVIATIONS))

    seed_rows = tf.math.top_k(weights, tf.minimum(seeds, tf.shape(weights)[1])).indices
    x, y = tf.unstack(source, 2, axis=1)
    distances = tf.sqrt(sum((each - tf.gather(each, seed_rows)[..., None]) ** 2 for each in (x, y)))

    def biweights(changes: tf.Tensor, radius: tf.Tensor, slack: tf.Tensor) -> tf.Tensor:
        """Returns Tukey's biweight of each match under each hypothesis, [N, S, P]."""
        changes = tf.pad(tf.cast(changes, tf.float32), _PAD_NINTH_ENTRY, constant_values=-1)
        errors = sum(tf.matmul(changes, row, transpose_b=True) ** 2 for row in (x_rows, y_rows))
        depths = tf.matmul(changes[..., 6:8], flat, transpose_b=True) + 1
        cutoff = tf.maximum(depths, 1e-3) * (3 * tolerance + slack * distances)
        return tf.where(distances < radius, tf.nn.relu(1 - errors / cutoff**2) ** 2, 0.0)

    def refit(index: tf.Tensor, changes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inliers = biweights(changes, *tf.unstack(tf.gather(_ROUNDS, index), 2))
        system = tf.reshape(tf.cast(inliers, tf.float64) @ products, [count, -1, 8, 9])
        solved = tf.linalg.solve(system[..., :8] + prior, system[..., 8:])[..., 0]
        return index + 1, tf.ensure_shape(solved, changes.shape)

    starts = tf.cast(tf.gather(shifts, seed_rows, batch_dims=1), tf.float64) @ np.eye(8)[[2, 5]]
    _, changes = tf.while_loop(lambda index, _: index < len(_ROUNDS), refit, (0, starts))
    matrices = np.eye(3) + tf.reshape(tf.pad(changes, _PAD_NINTH_ENTRY), [count, -1, 3, 3])
    depths = tf.matmul(tf.cast(matrices[..., 2, :], tf.float32), points, transpose_b=True)
    areas = tf.cast(determinant(matrices), tf.float32)[..., None] / (depths * depths * depths)
    plausible = (areas > 1 / _MAX_AREA_CHANGE) & (areas < _MAX_AREA_CHANGE)
    inliers = tf.where(plausible, biweights(changes, *_ROUNDS[-1]), 0.0)
    best = tf.argmax(tf.linalg.matvec(inliers, weights), 1)
    return tf.gather(matrices, best, batch_dims=1), tf.gather(inliers, best, batch_dims=1)
