"""The verbs that score an export by running it on data."""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_equivariant.commands.console import MODEL_HELP, Outcome, Run
from tf_equivariant.commands.flags import (
    DATA_HELP,
    EVERY_SPLIT,
    TABLE_COLUMNS,
    add_settings,
    given_settings,
)
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard
from tf_equivariant.core.settings import DataSettings, checked
from tf_equivariant.evaluation.probe_settings import ProbeSettings

if TYPE_CHECKING:
    from tf_equivariant.data.dataset import Dataset
    from tf_equivariant.exports.model import Model


def probe(parser: ArgumentParser) -> Run:
    """Train and score classifiers on a model's frozen layers."""
    _declare_inputs(
        parser, ("labels", *TABLE_COLUMNS, "data_dir", "intensity_range", "strict", "keep_masks")
    )
    add_settings(parser, ProbeSettings())

    def run(arguments: Namespace) -> Outcome:
        given = given_settings(arguments, dataclasses.asdict(ProbeSettings()))
        settings = checked(ProbeSettings, given)
        model, dataset = _inputs(arguments)
        from tf_equivariant.evaluation import probes

        found = probes.probe(model, dataset, settings)
        return found, [
            *("{layer}, {head}: accuracy {accuracy:.4f}".format_map(p) for p in found["probes"]),
            "{split}: {train_rows:,} and {test_rows:,} images; epochs: {epochs:g}".format_map(
                found
            ),
        ]

    return run


def equivariance(parser: ArgumentParser) -> Run:
    """Measure and draw how well a model follows transformations."""
    _declare_inputs(parser, ("split", "data_dir", "intensity_range"))
    parser.add_argument("--out", type=Path, default="equivariance", help="a folder [equivariance]")
    parser.add_argument("--images", type=int, default=1_000, help="how many to sample [1000]")

    def run(arguments: Namespace) -> Outcome:
        if arguments.images < 1:
            raise UserError(f"--images must be at least 1, not {arguments.images}")
        guard, out = Guard(arguments.data), arguments.out
        for name in "equivariance.json", "pairs.png", "curves.png", "sweeps.png":
            guard.chosen(out / name)
        model, dataset = _inputs(arguments)
        if (kind := model.manifest.description.decodes) == "registration":
            raise UserError("an aligner is scored by python -m benchmarks.alignment, in the source")
        if not kind:
            raise UserError(
                f"this {model.manifest.method} model decodes no transformations; "
                "give one from trainers.posefree, aeae, aetv1 or aetv2"
            )
        measure = {"homography": _of_homographies, "affine": _of_affine, "isometry": _of_poses}[
            kind
        ]
        return measure(model, dataset.sample(arguments.images), out)

    return run


def _of_homographies(model: "Model", dataset: "Dataset", out: Path) -> Outcome:
    from tf_equivariant.evaluation.equivariance import measure_decoding

    found = measure_decoding(model, dataset, out)
    line = (
        "corner error {corner_error_px:.2f} px (median {median_corner_error_px:.2f}; "
        "{within_3_px:.1%} within 3), "
        "geodesic distance {geodesic_distance:.3f}, turn accuracy {turn_accuracy:.3f}"
    )
    return found, [
        *(f"{name.replace('_', ' ')}: {line.format_map(s)}" for name, s in found["pairs"].items()),
        f"Wrote pairs.png and equivariance.json in {out}",
    ]


def _of_affine(model: "Model", dataset: "Dataset", out: Path) -> Outcome:
    from tf_equivariant.evaluation.equivariance import measure_equivariance

    found: dict[str, Any] = measure_equivariance(model, dataset, out)
    return found, [
        *(
            f"{name}: slope {curve['slope']:.2f}, error {curve['error']:.3f}"
            for name, curve in found["parameters"].items()
            if curve["slope"] is not None
        ),
        "all five: error {error:.3f} ({error_if_invariant:.3f} if invariant)".format_map(found),
        f"Wrote curves.png, sweeps.png and equivariance.json in {out}",
    ]


def _of_poses(model: "Model", dataset: "Dataset", out: Path) -> Outcome:
    from tf_equivariant.evaluation.equivariance import measure_poses

    found = measure_poses(model, dataset, out)
    lines = [
        "pose: median error {error:.1f}° and {centre_error_px:.2f} px; {sure:.1%} are sure",
        "features: median change {feature_change:.3f}; {finds_original:.1%} find their original",
    ]
    return found, [
        *(line.format_map(found) for line in lines),
        f"Wrote curves.png, sweeps.png and equivariance.json in {out}",
    ]


def _declare_inputs(parser: ArgumentParser, data_settings: Collection[str]) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--data", required=True, help=DATA_HELP)
    add_settings(parser, EVERY_SPLIT, data_settings)


def _inputs(arguments: Namespace) -> tuple["Model", "Dataset"]:
    given = given_settings(arguments, dataclasses.asdict(EVERY_SPLIT))
    settings = checked(DataSettings, {"split": "all", **given})
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.exports.model import loaded

    model = loaded(arguments.model)
    return model, load_dataset(settings, model.manifest.image)


VERBS = (probe, equivariance)
