"""Making the most of one rough matrix, and judging the result."""

from typing import NamedTuple

import tensorflow as tf

from tf_equivariant.geometry.polishing import polish
from tf_equivariant.geometry.views import Pyramids, View, overlap
from tf_equivariant.recipes.aligner.guesses import MATCHER, Describe, match_views

# How far from its place a match is sought, in pixels of the view.
_REACH = 24.0
# Matching is repeated while its score grows by this factor, until this share of queries agree.
_GROWING, _WELL_MATCHED, _MOST_MATCHINGS = 1.15, 0.35, 4


class Found(NamedTuple):
    matrix: tf.Tensor
    confidence: tf.Tensor
    share: tf.Tensor  # of the overlap's detail that agrees
    matched: tf.Tensor  # the share of its descriptors that do

    @property
    def merit(self) -> tf.Tensor:
        """Prefers the larger of two planes; and where the pixels say little, more matches."""
        return self.confidence * (1 + self.share) + 0.05 * self.matched


def try_matrix(describe: Describe, images: Pyramids, matrix: tf.Tensor, side: tf.Tensor) -> Found:
    """Matches again on the warped source, at a mean `side`, and refines from there to finer."""
    matrix, matched = _rematched(describe, images, matrix, side)
    return Found(*polish(images, matrix, side), matched)


def _rematched(
    describe: Describe, images: Pyramids, matrix: tf.Tensor, side: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a better matrix, and the share of the overlap's queries that agree with it."""

    def again(matrix: tf.Tensor, latest: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shared = overlap(matrix, images.sizes)
        # Few shapes, since each new one costs the convolutions more than running them does.
        view = shared.view(tf.clip_by_value(shared.finest, side / 2, side), 32)
        moved = View(view.matrix @ matrix, view.size)
        both = tf.concat([images.look(0, moved, "reflect"), images.look(1, view, "reflect")], 0)
        first, second = tf.split(describe(both), 2)
        matrix, score = match_views(first, second, moved, view, images.sizes[0], _REACH)
        share = score / tf.cast(tf.shape(MATCHER.places(first))[0], tf.float32)
        return matrix, score, share, (score > _GROWING * latest) & (share < _WELL_MATCHED)

    matrix, _, share, _ = tf.while_loop(
        lambda *state: state[-1],
        again,
        (matrix, 0.0, 0.0, True),
        maximum_iterations=_MOST_MATCHINGS,
    )
    return matrix, tf.cast(share, tf.float64)
