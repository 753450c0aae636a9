"""Lucas–Kanade refinement of a homography: Gauss–Newton steps on pixel intensities.

Use `polish`, which works coarse to fine and returns a confidence; `refine` works at one
scale. The update is compositional, with the gradients of both images averaged as in efficient
second-order minimisation (ESM; Benhimane and Malis, 2004). The images are compared in tiles, each
with its own gain and offset. Tiles are reweighted at each step by how well they and their
neighbours correlate, so the fit follows one plane of a 3-D scene and ignores occlusions.

This refiner is written in TensorFlow ops, apart from the others, because it runs in the SavedModel.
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

# Larger images are shrunk to this mean side, in pixels, which bounds the time and the memory.
_MAX_SIDE = 1_024
# The most Gauss–Newton steps at each scale. A finer scale costs more, and starts closer.
_STEPS = (16, 10, 2, 1, 1)
# The ratio of successive scales. A larger one needs fewer, but each starts further off.
_SCALE_RATIO = 2.2
# Below this correlation the images are taken not to match, and a finer scale has nothing to add.
_MIN_CORRELATION = 0.15
# Nor has it below this confidence.
_MIN_CONFIDENCE = 0.01
# Tiles along a side. More follow a plane's outline more closely, but each is noisier.
_TILES_ACROSS = 24
_MIN_TILE_SIDE = 6  # in pixels
# The steps end when no tile moves by more than this many pixels of the view.
_CONVERGED = 0.06
# A step's weighted RMS length is capped at this many pixels, since the linearisation is local.
_MAX_STEP = 4.0
# The energy per pixel, in squared 8-bit intensities, that is put down to quantisation noise.
_NOISE_FLOOR = 0.02
# This fill is so negative that it marks every pixel whose value it enters.
_OUTSIDE = -1e9

# Indices into a tile's sums of products: ones, then each image's intensity and two gradients.
_ONES, _MOVING, _MOVING_GRAD, _FIXED, _FIXED_GRAD = 0, 1, slice(2, 4), 4, slice(5, 7)
# Indices into a homography's eight free entries.
_TRANSLATION, _AFFINE = slice(2, 6, 3), slice(6)


class Evidence(NamedTuple):
    """Measures of an alignment's quality, over the tiles that seem to lie on one plane."""

    # The correlation of the two images' gradients, in the direction in which it is lowest. It is
    # near 0 for unrelated images, for noise, and for a lone edge (the aperture problem).
    correlation: tf.Tensor
    # That correlation's z-score, if the tiles were independent.
    significance: tf.Tensor
    # The lowest correlation over all affine motions: a smallest generalised eigenvalue. It is
    # small if some motion is unconstrained, as the rotation of a disc is.
    min_eigenvalue: tf.Tensor
    # The fraction of the whole overlap's detail on which the images agree.
    share: tf.Tensor
    # The largest standard error of a tile's position, as a fraction of the overlap's side.
    deviation: tf.Tensor


class Refinement(NamedTuple):
    """A refined pixel matrix [3, 3], with a confidence in [0, 1]."""

    matrix: tf.Tensor
    confidence: tf.Tensor
    share: tf.Tensor  # as in `Evidence`


