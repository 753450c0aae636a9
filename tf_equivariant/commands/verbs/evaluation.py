"""The verbs that score features against labels, and a model by how it follows transformations."""

from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_equivariant.commands.console import Outcome, Run
from tf_equivariant.commands.flags import (
    LABEL_SETTINGS,
    add_features,
    add_model_and_data,
    add_seed,
    add_settings,
    setting_names,
)
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard
from tf_equivariant.core.settings import DataSettings, checked
from tf_equivariant.evaluation.probe_settings import ProbeSettings

if TYPE_CHECKING:
    from tf_equivariant.data.dataset import Dataset
    from tf_equivariant.exports.model import Model


def evaluate(parser: ArgumentParser) -> Run:
    """Score features against labels, by classifying or clustering."""
    add = parser.add_argument
    add("protocol", metavar="PROTOCOL", help="knn, linear, svm, kmeans or spectral")
    add_features(parser)
    add("--dimensions", type=int, metavar="N", help="use only this many leading dimensions")
    add("--repeats", type=int, metavar="N", help="seeds to average [5 to cluster, 1 to classify]")
    add("--clusters", type=int, metavar="K", help="by default the number of classes")
    add("--resplit", action="store_true", help="classify on a random 6:1 split")
    add_seed(parser)

    def run(**flags: Any) -> Outcome:
        from tf_equivariant import evaluate

        found = evaluate(**flags)
        scores = ", ".join(
            f"{name} {found[name]:.4f}"
            + (f" ± {found[f'{name}_std']:.4f}" if found["repeats"] > 1 else "")
            for name in ("accuracy", "nmi")
            if name in found
        )
        basis = "{rows:,} rows in {clusters} clusters"
        if "split" in found:
            basis = "{split}: {train_rows:,} and {test_rows:,} rows"
        return found, [f"{flags['protocol']}: {scores} ({basis.format_map(found)})"]

    return run


def probe(parser: ArgumentParser) -> Run:
    """Train and score classifiers on a model's frozen layers."""
    add_model_and_data(parser, *LABEL_SETTINGS)
    add_settings(parser, ProbeSettings())

    def run(**flags: Any) -> Outcome:
        given = {name: flags.pop(name) for name in setting_names(ProbeSettings) if name in flags}
        settings = checked(ProbeSettings, given)
        model, dataset = _model_and_dataset(**flags)
        from tf_equivariant.evaluation.probes import probe

        found = probe(model, dataset, settings)
        score = "{layer}, {head}: accuracy {accuracy:.4f}"
        basis = "{split}: {train_rows:,} and {test_rows:,} images; epochs: {epochs:g}"
        return found, [*map(score.format_map, found["probes"]), basis.format_map(found)]

    return run


def equivariance(parser: ArgumentParser) -> Run:
    """Measure and plot how well a model follows transformations."""
    add = parser.add_argument
    add_model_and_data(parser, "split")
    add("--out", type=Path, default="equivariance", metavar="DIR", help="for plots [equivariance]")
    add("--images", type=int, default=1_000, metavar="N", help="how many to sample [1000]")

    def run(out: Path, images: int, **flags: Any) -> Outcome:
        if images < 1:
            raise UserError(f"--images must be at least 1, not {images}")
        guard = Guard(flags["data"])
        for name in "equivariance.json", "pairs.png", "curves.png", "sweeps.png":
            guard.chosen(out / name)
        model, dataset = _model_and_dataset(**flags)
        kind = model.manifest.description.decodes
        if kind == "registration":
            raise UserError(
                "this verb cannot score an aligner; "
                "run python -m benchmarks.alignment in the project's source folder"
            )
        if not kind:
            raise UserError(
                f"this {model.manifest.method} model decodes no transformations; "
                "give one from trainers.posefree, aeae, aetv1 or aetv2"
            )
        scorers = {
            "homography": _score_homographies,
            "affine": _score_affine,
            "isometry": _score_poses,
        }
        return scorers[kind](model, dataset.sample(images), out)

    return run


def _model_and_dataset(model: str, **reading: Any) -> tuple["Model", "Dataset"]:
    settings = checked(DataSettings, {"split": "all", **reading})
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.exports.model import loaded

    opened = loaded(model)
    return opened, load_dataset(settings, opened.manifest.image)


def _score_homographies(model: "Model", dataset: "Dataset", out: Path) -> Outcome:
    from tf_equivariant.evaluation.equivariance import measure_decoding

    found = measure_decoding(model, dataset, out)
    line = (
        "corner error {corner_error_px:.2f} px (median {median_corner_error_px:.2f}; "
        "{within_3_px:.1%} within 3 px), "
        "geodesic distance {geodesic_distance:.3f}, rotation accuracy {turn_accuracy:.3f}"
    )
    return found, [
        *(f"{name.replace('_', ' ')}: {line.format_map(s)}" for name, s in found["pairs"].items()),
        f"Wrote pairs.png and equivariance.json in {out}",
    ]


def _score_affine(model: "Model", dataset: "Dataset", out: Path) -> Outcome:
    from tf_equivariant.evaluation.equivariance import measure_equivariance

    found = measure_equivariance(model, dataset, out)
    return found, [
        *(
            f"{name}: slope {curve['slope']:.2f}, error {curve['error']:.3f}"
            for name, curve in found["parameters"].items()
            if curve["slope"] is not None
        ),
        "all five: error {error:.3f} ({error_if_invariant:.3f} if invariant)".format_map(found),
        f"Wrote curves.png, sweeps.png and equivariance.json in {out}",
    ]


def _score_poses(model: "Model", dataset: "Dataset", out: Path) -> Outcome:
    from tf_equivariant.evaluation.equivariance import measure_poses

    found = measure_poses(model, dataset, out)
    return found, [
        f"pose: median error {found['error']:.1f}° and {found['centre_error_px']:.2f} px; "
        f"{found['sure']:.1%} are confident",
        f"features: median change {found['feature_change']:.3f}; "
        f"{found['finds_original']:.1%} have their original as nearest neighbour",
        f"Wrote curves.png, sweeps.png and equivariance.json in {out}",
    ]
