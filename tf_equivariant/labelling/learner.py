"""`Learner`: the classifier that the labelling application refits after every change.

It is the LapRLS half of `classify`, on features that are already reduced, and with a kernel that is
prepared once. Labels that were accepted in bulk are mostly its own predictions, so they
weigh less, and count neither in a class's recall nor in the calibration.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from scipy import special
from sklearn.utils import gen_batches

from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.preprocessing import Space
from tf_equivariant.labelling.ensemble import (
    LEAST_SQUARES_WEIGHT,
    imbalance_evidence,
    inverse_temperature,
)
from tf_equivariant.labelling.laprls import fit_least_squares, nystroem_features
from tf_equivariant.labelling.suggest import most_useful

# The kernel's smoothing is fixed at what suits this many labels for each class.
_LABELS_PER_CLASS = 20
# The most labels that are fitted, which bounds the time of a refit.
_MAX_FITTED = 5_000
# The most rejections that are fitted for a class. All of them still bar their own images.
_MAX_NEGATIVES = 100
# An image has no prediction if its best class has under this share of an even probability.
_LEAST_PROBABILITY = 0.003
# How far the prior may go from even to the set's shares. At 0 a dominant class loses many of its
# members, and at 1 it takes those of the rare classes.
_MOST_UNEVEN = 0.5
# The candidates for suggestions, whose similarities take quadratic time, and the suggestions made.
_POOL_SIZE = 3_000
_SUGGESTED = 100
# A label is disputed if another class is this many times as probable, and if its own class has
# enough labels to be predicted without it.
_DISPUTING_ODDS = 2
_FEWEST_TO_DISPUTE = 5
# Rows that are scored at a time.
_CHUNK = 5_000


class Known(NamedTuple):
    """What the user has said of N images."""

    classes: np.ndarray  # [N]: from 0 to K − 1, each of which occurs; or −1 for no label
    in_bulk: np.ndarray  # bool [N]
    rejected: Mapping[int, np.ndarray]  # by class, the rows that are not of it


class Fit(NamedTuple):
    """A labelled image's prediction is made without its own label."""

    predicted: np.ndarray  # [N]: a class, or −1 if there is none to give
    confidence: np.ndarray  # [N]: its probability
    recall: list[float | None]  # [K]: of the labels not given in bulk; None if there are under two
    disputed: np.ndarray  # rows whose labels are likely mistakes, the likeliest first
    suggested: np.ndarray  # unlabelled rows, the most useful first

    @classmethod
    def empty(cls, count: int) -> Self:
        none = np.zeros(0, int)
        return cls(np.full(count, -1), np.zeros(count, np.float32), [], none, none)