def working_copy(image: tf.Tensor, least: int = LEAST_SIDE) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a greyscale copy [1, h, w, 1] of an image [H, W, C], and the pixel matrix to it.

    A large image is shrunk, and a side of under `least` pixels is stretched.
    """
    size = size_of(image)
    scale = tf.minimum(_MAX_SIDE / mean_side(size), 1)
    smaller = tf.cast(tf.math.ceil(scale * tf.cast(size, tf.float64)), tf.int32)
    smaller = tf.maximum(smaller, least)
    copy = resize(image[None], smaller)
    # This product is three times as fast as `grey(copy)`.
    return tf.tensordot(copy, grey(tf.eye(image.shape[-1])), 1), stretch(size, smaller)


def polish(images: Pyramids, matrix: tf.Tensor, side: tf.Tensor) -> Refinement:
    """Refines a float64 pixel matrix [3, 3] from coarse to fine.

    The first scale has a mean side of `side` pixels, and there the matrix must be within a pixel or
    two of the truth.
    """

    def finer(side: tf.Tensor, scale: tf.Tensor, found: Refinement) -> tuple[Any, ...]:
        shared = overlap(found.matrix, images.sizes)
        # A scale that is close to the finest is replaced by it.
        last = 1.4 * side > shared.finest
        side = tf.where(last, shared.finest, side)
        refined, evidence = refine(images, found.matrix, shared, side, tf.gather(_STEPS, scale))
        confidence = tf.maximum(found.confidence, _confidence(evidence))
        lost = (evidence.correlation < _MIN_CORRELATION) | (confidence < _MIN_CONFIDENCE)
        matrix = tf.where(lost & (scale > 0), found.matrix, refined)
        found = Refinement(matrix, confidence, tf.maximum(found.share, evidence.share))
        return _SCALE_RATIO * side, tf.where(last | lost, len(_STEPS), scale + 1), found

    zero = tf.constant(0, tf.float64)
    start = side, 0, Refinement(matrix, zero, zero)
    return tf.while_loop(lambda _, scale, __: scale < len(_STEPS), finer, start)[2]


def refine(
    images: Pyramids, matrix: tf.Tensor, shared: Overlap, side: tf.Tensor, steps: tf.Tensor | int
) -> tuple[tf.Tensor, Evidence]:
    """Refines `matrix` at one scale, at which it must start within a pixel or two of the truth.

    Args:
        images: The source and the target, in 0–255. Their illumination may differ locally.
        matrix: Float64 [3, 3], from the source's pixels to the target's.
        shared: Their overlap.
        side: The mean side, in pixels, of the view in which they are compared.
        steps: The most Gauss–Newton steps to take; at least one.
    """
    tile = tf.maximum(tf.cast(side / _TILES_ACROSS, tf.int32), _MIN_TILE_SIDE)
    view = shared.view(side, tile, margin=1)
    grid, centred = view.size // tile, centring(view.size, side / 2) @ view.matrix
    centres = tf.cast(pixel_grid(grid[0], grid[1]), tf.float64)
    from_middle = 2 * centres + 1 - tf.cast(tf.reverse(grid, [0]), tf.float64)
    centres = from_middle * tf.cast(tile, tf.float64) / side
    jacobian = side / 2 * _jacobian(*tf.unstack(centres, 2, axis=1))

    def tiles(index: int, matrix: tf.Tensor) -> list[tf.Tensor]:
        """Returns the intensities and both gradients, each [tiles, pixels]."""
        seen = images.sample(index, View(matrix, view.size), "constant", _OUTSIDE)[0, :, :, 0]
        cut = (tf.reshape(x, [grid[0], tile, grid[1], tile]) for x in _sobel(seen))
        return [tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, tile * tile]) for x in cut]

    fixed = tiles(1, view.matrix)

    def step(matrix: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        moving = tiles(0, view.matrix @ matrix)
        inside = tf.cast(tf.minimum(moving[0], fixed[0]) > -0.01, tf.float32)
        rows = tf.stack([inside, *(inside * each for each in (*moving, *fixed))], 1)
        sums = tf.cast(tf.transpose(tf.matmul(rows, rows, transpose_b=True), [1, 2, 0]), tf.float64)
        weights, structure, descent = _tile_terms(sums, grid)
        # The normal equations, solved for each tile's contribution [8, T] to the step.
        descent = tf.reduce_sum(weights * descent * jacobian, 1)
        parts = tf.linalg.solve(_damped(_hessian(structure * weights, jacobian)), descent)
        change = tf.reduce_sum(parts, 1)
        shifts = tf.reduce_sum(tf.tensordot(change, jacobian, 1) ** 2, 0)
        quality = weights * (structure[0, 0] + structure[1, 1])
        typical = tf.sqrt(tf.reduce_sum(quality * shifts) / (tf.reduce_sum(quality) + 1e-12))
        change *= _MAX_STEP / tf.maximum(typical, _MAX_STEP)
        moved = tf.sqrt(tf.reduce_max(tf.where(sums[_ONES, _ONES] > 0, shifts, 0)))
        back = np.eye(3) + tf.reshape(tf.pad(change, [[0, 1]]), [3, 3])
        return unit_corner(adjugate(back @ centred) @ centred @ matrix), moved, sums, parts

    zeros = tf.zeros_like(centres[:, 0])
    matrix, _, sums, parts = tf.while_loop(
        lambda _, moved, *__: moved > _CONVERGED,
        step,
        (matrix, np.float64(np.inf), zeros + np.zeros((7, 7, 1)), zeros + np.zeros((8, 1))),
        maximum_iterations=steps,
    )
    # The tiles' separate contributions to the last step give a sandwich estimate of the covariance.
    covariance = tf.matmul(parts, parts, transpose_b=True)
    variances = tf.reduce_sum(tf.tensordot(covariance, jacobian, 1) * jacobian, [0, 1])
    worst = tf.reduce_max(tf.where(sums[_ONES, _ONES] > 0, variances, 0))
    deviation = tf.sqrt(tf.maximum(worst, 0)) / side
    return matrix, Evidence._make([*_correlations(sums, grid, jacobian), deviation])


def _sobel(image: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns the smoothed intensities and the x and y Sobel gradients inside an image [H, W]."""
    # A convolution of one channel takes several times as long.
    pairs = (image[:-1] + image[1:]) / 16
    smooth, gradient = pairs[:-1] + pairs[1:], 2 * (pairs[1:] - pairs[:-1])
    smooth, gradient = (each[:, :-1] + each[:, 1:] for each in (smooth, gradient))
    left, right = smooth[:, :-1], smooth[:, 1:]
    return left + right, 2 * (right - left), gradient[:, :-1] + gradient[:, 1:]


