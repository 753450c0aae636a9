"""The verbs that evaluate a model or its features, export it, and serve it."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import tf_equivariant
from tf_equivariant.commands import flags
from tf_equivariant.commands.console import Outcome
from tf_equivariant.commands.flags import argument, switch, verb
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard
from tf_equivariant.core.settings import DataSettings, checked
from tf_equivariant.evaluation.probe_settings import ProbeSettings

if TYPE_CHECKING:
    from tf_equivariant.data.dataset import Dataset
    from tf_equivariant.exports.model import Model


@verb(
    argument("protocol", "PROTOCOL", "knn, linear, svm, kmeans or spectral"),
    flags.FEATURES,
    flags.label_table(", in place of the features' own labels"),
    argument("--dimensions", "N", "use only this many leading dimensions", type=int),
    argument("--repeats", "N", "seeds to average [5 to cluster, 1 to classify]", type=int),
    argument("--clusters", "K", "by default the number of classes", type=int),
    switch("--resplit", "classify on a random 6:1 split"),
    flags.SEED,
)
def evaluate(**given: Any) -> Outcome:
    """Score features against labels, by classifying or clustering."""
    found = tf_equivariant.evaluate(**given)
    scores = ", ".join(
        f"{name} {found[name]:.4f}"
        + (f" ± {found[f'{name}_std']:.4f}" if found["repeats"] > 1 else "")
        for name in ("accuracy", "nmi")
        if name in found
    )
    basis = "{rows:,} rows in {clusters} clusters"
    if "split" in found:
        basis = "{split}: {train_rows:,} and {test_rows:,} rows"
    return found, [f"{given['protocol']}: {scores} ({basis.format_map(found)})"]


@verb(flags.model_and_data(*flags.LABEL_SETTINGS), flags.settings_of(ProbeSettings()))
def probe(**given: Any) -> Outcome:
    """Train and score classifiers on a model's frozen layers."""
    own = {name: given.pop(name) for name in flags.setting_names(ProbeSettings) if name in given}
    settings = checked(ProbeSettings, own)
    model, dataset = _model_and_dataset(**given)
    from tf_equivariant.evaluation.probes import probe

    found = probe(model, dataset, settings)
    score = "{layer}, {head}: accuracy {accuracy:.4f}"
    basis = "{split}: {train_rows:,} and {test_rows:,} images; epochs: {epochs:g}"
    return found, [*map(score.format_map, found["probes"]), basis.format_map(found)]


@verb(
    flags.model_and_data("split"),
    argument("--out", "DIR", "for plots", type=Path, default="equivariance"),
    argument("--images", "N", "how many to sample", type=int, default=1_000),
)
def equivariance(out: Path, images: int, **given: Any) -> Outcome:
    """Measure and plot how well a model follows transformations."""
    if images < 1:
        raise UserError(f"--images must be at least 1, not {images}")
    guard = Guard(given["data"])
    for name in "equivariance.json", "pairs.png", "curves.png", "sweeps.png":
        guard.chosen(out / name)
    model, dataset = _model_and_dataset(**given)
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
    from tf_equivariant.evaluation import equivariance

    measure, describe, plots = {
        "homography": (equivariance.measure_decoding, _homography_lines, "pairs.png"),
        "affine": (equivariance.measure_equivariance, _affine_lines, "curves.png, sweeps.png"),
        "isometry": (equivariance.measure_poses, _pose_lines, "curves.png, sweeps.png"),
    }[kind]
    found = measure(model, dataset.sample(images), out)
    return found, [*describe(found), f"Wrote {plots} and equivariance.json in {out}"]


