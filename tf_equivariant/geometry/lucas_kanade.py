"""Improving a nearly right homography on the pixels themselves, by Gauss-Newton steps.

The images are compared tile by tile. A tile counts as far as it and those around it fit, so the
steps follow one plane of a deep scene, and spread over as much of it as they can.

Refining a rough matrix from one scale to the finest, and judging the result.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.matrices import adjugate, unit_corner
from tf_equivariant.geometry.pyramids import (
    LEAST_SIDE,
    Overlap,
    Pyramids,
    View,
    centring,
    mean_side,
    overlap,
    size_of,
    stretch,
)
from tf_equivariant.geometry.warping import grey, pixel_grid, resize

_TILES_ACROSS, _LEAST_TILE = 24, 6
# In pixels of the view: at the tile that moves most, and at a usual one.
_SETTLED, _LONGEST_STEP = 0.06, 4.0
# A fill that shows in every pixel that it touches.
_BEYOND = -1e9
# The rows whose products are summed over each tile: ones, and each image's level and slopes.
_ONES, _MOVING, _MOVING_SLOPES, _FIXED, _FIXED_SLOPES = 0, 1, slice(2, 4), 4, slice(5, 7)
_SHIFTS, _AFFINE = slice(2, 6, 3), slice(6)  # among the entries
# Slopes with less energy than this, in levels squared, are those of rounding.
_FLAT = 0.02


class Evidence(NamedTuple):
    """What two aligned images say of their alignment, where they seem to show one plane."""

    # Of their slopes, across the direction in which they agree least. It is near 0 for unrelated
    # images, for noise, and for a lone edge, along which they could slide.
    correlation: tf.Tensor
    # That agreement over its standard error, were the tiles independent.
    significance: tf.Tensor
    # The least correlation for any affine change. A disc, which could turn, has little.
    grip: tf.Tensor
    # How much of the detail of the whole overlap agrees, from 0 to 1.
    share: tf.Tensor
    # The standard error at the overlap's worst place, as a share of its side.
    deviation: tf.Tensor


def refine(
    images: Pyramids, matrix: tf.Tensor, shared: Overlap, side: tf.Tensor, steps: tf.Tensor | int
) -> tuple[tf.Tensor, Evidence]:
    """Returns a better `matrix`, which must start within a pixel or two at this scale.

    Args:
        images: The source and the target, in 0–255. Their light may differ from place to place.
        matrix: Float64 [3, 3], from the source's pixels to the target's.
        shared: Their overlap.
        side: The mean side of the view in which they are compared.
        steps: The most to take; at least one.
    """
    tile = tf.maximum(tf.cast(side / _TILES_ACROSS, tf.int32), _LEAST_TILE)
    view = shared.view(side, tile, margin=1)
    grid, centred = view.size // tile, centring(view.size, side / 2) @ view.matrix
    middles = tf.cast(pixel_grid(grid[0], grid[1]), tf.float64)
    middles = (
        (2 * middles + 1 - tf.cast(tf.reverse(grid, [0]), tf.float64))
        * tf.cast(tile, tf.float64)
        / side
    )
    moves = side / 2 * _jacobian(*tf.unstack(middles, 2, axis=1))

    def tiles(index: int, matrix: tf.Tensor) -> list[tf.Tensor]:
        """Returns the levels and both slopes, each [T, P]."""
        seen = images.look(index, View(matrix, view.size), "constant", _BEYOND)[0, :, :, 0]
        cut = (tf.reshape(x, [grid[0], tile, grid[1], tile]) for x in _levels_and_slopes(seen))
        return [tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, tile * tile]) for x in cut]

    fixed = tiles(1, view.matrix)

    def step(matrix: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        moving = tiles(0, view.matrix @ matrix)
        inside = tf.cast(tf.minimum(moving[0], fixed[0]) > -0.01, tf.float32)
        rows = tf.stack([inside, *(inside * each for each in (*moving, *fixed))], 1)
        sums = tf.cast(tf.transpose(tf.matmul(rows, rows, transpose_b=True), [1, 2, 0]), tf.float64)
        weights, slopes, pulls = _weighed(sums, grid)
        pulls = tf.reduce_sum(weights * pulls * moves, 1)
        entries = tf.linalg.solve(_damped(_total(slopes * weights, moves)), pulls)
        change = tf.reduce_sum(entries, 1)
        shifts = tf.reduce_sum(tf.tensordot(change, moves, 1) ** 2, 0)
        trust = weights * (slopes[0, 0] + slopes[1, 1])
        usual = tf.sqrt(tf.reduce_sum(trust * shifts) / (tf.reduce_sum(trust) + 1e-12))
        change *= _LONGEST_STEP / tf.maximum(usual, _LONGEST_STEP)
        moved = tf.sqrt(tf.reduce_max(tf.where(sums[_ONES, _ONES] > 0, shifts, 0)))
        back = np.eye(3) + tf.reshape(tf.pad(change, [[0, 1]]), [3, 3])
        return unit_corner(adjugate(back @ centred) @ centred @ matrix), moved, sums, entries

    nothing = tf.zeros_like(middles[:, 0])
    matrix, _, sums, entries = tf.while_loop(
        lambda _, moved, *__: moved > _SETTLED,
        step,
        (matrix, np.float64(np.inf), nothing + np.zeros((7, 7, 1)), nothing + np.zeros((8, 1))),
        maximum_iterations=steps,
    )
    # Each tile's part in the last step shows how far the tiles disagree.
    covariance = tf.matmul(entries, entries, transpose_b=True)
    variances = tf.reduce_sum(tf.tensordot(covariance, moves, 1) * moves, [0, 1])
    worst = tf.reduce_max(tf.where(sums[_ONES, _ONES] > 0, variances, 0))
    deviation = tf.sqrt(tf.maximum(worst, 0)) / side
    return matrix, Evidence._make([*_agreement(sums, grid, moves), deviation])


def _levels_and_slopes(image: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns Sobel's levels, and slopes to the right and downward, of the inside of [H, W]."""
    # A convolution of one channel takes several times as long.
    pairs = (image[:-1] + image[1:]) / 16
    smooth, slope = pairs[:-1] + pairs[1:], 2 * (pairs[1:] - pairs[:-1])
    smooth, slope = (each[:, :-1] + each[:, 1:] for each in (smooth, slope))
    left, right = smooth[:, :-1], smooth[:, 1:]
    return left + right, 2 * (right - left), slope[:, :-1] + slope[:, 1:]


