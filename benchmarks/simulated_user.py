"""Counts the images that three simulated users label, at 90% precision, with 500 decisions each.

A decision is one action in the page: a label for one image, a name for a cluster, or accepting one
range of a page of predictions. The users see the public labels of what they look at,
and make no mistakes of their own. Give the `--out` of `benchmarks.long_tail`.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.labelling.learner import Fit, Known, Learner
from tf_equivariant.report.overview import OVERVIEW_FILE, Overview

PRECISION = 0.9
PAGE_SIZE = 200
# The user labels this share of the decisions' worth of suggestions first.
SUGGESTED_SHARE = 0.3
# The decisions between two refits. The page refits after each, which would only take longer here.
ROUND = 10
# A shorter range is not worth a decision, so the first image gets its right label instead.
FEWEST_ACCEPTED = 3
# A user who minds only the total still accepts no range that is less precise than this.
LEAST_PRECISION = 0.8


def one_by_one(truth: np.ndarray, decisions: int, seed: int) -> np.ndarray:
    """Each user returns a label [N] for each image, or −1."""
    labels, rows = np.full(len(truth), -1), np.random.default_rng(seed).permutation(len(truth))
    labels[rows[:decisions]] = truth[rows[:decisions]]
    return labels


def naming_clusters(
    truth: np.ndarray, clusters: np.ndarray, decisions: int, each: bool
) -> np.ndarray:
    """Names the purest clusters: `each` one that is pure enough, or all that the total allows."""
    labels, members = np.full(len(truth), -1), [np.flatnonzero(clusters == k) for k in {*clusters}]
    purity = [np.bincount(truth[rows]).max() / len(rows) for rows in members]
    right = named = 0.0
    for number in np.argsort(purity)[::-1][:decisions]:
        rows = members[number]
        right, named = right + purity[number] * len(rows), named + len(rows)
        if (purity[number] if each else right / named) < PRECISION:
            break
        labels[rows] = np.bincount(truth[rows]).argmax()
    return labels


class BulkUser:
    """Labels some suggestions, and then accepts predictions, a class and a page at a time.

    With `each`, every range that is accepted is precise enough; otherwise only the total need be.
    """

    def __init__(self, learner: Learner, truth: np.ndarray, each: bool) -> None:
        self.learner, self.truth, self.each = learner, truth, each
        self.labels, self.in_bulk = np.full(len(truth), -1), np.zeros(len(truth), bool)

    def work(self, decisions: int) -> np.ndarray:
        singly = int(SUGGESTED_SHARE * decisions) // ROUND * ROUND
        for _ in range(singly // ROUND):
            rows = self._fit()[0].suggested[:ROUND]
            self.labels[rows] = self.truth[rows]
        # How far a class's last pages bore out their confidences, which a person remembers too.
        trust = np.ones(self.truth.max() + 1)
        for start in range(singly, decisions, ROUND):
            fit, classes = self._fit()
            pages = [self._page(fit, number) for number in range(len(classes))]
            promise = np.array([fit.confidence[page].sum() for page in pages])
            for best in np.argsort(-trust[classes] * promise)[: min(ROUND, decisions - start)]:
                if len(pages[best]):
                    accepted = self._decide(pages[best], classes[best])
                    trust[classes[best]] = (trust[classes[best]] + accepted / promise[best]) / 2
        return self.labels

    def _fit(self) -> tuple[Fit, np.ndarray]:
        classes, numbers = np.unique(np.append(self.labels, -1), return_inverse=True)
        return self.learner.fit(Known(numbers[:-1] - 1, self.in_bulk, {})), classes[1:]

    def _page(self, fit: Fit, number: int) -> np.ndarray:
        rows = np.flatnonzero((fit.predicted == number) & (self.labels < 0))
        return rows[np.argsort(-fit.confidence[rows])[:PAGE_SIZE]]

    def _decide(self, page: np.ndarray, label: int) -> int:
        """Accepts the longest good range; or if that is short, labels the first image rightly."""
        right, given = self.truth[page] == label, self.labels >= 0
        starts, ends = np.triu_indices(len(page))
        sums, lengths = np.append(0, np.cumsum(right)), ends + 1 - starts
        hits = sums[ends + 1] - sums[starts]
        spare = np.sum(self.labels == self.truth) - PRECISION * given.sum()
        is_good = (hits >= LEAST_PRECISION * lengths) & (hits + spare >= PRECISION * lengths)
        is_good = hits >= PRECISION * lengths if self.each else is_good
        best = np.argmax(lengths := lengths * (is_good & right[starts] & right[ends]))
        rows = page[starts[best] : ends[best] + 1]
        if lengths[best] < FEWEST_ACCEPTED:
            rows, label = page[:1], self.truth[page[0]]
        self.labels[rows], self.in_bulk[rows] = label, len(rows) > 1
        return len(rows)


def simulate(arguments: argparse.Namespace) -> dict[str, np.ndarray]:
    folder, decisions = arguments.results / "explored", arguments.decisions
    overview, truth = (
        Overview.read(folder / OVERVIEW_FILE),
        np.load(arguments.results / "labels.npy"),
    )
    clusters, learner = overview.placement.cluster, Learner(overview.images.values[:])
    return {
        "One by one": one_by_one(truth, decisions, seed=0),
        "Names each cluster that is 90% pure": naming_clusters(truth, clusters, decisions, True),
        "Names clusters while the total is 90%": naming_clusters(truth, clusters, decisions, False),
        "Accepts ranges that are 90% right": BulkUser(learner, truth, True).work(decisions),
        "Accepts ranges while the total is 90%": BulkUser(learner, truth, False).work(decisions),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.simulated_user", description=__doc__)
    parser.add_argument("results", type=Path, help="holds labels.npy and explored/")
    parser.add_argument("--decisions", type=int, default=500)
    arguments = parser.parse_args()
    truth, lines = np.load(arguments.results / "labels.npy"), []
    for user, labels in simulate(arguments).items():
        given = labels >= 0
        precision = 100 * np.mean(labels[given] == truth[given])
        lines.append([user, f"{given.sum():,}", f"{precision:.1f}", str(len({*labels[given]}))])
    print(markdown(["The user", "Images labelled", "Precision, %", "Classes"], lines))


if __name__ == "__main__":
    with console():
        main()
