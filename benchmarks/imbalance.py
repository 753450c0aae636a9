"""Compares `classify` with logistic regression, on balanced and on class-imbalanced sets."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.tables import markdown
from tf_equivariant import classify
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.features.tables import with_labels

# The majority class's share of a resampled set.
_DOMINANT_SHARE = 0.9
# The images in a set that is resampled with repeats: about as many as the sets have.
_RESAMPLED_SIZE = 2_000
# A budget is left out if it would label more than this share of a set.
_MOST_LABELLED = 0.9
_FIVE_PER_CLASS = "5 a class"


def resampled(labels: np.ndarray, random: np.random.Generator, repeats: bool) -> np.ndarray:
    """Returns rows of which 90% are of one class, drawn from the larger half of the classes.

    Without `repeats`, that class's own size limits the set to a few hundred images.
    """
    counts = np.bincount(labels)
    dominant = labels == random.choice(np.flatnonzero(counts >= np.median(counts)))
    common = np.flatnonzero(dominant)
    if repeats:
        common = random.choice(common, round(_DOMINANT_SHARE * _RESAMPLED_SIZE))
    rare_count = round(len(common) * (1 - _DOMINANT_SHARE) / _DOMINANT_SHARE)
    return np.concatenate([common, random.permutation(np.flatnonzero(~dominant))[:rare_count]])


def draw_labels(labels: np.ndarray, budget: str, random: np.random.Generator) -> np.ndarray:
    """Returns the rows to label, which hold two classes or more."""
    if budget == _FIVE_PER_CLASS:
        members = (np.flatnonzero(labels == label) for label in np.unique(labels))
        return np.concatenate([random.permutation(each)[:5] for each in members])
    while len(np.unique(labels[rows := random.permutation(len(labels))[: int(budget)]])) < 2:
        pass
    return rows


def compare(values: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> list[float]:
    """Returns, in percent, both methods' accuracy and mean recall, and the printed one's error."""
    rest = np.setdiff1d(np.arange(len(labels)), rows)
    truth = labels[rest]

    def scores(predicted: np.ndarray) -> list[float]:
        recalls = [np.mean(predicted[truth == label] == label) for label in np.unique(truth)]
        return [100 * np.mean(predicted == truth), 100 * np.mean(recalls)]

    given = labels.copy()
    given[rest] = -1
    found, standardised = classify(values, labels=given), StandardScaler().fit_transform(values)
    baseline = LogisticRegression(max_iter=1_000).fit(standardised[rows], labels[rows])
    ours, printed = scores(found["label"][rest]), found["cross_validated_accuracy"]
    error = np.nan if printed is None else abs(100 * printed - ours[0])
    return [*ours, *scores(baseline.predict(standardised[rest])), error]


def measure(
    values: np.ndarray, labels: np.ndarray, budgets: list[str], draws: int, seed: int
) -> Iterator[list[str]]:
    """Yields a line of the table for each form of a set and each budget."""
    forms: dict[str, bool | None] = {"as it is": None}
    if np.bincount(labels).max() < len(labels) / 2:
        forms |= {"90%": False, "90%, with repeats": True}
    for form, repeats in forms.items():
        for budget in budgets + [_FIVE_PER_CLASS] * (repeats is None):
            random, found = np.random.default_rng(seed), []
            for _ in range(draws):
                part = slice(None) if repeats is None else resampled(labels, random, repeats)
                if budget == _FIVE_PER_CLASS or int(budget) <= _MOST_LABELLED * len(labels[part]):
                    rows = draw_labels(labels[part], budget, random)
                    found.append(compare(values[part], labels[part], rows))
            if len(found) == draws:
                *scores, errors = np.transpose(found)
                ours, theirs = (
                    "{:.1f} / {:.1f}".format(*x) for x in np.mean(scores, 1).reshape(2, 2)
                )
                printed = errors[~np.isnan(errors)]
                error = f"{printed.mean():.1f} ({len(printed)} of {draws})" if len(printed) else ""
                yield [form, budget, ours, theirs, error]


def main() -> None:
    parser = Parser("python -m benchmarks.imbalance", description=__doc__)
    parser.add_argument(
        "sets", nargs="+", metavar="FEATURES[:LABELS]", help="a feature file, and its true labels"
    )
    parser.add_argument("--budgets", nargs="+", default=["30", "100", "1000"])
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    lines = []
    for each in arguments.sets:
        file, _, table = each.partition(":")
        features = with_labels(file, table or None)
        values, labels = features.values[:], np.asarray(features.catalog.labels)
        found = measure(values, labels, arguments.budgets, arguments.draws, arguments.seed)
        lines += [[Path(file).parent.name, *line] for line in found]
    headings = [
        "Set",
        "",
        "Labels",
        "`classify`",
        "Logistic regression",
        "Error of the printed accuracy",
    ]
    print(markdown(headings, lines))


if __name__ == "__main__":
    with console():
        main()