def _weighed(sums: tf.Tensor, grid: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns each tile's weight [T], its slopes' products [2, 2, T] and its pull [2, T]."""
    counts, totals = sums[_ONES, _ONES], sums[_ONES]
    within = sums - totals * totals[:, None] / (counts + 1e-9)
    first, second = (tf.nn.relu(within[k, k]) + _FLAT * counts + 1e-9 for k in (_MOVING, _FIXED))
    likeness = tf.nn.relu(within[_MOVING, _FIXED]) * tf.math.rsqrt(first * second)
    # Neighbours count by their detail, so that a mark on a blank wall is not outvoted by noise.
    detail = tf.sqrt(first * second)
    nearby = _around(detail * likeness**2, grid, 3) / _around(detail, grid, 3)
    trust = (likeness * nearby) ** 2 + 1e-9

    # The light is that of the nearby tiles that fit.
    local = tf.stack([first, second, totals[_MOVING], totals[_FIXED], counts], 1)
    local = tf.unstack(_around(trust[:, None] * local, grid, 5), 5, axis=1)
    gain = tf.sqrt(local[1] / local[0])
    offset = (local[3] - gain * local[2]) / (local[4] + 1e-18)
    residuals = sums[_FIXED] - gain * sums[_MOVING] - offset * totals
    misfit = residuals[_FIXED] - gain * residuals[_MOVING] - offset * residuals[_ONES]
    misfit = tf.nn.relu(misfit) / (counts + 1e-9)

    # The mean of both images' slopes gives second-order convergence (Benhimane and Malis).
    mixed = (gain * sums[_MOVING_SLOPES] + sums[_FIXED_SLOPES]) / 2
    slopes = (gain * mixed[:, _MOVING_SLOPES] + mixed[:, _FIXED_SLOPES]) / 2
    pulls = (gain * residuals[_MOVING_SLOPES] + residuals[_FIXED_SLOPES]) / 2
    # An edge gets some slack, or those that are still off would be ignored.
    edges = (slopes[0, 0] + slopes[1, 1]) / (counts + 1e-9)
    usual = tf.exp(tf.reduce_sum(trust * tf.math.log(misfit + _FLAT)) / tf.reduce_sum(trust))
    return trust / (misfit + 2 * usual + 0.01 * edges), slopes, pulls


def _agreement(sums: tf.Tensor, grid: tf.Tensor, moves: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns all of the evidence but its deviation."""
    first, second = sums[_MOVING_SLOPES, _MOVING_SLOPES], sums[_FIXED_SLOPES, _FIXED_SLOPES]
    flat = _FLAT * sums[_ONES, _ONES] + 1e-9
    sizes = [tf.sqrt(each[0, 0] + each[1, 1] + flat) for each in (first, second)]
    shared = sums[_MOVING_SLOPES, _FIXED_SLOPES] / (sizes[0] * sizes[1])
    likeness, detail = shared[0, 0] + shared[1, 1], sizes[0] + sizes[1]
    share = tf.reduce_sum(detail * likeness) / tf.reduce_sum(detail)

    # A tile counts as far as its neighbours fit. If it vouched for itself, chance would too.
    around = _around(likeness, grid, 3) - likeness / 9
    support = tf.nn.relu(around - 0.45 * tf.reduce_max(around)) ** 2
    # A change that hardly shows in either image is not held, however well they agree on it.
    own = (first / sizes[0] ** 2 + second / sizes[1] ** 2) / 2 + 0.01 * np.eye(2)[..., None]
    own, both = (_total(support * each, moves) for each in (own, shared))

    def least(entries: slice) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the least correlation for a change of these entries, and that change."""
        spreads, axes = tf.linalg.eigh(_damped(own)[entries, entries])
        whitening = axes * tf.math.rsqrt(tf.maximum(spreads, 1e-9))
        values, vectors = tf.linalg.eigh(
            tf.transpose(whitening) @ both[entries, entries] @ whitening
        )
        return values[0], tf.linalg.matvec(whitening, vectors[:, 0])

    correlation, shift = least(_SHIFTS)
    votes = support * tf.tensordot(shift * shift[:, None], shared, 2)
    return correlation, tf.reduce_sum(votes) / (tf.norm(votes) + 1e-9), least(_AFFINE)[0], share


def _around(values: tf.Tensor, grid: tf.Tensor, width: int) -> tf.Tensor:
    """Returns the mean of values [T, ...] over the square of tiles around each."""
    maps = tf.reshape(tf.cast(values, tf.float32), [1, grid[0], grid[1], -1])
    means = tf.nn.avg_pool2d(maps, width, 1, "SAME")
    return tf.cast(tf.reshape(means, tf.shape(values)), tf.float64)


def _jacobian(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Returns how points [T] move right and down with a homography's entries: [8, 2, T]."""
    zero, one = tf.zeros_like(x), tf.ones_like(x)
    right = tf.stack([x, y, one, zero, zero, zero, -x * x, -x * y])
    return tf.stack([right, tf.stack([zero, zero, zero, x, y, one, -x * y, -y * y])], 1)


def _total(products: tf.Tensor, moves: tf.Tensor) -> tf.Tensor:
    """Sums tiles' products of slopes [2, 2, T] into those of the entries, [8, 8]."""
    tiles = products[:, 0] * moves[:, :1] + products[:, 1] * moves[:, 1:]
    total = tf.matmul(tf.reshape(moves, [8, -1]), tf.reshape(tiles, [8, -1]), transpose_b=True)
    return (total + tf.transpose(total)) / 2


def _damped(gram: tf.Tensor) -> tf.Tensor:
    """Makes it invertible, whatever the images."""
    return gram + tf.linalg.diag(1e-6 * tf.abs(tf.linalg.diag_part(gram)) + 1e-3)


# Larger images are shrunk to this mean side, which bounds the time and the memory.
_FINEST_SIDE = 1_024
# The most steps on each scale, and its side over that of the one before.
_STEPS, _FINER = (16, 10, 2, 1, 1), 2.2
# Below this correlation or confidence, a finer scale has nothing to add.
_LOST, _HOPELESS = 0.15, 0.01


class Polished(NamedTuple):
    matrix: tf.Tensor
    confidence: tf.Tensor
    share: tf.Tensor  # of the overlap's detail that agrees


def working_copy(image: tf.Tensor, least: int = LEAST_SIDE) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a grey [1, H, W, 1] with sides of `least` or more, and the matrix to it."""
    size = size_of(image)
    scale = tf.minimum(_FINEST_SIDE / mean_side(size), 1)
    smaller = tf.cast(tf.math.ceil(scale * tf.cast(size, tf.float64)), tf.int32)
    smaller = tf.maximum(smaller, least)
    copy = resize(image[None], smaller)
    # Three times as fast as `grey` itself.
    return tf.tensordot(copy, grey(tf.eye(image.shape[-1])), 1), stretch(size, smaller)


def polish(images: Pyramids, matrix: tf.Tensor, side: tf.Tensor) -> Polished:
    """Refines a float64 pixel matrix [3, 3], which is within a pixel or two at a mean `side`."""

    def finer(side: tf.Tensor, scale: tf.Tensor, found: Polished) -> tuple[Any, ...]:
        shared = overlap(found.matrix, images.sizes)
        last = 1.4 * side > shared.finest
        side = tf.where(last, shared.finest, side)
        refined, evidence = refine(images, found.matrix, shared, side, tf.gather(_STEPS, scale))
        confidence = tf.maximum(found.confidence, _confidence(evidence))
        lost = (evidence.correlation < _LOST) | (confidence < _HOPELESS)
        matrix = tf.where(lost & (scale > 0), found.matrix, refined)
        found = Polished(matrix, confidence, tf.maximum(found.share, evidence.share))
        return _FINER * side, tf.where(last | lost, len(_STEPS), scale + 1), found

    zero = tf.constant(0, tf.float64)
    start = side, 0, Polished(matrix, zero, zero)
    return tf.while_loop(lambda _, scale, __: scale < len(_STEPS), finer, start)[2]


def _confidence(evidence: Evidence) -> tf.Tensor:
    """Is over a half only if the slopes correlate, and hold all of the overlap in place."""
    # Noise weakens the correlation everywhere, while a false match is good only in places.
    needed = 0.55 - 0.05 * tf.clip_by_value(evidence.significance - 7, 0, 6)
    margins = (
        (evidence.correlation - needed) / 0.03,
        (evidence.significance - 3.3) / 0.25,
        (evidence.grip - 0.2) / 0.03,
        (0.008 - evidence.deviation) / 0.001,
    )
    return tf.reduce_prod(tf.sigmoid(tf.stack(margins)))
