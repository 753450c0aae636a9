"""Making the most of one rough matrix, and judging the result."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_equivariant.geometry.refinement import Evidence, refine
from tf_equivariant.geometry.views import Pyramids, View, overlap
from tf_equivariant.recipes.aligner import matching
from tf_equivariant.recipes.aligner.guesses import Describe, match_views

# How far from its place a match is sought, in pixels of the view.
_REACH = 24.0
# Matching is repeated while its score grows by this factor, until this share of queries agree.
_GROWING, _WELL_MATCHED, _MOST_MATCHINGS = 1.15, 0.35, 4
# The most steps on each scale, and its side over that of the one before.
_STEPS, _FINER = (16, 10, 2, 1, 1), 2.2
# Below this correlation or confidence, a finer scale has nothing to add.
_LOST, _HOPELESS = 0.15, 0.01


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

    def finer(side: tf.Tensor, scale: tf.Tensor, found: Found) -> tuple[Any, ...]:
        shared = overlap(found.matrix, images.sizes)
        last = 1.4 * side > shared.finest
        side = tf.where(last, shared.finest, side)
        refined, evidence = refine(images, found.matrix, shared, side, tf.gather(_STEPS, scale))
        confidence = tf.maximum(found.confidence, _confidence(evidence))
        lost = (evidence.correlation < _LOST) | (confidence < _HOPELESS)
        matrix = tf.where(lost & (scale > 0), found.matrix, refined)
        found = Found(matrix, confidence, tf.maximum(found.share, evidence.share), matched)
        return _FINER * side, tf.where(last | lost, len(_STEPS), scale + 1), found

    zero = tf.zeros_like(matched)
    start = side, 0, Found(matrix, zero, zero, matched)
    return tf.while_loop(lambda _, scale, __: scale < len(_STEPS), finer, start)[2]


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
        share = score / tf.cast(tf.shape(matching.queries(first))[1], tf.float32)
        return matrix, score, share, (score > _GROWING * latest) & (share < _WELL_MATCHED)

    matrix, _, share, _ = tf.while_loop(
        lambda *state: state[-1],
        again,
        (matrix, 0.0, 0.0, True),
        maximum_iterations=_MOST_MATCHINGS,
    )
    return matrix, tf.cast(share, tf.float64)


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
