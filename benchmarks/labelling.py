"""Scores few-shot classification, active learning, label-noise detection and novelty detection.

Those are `classify`, `suggest`, `audit` and `assign`. It also checks the exported classifier.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import tf_equivariant as tfe
from benchmarks.tables import markdown, mean_and_deviation
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow

_SEEDS = 5
# The rounds of active learning. Each labels as many images as there are classes.
_ROUNDS = 5
Row = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Study:
    """One set, seen by one model, which has trained on the `known` four fifths of it."""

    folder: Path
    values: np.ndarray  # the known images' features [N, D]
    labels: np.ndarray  # [N]

    @property
    def classes(self) -> int:
        return len(np.unique(self.labels))

    def given(self, rows: np.ndarray) -> np.ndarray:
        """Returns labels [N] that are unknown but in these rows."""
        return np.where(np.isin(np.arange(len(self.labels)), rows), self.labels, -1)


def lay_out(source: Path, folder: Path) -> np.ndarray:
    """Links a set's files, shuffled and flat, in `known` and `new`; returns the first's labels."""
    files = sorted(source.glob("*/*"))
    files = [files[row] for row in np.random.default_rng(0).permutation(len(files))]
    known = 4 * len(files) // 5
    for place, file in enumerate(files):
        link = folder / ("known" if place < known else "new") / f"{place:05d}{file.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(file.resolve())
    return np.unique([file.parent.name for file in files[:known]], return_inverse=True)[1]


def prepare(source: Path, out: Path, method: str, steps: int) -> Study:
    labels, images = lay_out(source, out / source.name), out / source.name / "known"
    folder = out / source.name / f"{method}-{steps}"
    if not (features := folder / "known.npz").exists():
        places: dict[str, Any] = {"run_dir": folder / "run", "export_dir": folder / "model"}
        tfe.train(images, method, steps=steps, image_size=(32, 32), **places)
        tfe.embed(folder / "model", images, features)
    return Study(folder, np.load(features)["features"], labels)


def few_labels(study: Study) -> Row:
    """Returns the accuracy on the unlabelled images, from five labels a class on average.

    Each seed takes a random four fifths of the known images, since `suggest` is not random.
    """
    found: dict[str, list[float]] = {}
    for seed in range(_SEEDS):
        random, budget = np.random.default_rng(seed), _ROUNDS * study.classes
        part = random.permutation(len(study.labels))[: 4 * len(study.labels) // 5]
        own = dataclasses.replace(study, values=study.values[part], labels=study.labels[part])
        draws = [random.permutation(len(part))[:budget] for _ in range(2)]
        scores: dict[str, Any] = {
            "Random picks, logistic regression": np.mean([_linear(own, rows) for rows in draws]),
            "Random picks, `classify`": np.mean([_accuracy(own, rows) for rows in draws]),
            "`suggest` at once, `classify`": _accuracy(own, _suggested(own, budget, 1)),
            "`suggest` in five rounds": _accuracy(own, _suggested(own, budget, _ROUNDS)),
        }
        for name, score in scores.items():
            found.setdefault(name, []).append(100 * float(score))
    return {name: mean_and_deviation(scores, 1) for name, scores in found.items()}


def _suggested(study: Study, budget: int, rounds: int) -> np.ndarray:
    rows = np.zeros(0, int)
    for _ in range(rounds):
        more = tfe.suggest(study.values, count=budget // rounds, labels=study.given(rows))["id"]
        rows = np.append(rows, more.astype(int))
    return rows


def _accuracy(study: Study, rows: np.ndarray) -> float:
    found = tfe.classify(study.values, labels=study.given(rows))["label"]
    return np.delete(found == study.labels, rows).mean()


def _linear(study: Study, rows: np.ndarray) -> float:
    values = StandardScaler().fit_transform(study.values)
    fitted = LogisticRegression(max_iter=1_000).fit(values[rows], study.labels[rows])
    return fitted.score(np.delete(values, rows, 0), np.delete(study.labels, rows))


def wrong_labels(study: Study) -> Row:
    """Changes 5% of the labels at random; returns the share of those in `audit`'s first tenth."""
    found, count = [], len(study.labels)
    for seed in range(_SEEDS):
        random, labels = np.random.default_rng(seed), study.labels.copy()
        wrong = random.permutation(count)[: count // 20]
        labels[wrong] += random.integers(1, study.classes, len(wrong))
        ranked = tfe.audit(study.values, labels=labels % study.classes)["id"].astype(int)
        found.append(100 * np.isin(wrong, ranked[: count // 10]).mean())
    return {"Changed labels in `audit`'s first tenth": mean_and_deviation(found, 1)}


def outliers(study: Study, names: Sequence[str]) -> Row:
    """Returns the share of each set's new images that this set's clusters flag as outliers."""
    folder, row = study.folder, {}
    if not (folder / "clusters").exists():
        tfe.cluster(folder / "known.npz", folder / "clusters", study.classes)
    for name in names:
        if not (features := folder / f"new-{name}.npz").exists():
            tfe.embed(folder / "model", folder.parents[1] / name / "new", features)
        row[f"Flagged of new {name}"] = _share(tfe.assign(folder / "clusters", features)["outlier"])
    noise = 5 * np.random.default_rng(0).random((32, 32))
    frames = np.linspace(0, 250, 100)[:, None, None] + noise
    blanks = tfe.embed(folder / "model", frames.astype(np.uint8))
    return row | {
        "Flagged of blank frames": _share(tfe.assign(folder / "clusters", blanks)["outlier"])
    }


def exported(study: Study) -> Row:
    """Returns how often the exported classifier gives the label that `classify` does."""
    from tests.helpers import run_in_cpp

    labels = study.given(_suggested(study, _ROUNDS * study.classes, 1))
    folder, images = study.folder, study.folder.parent / "known"
    wanted = tfe.classify(folder / "known.npz", labels=labels, export_dir=folder / "classifier")
    names = wanted["label"][labels < 0].astype(str)
    files = np.array([(images / name).read_bytes() for name in wanted["id"][labels < 0]], object)
    calls = [("predict_bytes", {"image_bytes": part}) for part in np.array_split(files, 20)]
    served = np.concatenate([each["label"] for each in run_in_cpp(Path(wanted["export"]), calls)])
    return {
        "`predict` agrees": _share(
            tfe.predict(wanted["export"], images)["label"][labels < 0] == names
        ),
        "The C++ loader agrees": _share(served.astype(str) == names),
    }


def _share(flags: np.ndarray) -> str:
    return f"{100 * np.mean(flags):.1f}"


def main() -> None:
    parser = Parser("python -m benchmarks.labelling", description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, help="folders with a folder for each class")
    parser.add_argument("--method", default="aetv2")
    parser.add_argument("--steps", type=int, default=100, help="0 for the untrained encoder")
    parser.add_argument("--out", type=Path, default="runs/labelling", help="keeps the models")
    arguments = parser.parse_args()
    prepare_tensorflow()
    names = [source.name for source in arguments.sets]
    studies = [prepare(s, arguments.out, arguments.method, arguments.steps) for s in arguments.sets]
    columns = [
        few_labels(study) | wrong_labels(study) | outliers(study, names) | exported(study)
        for study in studies
    ]
    print(markdown(["%", *names], ([row, *(each[row] for each in columns)] for row in columns[0])))


if __name__ == "__main__":
    with console():
        main()