class Learner:
    """Learns on points [N, d] that a `Space` has projected."""

    def __init__(self, points: np.ndarray) -> None:
        self._points, width = points, points.shape[1]
        identity = Space(np.zeros(width, np.float32), np.eye(width, dtype=np.float32), False)
        self._features = nystroem_features(points, _LABELS_PER_CLASS, identity)
        # Every sample is the start of this one order, so it changes little between fits.
        self._shuffled = np.random.default_rng(0).permutation(len(points))

    def fit(self, known: Known) -> Fit:
        count, classes = known.classes.max() + 1, known.classes
        pool = self._shuffled[classes[self._shuffled] < 0][:_POOL_SIZE]
        rows = self._fitted_rows(known)
        predicted, confidence, *_ = empty = Fit.empty(len(classes))
        if not count:
            return empty._replace(suggested=self._suggest(pool, rows, None))

        # A lone class is set against all else, which an image is until labels say otherwise.
        prior = self._prior(rows, classes) if count > 1 else np.array([0.0, 1.0])
        negatives = {k: self._points[v[-_MAX_NEGATIVES:]] for k, v in known.rejected.items()}
        points, targets = self._points[rows], classes[rows]
        # A class's n bulk labels weigh as much as √n others. They are alike, and some are wrong.
        in_bulk = np.bincount(targets, known.in_bulk[rows]).clip(1)
        importance = np.where(known.in_bulk[rows], in_bulk[targets] ** -0.5, 1).astype(np.float32)
        scores, held_out = fit_least_squares(
            self._features, points, targets, prior, negatives, importance
        )
        held_out, is_trusted = LEAST_SQUARES_WEIGHT * held_out, ~known.in_bulk[rows]
        scale = 1.0
        if count > 1 and is_trusted.any():
            scale = inverse_temperature(held_out[is_trusted], classes[rows[is_trusted]])

        place = np.full(len(classes), -1)
        place[rows] = np.arange(len(rows))
        barred = np.array(
            [(row, k) for k, some in known.rejected.items() for row in some.tolist()], int
        ).reshape(-1, 2)
        belief = np.zeros(len(classes), np.float32)
        for part in gen_batches(len(classes), _CHUNK):
            logits, is_fitted = LEAST_SQUARES_WEIGHT * scores(self._points[part]), place[part] >= 0
            logits[is_fitted] = held_out[place[part][is_fitted]]
            probabilities = special.softmax(np.float32(scale) * logits, 1)[:, :count]
            belief[part] = probabilities[np.arange(len(logits)), classes[part]]
            # The other classes keep their probabilities, so a rejected image comes late in theirs.
            here = barred[(part.start <= barred[:, 0]) & (barred[:, 0] < part.stop)]
            probabilities[here[:, 0] - part.start, here[:, 1]] = 0
            confidence[part] = probabilities.max(1)
            is_likely = confidence[part] > _LEAST_PROBABILITY / count
            predicted[part] = np.where(is_likely, probabilities.argmax(1), -1)

        uncertain = None
        if count > 1 and len(pool):
            logits = LEAST_SQUARES_WEIGHT * scores(self._points[pool])
            uncertain = special.softmax(scale * logits, 1)
        return Fit(
            predicted,
            confidence,
            _recalls(known, predicted),
            _disputed(classes, confidence, belief),
            self._suggest(pool, rows, uncertain),
        )

    def _prior(self, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Returns the class prior [K], which is even unless one class dominates the set."""
        sample = self._points[self._shuffled[:_POOL_SIZE]]
        nearest = classes[rows[Index(self._points[rows]).nearest(sample, 1)[1][:, 0]]]
        shares = np.bincount(nearest, minlength=classes.max() + 1) / len(nearest)
        evidence = _MOST_UNEVEN * imbalance_evidence(shares)
        return evidence * shares + (1 - evidence) / len(shares)

    def _fitted_rows(self, known: Known) -> np.ndarray:
        """Returns up to `_MAX_FITTED` labelled rows. Large classes lose some, bulk ones first."""
        rows = self._shuffled[known.classes[self._shuffled] >= 0]
        rows = rows[np.lexsort([known.in_bulk[rows], known.classes[rows]])]
        ranks = np.arange(len(rows)) - np.searchsorted(known.classes[rows], known.classes[rows])
        return rows[np.argsort(ranks, kind="stable")[:_MAX_FITTED]]

    def _suggest(
        self, pool: np.ndarray, labelled: np.ndarray, probabilities: np.ndarray | None
    ) -> np.ndarray:
        count = min(_SUGGESTED, len(self._points) // 5 + 1)
        return pool[most_useful(self._points[pool], self._points[labelled], probabilities, count)]


def _recalls(known: Known, predicted: np.ndarray) -> list[float | None]:
    rows, count = np.flatnonzero((known.classes >= 0) & ~known.in_bulk), known.classes.max() + 1
    classes = known.classes[rows]
    totals = np.bincount(classes, minlength=count)
    hits = np.bincount(classes, predicted[rows] == classes, count)
    pairs = zip(hits, totals, strict=True)
    return [float(right / n) if n > 1 and count > 1 else None for right, n in pairs]


def _disputed(classes: np.ndarray, confidence: np.ndarray, belief: np.ndarray) -> np.ndarray:
    """`belief` is the probability [N] of each image's own label."""
    rows = np.flatnonzero((classes >= 0) & (confidence > _DISPUTING_ODDS * belief))
    rows = rows[np.bincount(classes[classes >= 0])[classes[rows]] >= _FEWEST_TO_DISPUTE]
    return rows[np.argsort(belief[rows] / confidence[rows], kind="stable")]