def _tile_terms(sums: tf.Tensor, grid: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns each tile's terms of the normal equations, from its sums of products [7, 7, T].

    They are its robust weight [T], its structure tensor [2, 2, T], and its sum of gradients times
    residuals [2, T].
    """
    counts, totals = sums[_ONES, _ONES], sums[_ONES]
    within = sums - totals * totals[:, None] / (counts + 1e-9)
    first, second = (
        tf.nn.relu(within[k, k]) + _NOISE_FLOOR * counts + 1e-9 for k in (_MOVING, _FIXED)
    )
    similarity = tf.nn.relu(within[_MOVING, _FIXED]) * tf.math.rsqrt(first * second)
    # Neighbours count by their detail, so that a mark on a blank wall is not outvoted by noise.
    detail = tf.sqrt(first * second)
    nearby = _box_mean(detail * similarity**2, grid, 3) / _box_mean(detail, grid, 3)
    quality = (similarity * nearby) ** 2 + 1e-9

    # A tile's photometric gain and offset come from the nearby tiles that match.
    local = tf.stack([first, second, totals[_MOVING], totals[_FIXED], counts], 1)
    local = tf.unstack(_box_mean(quality[:, None] * local, grid, 5), 5, axis=1)
    gain = tf.sqrt(local[1] / local[0])
    offset = (local[3] - gain * local[2]) / (local[4] + 1e-18)
    residuals = sums[_FIXED] - gain * sums[_MOVING] - offset * totals
    mse = residuals[_FIXED] - gain * residuals[_MOVING] - offset * residuals[_ONES]
    mse = tf.nn.relu(mse) / (counts + 1e-9)

    # ESM: the mean of both images' gradients gives second-order convergence.
    mixed = (gain * sums[_MOVING_GRAD] + sums[_FIXED_GRAD]) / 2
    structure = (gain * mixed[:, _MOVING_GRAD] + mixed[:, _FIXED_GRAD]) / 2
    descent = (gain * residuals[_MOVING_GRAD] + residuals[_FIXED_GRAD]) / 2
    # The weight is an inverse variance, whose last term allows for misalignment at strong edges.
    edges = (structure[0, 0] + structure[1, 1]) / (counts + 1e-9)
    log_mse = tf.math.log(mse + _NOISE_FLOOR)
    typical = tf.exp(tf.reduce_sum(quality * log_mse) / tf.reduce_sum(quality))
    return quality / (mse + 2 * typical + 0.01 * edges), structure, descent


def _correlations(sums: tf.Tensor, grid: tf.Tensor, jacobian: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns the first four fields of `Evidence`."""
    first, second = sums[_MOVING_GRAD, _MOVING_GRAD], sums[_FIXED_GRAD, _FIXED_GRAD]
    flat = _NOISE_FLOOR * sums[_ONES, _ONES] + 1e-9
    sizes = [tf.sqrt(each[0, 0] + each[1, 1] + flat) for each in (first, second)]
    shared = sums[_MOVING_GRAD, _FIXED_GRAD] / (sizes[0] * sizes[1])
    similarity, detail = shared[0, 0] + shared[1, 1], sizes[0] + sizes[1]
    share = tf.reduce_sum(detail * similarity) / tf.reduce_sum(detail)

    # A tile is weighted by its neighbours alone, since its own score would favour chance matches.
    around = _box_mean(similarity, grid, 3) - similarity / 9
    support = tf.nn.relu(around - 0.45 * tf.reduce_max(around)) ** 2
    # The added ridge keeps the correlation low for a motion that hardly shows in either image.
    own = (first / sizes[0] ** 2 + second / sizes[1] ** 2) / 2 + 0.01 * np.eye(2)[..., None]
    own, both = (_hessian(support * each, jacobian) for each in (own, shared))

    def lowest(entries: slice) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the lowest correlation over motions of these entries, and that motion."""
        variances, axes = tf.linalg.eigh(_damped(own)[entries, entries])
        whitening = axes * tf.math.rsqrt(tf.maximum(variances, 1e-9))
        whitened = tf.transpose(whitening) @ both[entries, entries] @ whitening
        values, vectors = tf.linalg.eigh(whitened)
        return values[0], tf.linalg.matvec(whitening, vectors[:, 0])

    correlation, shift = lowest(_TRANSLATION)
    scores = support * tf.tensordot(shift * shift[:, None], shared, 2)
    return correlation, tf.reduce_sum(scores) / (tf.norm(scores) + 1e-9), lowest(_AFFINE)[0], share


def _box_mean(values: tf.Tensor, grid: tf.Tensor, width: int) -> tf.Tensor:
    """Returns the mean of values [T, ...] over the `width` × `width` tiles around each."""
    maps = tf.reshape(tf.cast(values, tf.float32), [1, grid[0], grid[1], -1])
    means = tf.nn.avg_pool2d(maps, width, 1, "SAME")
    return tf.cast(tf.reshape(means, tf.shape(values)), tf.float64)


def _jacobian(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Returns the derivatives [8, 2, T] of points [T] by a homography's entries at the identity."""
    zero, one = tf.zeros_like(x), tf.ones_like(x)
    right = tf.stack([x, y, one, zero, zero, zero, -x * x, -x * y])
    return tf.stack([right, tf.stack([zero, zero, zero, x, y, one, -x * y, -y * y])], 1)


def _hessian(products: tf.Tensor, jacobian: tf.Tensor) -> tf.Tensor:
    """Returns the Gauss–Newton Hessian Σ J S Jᵀ [8, 8], for structure tensors S [2, 2, T]."""
    tiles = products[:, 0] * jacobian[:, :1] + products[:, 1] * jacobian[:, 1:]
    total = tf.matmul(tf.reshape(jacobian, [8, -1]), tf.reshape(tiles, [8, -1]), transpose_b=True)
    return (total + tf.transpose(total)) / 2


def _damped(gram: tf.Tensor) -> tf.Tensor:
    """Adds Levenberg–Marquardt damping, so that the matrix is invertible for any images."""
    return gram + tf.linalg.diag(1e-6 * tf.abs(tf.linalg.diag_part(gram)) + 1e-3)


def _confidence(evidence: Evidence) -> tf.Tensor:
    """Returns a soft AND of four tests, which is above 0.5 only if all of them pass."""
    # Noise weakens the correlation everywhere, while a false match is good only in places.
    needed = 0.55 - 0.05 * tf.clip_by_value(evidence.significance - 7, 0, 6)
    # Each margin is the distance past a threshold, divided by the width of its sigmoid.
    margins = (
        (evidence.correlation - needed) / 0.03,
        (evidence.significance - 3.3) / 0.25,
        (evidence.min_eigenvalue - 0.2) / 0.03,
        (0.008 - evidence.deviation) / 0.001,
    )
    return tf.reduce_prod(tf.sigmoid(tf.stack(margins)))
