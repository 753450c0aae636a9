"""The `cluster` and `assign` jobs."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.analysis.heads import head_target
from tf_equivariant.analysis.inputs import Columns, Labels, deliver, table_path, with_labels
from tf_equivariant.analysis.naming import earlier_clusters, inherit, named
from tf_equivariant.analysis.partition import MOST_CLUSTERS, Partition, Placement, find_partition
from tf_equivariant.analysis.pixels import Pixels
from tf_equivariant.analysis.report.render import render_report
from tf_equivariant.analysis.report.sheets import upright_model
from tf_equivariant.artifacts.features import Features, FeatureSource, feature_files, read_features
from tf_equivariant.artifacts.model import Model
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.errors import UserError, check_seed
from tf_equivariant.paths import Guard, PathLike, as_path
from tf_equivariant.storage import staged, write_csv


def cluster(
    features: FeatureSource,
    out: PathLike | None = None,
    clusters: int | str = "auto",
    *,
    method: str | None = None,
    labels: Labels | None = None,
    previous: PathLike | bool = True,
    data: PathLike | None = None,
    model: Model | PathLike | None = None,
    export_dir: PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Groups images.

    Args:
        features: A feature file, what `embed` returned, or an array [N, D]. Its own labels, if
            any, are not used.
        out: A folder for `clusters.csv`, `report.html` and `clusters.npz`.
        clusters: How many; "auto" chooses from 2 to 20.
        method: "consensus", the default; "kmeans"; or "spectral".
        labels: As `classify` takes them. They name the clusters and show in the report, and do
            not change the groups.
        previous: The folder of an earlier clustering. Groups that persist keep their numbers and
            names. True means `out`, and False numbers them anew.
        data: Where the images are, if they have moved since `embed`.
        model: The export that made the features; by default the one that `embed` recorded. If it
            turns images upright, so does the report.
        export_dir: Where to export that model with the clusters on top, for `predict`.
        seed: Decides the starts of k-means and the map.

    Returns:
        "clusters"; "sizes" and "names", by number; "kept", the numbers that persist; "outliers";
        "method"; "silhouettes" by count; any "export"; and "out", or with no `out` the columns
        "id", "cluster", "confidence" and "outlier", and "label" if clusters have names.
    """
    check_seed(seed)
    folder = None if out is None else as_path(out, "out")
    check_clustering(clusters, folder, Guard(*feature_files(features), labels))
    saved = _earlier_file(previous, folder)
    earlier = Partition.read(saved) if saved else None
    features = _with_only(features, labels)
    target = head_target(features, model, export_dir)
    pixels = Pixels(features, data) if folder else None
    turner = upright_model(features, model) if folder else None

    count = None if clusters == "auto" else int(clusters)
    partition, method, evidence = find_partition(features, count, method, seed)
    placement, kept = partition.place(features.values), list[int]()
    if saved and earlier:
        before = earlier_clusters(earlier, saved.with_suffix(".csv"), features)
        partition, numbers, kept = inherit(partition, placement.cluster, before, earlier.names)
        placement = placement._replace(cluster=numbers[placement.cluster])
    partition = named(partition, placement.cluster, features.catalog)
    columns = _columns(features, partition, placement)
    summary = {**_summarise(partition, placement), "kept": kept}
    summary |= {"method": method, "silhouettes": evidence}

    if folder and pixels:
        page = render_report(features, partition, placement, summary, pixels, turner, seed)
        # All three are whole before the first replaces its older self.
        with (
            staged(folder / "report.html") as report,
            staged(folder / "clusters.npz") as arrays,
            staged(folder / "clusters.csv") as table,
        ):
            report.write_text(page, "utf-8", "backslashreplace", "\n")
            partition.save(arrays)
            write_csv(table, columns)
    if target:
        from tf_equivariant.analysis.head_export import export_clusters

        summary["export"] = str(export_clusters(target, partition))
    return summary | ({"out": str(folder)} if folder else columns)


def check_clustering(clusters: int | str, folder: Path | None, guard: Guard) -> None:
    """Refuses what can be refused before there are features."""
    if clusters != "auto":
        if not str(clusters).isdecimal():
            raise UserError(f"--clusters must be a whole number or 'auto', not {clusters!r}")
        if int(clusters) < 2:
            raise UserError(f"--clusters must be at least 2, not {clusters}")
        if int(clusters) > MOST_CLUSTERS:
            raise UserError(f"--clusters is limited to {MOST_CLUSTERS}; got {clusters}")
    if folder:
        for name in "clusters.npz", "clusters.csv", "report.html":
            guard.chosen(folder / name)


def assign(
    clusters: PathLike, features: FeatureSource, out: PathLike | None = None
) -> dict[str, Any]:
    """Places new images in saved clusters.

    Args:
        clusters: The folder that `cluster` wrote.
        features: The new images', from the same model.
        out: A CSV for the columns of `clusters.csv`. Without it, they are returned.
    """
    saved = _saved_file(as_path(clusters, "clusters"))
    out = table_path(out, Guard(*feature_files(features), saved, saved.with_suffix(".csv")))
    partition, features = Partition.read(saved), read_features(features, labelled=False)
    features.require_fingerprint(partition.fingerprint, "the clusters")
    features.require_width(len(partition.space.mean), "the clusters")
    placement = partition.place(features.values)
    return _summarise(partition, placement) | deliver(_columns(features, partition, placement), out)


def _with_only(source: FeatureSource, labels: Labels | None) -> Features:
    if labels is not None:
        return with_labels(source, labels)
    features = read_features(source, labelled=False)
    return dataclasses.replace(features, catalog=Catalog(features.catalog.ids))


def _saved_file(path: Path) -> Path:
    return path if path.is_file() else path / "clusters.npz"


def _earlier_file(previous: PathLike | bool, out: Path | None) -> Path | None:
    if not isinstance(previous, bool):
        return _saved_file(as_path(previous, "previous"))
    return _saved_file(out) if previous and out and (out / "clusters.npz").is_file() else None


def _summarise(partition: Partition, placement: Placement) -> dict[str, Any]:
    return {
        "clusters": len(np.unique(partition.clusters)),
        "sizes": np.bincount(placement.cluster, minlength=len(partition.names)).tolist(),
        "names": list(partition.names),
        "outliers": int((placement.novelty > 1).sum()),
    }


def _columns(features: Features, partition: Partition, placement: Placement) -> Columns:
    columns = {
        "id": features.catalog.ids,
        "cluster": placement.cluster,
        "confidence": placement.confidence.round(2),
        "outlier": (placement.novelty > 1).astype(int),
    }
    if any(partition.names):
        columns["label"] = np.array(partition.names, object)[placement.cluster]
    return columns