@verb(
    argument("source", "RUN_DIR", "a run folder, finished or not; with --litert, also an export"),
    argument("--export-dir", "DIR", "by default where the trainer exports", type=Path),
    argument(
        "--litert",
        "NAME.tflite",
        "write a LiteRT model; then a SavedModel only with --export-dir",
        type=Path,
    ),
    switch("--int8", "give the LiteRT model 8-bit weights"),
)
def export(source: str, export_dir: Path | None, litert: Path | None, int8: bool) -> Outcome:
    """Export a run's newest checkpoint as a SavedModel, or for LiteRT."""
    from tf_equivariant.exports.litert import check_litert_name, export_litert
    from tf_equivariant.exports.manifest import MANIFEST, find_version, versions
    from tf_equivariant.training.run_folder import RunFolder

    if int8 and not litert:
        raise UserError("--int8 is for a LiteRT model; give --litert NAME.tflite too")
    run = RunFolder(Path(source))
    if litert:
        check_litert_name(litert)
    is_export = not run.config_file.is_file() and bool(
        versions(run.path) or (run.path / MANIFEST).is_file()
    )
    if is_export and (export_dir or not litert):
        raise UserError(f"{source} is not a run folder, but an export, which takes only --litert")
    found, lines = dict[str, Any](), []
    with TemporaryDirectory() as scratch:
        if is_export:
            version = find_version(run.path)
        else:
            run.record()  # Refuses any other folder before TensorFlow loads.
            from tf_equivariant.training.trainer import export_run

            # A server may be watching the run's export folder, so a conversion adds nothing there.
            version = export_run(run.path, export_dir or (Path(scratch) if litert else None))
        if export_dir or not litert:
            found, lines = {"export": str(version.resolve())}, [f"Export: {version}"]
        if litert:
            found |= export_litert(version, litert, int8)
            lines.append(
                f"LiteRT: {litert} ({found['bytes'] / 1e6:.1f} MB), from {found['dtype']} images "
                f"{found['shape']} to {', '.join(found['outputs'])}"
            )
    return found, lines


@verb(
    argument("model", "MODEL", "an export folder, or one version in it", type=Path),
    argument("--out", "DIR", "for the two files", type=Path, default="serving"),
    argument("--name", "NAME", "the model's name in URLs; by default its folder's"),
)
def serving_config(**given: Any) -> Outcome:
    """Configure TF Serving, and print the commands that start it."""
    from tf_equivariant.exports.serving import write_serving_config

    made = write_serving_config(**given)
    return made, [
        f"Wrote models.config and batching.config in {given['out']}. "
        "Start either of these; both serve this machine only.",
        f"  {made['docker']}",
        f"    The model is then at {made['url']}",
        f"  {made['server']}",
        f"    The model is then at {made['server_url']}",
    ]


def _model_and_dataset(model: str, **reading: Any) -> tuple["Model", "Dataset"]:
    settings = checked(DataSettings, {"split": "all", **reading})
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.exports.model import loaded

    opened = loaded(model)
    return opened, load_dataset(settings, opened.manifest.image)


def _homography_lines(found: dict[str, Any]) -> list[str]:
    line = (
        "corner error {corner_error_px:.2f} px (median {median_corner_error_px:.2f}; "
        "{within_3_px:.1%} within 3 px), "
        "geodesic distance {geodesic_distance:.3f}, rotation accuracy {turn_accuracy:.3f}"
    )
    return [f"{name.replace('_', ' ')}: {line.format_map(s)}" for name, s in found["pairs"].items()]


def _affine_lines(found: dict[str, Any]) -> list[str]:
    lines = [
        f"{name}: slope {curve['slope']:.2f}, error {curve['error']:.3f}"
        for name, curve in found["parameters"].items()
        if curve["slope"] is not None
    ]
    total = "all five: error {error:.3f} ({error_if_invariant:.3f} if invariant)"
    return [*lines, total.format_map(found)]


def _pose_lines(found: dict[str, Any]) -> list[str]:
    return [
        f"pose: median error {found['error']:.1f}° and {found['centre_error_px']:.2f} px; "
        f"{found['sure']:.1%} are confident",
        f"features: median change {found['feature_change']:.3f}; "
        f"{found['finds_original']:.1%} have their original as nearest neighbour",
    ]
