"""Improving a nearly right homography on the pixels themselves, by Gauss-Newton steps."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.coordinates import UNIT_CORNERS
from tf_equivariant.geometry.interpolation import pixel_grid
from tf_equivariant.geometry.matrices import adjugate, unit_corner
from tf_equivariant.geometry.views import View, centring, mean_side, shrink_for
from tf_equivariant.geometry.warping import warp

_MOST_STEPS = 12
# In pixels of the view, at the overlap's corners.
_SETTLED, _LONGEST_STEP = 0.03, 8.0
_SMOOTH, _SLOPE = np.array([1, 2, 1]) / 4, np.array([-1, 0, 1]) / 2
# The level, and its slopes to the right and downward.
_FILTERS = np.dstack(
    [np.outer(*f) for f in [(_SMOOTH, _SMOOTH), (_SMOOTH, _SLOPE), (_SLOPE, _SMOOTH)]]
).astype(np.float32)[:, :, None]


class Evidence(NamedTuple):
    """What two aligned images say of their alignment."""

    # Of their slopes, along whichever change of the matrix they agree on least. It is near 0 for
    # unrelated images, for noise, and for a lone edge, along which they could slide.
    correlation: tf.Tensor
    # Of the overlap's corners, in the view's pixels, if the residuals were independent.
    deviation: tf.Tensor


def refine(
    source: tf.Tensor, target: tf.Tensor, matrix: tf.Tensor, view: View
) -> tuple[tf.Tensor, Evidence]:
    """Returns a better `matrix`, which must start within a few pixels of `view`.

    The images may differ by a gain, an offset and a ramp of light. Parts that differ otherwise
    count for little.

    Args:
        source: Float32 [1, H, W, 1], in 0–255.
        target: Likewise, of any size.
        matrix: Float64 [3, 3], from the source's pixels to the target's.
        view: Of the target; the images are compared in it.
    """
    fixed, seen = _levels_and_slopes(*shrink_for(target, view), view.size)
    small, start = shrink_for(source, View(view.matrix @ matrix, view.size))
    centred, half = centring(view.size), tf.cast(mean_side(view.size) / 2, tf.float32)
    middle = (tf.cast(tf.reverse(view.size, [0]), tf.float32) - 1) / 2
    places = (pixel_grid(view.size[0], view.size[1]) - middle) / half
    x, y = tf.unstack(places, 2, axis=1)

    def at_corners(weights: tf.Tensor) -> tf.Tensor:
        """Returns how each entry moves the corners of the overlap's box, in pixels: [8, 8]."""
        low = tf.reduce_min(tf.where(weights[:, None] > 0, places, places[-1]), 0)
        high = tf.reduce_max(tf.where(weights[:, None] > 0, places, places[0]), 0)
        xs, ys = tf.unstack((low + high + UNIT_CORNERS * (high - low)) / 2, 2, axis=1)
        moves = [_jacobian(xs, ys, tf.ones(4) * a, tf.ones(4) * (1 - a)) for a in (0, 1)]
        return tf.cast(half * tf.concat(moves, 1), tf.float64)

    def compare(change: tf.Tensor, doubt: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns both levels and slopes [3, P], the residuals, weights, new doubt and lighting.

        The light is matched with pixels weighed by 1 / (1 + `doubt`), which are Cauchy's weights.
        """
        moving, inside = _levels_and_slopes(small, change @ start, view.size)
        inside *= seen
        weights = inside / (1 + doubt)
        count = tf.reduce_sum(weights) + 1e-6
        first, second = (_standardised(each, weights, count) for each in (moving, fixed))
        lighting = tf.stack([first[0], tf.ones_like(x), x, y])
        residuals = second[0] - first[0]
        light = tf.cast(_least_squares(lighting, residuals, weights), tf.float32)
        residuals -= tf.linalg.matvec(lighting, light, transpose_a=True)
        # An edge in both images gets some slack, or those that are still off would be ignored.
        edges = tf.minimum(*(tf.reduce_sum(tf.square(each[1:]), 0) for each in (first, second)))
        usual = tf.reduce_sum(weights * tf.abs(residuals)) / count
        doubt = tf.square(residuals) / (tf.square(3 * usual) + 0.25 * edges + 1e-8)
        return first, second, residuals, inside / (1 + doubt), inside * doubt, lighting

    def step(change: tf.Tensor, doubt: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
        first, second, residuals, weights, doubt, lighting = compare(change, doubt)
        # The mean of both images' slopes gives second-order convergence (Benhimane and Malis).
        jacobian = _jacobian(x, y, *tf.unstack((first[1:] + second[1:]) * (half / 2), 2))
        entries = _least_squares(tf.concat([jacobian, lighting], 0), residuals, weights)[:8]
        moved = tf.reduce_max(tf.abs(entries[None] @ at_corners(weights)))
        entries *= _LONGEST_STEP / tf.maximum(moved, _LONGEST_STEP)
        back = tf.eye(3, dtype=tf.float64) + tf.reshape(tf.pad(entries, [[0, 1]]), [3, 3])
        return unit_corner(adjugate(back @ centred) @ centred @ change), doubt, moved

    change, doubt, _ = tf.while_loop(
        lambda _, __, moved: moved > _SETTLED,
        step,
        (tf.eye(3, dtype=tf.float64), tf.zeros_like(x), tf.constant(np.inf, tf.float64)),
        maximum_iterations=_MOST_STEPS,
    )
    first, second, residuals, weights, _, _ = compare(change, doubt)
    jacobians = [_jacobian(x, y, half * each[1], half * each[2]) for each in (first, second)]
    evidence = _evidence(tf.concat(jacobians, 0), residuals, weights, at_corners(weights))
    return unit_corner(adjugate(view.matrix) @ change @ view.matrix @ matrix), evidence


def _levels_and_slopes(
    image: tf.Tensor, matrix: tf.Tensor, size: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns them [3, P] for a view, and 1 [P] where they depend on no fill."""
    warped = warp(tf.concat([image, tf.ones_like(image)], 0), matrix, size)
    filtered = tf.reshape(tf.nn.conv2d(warped, _FILTERS, 1, "SAME"), [2, -1, 3])
    return tf.transpose(filtered[0]), tf.cast(filtered[1, :, 0] > 0.9999, tf.float32)


def _standardised(values: tf.Tensor, weights: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    values -= tf.linalg.matvec(values, weights)[:, None] / count * [[1], [0], [0]]
    return values * tf.math.rsqrt(tf.reduce_sum(weights * tf.square(values[0])) / count + 0.01)


def _jacobian(x: tf.Tensor, y: tf.Tensor, right: tf.Tensor, down: tf.Tensor) -> tf.Tensor:
    """Returns how levels with these slopes [P] change with a homography's entries: [8, P]."""
    inward = -(x * right + y * down)
    return tf.stack([x * right, y * right, right, x * down, y * down, down, x * inward, y * inward])


def _gram(rows: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.matmul(rows * weights, rows, transpose_b=True), tf.float64)


def _damped(gram: tf.Tensor) -> tf.Tensor:
    """Makes it invertible, whatever the images."""
    return gram + tf.linalg.diag(1e-5 * tf.linalg.diag_part(gram) + 1e-3)


def _least_squares(rows: tf.Tensor, wanted: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    gram = _gram(tf.concat([rows, wanted[None]], 0), weights)
    return tf.linalg.solve(_damped(gram[:-1, :-1]), gram[:-1, -1:])[:, 0]


def _evidence(
    jacobians: tf.Tensor, residuals: tf.Tensor, weights: tf.Tensor, at_corners: tf.Tensor
) -> Evidence:
    gram = _gram(jacobians, weights)
    own, shared = _damped(gram[:8, :8] + gram[8:, 8:]) / 2, (gram[:8, 8:] + gram[8:, :8]) / 2
    sizes, axes = tf.linalg.eigh(own)
    whitening = axes * tf.math.rsqrt(tf.maximum(sizes, 1e-9))
    correlations, directions = tf.linalg.eigh(tf.transpose(whitening) @ shared @ whitening)
    # Only the slopes that both images have hold them in place; their noise does not.
    slack = tf.square(tf.transpose(at_corners) @ whitening @ directions)
    slack = tf.reduce_sum(slack / tf.maximum(correlations, 1e-3)) / 4
    noise = tf.reduce_sum(weights * tf.square(residuals)) / (tf.reduce_sum(weights) + 1e-6)
    return Evidence(correlations[0], tf.sqrt(tf.cast(noise + 1e-6, tf.float64) * slack))
