"""The aligner's whole search for one pair, as a graph that the export holds.

Scoring a guess is cheap, and trying one on the pixels is not. Both are bounded in number.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.geometry.matrices import adjugate, unit_corner
from tf_equivariant.geometry.polishing import working_copy
from tf_equivariant.geometry.views import Pyramids, mean_side, size_of, stretch
from tf_equivariant.recipes.aligner.guesses import (
    Describe,
    Scored,
    list_guesses,
    score_next,
    unscored,
)
from tf_equivariant.recipes.aligner.recipe import AlignerSettings
from tf_equivariant.recipes.aligner.trial import Found, try_matrix

# Matching sees a large image at this many patch sides.
_LARGEST_VIEW = 1.5
# With the first score, a guess is tried at once; with the second, if it is among the best when all
# are scored. The third is too high for a pattern that merely repeats.
_PROMISING, _POSSIBLE, _PLAIN = 24.0, 1.5, 60.0
# The most guesses that are tried at once, and in all.
_EARLY_TRIALS, _TRIALS = 3, 5
# The search stops at this confidence, if this share of the overlap agrees.
_SURE, _MOST = 0.8, 0.55
# Below this merit, the answer is a plain resize.
_LEAST_MERIT = 0.015


def register(
    describe: Describe, settings: AlignerSettings, source: tf.Tensor, target: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the pixel matrix [3, 3] between two uint8 images [H, W, C], and its confidence."""
    (first, from_source), (second, from_target) = working_copy(source), working_copy(target)
    sides = [mean_side(size_of(image)) for image in (source, target)]
    least = tf.minimum(*sides)
    side = tf.clip_by_value(least, settings.patch_size, _LARGEST_VIEW * settings.patch_size)
    guesses = list_guesses(settings, sides[0] / sides[1], least / side)
    blank = tf.reduce_any([tf.reduce_max(x) - tf.reduce_min(x) < 0.5 for x in (first, second)])
    found = _search(describe, Pyramids([first, second]), side, guesses, tf.where(blank, 0, _TRIALS))
    matrix = unit_corner(adjugate(from_target) @ found.matrix @ from_source)
    return tf.cast(matrix, tf.float32), tf.cast(found.confidence, tf.float32)


def _search(
    describe: Describe, images: Pyramids, side: tf.Tensor, guesses: tf.Tensor, trials: tf.Tensor
) -> Found:
    start, shapes = unscored(guesses)
    closer = tf.math.count_nonzero(guesses[:, 1] == 1, dtype=tf.int32)

    def attempt(trial: tf.Tensor, best: Found, scored: Scored) -> tuple[Any, ...]:
        enough = tf.where(trial < _EARLY_TRIALS, _PROMISING, np.inf)
        (scored,) = tf.while_loop(
            lambda x: (x.count < tf.shape(guesses)[0]) & (tf.reduce_max(x.scores) < enough),
            lambda x: (score_next(describe, images, side, guesses, x),),
            (scored,),
            shape_invariants=(shapes,),
            parallel_iterations=1,
        )
        pick = tf.argmax(scored.scores)
        score, matrix = scored.scores[pick], scored.matrices[pick]
        # With an answer in hand, only a promising guess could better it.
        worthy = score >= tf.where(best.confidence < _SURE, _POSSIBLE, _PROMISING)
        found = tf.cond(worthy, lambda: try_matrix(describe, images, matrix, side), lambda: best)
        better = found.merit > tf.maximum(best.merit, _LEAST_MERIT)
        best = Found(*(tf.where(better, *pair) for pair in zip(found, best, strict=True)))
        # This is one plane of a deep scene, and only the closer look can still find a larger.
        deep = (found.confidence >= _SURE) & (score >= _PLAIN)
        scored = scored._replace(
            count=tf.where(deep, tf.maximum(scored.count, closer), scored.count),
            scores=tf.tensor_scatter_nd_update(scored.scores, [[pick]], [0.0]),
        )
        return tf.where(worthy, trial + 1, trials), best, scored

    zero = tf.constant(0, tf.float64)
    resized = Found(stretch(*tf.unstack(images.sizes, 2)), zero, zero, zero)
    return tf.while_loop(
        lambda trial, best, _: (
            (trial < trials) & ((best.confidence < _SURE) | (best.share < _MOST))
        ),
        attempt,
        (0, resized, start),
        shape_invariants=(zero.shape, Found(*(x.shape for x in resized)), shapes),
    )[1]
